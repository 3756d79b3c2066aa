"""Timing one launch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from hwspecs.interface import Chip, Link, Position
from kernels_ref.ir.formats import Array
from perfsim._engine import dispatch
from perfsim._engine.machine import Machine
from perfsim._engine.memory import Memory, Tally
from perfsim._engine.network import Links
from perfsim._engine.player import Player
from perfsim._engine.pricing import POWER, Constants, Price, price
from perfsim._engine.program import Step
from perfsim._engine.recording import LaunchRecording
from perfsim._engine.sample import miniature, sample, share_of
from perfsim._engine.solo import Solo
from perfsim._engine.strider import Strider
from perfsim._engine.timeline import Timeline
from perfsim._engine.waves import Skip, find_skip


@dataclass(frozen=True)
class Budget:
    """How finely to play. A launch of at most `exact_steps` steps is played step by step."""

    exact_steps: float
    strides: int = 0
    """For the whole launch, though an item is always at least one. With none, waves are skipped roughly too."""
    strides_an_item: int = 1
    """For the longest item, if `strides` allows."""
    cores: int = 0
    """If not 0, only about this many cores are played. That is good for how time changes, not for time itself."""


EXACT = Budget(exact_steps=np.inf)
FOLDED = Budget(exact_steps=3_000, strides=3_000, strides_an_item=8)
SMALLEST = Budget(exact_steps=0)
SKETCH = Budget(exact_steps=0, cores=12)
# Launches of items this short may be played step by step at this many times the usual size.
_BRIEF_ITEM, _BRIEF_ALLOWANCE = 10, 8
# Marks whose price is for vector work that the counted operations miss, as opposed to waiting.
_SOFTMAX = ("scores", "rescale")


@dataclass(frozen=True)
class Conditions:
    """What a launch finds when it starts."""

    priors: Mapping[str, list[float]]
    """For each tensor that the call reads, and each cache: the share of first touches that hit."""
    dirty: float
    start: float
    """Seconds since the call began."""
    overhead: float


@dataclass(frozen=True)
class Played:
    """One launch's outcome, in seconds."""

    seconds: float
    clock: float
    reads: Tally
    cores: int
    busy: dict[str, float]
    """On the mean active core: the time of each kind of unit, of other stalls, and of all (`core`)."""
    stages: dict[str, float]
    seated: float
    """The share of the chip's core time in which a core holds work."""
    links: dict[Link, float]
    positions: dict[int, Position]


def play_launch(
    recording: LaunchRecording,
    chip: Chip,
    constants: Constants,
    conditions: Conditions,
    budget: Budget,
    timeline: Timeline | None = None,
    progress: dispatch.Progress | None = None,
) -> tuple[Played, Memory]:
    """The outcome, and the memory as the launch leaves it."""
    prices = price(recording.runs, chip, constants, recording.scheduled.launch.overlap)
    weights = recording.totals(Solo(Machine(chip), prices).period)
    clock, dram_load = _operating_point(recording, chip, constants, conditions, prices, weights)
    scheduled, parts = recording.scheduled, 1.0
    if budget.cores and not recording.talks:
        scheduled, parts = sample(scheduled, chip, budget.cores)
    elif recording.steps > budget.exact_steps / 4:
        scheduled, parts = miniature(recording, chip)
        budget = replace(budget, exact_steps=budget.exact_steps / parts, strides=math.ceil(budget.strides / parts))
    launch, programs, machine = scheduled.launch, recording.programs, Machine(share_of(chip, parts), clock, dram_load)
    queues = dispatch.queues(scheduled, chip.dispatch_domains, recording.even)
    cores = sorted({core for queue in queues for core, _ in queue.seats})
    slots = sum(len(queue.seats) for queue in queues)
    links = Links(chip.noc, cores, launch.columns) if chip.noc else None
    memory = Memory(machine, links, conditions.priors, conditions.dirty, parts)
    if timeline:
        timeline.begin(conditions.start, machine.clock)

    skip, resident = None, -(-slots // len(cores))
    steps = int(recording.step_counts[launch.items.task].sum())
    if steps > budget.exact_steps:
        skip = find_skip(launch.items, recording, slots, chip, rough=not budget.strides)
        steps -= 0 if skip is None else int(recording.step_counts[launch.items.task[skip.dropped]].sum())
    length = _stride_length(recording.lengths[launch.items.task], skip, budget)
    # Strides are least accurate, and gain least, for items that are all fill and drain, or that share a core.
    brief = recording.lengths.max() <= _BRIEF_ITEM or (resident > 1 and length <= 3)
    if steps <= budget.exact_steps * (_BRIEF_ALLOWANCE if brief else 1):
        player = Player(memory, prices, resident, timeline)
    else:
        player = Strider(
            memory, prices, resident, length, closing=budget.strides > 0 and slots < len(launch.items) < 4 * slots
        )
    tallies = dispatch.run(player, scheduled, programs, queues, skip, progress)

    work = weights[launch.items.task]
    ends = _ends(queues, skip, work)
    cycles = max(ends) + max(0.0, memory.drained - max(queue.end for queue in queues))
    reads = _reads(recording, tallies, skip, memory)
    if skip is not None:  # whatever the window suggests, DRAM has to carry the skipped bytes too
        moved = sum(reach[-1] for reach in reads.values()) + recording.counts.written.total()
        cycles = max(cycles, moved / parts * machine.pipe[-1])
    kept = 1 if skip is None else 1 - work[skip.dropped].sum() / work.sum()
    busy, stages = _busy(recording, prices, constants, 1 / (recording.seats[0] * machine.clock))
    outcome = Played(
        seconds=cycles / machine.clock,
        clock=machine.clock,
        reads=reads,
        cores=recording.seats[0],
        busy=busy,
        stages=stages,
        seated=_seated(queues, ends, work, cycles) * recording.seats[0] / chip.cores,
        links={link: time / kept / machine.clock for link, time in links.loads().items()} if links else {},
        positions=links.positions if links else {},
    )
    return outcome, memory


def _operating_point(
    recording: LaunchRecording,
    chip: Chip,
    constants: Constants,
    conditions: Conditions,
    prices: dict[Step, Price],
    weights: Array,
) -> tuple[float, float]:
    """The clock and the DRAM load that the launch settles at, from a bound on its time.

    Both modes use this one estimate, so neither needs a second pass.
    """
    counts, (cores, slots) = recording.counts, recording.seats
    bursts = sum(prices[step].burst * times for section, times in recording.runs.items() for step in section.steps)
    cycles = max(float(weights.max()), float(weights @ recording.repeats) / slots, bursts / cores)
    size: float = counts.written.total()
    for name, read in counts.read.items():
        size += min(read, recording.distinct[name]) * (1 - max(conditions.priors[name])) if chip.caches else read
    streaming = size / (chip.dram.bandwidth * chip.dram.efficiency)
    heat = chip.clock_droop * constants.get(POWER, 1.0) * recording.energy / 1e15
    # The period is 1 + heat / time, and time is at least cycles x period: a quadratic.
    cool, overhead = cycles / chip.clock, conditions.overhead
    base = cool + overhead
    time = max((base + (base**2 + 4 * cool * heat) ** 0.5) / 2, streaming + overhead, 1e-12)
    return chip.clock / (1 + heat / time), streaming / time


def _stride_length(lengths: Array, skip: Skip | None, budget: Budget) -> int:
    total, longest = (
        max(1, int((lengths if skip is None else lengths[~skip.dropped]).sum())),
        max(1, int(lengths.max())),
    )
    return -(-longest // max(1, min(budget.strides_an_item, budget.strides * longest // total)))


def _ends(queues: list[dispatch.Queue], skip: Skip | None, work: Array) -> list[float]:
    """When each queue would have ended with nothing dropped.

    By Little's law: dropped items would have held their seats as long, for their work, as the window's did.
    """
    if skip is None:
        return [queue.end for queue in queues]
    owner = np.empty(len(work), int)
    for number, queue in enumerate(queues):
        owner[queue.items] = number
    measured, dropped = (np.bincount(owner, work * part, len(queues)) for part in (skip.window, skip.dropped))
    held, seats = np.array([(queue.window_time, len(queue.seats)) for queue in queues]).T
    # One seat's window is too few items to go by, and its luck would not have lasted.
    alone = (measured == 0) | ((seats == 1) & (len({queue.seats[0][0] for queue in queues}) < len(queues)))
    pace = np.where(alone, held.sum() / max(measured.sum(), 1e-9), held / np.maximum(measured, 1e-9))
    return list((np.array([queue.end for queue in queues]) + dropped * pace / seats).tolist())


def _seated(queues: list[dispatch.Queue], ends: list[float], work: Array, cycles: float) -> float:
    """The share of the launch for which the mean active core holds work."""
    last = {core: end for end, number in sorted(zip(ends, itertools.count())) for core, _ in queues[number].seats}
    # A queue's cores run dry one by one, if a few items are much longer than the rest.
    evenness = work.sum() / len(last) / max(work.max(), 1e-9)
    return float(min(evenness, sum(last.values()) / len(last) / cycles)) if cycles and work.any() else 1.0


def _reads(recording: LaunchRecording, tallies: list[Tally], skip: Skip | None, memory: Memory) -> Tally:
    """The bytes that reach each level. After the warm-up, a skipped run misses as often as its window did."""
    reads, (warm_up, window, tail) = memory.tally(), tallies
    for name, requested in recording.counts.read.items():
        usual = window[name] if window[name][0] else tail[name] if tail[name][0] else warm_up[name]
        periods = min(skip.periods, requested / (warm_up[name][0] or 1)) if skip else 1
        scale = (requested - periods * warm_up[name][0]) / usual[0] if usual[0] else 0.0
        reached = [periods * early + scale * late for early, late in zip(warm_up[name], usual, strict=True)]
        reads[name] = [requested, *(min(requested, size) for size in reached[1:])]
    return reads


def _busy(
    recording: LaunchRecording, prices: dict[Step, Price], constants: Constants, scale: float
) -> tuple[dict[str, float], dict[str, float]]:
    busy: dict[str, float] = defaultdict(float)
    stages: dict[str, float] = defaultdict(float)
    for section, times in recording.runs.items():
        for step in section.steps:
            cost = prices[step]
            softmax = sum(
                op.amount * n * constants.get(op.name, 0) for op, n in step.work.items() if op.name in _SOFTMAX
            )
            parts = [*cost.units.items(), ("vector", softmax), ("stall", cost.stall - softmax)]
            for kind, cycles in [*parts, ("core", cost.cycles)]:
                busy[kind] += cycles * times * scale
            for stage, cycles in cost.stages.items():
                stages[stage] += cycles * times * scale
    return busy, stages
