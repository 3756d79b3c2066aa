"""A claim's cases, and the named numbers that its formulas may read in each."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.workload import Workload, merge_fields
from perfsim._profiles.profile import Profile
from perfsim._request.case import read_case
from perfsim._results.result import WRITE_BACK
from perfsim._tools.claims.claim import Claim
from perfsim._tools.claims.formula import Formula
from perfsim._tools.claims.observed import Absent, Ground, Numbers
from perfsim._tools.explore.grid import MAX_POINTS, Grid, Point

# A run that has none of these moves 0 bytes of it, and a warning says so; any other name has to occur.
_OPERANDS, _OPTIONAL = ("q", "k", "v", "out", "kv"), ("partial", "message", "handover", "scores")
_NOT_NUMBERS = ("kernel", "hardware")


class Case(NamedTuple):
    """`given` is the case's own `published` figure, if it has one."""

    labels: dict[str, Any]
    point: Point
    baseline: Point | None
    given: Numbers


class Run(NamedTuple):
    """What a claim keeps of a result."""

    numbers: Numbers
    inputs: frozenset[str]
    tensors: tuple[str, ...]
    levels: tuple[str, ...]
    ground: Ground
    notes: tuple[str, ...]
    call: tuple[Any, ...]

    def absent(self, name: str) -> Absent | None:
        """Why one of the numbers is only a stand-in for traffic that cannot occur, if it is."""
        if not (match := re.fullmatch(rf"(\w+)_(?:read|write)_({'|'.join(_OPERANDS + _OPTIONAL)})", name)):
            return None
        level, tensor = match.groups()
        if level not in self.levels:
            return Absent(f"{self.ground.hardware} has no level '{level}'; it has {', '.join(self.levels)}", False)
        if tensor in self.tensors:  # none of it reached this level
            return None
        has = ", ".join(self.tensors) or "none"
        return Absent(f"{self.ground.kernel} has no tensor '{tensor}' here; it has {has}", tensor in _OPTIONAL)


def cases_of(claim: Claim) -> list[Case]:
    if (
        claim.kernel is None
        and "kernel" not in claim.vary
        and not (claim.cases and all("kernel" in c for c in claim.cases))
    ):
        raise InputError("'kernel' is missing. Name one.")
    found: list[Case] = []
    for listed in claim.cases or [{}]:
        own = _flat(listed)
        given = {"published": own.pop("published")} if type(own.get("published")) in (int, float) else {}
        vary = _flat(claim.vary) | {key: [value] for key, value in own.items()}
        grid = Grid(claim.kernel, claim.hardware, claim.workload, claim.config, vary)
        for labels in grid.labels():
            point = grid.point(labels)
            changes = grid.changes(_flat(claim.baseline), partial(_worked_out, point))
            shown = {
                key: value
                for key, value in labels.items()
                if key in vary or len(grid.axes[key]) > 1 or key not in _NOT_NUMBERS
            }
            found.append(Case(shown, point, grid.point(labels | changes) if changes else None, given))
        if len(found) > MAX_POINTS:
            raise InputError(f"it has more than the limit of {MAX_POINTS:,} cases. Vary less.")
    return found


def run_of(profile: Profile | str | None, run: tuple[Point, bool]) -> Run | str:
    """Every name that a run defines, or else why it cannot run."""
    point, check = run
    try:
        result = point.simulate(profile, check=check)
    except InputError as error:
        return str(error)
    chip = point.chip
    numbers: Numbers = {
        f"{level}_{way}_{tensor}": 0
        for level in ("requested", *result.ceilings.bandwidth, "noc")
        for way in ("read", "write")
        for tensor in (*_OPERANDS, *_OPTIONAL)
    }
    numbers |= {"chip_cores": chip.cores, "chip_clock": chip.clock, "chip_dram_bandwidth": chip.dram.bandwidth}
    numbers |= {"chip_peak_flops": result.ceilings.tflops * 1e12}
    stages: Numbers = {}
    for stage in result.stages:
        name = re.sub(r"\W+", "_", f"{stage.name}_us")
        stages[name] = stages.get(name, 0) + stage.time_us
    numbers |= stages | {f"{name}_busy": share for name, share in result.utilization.items()}
    workload = point.kernel().problem.workload_type.parse(result.workload)
    own = result.numbers()
    return Run(
        numbers | _inputs(workload, result.config | point.labels) | own,
        frozenset(_inputs(workload, result.replay.config | point.labels).keys() - own.keys()),
        tuple(
            dict.fromkeys(
                [*result.compulsory_bytes, *(row.tensor for row in result.traffic if row.tensor != WRITE_BACK)]
            )
        ),
        ("requested", *result.ceilings.bandwidth, *(["noc"] if result.noc else [])),
        Ground.of(result),
        tuple(result.notes),
        (result.workload, result.config, result.cache, result.timing, result.replay.chip),
    )


def _inputs(workload: Workload, settings: Mapping[str, Any]) -> Numbers:
    named = dict(settings) | workload.model_dump()
    numbers: Numbers = {name: value for name, value in named.items() if isinstance(value, int | float)}
    numbers |= {"total_seq_q": sum(workload.queries), "total_seq_kv": sum(workload.keys_each)}
    return numbers | {f"{name}_bytes": FORMATS[named[name]].bytes(1, 128) / 128 for name in ("dtype", "kv_dtype")}


def _worked_out(point: Point, key: str, value: Any) -> Any:
    """A baseline's value may be a formula over the case's own inputs, as in heads_kv = "heads_q"."""
    if not isinstance(value, str) or key in _NOT_NUMBERS:
        return value
    kernel = point.kernel()
    workload = kernel.pose(read_case(kernel, merge_fields(point.workload)).fields()).workload
    if value.strip() in ("dtype", "kv_dtype"):
        return getattr(workload, value.strip())
    names = _inputs(workload, kernel.configure(point.config).model_dump() | point.labels)
    with suppress(InputError):  # then it is a plain value, such as "bf16" or "8k"
        if (formula := Formula(value)).names <= names.keys():
            number = formula(names)
            return int(number) if number == int(number) else number
    return value


def _flat(table: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """TOML reads dram.bandwidth = ... as a table in a table; `config` and `workload` tables need no prefix."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        inner = "" if key in ("config", "workload") else f"{prefix}{key}."
        flat |= _flat(value, inner) if isinstance(value, Mapping) else {f"{prefix}{key}": value}
    return flat
