"""A launch: programs, the work items that run them, and how those are dealt to cores."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernels_ref.ir.affine import for_tasks
from kernels_ref.ir.formats import Array
from kernels_ref.ir.memory import BOTTOM, LEFT, RIGHT, TOP, row_bytes
from kernels_ref.ir.program import Program


@dataclass(frozen=True, eq=False)
class Tasks:
    """The tasks that share a program. Each is a row of parameters, and each array here has a row for each."""

    program: Program
    parameters: Array

    def __len__(self) -> int:
        return len(self.parameters)

    @cached_property
    def trips(self) -> Array:
        """[tasks, loops]"""
        return for_tasks([loop.trips for loop in self.program.loops], self.parameters)

    @cached_property
    def runs(self) -> Array:
        """[tasks, loops]: how often a loop's body runs in all."""
        runs = self.trips.copy()
        for loop, parent in enumerate(self.program.parents):
            if parent and self.program.loops[loop].edges is None:
                runs[:, loop] *= runs[:, parent]
        return runs

    @cached_property
    def places(self) -> Array:
        """[tasks, transfers, 6]: each `Access.values`, before an item's coordinates are added."""
        values = [value for op, _ in self.program.transfers for value in op.access.values]
        return for_tasks(values, self.parameters).reshape(len(self), -1, 6)

    @cached_property
    def moved(self) -> Array:
        """[tasks, transfers]: the bytes that one item asks of global memory."""
        facts = []
        for op, nest in self.program.transfers:
            a = op.access
            loops = (0 if span.loop is None else nest[span.loop] for span in (a.rows, a.columns))
            shape = (a.rows.size, a.columns.size, a.padded, not a.buffer.on_chip)
            facts.append((nest[-1] if nest else 0, *loops, *shape, *a.buffer.encoding))
        scope, down, across, height, width, padded, travels, *encoding = np.array(facts, np.int64).reshape(-1, 11).T

        def covered(first: int, stop: int, most: Array) -> Array:
            return np.where(padded, most, np.clip(self.places[..., stop] - self.places[..., first], 0, most))

        rows = covered(TOP, BOTTOM, self.trips[:, down] * height)
        whole, rest = np.divmod(covered(LEFT, RIGHT, self.trips[:, across] * width), np.maximum(width, 1))
        again = self.runs[:, scope] // np.maximum(self.trips[:, down] * self.trips[:, across], 1)
        return np.asarray(travels * again * rows * (whole * row_bytes(width, *encoding) + row_bytes(rest, *encoding)))


class Teams(NamedTuple):
    """For each item: the team whose members it may send to, and its rank there."""

    team: Array
    rank: Array


@dataclass(frozen=True, eq=False)
class Launch:
    """Work items in dispatch order. An item is a task, and a row of coordinates that moves its accesses."""

    name: str
    groups: Sequence[Tasks]
    task: Array
    """Each item's task. Tasks are numbered through all groups."""
    coordinates: Array
    cores: int
    """The cores that it may use."""
    resident: int = 1
    """The most items on a core at once."""
    core: Array | None = None
    """Each item's core, if they do not queue for free ones."""
    cluster: int = 1
    """Queued items start this many at a time, each on its own core."""
    teams: Teams | None = None
    overlap: bool = False
    """Matrix and vector work overlap."""
    strands: float = math.inf
    """How far an item keeps its core's units busy by itself: at 1, one unit at a time, and at 0.5, half of one."""
    chained: bool = False
    """It starts straight after the launch before, at no cost of its own."""
    columns: int | None = None
    """The width of the grid that cores fill, on a chip with a NoC."""
    generation: str = ""
    """The name under which a profile keeps the prices of its marks."""
    edges: Array | None = None
    """For uneven loops and spans. Step i of one that is listed from n on runs from entry n + i to the next."""
    label: Callable[[int], str] = "item {}".format
    """How messages and timelines name an item."""

    def __len__(self) -> int:
        return len(self.task)

    @cached_property
    def repeats(self) -> Array:
        """The items of each task."""
        return np.bincount(self.task, minlength=sum(map(len, self.groups)))

    @cached_property
    def talks(self) -> Array:
        """Whether each item sends or receives."""
        each = np.repeat([tasks.program.talks for tasks in self.groups], [len(tasks) for tasks in self.groups])
        return np.asarray(each[self.task])

    def each_group(self) -> Iterator[tuple[Tasks, slice]]:
        """Each group, with the numbers of its tasks."""
        first = 0
        for tasks in self.groups:
            yield tasks, slice(first, first := first + len(tasks))
