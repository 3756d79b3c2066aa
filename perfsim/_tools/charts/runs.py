"""Results and sweep rows in the one form that charts draw."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath
from perfsim._results.display import format_value
from perfsim._results.result import Result, load_results
from perfsim._tools.explore.caveats import Caveats
from perfsim._tools.explore.rows import Sweep
from perfsim._tools.explore.saved import Row

Source = Result | Sweep | Row | FilePath
Sources = Source | Iterable[Source]

_MOST_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class Run:
    """`bytes` are by level and then by tensor; `bandwidth` is by level, in TB/s."""

    settings: dict[str, Any]
    tflops: float
    flops: float
    peak_tflops: float
    bandwidth: dict[str, float]
    bytes: dict[str, dict[str, float]]
    compulsory: float
    caveats: Caveats
    source: Result | Row


def load(path: FilePath) -> list[Result] | Sweep:
    return load_results(path) if Path(path).suffix.lower() == ".json" else Sweep.load(path)


def gather(sources: Sources) -> list[Result | Row]:
    """The results and the sweep rows of anything that holds some."""
    if isinstance(sources, Result | dict):
        return [sources]
    if isinstance(sources, str | os.PathLike):
        return [*load(sources)]
    if not isinstance(sources, Iterable):
        raise InputError(f"Cannot draw {shown(sources)}. Give results, a sweep, or their files.")
    return [entry for source in sources for entry in gather(source)]


def one_result(sources: Sources, chart: str) -> Result:
    found = [entry for entry in gather(sources) if isinstance(entry, Result)]
    if not found:
        raise InputError(f"The {chart} chart needs a whole result, not a sweep. Save one with `perfsim run --out`.")
    return found[0]


def runs(sources: Sources) -> list[Run]:
    found = [_of_result(e) if isinstance(e, Result) else _of_row(e) for e in gather(sources) if ran(e)]
    if not found:
        raise InputError("There is nothing to draw: every run was refused or idle.")
    return found


def labels(found: Sequence[Run], given: Sequence[str] | None) -> list[str]:
    """The user's labels, or else the fewest settings that tell the runs apart."""
    if given:
        if len(given) != len(found):
            raise InputError(f"There are {len(given)} labels for {len(found)} runs. Give one for each.")
        return list(given)
    keys: list[str] = []
    for key in dict.fromkeys(key for run in found for key in run.settings):
        before, after = (
            {tuple(str(run.settings.get(k)) for k in own) for run in found} for own in (keys, [*keys, key])
        )
        if len(after) > len(before) and len(keys) < _MOST_KEYS_IN_A_LABEL:
            keys.append(key)
    owned = ([key for key in keys if key in run.settings] for run in found)  # kernels have different keys
    return [describe(run.settings, own or ["kernel", "hardware"]) for run, own in zip(found, owned, strict=True)]


def describe(settings: dict[str, Any], keys: Iterable[str]) -> str:
    named = ("kernel", "hardware", "model")
    return ", ".join(("" if key in named else f"{key}=") + format_value(settings.get(key)) for key in keys)


def ran(entry: Result | Row) -> bool:
    return bool(entry.time_us if isinstance(entry, Result) else entry.get("time_us"))


def _of_result(result: Result) -> Run:
    sizes: dict[str, dict[str, float]] = {}
    for row in result.traffic:
        sizes.setdefault(row.level, {})[row.tensor] = row.read_bytes + row.write_bytes
    settings = {"kernel": result.kernel, "hardware": result.hardware} | result.replay.config
    settings |= result.workload | result.config | {"cache": result.cache}
    ceilings, compulsory = result.ceilings, sum(result.compulsory_bytes.values())
    return Run(
        settings,
        result.tflops,
        result.flops,
        ceilings.tflops,
        ceilings.bandwidth,
        sizes,
        compulsory,
        Caveats.of_result(result),
        result,
    )


def _of_row(row: Row) -> Run:
    parts = {"q": "read_q", "k": "read_k", "v": "read_v", "out": "write_out"}
    try:
        sizes = {}
        for level in [key.removesuffix("_read_q") for key in row if key.endswith("_read_q")]:
            if total := row[f"{level}_bytes"]:
                named = {tensor: float(row[f"{level}_{part}"] or 0) for tensor, part in parts.items()}
                sizes[level] = named | {"other": total - sum(named.values())}
        settings = {key: row[key] for key in ("kernel", "hardware", *(row["varied"] or "").split())}
        numbers = [
            float(row[key]) for key in ("tflops", "flops", "peak_tflops", "peak_dram_tb_per_s", "compulsory_bytes")
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"A row of the sweep has lost a column or a number ({error}). Run the sweep again.") from None
    return Run(
        settings, numbers[0], numbers[1], numbers[2], {"dram": numbers[3]}, sizes, numbers[4], Caveats.of_row(row), row
    )
