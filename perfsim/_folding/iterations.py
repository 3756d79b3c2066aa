"""Skipping iterations: while every seat runs a long loop at a steady pace, all are moved on together."""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from kernels_ref.ir import Array
from perfsim._folding.budget import Budget
from perfsim._folding.sweep import Sweep
from perfsim._folding.windows import apart, backlog, lasting, unseen
from perfsim._model.rules.state import NONE
from perfsim._model.run import Process, Run

# The iterations of the mean seat in the shortest window.
_LAPS = 8
# A sweep has no time in it, so its misses may be this many tolerances from those of the windows.
_SURPRISE = 5


class Look(NamedTuple):
    """The run at one moment. `reads` are [seats, buffers, levels], of each seat's present item."""

    now: float
    seats: Any
    reads: Array
    backlog: float


class Window(NamedTuple):
    """What happened between two looks, to the seats that were running."""

    rates: Array
    """Iterations a cycle."""
    laps: Array
    reads: Array
    cycles: float
    falling_behind: float
    """The growth of the backlog, for each cycle."""


class Leap(NamedTuple):
    """The pace that a leap took for granted, and for how long."""

    rates: Array
    cycles: float
    held: bool
    """Whether the caches missed as often all along it as in the windows before it."""


def skip_iterations(budget: Budget, run: Run) -> Process:
    """Look at three moments, leap if the two windows between them agree, and check each leap by the next window."""
    recording = run.recording
    even = recording.launch.edges is None  # a sweep moves each tile on by a fixed step
    if not even or max(int(tasks.trips.max()) for tasks in recording.launch.groups) < 8 * _LAPS:
        return
    shortest = _LAPS * len(recording.deal.seats) * max(len(own.steps) for own, _ in recording.sections() if own.scope)
    length = shortest
    looks: list[Look] = []
    unchecked: Leap | None = None
    # The longest leap through each set of loops: so far, and on earlier visits. None counts once a leap has not held.
    longest: dict[bytes, float] = {}
    proven, all_held = longest.copy(), True
    while True:
        yield run.after(length)
        look = _look(run)
        if looks and (look.seats["visits"] != looks[-1].seats["visits"]).any():
            looks, length, unchecked, proven = [], shortest, None, longest.copy()
        looks = [*looks[-2:], look]
        running = (look.seats["item"] != NONE) & (look.seats["laps"] > looks[0].seats["laps"])
        windows = [_window(a, b, running) for a, b in pairwise(looks)]
        if unchecked and windows and len(windows[-1].rates) == len(unchecked.rates):
            _doubt(run, unchecked, windows[-1])
            unchecked = None
        if len(windows) < 2 or not _all_in_loops(run, looks, running):
            continue
        loops = np.unique(look.seats["loop"][running]).tobytes()
        if _disagreement(windows[0], windows[1], _compulsory(run)) > budget.tolerance:
            looks, length = [look], 2 * length
        elif unchecked := _leap(run, running, windows[0], windows[1], budget, all_held * proven.get(loops, 0.0)):
            longest[loops], all_held = max(longest.get(loops, 0.0), unchecked.cycles), all_held and unchecked.held
            _doubt(run, unchecked, windows[0])
            looks = [_look(run)]


def _look(run: Run) -> Look:
    seats = np.array(run.machine.seats)
    return Look(run.now, seats, run.tally[seats["item"], 1:].reshape(-1, *run.skipped.reads.shape), backlog(run))


def _window(start: Look, end: Look, running: Array) -> Window:
    laps, time = ((end.seats[name] - start.seats[name])[running] for name in ("laps", "lapped"))
    cycles = max(end.now - start.now, 1e-9)
    reads = (end.reads - start.reads)[running]
    return Window(laps / np.maximum(time, 1e-9), laps, reads, cycles, (end.backlog - start.backlog) / cycles)


def _all_in_loops(run: Run, looks: list[Look], running: Array) -> bool:
    """Whether every seat has either gone round one loop in both windows, or waits for something that is not due."""
    first, middle, last = (look.seats for look in looks)
    looping = (first["loop"] != NONE) & (first["loop"] == last["loop"])
    looping &= (first["lapped"] > first["began"]) & (first["laps"] < middle["laps"]) & (middle["laps"] < last["laps"])
    asleep = np.isinf(np.asarray(run.machine.agenda)["time"][len(running) :])
    return bool(running.any() and np.where(running, looping, asleep & (first["retired"] == last["retired"])).all())


def _shares(window: Window) -> Array:
    """The share of the requested bytes that reaches each level."""
    reached = window.reads.sum(axis=(0, 1))
    return np.asarray(reached / max(reached[0], 1))


def _compulsory(run: Run) -> float:
    """The share of a launch's bytes that are new. A trickle of misses is judged against these, not against itself."""
    counts = run.recording.counts
    return (sum(counts.distinct.values()) + 1) / (counts.read.total() + counts.written.total() + 1)


def _disagreement(first: Window, second: Window, compulsory: float) -> float:
    behind = abs(first.falling_behind + second.falling_behind) / 2
    in_bytes = apart(_shares(first), _shares(second), compulsory).max()
    return float(max(apart(first.rates.sum(), second.rates.sum()), in_bytes, behind))


def _doubt(run: Run, leap: Leap, other: Window) -> None:
    """Each of the windows on either side answers for half of a leap."""
    run.skipped.doubt += float(apart(leap.rates.sum(), other.rates.sum())) * leap.cycles / 2


def _leap(run: Run, running: Array, first: Window, second: Window, budget: Budget, proven: float) -> Leap | None:
    """Move every running seat on by what it does in one and the same time, if that is worth while."""
    m = run.machine
    live: Any = m.seats
    seats = live[running]
    if (rates := _in_step(run, seats, _steady_rates(seats["loop"], first.rates, second.rates))) is None:
        return None
    sweep = Sweep(run, seats)
    # One more window has to fit, to check the leap by.
    left = sweep.laps_left() - 1 - 1.5 * second.laps
    seen, gain = first.cycles + second.cycles, run.recording.steps / max(1, budget.steps)
    if (most := min(float((left / rates).min()), gain * seen)) < seen:
        return None

    # Data further on may have left the caches, or come into them, and that would change the pace. So the leap is
    # made in parts that double, for as long as they miss as often as the windows did. Earlier visits to these
    # loops have made the first parts already, up to `proven` cycles.
    usual, laps, expected = np.median(rates), np.zeros(len(seats), np.int64), _shares(second)[-1]
    reach, surprise, agrees = 0.0, 0.0, True
    while reach < most and agrees:
        reach = min(most, max(seen, 2 * proven, 2 * reach)) if run.chip.caches else most
        cycles = np.floor(reach * usual) / usual
        reads = sweep.advance(more := np.rint(cycles * rates).astype(np.int64) - laps)
        laps += more
        asked, missed = reads.sum(axis=(0, 1))[[0, -1]]
        surprise += missed - asked * expected
        agrees = bool(apart(missed, asked * expected, asked * _compulsory(run) + 1) <= _SURPRISE * budget.tolerance)

    live["began"][live["item"] != NONE] -= cycles
    run.skipped.cycles[np.unique(live["queue"][live["item"] != NONE])] += cycles
    rounding, unpaced = np.abs(laps / rates - cycles).mean(), abs(surprise) * np.asarray(m.levels)["cycles"][-1]
    run.skipped.doubt += float(rounding + unpaced + unseen(budget) * cycles)
    return Leap(second.rates, cycles, agrees)


def _steady_rates(loops: Array, first: Array, second: Array) -> Array:
    """The mean rate of the seats in each loop, and each seat's lasting difference from that."""
    _, group, sizes = np.unique(loops, return_inverse=True, return_counts=True)
    means = [(np.bincount(group, rates) / sizes)[group] for rates in (first, second)]
    return np.asarray((means[0] + means[1]) / 2 + lasting(first - means[0], second - means[1]))


def _in_step(run: Run, seats: Any, rates: Array) -> Array | None:
    """The rates, with one for each team that exchanges messages in its loops, as those seats have to leap together.

    None if they cannot, because one of them is elsewhere, or a sender that never waits goes at another pace.
    """
    teams, code = run.recording.launch.teams, run.recording.assembly.code
    instructions, loops = np.asarray(code.instructions), seats["loop"]
    messages = np.cumsum(instructions["end_messages"] - instructions["receives"])
    talking = np.flatnonzero(messages[instructions["jump"][loops] - 1] > messages[loops])
    if teams is None or not len(talking):
        return rates
    names, group, sizes = np.unique(teams.team[seats["item"][talking]], return_inverse=True, return_counts=True)
    together = rates.copy()
    together[talking] = (np.bincount(group, rates[talking]) / sizes)[group]
    tied = all(send.room for own, _ in run.recording.sections() if own.scope for s in own.steps for send in s.sends)
    whole = (np.bincount(teams.team)[names] == sizes).all()
    return together if whole and (tied or apart(rates, together).max() < 1 / (2 * _LAPS) ** 2) else None
