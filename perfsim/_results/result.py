"""The result of a simulation. It saves as JSON and loads again."""

import json
from itertools import pairwise
from typing import Any, Literal, Self

from pydantic import Field, computed_field, model_validator

from hwspecs.interface import Chip, load_chip, saved_chip
from hwspecs.support.errors import InputError, shown, unknown
from hwspecs.support.files import FilePath, check_version, read_document, write_text
from hwspecs.support.records import Model

MAX_RESULT_BYTES = 2**28
# In `traffic`: what earlier calls left dirty in the cache, and this one pushed out. It is no tensor of this call's.
WRITE_BACK = "write_back"
# A level of a Triton launch's traffic: what it requests, rounded out to whole sectors of 32 bytes.
SECTORS = "sectors"
# Configs within this share of the best are closer than the model can tell apart.
NEAR_TIE = 0.05

Bound = Literal["dram", "cache", "noc", "matrix", "vector", "latency", "launch", "occupancy"]


class Traffic(Model):
    """The bytes of one tensor that reach one level: `requested`, `sectors`, a cache's name, `dram` or `noc`."""

    level: str
    tensor: str
    read_bytes: int
    write_bytes: int


class Stage(Model):
    """A launch, with its overhead, or a named stage within one. Stages are for the mean active core."""

    kind: Literal["launch", "stage"]
    name: str
    launch: str
    time_us: float


class Ceilings(Model):
    """The chip's data-sheet limits for this call's number type, and each level's bandwidth in TB/s."""

    tflops: float
    bandwidth: dict[str, float]


class Shortcut(Model):
    """The share of the operations that was not played, and how far the time may therefore be from exact mode's."""

    skipped_share: float
    error_pct: float


class Replay(Model):
    """What it takes, beside the inputs, to play the call again."""

    chip: dict[str, Any] | None = None
    """The whole chip, unless it is a built-in one unchanged."""
    built_in_kernel: bool = True
    config: dict[str, Any] = {}
    """Just the keys that were set."""
    figures: dict[str, float] = {}
    constants: dict[str, dict[str, float]] = {}


class Trace(Model):
    """Spans are (core, slot, kind, start_us, end_us, label); messages are (source, target, start_us, end_us)."""

    spans: list[tuple[int, int, str, float, float, str]]
    messages: list[tuple[int, int, float, float]]
    note: str = ""


class NocLoad(Model):
    """Links are (network, x, y, next x, next y, the share of the time that it is busy)."""

    size: tuple[int, int]
    cores: list[tuple[int, int]]
    idle_cores: list[tuple[int, int]]
    banks: list[tuple[int, int]]
    links: list[tuple[str, int, int, int, int, float]]


class Result(Model):
    """What one call costs. docs/results.md describes each field."""

    version: Literal[1] = Field(1, alias="schema")
    kernel: str
    hardware: str
    workload: dict[str, Any]
    config: dict[str, Any]
    cache: Literal["cold", "warm"]
    timing: Literal["kernel", "graph", "host"]
    mode: Literal["folded", "exact"]
    time_us: float
    tokens_per_s: float
    tflops: float
    flops: int
    flops_issued: int
    floor_us: float
    bound: Bound
    why: str
    traffic: list[Traffic]
    compulsory_bytes: dict[str, int]
    reduction_rounds: int
    reduction_messages: int
    cores_active: int
    work_items: int
    scratch_bytes: int
    instructions: dict[str, int]
    utilization: dict[str, float]
    clock_mhz: float
    stages: list[Stage]
    plan: dict[str, Any]
    basis: Literal["calibrated", "transferred", "datasheet"]
    basis_detail: str
    typical_error_pct: float | None
    what_if: bool = False
    shortcut: Shortcut | None = None
    """None in a result of version 0.1, which did not say."""
    triton_version: str | None = None
    """Set in the result of a Triton launch, and in no other."""
    check: dict[str, Any] | None = None
    model: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None
    notes: list[str] = []
    ceilings: Ceilings
    noc: NocLoad | None = None
    timeline: Trace | None = None
    replay: Replay

    @computed_field  # type: ignore[prop-decorator]
    @property
    def hit_pct(self) -> dict[str, float | None]:
        """For each cache, the share of the bytes read from it that it held. None if nothing was read from it."""
        rates: dict[str, float | None] = {name: None for name in self.ceilings.bandwidth if name != "dram"}
        # The order is that of the rows, since a tool may have sorted a saved file's keys.
        caches = dict.fromkeys(row.level for row in self.traffic if row.level in rates)
        for cache, behind in pairwise([*caches, "dram"]):
            if asked := self.read_bytes(cache):
                rates[cache] = 100 * max(0, asked - self.read_bytes(behind)) / asked
        return rates

    @model_validator(mode="before")
    @classmethod
    def _without_hit_pct(cls, data: Any) -> Any:
        """It is saved for other readers, and follows from `traffic` here."""
        return {key: value for key, value in data.items() if key != "hit_pct"} if isinstance(data, dict) else data

    @model_validator(mode="after")
    def _known_levels(self) -> Self:
        for level in {row.level for row in self.traffic} - set(self._levels()):
            raise unknown("level of traffic", level, self._levels())
        return self

    def read_bytes(self, level: str = "dram", *tensors: str) -> int:
        """The bytes read at a level, of some tensors or of all."""
        return sum(row.read_bytes for row in self._rows(level, tensors))

    def write_bytes(self, level: str = "dram", *tensors: str) -> int:
        """The bytes written at a level, of some tensors or of all. Ask for "write_back" by name."""
        return sum(row.write_bytes for row in self._rows(level, tensors))

    def numbers(self) -> dict[str, float]:
        """Every number under a flat name, as formulas and sweeps see them: `time_us`, `dram_read_k`, ..."""
        found = {name: value for name, value in self if type(value) in (int, float) and name != "version"}
        found["compulsory_bytes"] = sum(self.compulsory_bytes.values())
        for level in self._levels():
            for way, key in (("read", "read_bytes"), ("write", "write_bytes")):
                sizes = {row.tensor: getattr(row, key) for row in self.traffic if row.level == level}
                found[f"{level}_{way}"] = sum(sizes.values()) - sizes.get(WRITE_BACK, 0)
                found |= {f"{level}_{way}_{tensor}": size for tensor, size in sizes.items()}
            found[f"{level}_bytes"] = found[f"{level}_read"] + found[f"{level}_write"]
        found |= {f"{cache}_hit_pct": rate for cache, rate in self.hit_pct.items() if rate is not None}
        tables = {"": self.plan, "instructions_": self.instructions, "check_": self.check, "model_": self.model}
        stages = (self.model or {}).get("layer_stages", ())
        tables["layer_"] = {f"{row['name'].replace('-', '_')}_us": row["time_us"] for row in stages}
        tables["shortcut_"] = dict(self.shortcut or {})
        for prefix, table in tables.items():
            numeric = {prefix + key: value for key, value in (table or {}).items() if isinstance(value, int | float)}
            found |= {key: value for key, value in numeric.items() if key not in found}
        return found

    def to_dict(self) -> dict[str, Any]:
        """As the JSON of `perfsim run --json`."""
        return self.model_dump(mode="json", by_alias=True)

    def save(self, path: FilePath) -> None:
        write_text(path, to_json(self.to_dict()) + "\n")

    @classmethod
    def load(cls, path: FilePath) -> "Result":
        results = load_results(path)
        if len(results) != 1:
            raise InputError(f"{path} holds {len(results)} results, not one. Use perfsim.load_results.")
        return results[0]

    def __str__(self) -> str:
        from perfsim._results.display import as_text

        return as_text(self)

    def __repr__(self) -> str:
        return f"<Result: {self.kernel} on {self.hardware}, {self.time_us:.4g} us, bound by {self.bound}>"

    def _repr_html_(self) -> str:
        from perfsim._results.display import as_html

        return as_html(self)

    def _levels(self) -> list[str]:
        return [
            "requested",
            *[SECTORS] * bool(self.triton_version),
            *self.ceilings.bandwidth,
            *(["noc"] if self.noc else []),
        ]

    def _rows(self, level: str, tensors: tuple[str, ...]) -> list[Traffic]:
        if level not in self._levels():
            raise unknown(f"level of {self.hardware}", level, self._levels())
        wanted = tensors or {row.tensor for row in self.traffic} - {WRITE_BACK}
        return [row for row in self.traffic if row.level == level and row.tensor in wanted]


def chip_of(result: Result) -> Chip:
    kept = result.replay.chip
    return load_chip(result.hardware) if kept is None else saved_chip(kept, "the result's chip")


def load_results(path: FilePath) -> list[Result]:
    """The results in a JSON file: one, as `run` gives, or a list, as `tune` does."""
    content = read_document(path, ".json", MAX_RESULT_BYTES)
    results = []
    for entry in content if isinstance(content, list) else [content]:
        if not isinstance(entry, dict) or "time_us" not in entry:
            raise InputError(f"{path} holds {shown(entry)}, not a result. Save one with `perfsim run --out`.")
        check_version(entry, 1, path)
        results.append(Result.parse(entry, str(path)))
    return results


def to_json(value: Any, indent: str = "") -> str:
    """Indented JSON, with each short list of plain values on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        lines = [f"{inner}{json.dumps(str(key))}: {to_json(part, inner)}" for key, part in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and any(isinstance(part, dict | list) for part in value):
        return "[\n" + ",\n".join(inner + to_json(part, inner) for part in value) + f"\n{indent}]"
    return json.dumps(value, allow_nan=False)
