"""Which of its bytes each item is the first to load, from addresses alone."""

from collections.abc import Iterator

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import BASE, BOTTOM, ENTRY, LEFT, TOP, Array


def first_loads(launch: ir.Launch, buffer: str, items: Array) -> Array:
    """For each of some items, in their order: the bytes of a buffer that it loads, and none before it has.

    Loads that count their rows from the same place are taken to fill in all that lies between them.
    """
    found = [piece for group in launch.each_group() for piece in _pieces(launch, *group, buffer, items)]
    if not found:
        return np.zeros(len(items))
    place, origin, left, low, high, each = (np.concatenate(column) for column in zip(*found, strict=True))
    order = np.lexsort((place, origin * (left.max() + 1) + left))
    origin, left, low, high = origin[order], left[order], low[order], high[order]
    new = np.append(True, (np.diff(origin) != 0) | (np.diff(left) != 0))
    lift = np.cumsum(new) * (high.max() + 1)
    hull = np.maximum.accumulate(lift + high) + np.maximum.accumulate(lift - low) - 2 * lift
    growth = np.where(new, hull, np.diff(hull, prepend=0))
    return np.bincount(place[order], np.minimum(growth, high - low) * each[order], len(items))


def _pieces(
    launch: ir.Launch, tasks: ir.Tasks, numbers: slice, buffer: str, items: Array
) -> Iterator[tuple[Array, ...]]:
    """For each load of each item: its place in the order, where it counts from, its columns, rows and bytes a row."""
    task = launch.task[items] - numbers.start
    place = np.flatnonzero((task >= 0) & (task < len(tasks)))
    task, coordinates = task[place], launch.coordinates[items[place]]
    for number, (op, _) in enumerate(tasks.program.transfers):
        access = op.access
        if not isinstance(op, ir.Load) or access.buffer.name != buffer:
            continue
        values = tasks.places[:, number][task]
        origins = coordinates @ ir.slopes([access.base, access.entry], coordinates.shape[1])
        base, entry = (values[:, [BASE, ENTRY]] + origins).T
        low, high = values[:, TOP], values[:, BOTTOM]
        high = np.maximum(low, high if access.rows.loop is not None else np.minimum(high, low + access.rows.size))
        each = tasks.moved[task, number] / np.maximum(high - low, 1)
        each = np.minimum(each, ir.row_bytes(access.buffer.width, *access.buffer.encoding))
        pieces = [(base, low, high)]
        if table := access.table:  # its first run may be one that others share
            run = table.run(entry + low // access.ways)
            following = np.minimum(run + 1, len(table.starts) - 1)
            edge = np.clip((table.starts[following] - entry) * access.ways, low, high)
            origin = [base + table.rows[own] - table.starts[own] + entry for own in (run, following)]
            pieces = [(origin[0], low, edge), (origin[1], edge, high)]
        for origin_row, first, stop in pieces:
            kept = stop > first
            yield tuple(column[kept] for column in (place, origin_row, values[:, LEFT], first, stop, each))
