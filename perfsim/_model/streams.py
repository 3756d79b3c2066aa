"""Finding the buffers that only stream through the caches, so that nothing need be kept on where their bytes lie."""

from collections.abc import Sequence

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import BASE, BOTTOM, ENTRY, TOP, Array


def touched_once(launches: Sequence[ir.Launch], memory: str) -> bool:
    """Whether it is certain that no row of a buffer is loaded or stored twice."""
    spans = []
    for launch in launches:
        for tasks, numbers in launch.each_group():
            for number, (op, nest) in enumerate(tasks.program.transfers):
                if op.access.buffer.memory != memory:
                    continue
                if launch.edges is not None or not _goes_straight_on(op.access, len(nest)):
                    return False
                spans.append(_rows(launch, tasks, numbers, number))
    low, high = np.concatenate(spans, axis=1)
    order = np.argsort(low, kind="stable")
    return bool((high[order[:-1]] <= low[order[1:]]).all())


def _goes_straight_on(access: ir.Access, loops: int) -> bool:
    """Whether its rows lie together, and each of the loops around it moves it to new ones."""
    return access.table is None and access.ways == 1 and set(range(loops)) <= {access.rows.loop, access.columns.loop}


def _rows(launch: ir.Launch, tasks: ir.Tasks, numbers: slice, number: int) -> Array:
    """The first row and the one past the last, for each item that has any in one of a program's transfers."""
    (op, nest), values = tasks.program.transfers[number], tasks.places[:, number]
    access = op.access
    trips = 1 if access.rows.loop is None else tasks.trips[:, nest[access.rows.loop]]
    height = np.minimum(values[:, BOTTOM] - values[:, TOP], trips * access.rows.size)
    items = np.flatnonzero((launch.task >= numbers.start) & (launch.task < numbers.stop))
    task, slopes = (
        launch.task[items] - numbers.start,
        ir.slopes([access.base, access.entry], launch.coordinates.shape[1]),
    )
    low = values[:, [TOP, BASE, ENTRY]].sum(axis=1)[task] + launch.coordinates[items] @ slopes.sum(axis=1)
    return np.array([low, low + height[task]])[:, height[task] > 0]
