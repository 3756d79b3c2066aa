"""What some windows of finished items say about items that have not run."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from kernels_ref.ir import Array
from perfsim._folding.makeup import Makeup, Stretch
from perfsim._folding.windows import apart, lasting, margin
from perfsim._model.run import Run


def measured(run: Run, makeup: Makeup, stretch: Stretch) -> tuple[Array, Array]:
    """Each item's time on its seat, and its reads by buffer and level."""
    rows = run.tally[makeup.order[slice(*stretch)]]
    return rows[:, 0], rows[:, 1:].reshape(-1, *run.skipped.reads.shape)


class Evidence:
    """By Little's law, items would hold their seats as long, for their work, as those in the windows did."""

    def __init__(self, run: Run, makeup: Makeup, windows: list[Stretch]) -> None:
        self._run, self._makeup, self.windows = run, makeup, windows
        self.seen = Stretch(windows[0].start, windows[-1].stop)
        self._seats = np.bincount(run.recording.deal.seats["queue"])
        self._reached = [measured(run, makeup, window)[1].sum(axis=0) for window in windows]
        paces, strays = [], []
        for window in windows:
            work, held = self._by_queue(window), self._by_queue(window, measured(run, makeup, window)[0])
            paces.append(held.sum() / max(work.sum(), 1e-9))
            strays.append(np.where(work > 0, held / np.maximum(work, 1e-9) - paces[-1], 0))
        self.pace, self.pace_margin = float(np.mean(paces)), float(margin(np.array(paces)))
        """Cycles on a seat for a cycle of work, and the share by which that may be off."""
        halves = (np.mean(half, axis=0) for half in np.array_split(strays, 2))
        self.queue_paces: Array = (self.pace + lasting(*halves)) / self._seats

    def cycles(self, stretch: Stretch) -> Array:
        """What each queue would spend on a stretch."""
        return np.asarray(self.queue_paces * self._by_queue(stretch))

    def imbalance(self, stretch: Stretch) -> float:
        """The share by which that may be off, as a queue that ends early leaves the others more of the shared pipes."""
        run, cycles = self._run, self.cycles(stretch)
        pipes: Any = run.machine.pipes
        shared = pipes["busy"][: np.asarray(run.machine.cores)["reading"][0]].max() / run.now
        return float(
            apart(cycles.max(), np.average(cycles, weights=self._seats * (cycles > 0) + 1e-300)) * min(1, shared) ** 2
        )

    def passed_on(self, stretch: Stretch) -> tuple[dict[int, float], float]:
        """By buffer, what later items will load in place of a dropped stretch; and how much of that is in doubt.

        They might have missed on it anyway. The windows tell how likely that is, but only as far as they are long.
        Past a whole cache of new data it is certain, so nothing is passed on.
        """
        makeup, start = self._makeup, stretch.stop
        far = min(len(makeup), max(start + self.seen.size, makeup.distinct.reaches(start, makeup.capacity)))
        near = min(far, start + self.seen.size)
        later = makeup.passed_on(stretch, np.asarray(self._run.machine.skipped) > 0)
        found = {buffer: max(0.0, float(own(start, far))) for buffer, own in later.items()}
        unseen = sum(max(0.0, float(own(near, far))) for own in later.values())
        return found, sum(found.values()) * min(1, self.refetched) + unseen

    def reads(self, stretch: Stretch, passed_on: Mapping[int, float]) -> Array:
        """[buffers, levels]: a stretch's reads, less the first loads that it has `passed_on` to later items."""
        return self._reads(self.seen, np.sum(self._reached, axis=0), stretch, self._makeup.asked(stretch), passed_on)

    def reads_margin(self, stretch: Stretch) -> Array:
        """For each level, the share by which they may be off."""
        asked, each = self._makeup.asked(stretch), zip(self.windows, self._reached, strict=True)
        return margin(np.array([self._reads(*window, stretch, asked, {}).sum(axis=0) for window in each]))

    @cached_property
    def refetched(self) -> float:
        """The bytes that the windows fetched from DRAM again, for each that they were the first to load."""
        reused = self._makeup.first_loads
        first = sum(float(own(*self.seen)) for own in reused.values())
        return float(max(0.0, np.sum(self._reached, axis=0)[list(reused), -1].sum() - first) / max(first, 1))

    def _reads(
        self, window: Stretch, reached: Array, stretch: Stretch, asked: Array, passed_on: Mapping[int, float]
    ) -> Array:
        """New bytes and reused ones each miss as often as they did in a window."""
        reads = asked[:, None] * np.where(reached[:, :1] > 0, reached / np.maximum(reached[:, :1], 1), 1)
        for buffer, own in self._makeup.first_loads.items():
            first, later = float(own(*window)), float(own(*stretch)) - passed_on.get(buffer, 0.0)
            found = np.minimum(reached[buffer], first)
            new_misses = found / first if first and self._run.preceded else np.ones_like(found)
            reused_misses = (reached[buffer] - found) / max(reached[buffer, 0] - first, 1)
            reads[buffer] = new_misses * later + reused_misses * (asked[buffer] - later)
        return reads

    def _by_queue(self, stretch: Stretch, amounts: Array | None = None) -> Array:
        """Something that each item has, by default its work, added up for each queue."""
        makeup, deal, places = self._makeup, self._run.recording.deal, slice(*stretch)
        amounts = self._run.point.cycles[makeup.task[places]] if amounts is None else amounts
        return np.bincount(deal.owner[makeup.order[places]], amounts, len(deal.queues))
