"""Which of its bytes each item is the first to load, from addresses alone."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import BASE, BOTTOM, ENTRY, LEFT, TOP, Array


class _Group(NamedTuple):
    """The items that run one program: their places in the order, their tasks and their coordinates."""

    tasks: ir.Tasks
    place: Array
    task: Array
    coordinates: Array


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
    loads, found = defaultdict(list), {}
    for group, number, access in _loads(launch, items):
        loads[access.buffer.name].append((group, number))
    for buffer, own in loads.items():  # one at a time, as a large launch's pieces take much memory
        pieces, *more = (part for load in own for part in _pieces(*load))
        if more:
            pieces = _Pieces(*map(np.concatenate, zip(pieces, *more, strict=True)))
        found[buffer] = np.bincount(pieces.place, _new_rows(pieces) * pieces.each, len(items))
    return found


def spreads(launch: ir.Launch, items: Array) -> Array:
    """For each of some items: the most bytes among which one of its loads picks rows, or 0 if none does."""
    found = np.zeros(len(items))
    for group, number, access in _loads(launch, items):
        for own in _pieces(group, number) if access.table and access.table.lists else ():
            pitch = ir.row_bytes(access.buffer.width, *access.buffer.encoding)
            found[own.place] = np.maximum(found[own.place], (own.high - own.low) * pitch)
    return found


def _loads(launch: ir.Launch, items: Array) -> Iterator[tuple[_Group, int, ir.Access]]:
    tasks_of = launch.task[items]
    for tasks, numbers in launch.each_group():
        place = np.flatnonzero((tasks_of >= numbers.start) & (tasks_of < numbers.stop))
        group = _Group(tasks, place, tasks_of[place] - numbers.start, launch.coordinates.take(items[place], axis=0))
        for number, (op, _) in enumerate(tasks.program.transfers):
            if isinstance(op, ir.Load) and not op.access.buffer.on_chip:
                yield group, number, op.access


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


def _pieces(group: _Group, number: int) -> Iterator[_Pieces]:
    """What a group's items take in one of its program's loads."""
    tasks, place, task, coordinates = group
    access, values = tasks.program.transfers[number][0].access, tasks.places[:, number]
    low, high = values[:, TOP], values[:, BOTTOM]
    high = np.maximum(low, high if access.rows.loop is not None else np.minimum(high, low + access.rows.size))
    each = tasks.moved[:, number] / np.maximum(high - low, 1)
    each = np.minimum(each, ir.row_bytes(access.buffer.width, *access.buffer.encoding))
    slopes = ir.slopes([access.base, access.entry], coordinates.shape[1])
    base = values[:, BASE][task] + coordinates @ slopes[:, 0]
    found = [whole := _Pieces(place, base, values[:, LEFT][task], low[task], high[task], each[task])]
    table, entry = access.table, values[:, ENTRY][task] + coordinates @ slopes[:, 1]
    if table and table.lists:  # its rows are taken to be spread evenly over all that they lie among
        lowest, highest = (ends.take((entry + whole.low) // table.lists, mode="clip") for ends in table.hulls)
        thinned = whole.each * (whole.high - whole.low) / np.maximum(highest - lowest, 1)
        found = [whole._replace(low=lowest, high=highest * (thinned > 0), each=thinned)]
    elif table:  # its first run may be one that others share
        run = table.run(entry + whole.low // access.ways)
        following = np.minimum(run + 1, len(table.starts) - 1)
        edge = np.clip((table.starts[following] - entry) * access.ways, whole.low, whole.high)
        first, rest = (base + table.rows[own] - table.starts[own] + entry for own in (run, following))
        found = [whole._replace(origin=first, high=edge), whole._replace(origin=rest, low=edge)]
    for pieces in found:
        kept = pieces.high > pieces.low
        yield pieces if kept.all() else _Pieces(*(column[kept] for column in pieces))
