"""Skipping waves that repeat: warm up, measure a window, drop the repeats, and play the real tail."""

import math
from typing import NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.work import Items
from kernels_ref.ir.formats import Array
from perfsim._engine.recording import LaunchRecording

_PERIODS_TRIED = 48
# The first waves run in lockstep. Short items take more of them to drift into their steady state.
_LONG_ITEM, _SHORT_ITEM = 16, 4
_TAIL_WAVES = 2


class Skip(NamedTuple):
    """Which items stand for the dropped ones, and which are dropped."""

    window: Array
    dropped: Array
    later: Array
    """All items after the warm-up."""
    periods: float = 1
    """How many stretches of the launch miss as the warm-up does."""


def find_skip(items: Items, recording: LaunchRecording, slots: int, chip: Chip, rough: bool) -> Skip | None:
    """The items worth dropping, if there are any. A `rough` run does not wait for whole periods."""
    if len(items) < 3 * slots or recording.talks:
        return None
    lengths, domains, sharing = recording.lengths[items.task], chip.dispatch_domains, recording.sharing
    waves = 1 if rough or lengths.mean() >= _LONG_ITEM else 2 if lengths.mean() >= _SHORT_ITEM else 4
    if items.core is not None and (items.core[slots:] != items.core[:-slots]).any():
        return None if chip.caches and not rough else _in_lists(items.core, 2 * waves)

    period, periodic = find_period(items, sharing)
    if rough and (period > 2 * slots or periodic < len(items) // 2):
        if lengths.max() > 1.15 * lengths.min() or items.core is not None:
            return _thinned(len(items), slots, slots if items.core is not None else math.lcm(domains, sharing), waves)
        period, periodic = 1, len(items)
    if not periodic:
        return None
    period = math.lcm(period, domains)
    # Equal items end in whole waves, so those are what may go. Unequal ones go in whole periods.
    equal = lengths[:periodic].max() <= (1.15 if rough else 1) * lengths[:periodic].min()
    unit = math.lcm(1 if equal else period, domains, slots if equal or items.core is not None else 1)
    warm = waves * slots if equal else -(-waves * slots // period) * period
    # A period of many waves brings its data in at its start, and the waves after that are alike.
    long = equal and period >= 2 * warm + 2 * slots
    end = warm + (warm + slots if long else -(-waves * slots // period) * period)
    dropped = (min(periodic, len(items) - (1 if equal or rough else _TAIL_WAVES) * slots) - end) // unit * unit
    if dropped < len(items) // 5:
        return None
    index = np.arange(len(items))
    window, gone = (index >= warm) & (index < end), (index >= end) & (index < end + dropped)
    return Skip(window, gone, index >= warm, -(-periodic // period) if long else 1)


def find_period(items: Items, sharing: int) -> tuple[int, int]:
    """The shortest period with the longest reach, and how many leading items keep to it."""
    codes = items.task * sharing + items.head % sharing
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


def _thinned(count: int, slots: int, unit: int, waves: int) -> Skip | None:
    """Keep the first and last waves, and evenly spread runs of the items between."""
    run = -(-slots // (4 * unit)) * unit
    first, runs = -(-slots // unit) * unit, (count - 2 * slots) // run - 1
    if (every := runs * run // (2 * waves * slots) | 1) < 3:  # odd, so as not to keep step with powers of two
        return None
    number = (np.arange(count) - first) // run
    between = (number >= 0) & (number < runs)
    window = between & (number % every == every // 2)
    return Skip(window, between & ~window, number >= 0)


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
