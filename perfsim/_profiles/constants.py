"""Every constant that may be fitted, with its meaning, unit and bounds."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from hwspecs.interface import Chip
from hwspecs.support.units import CYCLES, DROOP, DURATION, RATE, WIDTH, Dimension

MOST_A_CHIP = 10
MOST_A_GENERATION = 8


class Constant(NamedTuple):
    """`typical` is the size of a change that matters: the scale of the fit's steps and of its pull to the start.

    A fit of a chip's figure begins from `start` where there is one, and else from the chip's own value.
    """

    meaning: str
    unit: Dimension | str
    low: float
    high: float
    typical: float
    start: float = 0.0

    def written(self, value: float) -> float | str:
        value = float(f"{value:.4g}") if value > 1e-6 * self.typical else 0.0
        return self.unit.format(value) if isinstance(self.unit, Dimension) else value

    def shown(self, value: float) -> str:
        return f"{self.written(value)} {self.unit if isinstance(self.unit, str) else ''}".strip()


# By dotted path in a chip, where * is the last entry of its table. The order is that of importance.
_CHIP = {
    "overheads.launch": Constant("A call's first launch", DURATION, 0, 60e-6, 2e-6),
    "dram.efficiency": Constant("The share of peak bandwidth that streaming reaches", "", 0.5, 0.98, 0.05),
    "overheads.next_launch": Constant("Each later launch", DURATION, 0, 10e-6, 1e-6),
    "clock_droop": Constant("How the clock period grows with matrix load", DROOP, 0, 1.5, 0.2),
    "noc.contended_efficiency": Constant("What back-pressure leaves of a shared link", "", 0.5, 1, 0.05),
    "port.miss_bandwidth": Constant("What one core can stream from DRAM", WIDTH, 2, 128, 15),
    "port.handover": Constant("The rate between units that share no memory", WIDTH, 10, 128, 20),
    "port.request": Constant("The cost of asking for one page", CYCLES, 0, 100, 10),
    "dram.latency_rise": Constant("Extra latency at full load, in idle latencies", "", 0, 12, 1.5),
    "dram.lockstep": Constant("Page columns read before cores drift apart", "", 0, 16, 2, 3),
    "caches.*.usable": Constant("The share of the cache within which reuse always hits", "", 0.1, 1, 0.15),
    "units.tensor.rates.matmul/mma": Constant("The rate that mma.sync reaches", RATE, 1024, 4096, 600, 2500),
    "dram.dirty": Constant("The share of the cache that a cold run writes back", "", 0.01, 1, 0.2),
    "overheads.host": Constant("What a call from the host adds", DURATION, 0, 50e-6, 3e-6),
    "overheads.graph": Constant("What replaying a graph adds", DURATION, 0, 10e-6, 1e-6),
}
_EACH = "cycles for each 1,024"
_KERNEL = {
    "exposed": Constant("The share of the less busy units' time that overlap does not hide", "", 0, 1, 0.3, 0.5),
    "power": Constant("The power that a FLOP draws, against the chip's usual", "", 0.3, 3, 0.3, 1),
    "item": Constant("Setting up and retiring a work item", "cycles", 0, 100_000, 3_000),
    "step": Constant("Barriers and bookkeeping in a step", "cycles", 0, 30_000, 500),
    "merge": Constant("Taking in one partial result", "cycles", 0, 30_000, 3_000),
    "finish": Constant("Normalising and packing an output tile", "cycles", 0, 30_000, 2_000),
    "scores": Constant("Softmax work beyond the counted operations", f"{_EACH} scores", 0, 2_000, 100),
    "rescale": Constant("Rescaling the accumulator, likewise", f"{_EACH} elements", 0, 2_000, 100),
    "merged": Constant("Merging, likewise", f"{_EACH} elements", 0, 2_000, 200),
    "tile": Constant("Staging Q in and the output out", f"{_EACH} elements", 0, 500, 30),
    "gather": Constant("Address arithmetic for a paged cache", f"{_EACH} elements", 0, 500, 15),
    "parts": Constant("Fetching one more partial result in a merge launch", "cycles", 0, 3_000, 200),
    "append": Constant("Copying new keys and values inside the kernel", f"{_EACH} elements", 0, 1_000, 100),
    "walk": Constant("One more pass of the scheduler over the batch", "cycles", 0, 5_000, 500),
    "vacant": Constant("A thread block that finds no work", "cycles", 0, 3_000, 200),
    "copy": Constant("Copying V out of K within the scratchpad", f"{_EACH} elements", 0, 500, 30),
    "rows": Constant("Updating the statistics of a row of tiles", "cycles a step", 0, 5_000, 400),
    "fp32_acc": Constant("The slower body that fp32 accumulation selects", f"{_EACH} scores", 0, 2_000, 150),
    "forward": Constant("Passing a chunk on to the next core", f"{_EACH} elements", 0, 1_000, 40),
    "transpose": Constant("Packing keys for the matrix unit", f"{_EACH} elements", 0, 2_000, 100),
    "logits": Constant("Finishing and writing logits", f"{_EACH} logits", 0, 60_000, 800),
}
_OTHER_MARK = Constant("A stall that the kernel marks", "cycles a mark", 0, 100_000, 500)
_USUAL = ("exposed", "item", "step", "scores", "merge", "gather")
# Where the code of a kernel suggests other overheads than the usual ones.
_CHOSEN: dict[str, tuple[str, ...]] = {
    "fa2": ("exposed", "item", "step", "tile", "append", "parts", "merge", "gather"),
    "fa3": ("exposed", "item", "step", "tile", "gather", "walk", "parts", "vacant"),
    "fa3-mla": ("exposed", "item", "step", "walk", "parts", "merge", "vacant"),
    "flashinfer": ("exposed", "item", "step", "scores", "tile", "parts"),
    "flashinfer-hopper": ("exposed", "item"),
    "flashinfer-mla": ("exposed", "item", "parts", "merge"),
    "moonmath": ("exposed", "item", "step", "power"),
    "aiter-v3": ("exposed", "item", "step"),
    "logits-deepgemm": ("exposed", "item", "step", "logits", "power"),
    "logits-sme": ("transpose", "scores"),
    "tt-decode": ("scores", "rescale", "finish", "merge", "merged", "step", "item", "copy"),
    "tt-decode-2024": ("scores", "step", "merge", "merged", "rescale", "item"),
    "tt-prefill": ("exposed", "scores", "fp32_acc", "rows", "step", "item", "forward"),
    "tt-prefill-2024": ("scores", "rescale", "item"),
    "flash": ("exposed", "item"),
    "flash-decode": ("exposed", "item"),
}
# A cost that starts at zero may hide behind the memory, where a fit feels no slope. These start in sight.
_STARTS: dict[str, dict[str, float]] = {
    "tt-decode": {"scores": 200, "rescale": 300, "finish": 2_000, "merge": 1_500, "merged": 200},
    "tt-prefill": {"rows": 700, "step": 1_000, "item": 5_000, "fp32_acc": 250, "forward": 100},
    "tt-prefill-2024": {"scores": 350, "rescale": 300},
    "tt-decode-2024": {"scores": 400, "step": 5_000, "merge": 7_000, "merged": 400},
}


def kernel_constant(name: str, generation: str = "") -> Constant:
    constant = _KERNEL.get(name, _OTHER_MARK)
    return constant._replace(start=_STARTS.get(generation, {}).get(name, constant.start))


def generation_constants(generation: str, marks: Collection[str]) -> list[str]:
    """The constants to fit for a generation whose recordings hold these marks."""
    usual = [name for name in _USUAL if name in marks]
    own = sorted(name for name in marks if name not in _KERNEL and name != "partial")
    chosen = _CHOSEN.get(generation, (*usual[:4], *own, *usual[4:]))
    return [name for name in chosen if name in marks][:MOST_A_GENERATION]


def chip_constants(chip: Chip) -> dict[str, Constant]:
    """The figures of a chip that may be fitted, by dotted path."""
    last_cache = next(reversed(chip.caches), "")
    found = {path.replace("*", last_cache): constant for path, constant in _CHIP.items()}
    found["port.miss_bandwidth"] = found["port.miss_bandwidth"]._replace(high=chip.port.bandwidth)
    unused = {
        "dram.lockstep": chip.noc is None,
        "port.request": chip.dram.page is None,
        "port.handover": chip.port.handover is None,
        "dram.dirty": not chip.caches,
        # Chips with a NoC hold one clock, and their links, not their ports or DRAM, limit streaming.
        **dict.fromkeys(("clock_droop", "port.miss_bandwidth", "dram.efficiency"), chip.noc is not None),
    }
    return {path: c for path, c in found.items() if not unused.get(path) and _lookup(chip, path) is not _ABSENT}


_ABSENT = object()


def figure(chip: Chip, path: str) -> float:
    """A fittable figure's value; for one that is unset, the value that acts the same."""
    unset = {"overheads.next_launch": chip.overheads.launch, "port.miss_bandwidth": chip.port.bandwidth}
    value = _lookup(chip, path)
    return float(unset.get(path, 0.0) if value is None else value)


def with_figures(chip: Chip, values: Mapping[str, float]) -> Chip:
    """A chip with some figures replaced, in base units."""
    for path, value in values.items():
        chip = _replaced(chip, path.split("."), value)
    return chip


def _lookup(node: Any, path: str) -> Any:
    for part in path.split("."):
        node = node.get(part, _ABSENT) if isinstance(node, dict) else getattr(node, part, _ABSENT)
    return node


def _replaced(node: Any, path: list[str], value: float) -> Any:
    inner = _replaced(_lookup(node, path[0]), path[1:], value) if path[1:] else value
    return node.model_copy(update={path[0]: inner}) if isinstance(node, BaseModel) else node | {path[0]: inner}
