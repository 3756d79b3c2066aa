"""From a move to the bytes that it names, as `ir.Access` defines them."""

from collections.abc import Sequence

from kernels_ref.ir import BASE, ENTRY, LEFT, TOP
from perfsim._model.rules import cache
from perfsim._model.rules.records import rule
from perfsim._model.rules.state import NONE, Copy, Machine, Move, Region

# Top, bottom, left and right, in positions.
Rectangle = tuple[int, int, int, int]


@rule
def rectangle(m: Machine, move: Move, values: int, frame: int) -> Rectangle:
    """What a move covers at the loop indices in a frame."""
    top, bottom = _span(m, values + move.values + TOP, move.rows, move.row_loop, frame)
    if move.edges:
        top, bottom = uneven(m, values + move.edges, m.frames[frame + move.row_loop])
    left, right = _span(m, values + move.values + LEFT, move.columns, move.column_loop, frame)
    return top, bottom, left, right


@rule
def uneven(m: Machine, at: int, step: int) -> tuple[int, int]:
    """The ends of one step of an uneven loop or span, whose place among the edges is the value `at`."""
    entry = m.code.values[at] + step
    return m.code.edges[entry], m.code.edges[entry + 1]


@rule
def origin(m: Machine, move: Move, values: int, item: int) -> tuple[int, int]:
    """A move's base and table entry for an item."""
    code, count = m.code, m.figures[0].coordinates
    base, entry = code.values[values + move.values + BASE], code.values[values + move.values + ENTRY]
    for n in range(count):
        base += code.coordinates[item * count + n] * code.slopes[move.slopes + n]
        entry += code.coordinates[item * count + n] * code.slopes[move.slopes + count + n]
    return base, entry


@rule
def missing(m: Machine, copy: Copy, move: Move, base: int, entry: int, covered: Rectangle) -> float:
    """Touch a rectangle in one copy of a cache. Returns the share of it that goes on to the next level."""
    top, bottom, left, right = covered
    region, cuts, area = m.caches.regions[move.buffer], m.caches.cuts, (bottom - top) * (right - left)
    if not (area and region.revisited):
        cache.take_in(m.caches, copy, area * region.element_bytes * cache.room_taken(copy, 0))
        return 1.0
    hits, strip = 0.0, _last_up_to(cuts, region.first_cut, region.last_cut, left)
    while cuts[strip] < right:
        for position in range(top, min(bottom, top + move.ways)):
            low, high = position // move.ways, position // move.ways + (bottom - 1 - position) // move.ways + 1
            row = base + position % move.ways * move.way_stride
            hits += _touch(m, copy, move, region, strip, row, entry + low, entry + high)
        strip += 1
    return 1 - hits / area


@rule
def _touch(m: Machine, copy: Copy, move: Move, region: Region, strip: int, row: int, low: int, high: int) -> float:
    """Touch entries `low` to `high` of a strip, through the move's table if it has one. Returns the elements hit."""
    starts, columns = m.code.starts, m.caches.cuts[strip + 1] - m.caches.cuts[strip]
    hits, run = 0.0, _last_up_to(starts, move.first_run, move.end_runs, low)
    while low < high:
        first, stop = low, high
        if run < move.end_runs:
            first = m.code.rows[run] + low - starts[run] if m.code.rows[run] != NONE else NONE
            stop = min(high, starts[run + 1]) if run + 1 < move.end_runs else high
        if first != NONE:
            first += row
            size = columns * region.element_bytes
            hits += cache.touch(m.caches, copy, strip, region.shift, first, first + stop - low, size)
        low, run = stop, run + 1
    return hits * columns


@rule
def _span(m: Machine, at: int, size: int, loop: int, frame: int) -> tuple[int, int]:
    first = m.code.values[at] + (0 if loop == NONE else m.frames[frame + loop] * size)
    return first, max(first, min(first + size, m.code.values[at + 1]))


@rule
def _last_up_to(ordered: Sequence[int], first: int, end: int, value: int) -> int:
    """Binary search: the last place from `first` to `end` that holds no more than `value`."""
    while end - first > 1:
        middle = (first + end) >> 1
        if ordered[middle] <= value:
            first = middle
        else:
            end = middle
    return first
