"""What stretches of a launch's items are made of. A window can stand only for a stretch of the same make-up."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import Array
from perfsim._folding.reuse import first_loads, spreads
from perfsim._folding.windows import apart
from perfsim._model.replacement import Replacement
from perfsim._model.run import Run

# Where one stretch, or each of many, starts and stops.
Stretches = tuple[Array | int, Array | int]


class Stretch(NamedTuple):
    """The items from one place up to another."""

    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Sums:
    """Something that each item has, added up over any stretch of places."""

    def __init__(self, amounts: Array) -> None:
        self.before = np.zeros(len(amounts) + 1)
        np.cumsum(amounts, out=self.before[1:])

    def __call__(self, start: Array | int, stop: Array | int) -> Array:
        return np.asarray(self.before[stop] - self.before[start])

    def reaches(self, start: int, amount: float) -> int:
        """The first place by which a stretch from `start` has this amount."""
        return int(np.searchsorted(self.before, self.before[start] + amount))


class Makeup:
    """A launch's items in about the order that they start. A place is a position in that order."""

    def __init__(self, run: Run, order: Array) -> None:
        recording = self._recording = run.recording
        launch = recording.launch
        self.order, self.task = order, launch.task[order]
        self.loaded = np.zeros((len(launch.repeats), len(recording.buffers)))
        """[tasks, buffers]"""
        self._moved = np.zeros(len(launch.repeats))
        for tasks, numbers in launch.each_group():
            self._moved[numbers] = tasks.moved.sum(axis=1)
            for (op, _), sizes in zip(tasks.program.transfers, tasks.moved.T, strict=True):
                if isinstance(op, ir.Load) and not op.access.buffer.on_chip:
                    self.loaded[numbers, recording.buffers[op.access.buffer.name]] += sizes

        self.first_loads: dict[int, Sums] = {}
        """For each buffer that a cache may see twice."""
        for name, first in first_loads(launch, order).items() if run.chip.caches else ():
            if first.sum() < recording.counts.read[name] - 0.5:
                self.first_loads[recording.buffers[name]] = Sums(first)
        self.work, self.steps = Sums(run.point.cycles[self.task]), Sums(recording.task_steps[self.task])
        self._unlooped, self.moved = Sums(run.point.unlooped[self.task]), Sums(self._moved[self.task])
        self.capacity = max((Replacement.of(own).memory * own.domains for own in run.chip.caches.values()), default=0.0)
        # An item's reuse lies about its own length apart, and beyond a cache's size all lengths are alike.
        # Rows that are picked come up again the more rarely, the more there are to pick from.
        length = self.loaded[:, list(self.first_loads)].sum(axis=1)[self.task]
        self._long = Sums(length * np.maximum(np.minimum(length, self.capacity), spreads(launch, order)))

    def __len__(self) -> int:
        return len(self.order)

    @cached_property
    def place(self) -> Array:
        """Of each item."""
        place = np.empty_like(self.order)
        place[self.order] = np.arange(len(place))
        return place

    @cached_property
    def distinct(self) -> Sums:
        """The bytes that each item is the first to touch."""
        once = self._moved - self.loaded[:, list(self.first_loads)].sum(axis=1)
        return Sums(once[self.task] + np.diff(self._new.before))

    @cached_property
    def _new(self) -> Sums:
        """Of those, the ones that may be loaded again."""
        return Sums(sum((np.diff(own.before) for own in self.first_loads.values()), np.zeros(len(self))))

    @cached_property
    def clean(self) -> Array:
        """The places that lie between teams and clusters, not within one."""
        launch, inside = self._recording.launch, np.zeros(len(self) + 1, np.int64)
        if launch.teams is not None:
            last = np.zeros(launch.teams.team.max() + 1, np.int64)
            np.maximum.at(last, launch.teams.team, self.place * launch.talks)
            inside[1:] = np.maximum.accumulate((last[launch.teams.team] * launch.talks)[self.order])
        places = np.arange(len(self) + 1)
        return np.asarray(((inside < places) | (places == 0)) & (places % launch.cluster == 0))

    def asked(self, stretch: Stretch) -> Array:
        """The bytes of each buffer that a stretch loads."""
        return np.asarray(np.bincount(self.task[slice(*stretch)], minlength=len(self.loaded)) @ self.loaded)

    def passed_on(self, stretch: Stretch, gone: Array) -> dict[int, Sums]:
        """By buffer: the bytes that later items become the first to load, if a stretch goes after those `gone`."""
        kept, names, found = ~gone[self.order], list(self._recording.buffers), {}
        kept[slice(*stretch)] = False
        loads = first_loads(self._recording.launch, self.order[kept]) if self.first_loads else {}
        for buffer, own in self.first_loads.items():
            first = np.zeros(len(self))
            first[kept] = loads[names[buffer]]
            found[buffer] = Sums(first - np.diff(own.before))
        return found

    def unlike(self, a: Stretches, b: Stretches, missed: float) -> Array:
        """The largest share by which two stretches differ: in what their time goes on, in how far apart their reuse
        lies, or in new data. That last is taken against `missed`, the share of the bytes seen to reach DRAM.
        """
        unlooped = np.abs(np.subtract(*_ratios(self._unlooped, self.work, a, b)))
        in_time = unlooped + apart(*_ratios(self.moved, self.work, a, b))
        x, y = _ratios(self._new, self.moved, a, b)
        new = np.abs(x - y) / np.maximum(np.maximum(x, y), missed + 1e-300)
        return np.asarray(np.maximum(in_time, np.maximum(new, apart(*_ratios(self._long, self.moved, a, b)))))


def _ratios(part: Sums, whole: Sums, a: Stretches, b: Stretches) -> tuple[Array, Array]:
    return part(*a) / np.maximum(whole(*a), 1e-9), part(*b) / np.maximum(whole(*b), 1e-9)
