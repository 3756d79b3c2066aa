"""Every constant that may be fitted, with its meaning, unit and bounds."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from hwspecs.interface import Chip
from hwspecs.support.units import CYCLES, DROOP, DURATION, RATE, SIZE, WIDTH, Dimension
from kernels_ref.interface import SHARED_MARKS, Kernel, declared_generation, declared_mark
from kernels_ref.ir import PARTIAL

MOST_A_CHIP = 10
MOST_A_GENERATION = 8
DIRTY = "dram.dirty"
_MIB = 2**20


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
        if self.unit is SIZE:
            return f"{value / _MIB:.4g} MiB"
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
    "caches.*.protected": Constant("The most recently used share of the cache, which is never evicted", "", 0, 1, 0.4),
    "caches.*.left_dirty": Constant("What earlier calls leave unwritten in the cache", SIZE, 0, 256 * _MIB, 16 * _MIB),
    "overheads.host": Constant("What a call from the host adds", DURATION, 0, 50e-6, 3e-6),
    "clock_lag": Constant("The length of a launch that sees half of the clock's droop", DURATION, 0, 50e-3, 2e-3),
    "caches.*.mirrored": Constant("The share of far lines that a core's partition keeps too", "", 0, 1, 0.5),
    "overheads.graph": Constant("What replaying a graph adds", DURATION, 0, 10e-6, 1e-6),
}
# These are no longer fitted, but older profiles have them.
_RETIRED = {
    "units.tensor.rates.matmul/mma": Constant("The rate that mma.sync reaches", RATE, 1024, 4096, 600),
    "caches.*.usable": Constant("The share of the cache within which reuse always hits", "", 0.1, 1, 0.15),
    DIRTY: Constant("The share of the cache that a cold run writes back", "", 0.01, 1, 0.2),
}
# A kernel's constants that are not the price of a mark.
_KERNEL = {
    "exposed": Constant("The share of the less busy units' time that overlap does not hide", "", 0, 1, 0.3, 0.5),
    "power": Constant("The power that a FLOP draws, against the chip's usual", "", 0.3, 3, 0.3, 1),
    "setup": Constant(
        "What its launch takes beyond a plain one: barriers, descriptors and tensor memory", "cycles", 0, 20_000, 3_000
    ),
    "streaming": Constant(
        "The share of DRAM's usual rate that its few, narrow loads in flight reach", "", 0.5, 1, 0.1, 1
    ),
}
_USUAL = ("exposed", "item", "step", "scores", "merge", "gather")


def kernel_constant(name: str, kernel: Kernel | None = None) -> Constant:
    """What a kernel declares of a mark; or else what any built-in one does."""
    if name in _KERNEL:
        return _KERNEL[name]
    mark = declared_mark(name, kernel)
    return Constant(mark.meaning, mark.unit, 0, mark.most, mark.typical)


def generation_constants(generation: str, kernel: Kernel, used: Collection[str]) -> dict[str, Constant]:
    """The constants to fit for a generation, of those that its launches have used."""
    declared, usual = declared_generation(generation, kernel), [name for name in _USUAL if name in used]
    own = sorted(set(used) - {*_KERNEL, *SHARED_MARKS, PARTIAL})
    chosen = [name for name in declared.fits or (*usual[:4], *own, *usual[4:]) if name in used][:MOST_A_GENERATION]
    constants = {name: kernel_constant(name, kernel) for name in chosen}
    return {name: own._replace(start=declared.starts.get(name, own.start)) for name, own in constants.items()}


def chip_constants(chip: Chip, retired: bool = False) -> dict[str, Constant]:
    """The figures of a chip that may be fitted, by dotted path; with `retired`, all that a profile may have."""
    last_cache = next(reversed(chip.caches), "")
    found = {
        path.replace("*", last_cache): constant for path, constant in (_CHIP | _RETIRED if retired else _CHIP).items()
    }
    found["port.miss_bandwidth"] = found["port.miss_bandwidth"]._replace(high=chip.port.bandwidth)
    unused = {
        "dram.lockstep": chip.noc is None,
        "port.request": chip.dram.page is None,
        "port.handover": chip.port.handover is None,
        DIRTY: not chip.caches,
        f"caches.{last_cache}.mirrored": _lookup(chip, f"caches.{last_cache}.partitions") == 1,
        # Chips with a NoC hold one clock, and their links, not their ports or DRAM, limit streaming.
        **dict.fromkeys(("clock_droop", "clock_lag", "port.miss_bandwidth", "dram.efficiency"), chip.noc is not None),
    }
    return {path: c for path, c in found.items() if not unused.get(path) and _lookup(chip, path) is not _ABSENT}


def last_cache_bytes(chip: Chip) -> float:
    return next((cache.capacity for cache in reversed(chip.caches.values())), 0.0)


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
