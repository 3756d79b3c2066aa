"""What a run's roof stands for: the number type and the clock behind its peak rate."""

import math
from functools import cache
from typing import NamedTuple

from hwspecs.interface import Chip, chip_names, load_chip, saved_chip
from kernels_ref.ir import FORMATS
from perfsim._results.result import Result
from perfsim._tools.charts.runs import Run

# NVIDIA rates these chips' tensor cores at a lower clock than their highest.
# The source is github.com/stas00/ml-engineering, compute/accelerator/README.md.
_RATED_MHZ = {"h100": 1830, "h200": 1830}
_RATED_TYPES = ("bf16", "fp16", "fp8")


class Roof(NamedTuple):
    """`mhz` is None if the run does not say enough of its chip."""

    chip: str
    tflops: float
    tb_per_s: float
    type: str
    mhz: float | None


def roof(run: Run) -> Roof:
    """A run keeps its peak rate but not what that is of, so this looks for the chip's rate that gives it."""
    source, name = run.source, str(run.settings["hardware"])
    fields = source.workload if isinstance(source, Result) else source
    types = [own for key in ("dtype", "kv_dtype") if (own := fields.get(key)) in FORMATS]
    if isinstance(source, Result) and source.replay.chip is not None:
        chip: Chip | None = saved_chip(source.replay.chip, "the result's chip")
    else:
        chip = _built_in(name)
    limits = name, run.peak_tflops, run.bandwidth["dram"]
    if chip is not None:
        # A sweep's row may be of a changed chip, whose rate for its own type could pass for that of another.
        others = _parts(chip, formats=True) if isinstance(source, Result) else []
        for formats in (*([own] for own in types), others):
            for mode in ("", *_parts(chip, formats=False)):
                if fits := [own for own in formats if math.isclose(chip.peak_flops(own, mode), 1e12 * run.peak_tflops)]:
                    kind = "/".join(dict.fromkeys(map(chip.multiplied_as, fits)))
                    return Roof(*limits, f"{kind} {mode}".strip(), chip.clock / 1e6)
    return Roof(*limits, f"{types[0]} calls" if types else "", None)


def data_sheet(own: Roof) -> tuple[float, int] | None:
    """The TFLOP/s and MHz that the maker quotes, if they are lower and the roof is that of the unchanged chip."""
    chip = _built_in(own.chip) if own.chip in _RATED_MHZ and own.type in _RATED_TYPES else None
    if chip is None or not math.isclose(chip.peak_flops(own.type, ""), 1e12 * own.tflops):
        return None
    mhz = _RATED_MHZ[own.chip]
    return own.tflops * 1e6 * mhz / chip.clock, mhz


@cache
def _built_in(name: str) -> Chip | None:
    return load_chip(name) if name in chip_names() else None


def _parts(chip: Chip, formats: bool) -> list[str]:
    """The number formats, or else the modes, that the chip's matmul rates name."""
    keys = (key.split("/") for unit in chip.units.values() for key in unit.rates)
    return list(
        dict.fromkeys(part for op, *own in keys if op == "matmul" for part in own if (part in FORMATS) == formats)
    )
