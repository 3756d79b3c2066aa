"""Timing a whole call: its launches in turn, and what each leaves in the caches for the next."""

import gc
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from hwspecs.interface import Chip
from perfsim._engine.caches import hit_share
from perfsim._engine.dispatch import Progress
from perfsim._engine.launch import SKETCH, Budget, Conditions, Played, play_launch
from perfsim._engine.memory import Memory
from perfsim._engine.pricing import EXPOSED, POWER, Constants
from perfsim._engine.recording import Recording
from perfsim._engine.timeline import Timeline

CacheState = Literal["cold", "warm"]
Timing = Literal["kernel", "graph", "host"]
Priors = dict[str, list[float]]
# Launches already played: each with the dirty bytes and the cached shares that it left.
Known = dict[object, tuple[Played, float, Priors]]
_MINOR = 0.05
_UNPLAYED = {"overheads": None, "sources": None}


@dataclass(frozen=True)
class Call:
    launches: list[Played]
    overheads: list[float]
    """Before each launch."""
    extra: float
    """For replaying a graph, or for the host's call."""

    @property
    def seconds(self) -> float:
        return sum(launch.seconds for launch in self.launches) + sum(self.overheads) + self.extra


def play(
    recording: Recording,
    chip: Chip,
    constants: Mapping[str, Constants],
    budget: Budget,
    cache: CacheState = "cold",
    timing: Timing = "kernel",
    timeline: Timeline | None = None,
    progress: Progress | None = None,
    known: Known | None = None,
) -> Call:
    """Time a recording. `constants` are the fitted ones of each kernel generation in it.

    Calls that share `known` play a launch only once for each chip and each price of its own marks. They
    overlook that the launch overheads move the clock a little.
    """
    costs, caches = chip.overheads, list(chip.caches.values())
    extra = {"kernel": 0.0, "graph": costs.graph, "host": costs.host}[timing]
    later = costs.launch if costs.next_launch is None else costs.next_launch
    # A previous, equal call touched each byte one whole footprint ago.
    left = [
        hit_share(spec, recording.footprint / spec.domains) if cache == "warm" and not spec.flushed else 0.0
        for spec in caches
    ]
    priors = {name: left for launch in recording.launches for name in launch.counts.read}
    dirty = (chip.dram.dirty or 0) * caches[-1].capacity if caches and cache == "cold" else 0.0

    budgets = _budgets(recording, chip, budget)
    launches: list[Played] = []
    overheads: list[float] = []
    now = extra
    for number, launch in enumerate(recording.launches):
        overheads.append(costs.launch if not number else 0.0 if launch.scheduled.launch.chained else later)
        now += overheads[-1]
        usable = {*launch.counts.marks, EXPOSED * launch.scheduled.launch.overlap, POWER * bool(launch.counts.flops)}
        prices = {name: value for name, value in constants.get(launch.generation, {}).items() if name in usable}
        key = None if known is None else (number, repr((prices, budget, chip.model_copy(update=_UNPLAYED))))
        outcome = known.get(key) if known else None
        if outcome is None:
            with _no_collection():
                conditions = Conditions(priors, dirty, now, overheads[-1])
                played, memory = play_launch(launch, chip, prices, conditions, budgets[number], timeline, progress)
            outcome = played, memory.dirty * memory.parts, _left_behind(recording, number, memory, priors, left, chip)
            if known is not None:
                known[key] = outcome
        played, dirty, priors = outcome
        launches.append(played)
        now += played.seconds
    return Call(launches, overheads, extra if launches else 0.0)


def _budgets(recording: Recording, chip: Chip, budget: Budget) -> list[Budget]:
    """Copies and merges have many small items. Where they are a small part of the call, a sketch of them will do."""
    peak = chip.peak_flops()
    sizes = [
        max(sum(own.distinct.values()) / chip.dram.bandwidth, own.counts.flops / peak) for own in recording.launches
    ]
    minor = [not own.counts.flops and own.steps > budget.exact_steps / 4 for own in recording.launches]
    return [
        SKETCH if plain and size < _MINOR * sum(sizes) else budget for plain, size in zip(minor, sizes, strict=True)
    ]


@contextmanager
def _no_collection() -> Iterator[None]:
    """A launch makes many short-lived objects and almost no cycles, so Python's collector only costs time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _left_behind(
    recording: Recording, number: int, memory: Memory, priors: dict[str, list[float]], warm: list[float], chip: Chip
) -> dict[str, list[float]]:
    """For each tensor that a later launch reads, the share of it that each cache now holds."""
    done = recording.launches[number]
    wanted: dict[str, int] = {}
    for launch in reversed(recording.launches[number + 1 :]):
        wanted |= {name: launch.distinct[name] for name in launch.counts.read}
    streams = {stream for stream, name in done.streams.items() if name in wanted}
    shares = {name: list(warm) for name in wanted}
    for level, (spec, copies) in enumerate(zip(chip.caches.values(), memory.caches, strict=True)):
        if spec.flushed:
            continue
        held = dict.fromkeys(wanted, 0.0)
        for copy in copies if streams else ():
            for stream, size in copy.resident(streams).items():
                held[done.streams[stream]] += size * memory.parts / spec.domains  # a reader sees one copy only
        survives = hit_share(spec, sum(done.distinct.values()) / spec.domains)
        for name, size in wanted.items():
            shares[name][level] = max(warm[level], priors[name][level] * survives, min(1, held[name] / max(1, size)))
    return priors | shares
