"""Which of its bytes each item is the first to load, from addresses alone."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import BASE, BOTTOM, ENTRY, LEFT, TOP, Array


class _Pieces(NamedTuple):
    """Rows `low` to `high`, counted from `origin`, that the items at some places load, at `each` bytes a row."""

    place: Array
    origin: Array
    left: Array
    low: Array
    high: Array
    each: Array


def first_loads(launch: ir.Launch, items: Array) -> dict[str, Array]:
    """By buffer, for each of some items in their order: the bytes that it loads, and none before it has.

    Loads that count their rows from the same place are taken to fill in all that lies between them.
    """
    found = defaultdict(list)
    for group in launch.each_group():
        for buffer, pieces in _pieces(launch, *group, items):
            found[buffer].append(pieces)
    joined = {buffer: _Pieces(*map(np.concatenate, zip(*own, strict=True))) for buffer, own in found.items()}
    return {buffer: np.bincount(own.place, _new_rows(own) * own.each, len(items)) for buffer, own in joined.items()}


def _new_rows(pieces: _Pieces) -> Array:
    """How far each piece widens what those before it, with the same origin and columns, have covered."""
    rows = pieces.high - pieces.low
    source = pieces.origin * (pieces.left.max(initial=0) + 1) + pieces.left
    if (np.diff(source) > 0).all():  # no two meet
        return np.asarray(rows)
    order = np.lexsort((pieces.place, source))
    low, high, new = pieces.low[order], pieces.high[order], np.append(True, np.diff(source[order]) != 0)
    lift = np.cumsum(new) * (high.max() + 1)
    hull = np.maximum.accumulate(lift + high) + np.maximum.accumulate(lift - low) - 2 * lift
    rows[order] = np.minimum(np.where(new, hull, np.diff(hull, prepend=0)), high - low)
    return np.asarray(rows)


def _pieces(launch: ir.Launch, tasks: ir.Tasks, numbers: slice, items: Array) -> Iterator[tuple[str, _Pieces]]:
    """For each load from DRAM that some tasks make: its buffer, and what their items take of it."""
    task = launch.task[items] - numbers.start
    place = np.flatnonzero((task >= 0) & (task < len(tasks)))
    task, coordinates = task[place], launch.coordinates.take(items[place], axis=0)
    for number, (op, _) in enumerate(tasks.program.transfers):
        access, values = op.access, tasks.places[:, number]
        if not isinstance(op, ir.Load) or access.buffer.on_chip:
            continue
        low, high = values[:, TOP], values[:, BOTTOM]
        high = np.maximum(low, high if access.rows.loop is not None else np.minimum(high, low + access.rows.size))
        each = tasks.moved[:, number] / np.maximum(high - low, 1)
        each = np.minimum(each, ir.row_bytes(access.buffer.width, *access.buffer.encoding))
        slopes = ir.slopes([access.base, access.entry], coordinates.shape[1])
        base = values[:, BASE][task] + coordinates @ slopes[:, 0]
        found = [whole := _Pieces(place, base, values[:, LEFT][task], low[task], high[task], each[task])]
        if table := access.table:  # its first run may be one that others share
            entry = values[:, ENTRY][task] + coordinates @ slopes[:, 1]
            run = table.run(entry + whole.low // access.ways)
            following = np.minimum(run + 1, len(table.starts) - 1)
            edge = np.clip((table.starts[following] - entry) * access.ways, whole.low, whole.high)
            first, rest = (base + table.rows[own] - table.starts[own] + entry for own in (run, following))
            found = [whole._replace(origin=first, high=edge), whole._replace(origin=rest, low=edge)]
        for pieces in found:
            kept = pieces.high > pieces.low
            yield access.buffer.name, pieces if kept.all() else _Pieces(*(column[kept] for column in pieces))
