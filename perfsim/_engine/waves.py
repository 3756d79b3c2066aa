"""Skipping waves that repeat: warm up, measure a window, drop the repeats, and play the real tail."""

import math
from typing import NamedTuple

import numpy as np

from kernels_ref._formats import Array
from kernels_ref._language.work import Items
from perfsim._engine.program import Program

_PERIODS_TRIED = 48
# The first waves run in lockstep. Short items take more of them to drift into their steady state.
_SHORT_ITEM = 16
_TAIL_WAVES = 2


class Skip(NamedTuple):
    """Which items stand for the dropped ones, and which are dropped."""

    window: Array
    dropped: Array
    later: Array
    """All items after the warm-up."""


def find_skip(items: Items, programs: list[Program], slots: int, domains: int, cached: bool) -> Skip | None:
    """The items worth dropping, if there are any."""
    if len(items) < 8 * slots or any(program.talks for program in programs):
        return None
    lengths = np.array([program.length for program in programs])[items.task]
    waves = 2 if lengths.mean() >= _SHORT_ITEM else 4 if lengths.mean() >= 4 else 8
    index = np.arange(len(items))
    if items.core is not None and (items.core[slots:] != items.core[:-slots]).any():
        return None if cached else _in_lists(items.core, waves)

    sharing = math.lcm(*{t.place.share for p in programs for run in p.runs for b in run.steps for t in b.loads})
    period, periodic = _period(items.task * sharing + items.head % sharing)
    if not periodic:
        return None
    period = math.lcm(period, domains)
    warm = -(-waves * slots // period) * period
    # Equal items end in whole waves, so those are what may go. Unequal ones go in whole periods.
    even = items.core is not None or np.ptp(lengths[:periodic]) == 0
    unit = math.lcm(slots, domains, 1 if np.ptp(lengths[:periodic]) == 0 else period) if even else period
    dropped = (min(periodic, len(items) - _TAIL_WAVES * slots) - 2 * warm) // unit * unit
    if dropped < len(items) // 5:
        return None
    return Skip((index >= warm) & (index < 2 * warm), (index >= 2 * warm) & (index < 2 * warm + dropped), index >= warm)


def _period(codes: Array) -> tuple[int, int]:
    """The shortest period with the longest reach, and how many leading codes keep to it."""
    starts = np.flatnonzero(codes[1 : len(codes) // 3] == codes[0]) + 1
    candidates = starts[:_PERIODS_TRIED].tolist()
    if len(starts) > _PERIODS_TRIED:  # a long run of one code hides the real period behind it
        candidates += starts[1:][np.diff(starts) > 1][:_PERIODS_TRIED].tolist()
    best = len(codes), 0
    for period in candidates:
        differs = codes[period:] != codes[:-period]
        reach = period + (int(differs.argmax()) if differs.any() else len(differs))
        if reach > best[1] and reach >= 3 * period:
            best = period, reach
        if reach == len(codes):
            break
    return best


def _in_lists(cores: Array, waves: int) -> Skip | None:
    """With no cache to keep in step, drop the same stretch from the middle of each core's list."""
    order = np.argsort(cores, kind="stable")
    counts = np.bincount(cores)
    place = np.empty(len(cores), int)
    place[order] = np.arange(len(cores)) - np.repeat(np.cumsum(counts) - counts, counts)
    stop = (counts[counts > 0].min() - _TAIL_WAVES) // 2 * 2  # even, for lists that pair long items with short
    if stop < 4 * waves:
        return None
    return Skip((place >= waves) & (place < 3 * waves), (place >= 3 * waves) & (place < stop), place >= waves)
