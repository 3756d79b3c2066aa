"""Skipping work items: once windows of them agree, whole waves of the same make-up are dropped from the queues."""

from typing import Any, NamedTuple

import numpy as np

from kernels_ref.ir import Array
from perfsim._folding.budget import Budget
from perfsim._folding.makeup import Makeup
from perfsim._folding.reuse import first_loads
from perfsim._folding.windows import apart, backlog, lasting, margin, unseen
from perfsim._model.rules.state import NONE
from perfsim._model.run import Process, Run

# The warm-up, each window and the tail have at least this many waves. The first three also take a share of the budget.
_WAVES, _SHARE = 2, 1 / 6
_MOST_WINDOWS = 16
# How much is evicted too early depends on how waves and data happen to line up, so two windows may agree by chance.
_WINDOWS_IF_EVICTING = 5


class Stretch(NamedTuple):
    """The items from one place up to another."""

    start: int
    stop: int


def skip_items(budget: Budget, run: Run) -> Process:
    """Look now and then at the items that have finished, and drop what they can stand for."""
    if len(run.recording.launch) < 5 * _WAVES * len(run.recording.deal.seats):
        return
    watch = _Watch(run, budget)
    while True:
        steps, cycles, waiting = run.steps, run.now, backlog(run)
        yield run.after(int(max(budget.steps * _SHARE / 2, steps / 16)))
        if backlog(run) - waiting <= 10 * budget.tolerance * (run.now - cycles):
            watch.look()


class _Watch:
    def __init__(self, run: Run, budget: Budget) -> None:
        self._run, self._budget, self._makeup = run, budget, Makeup(run)
        self._wave = len(run.recording.deal.seats)
        makeup, least = self._makeup, _WAVES * self._wave
        # What an earlier launch left has to be gone before a window, and what a later one finds has to be real.
        self._settled = max(self._long_enough(0), makeup.distinct.reaches(0, makeup.capacity) if run.preceded else 0)
        self._tail = len(makeup) - least
        if run.followed:
            self._tail = min(self._tail, makeup.distinct.reaches(len(makeup), -makeup.capacity) - 1)

    def look(self) -> None:
        finished, started = self._progress()
        clean = np.flatnonzero(self._makeup.clean[started : max(0, self._tail)])
        if not len(clean) or self._settled >= finished:
            return
        since = Stretch(self._settled, finished)
        missed = float(self._measured(since)[1][..., -1].sum() / max(1, self._makeup.moved(*since)))
        if len(windows := self._windows(since, missed)) < 2:
            return
        seen = Stretch(windows[0].start, finished)
        if (dropped := self._droppable(seen, started + int(clean[0]), missed)) is None:
            return
        cycles, doubt = self._time(windows, dropped)
        asked, tolerance = self._asked(dropped), self._budget.tolerance
        unsure = margin(np.array([self._reads(window, dropped, asked, {}).sum(axis=0) for window in windows]))
        remissed = self._remissed(seen)
        if max(doubt, unsure.max()) > tolerance or (remissed > tolerance and len(windows) < _WINDOWS_IF_EVICTING):
            return
        # What dropped items would have been first to load, and later ones load too, is paid for by those. They
        # might have missed on it anyway.
        passed_on = self._passed_on(dropped)
        reads = self._reads(seen, dropped, asked, passed_on)
        if (overpaid := sum(passed_on.values()) * min(1, remissed)) <= tolerance * (fetched := reads[:, -1].sum()):
            unlike = float(self._makeup.unlike(seen, dropped, missed))
            self._run.skipped.reads += reads
            self._run.skipped.byte_doubt += (unsure[-1] + unlike) * fetched + overpaid
            self._drop(seen, dropped, cycles, doubt + unlike)

    def _long_enough(self, start: int) -> int:
        return max(start + _WAVES * self._wave, self._makeup.steps.reaches(start, _SHARE * self._budget.steps))

    def _progress(self) -> tuple[int, int]:
        """The place before which all items have finished, and that from which none has started."""
        m, place, deal = self._run.machine, self._makeup.place, self._run.recording.deal
        queues, running = np.asarray(m.queues), np.asarray(m.seats)["item"]
        coming = deal.queued[queues["next"][queues["next"] < queues["end"]]]
        unfinished = place[np.append(running[running != NONE], coming)]
        return int(unfinished.min(initial=len(place))), int(place[deal.queued[queues["next"] - 1]].max()) + 1

    def _windows(self, since: Stretch, missed: float) -> list[Stretch]:
        """The last stretches of one length, which is the shortest of those that are most like the whole launch."""
        span, whole = since.stop - since.start, (0, len(self._makeup))
        lengths = np.arange(max(self._long_enough(since.start) - since.start, span // _MOST_WINDOWS), span // 2 + 1)
        if not len(lengths):
            return []
        last_two = ((since.stop - (n + 1) * lengths, since.stop - n * lengths) for n in (0, 1))
        worst = np.maximum(*(self._makeup.unlike(own, whole, missed) for own in last_two))
        length = int(lengths[worst <= worst.min() + self._budget.tolerance / 100][0])
        return [Stretch(start, start + length) for start in range(since.start + span % length, since.stop, length)]

    def _droppable(self, seen: Stretch, start: int, missed: float) -> Stretch | None:
        """The most whole waves from `start` that are like those seen."""
        stops = np.arange(start + self._wave, self._tail + 1, self._wave)
        unlike = self._makeup.unlike(seen, (start, stops), missed)
        fitting = np.flatnonzero(self._makeup.clean[stops] & (unlike <= self._budget.tolerance))
        return Stretch(start, int(stops[fitting[-1]])) if len(fitting) else None

    def _measured(self, stretch: Stretch) -> tuple[Array, Array]:
        """Each item's time on its seat, and its reads by buffer and level."""
        rows = self._run.tally[self._makeup.order[slice(*stretch)]]
        return rows[:, 0], rows[:, 1:].reshape(-1, *self._run.skipped.reads.shape)

    def _by_queue(self, stretch: Stretch, amounts: Array | None = None) -> Array:
        """Something that each item has, by default its work, added up for each queue."""
        makeup, deal, places = self._makeup, self._run.recording.deal, slice(*stretch)
        amounts = self._run.point.cycles[makeup.task[places]] if amounts is None else amounts
        return np.bincount(deal.owner[makeup.order[places]], amounts, len(deal.queues))

    def _time(self, windows: list[Stretch], dropped: Stretch) -> tuple[Array, float]:
        """The cycles that each queue would have spent on the dropped items, and the share by which that may be off.

        By Little's law: they would have held their seats as long, for their work, as those in the windows did.
        """
        run, paces, strays = self._run, [], []
        for window in windows:
            work, held = self._by_queue(window), self._by_queue(window, self._measured(window)[0])
            paces.append(held.sum() / max(work.sum(), 1e-9))
            strays.append(np.where(work > 0, held / np.maximum(work, 1e-9) - paces[-1], 0))
        seats = np.bincount(run.recording.deal.seats["queue"])
        halves = (np.mean(half, axis=0) for half in np.array_split(strays, 2))
        cycles = (np.mean(paces) + lasting(*halves)) * self._by_queue(dropped) / seats
        # Queues that drift apart would have left each other more of the pipes that they share.
        pipes: Any = run.machine.pipes
        shared = pipes["busy"][: np.asarray(run.machine.cores)["reading"][0]].max() / run.now
        return cycles, float(
            margin(np.array(paces)) + apart(cycles.max(), np.average(cycles, weights=seats)) * min(1, shared) ** 2
        )

    def _asked(self, stretch: Stretch) -> Array:
        """The bytes of each buffer that some items load."""
        makeup = self._makeup
        return np.asarray(np.bincount(makeup.task[slice(*stretch)], minlength=len(makeup.loaded)) @ makeup.loaded)

    def _remissed(self, stretch: Stretch) -> float:
        """The bytes that a stretch fetched from DRAM again, for each that it was the first to load."""
        reached, reused = self._measured(stretch)[1].sum(axis=0), self._makeup.first_loads
        first = sum(float(own(*stretch)) for own in reused.values())
        return float(max(0.0, reached[list(reused), -1].sum() - first) / max(first, 1))

    def _passed_on(self, dropped: Stretch) -> dict[int, float]:
        """By buffer: the bytes that items after a stretch become the first to load if it is dropped."""
        makeup, recording, found = self._makeup, self._run.recording, {}
        kept = np.asarray(self._run.machine.skipped)[makeup.order] == 0
        kept[slice(*dropped)] = False
        for buffer, own in makeup.first_loads.items():
            first = first_loads(recording.launch, list(recording.buffers)[buffer], makeup.order[kept])
            later = first[np.count_nonzero(kept[: dropped.stop]) :].sum()
            found[buffer] = max(0.0, later - float(own(dropped.stop, len(makeup))))
        return found

    def _reads(self, window: Stretch, dropped: Stretch, asked: Array, passed_on: dict[int, float]) -> Array:
        """[buffers, levels]: the reads of the dropped items, if new and reused bytes each miss as in a window."""
        makeup, reached = self._makeup, self._measured(window)[1].sum(axis=0)
        reads = asked[:, None] * np.where(reached[:, :1] > 0, reached / np.maximum(reached[:, :1], 1), 1)
        for buffer, own in makeup.first_loads.items():
            first, later = float(own(*window)), float(own(*dropped)) - passed_on.get(buffer, 0.0)
            found = np.minimum(reached[buffer], first)
            new_misses = found / first if first and self._run.preceded else np.ones_like(found)
            reused_misses = (reached[buffer] - found) / max(reached[buffer, 0] - first, 1)
            reads[buffer] = new_misses * later + reused_misses * (asked[buffer] - later)
        return reads

    def _drop(self, seen: Stretch, dropped: Stretch, cycles: Array, doubt: float) -> None:
        run, makeup = self._run, self._makeup
        np.asarray(run.machine.skipped)[makeup.order[slice(*dropped)]] = 1
        run.skipped.cycles += cycles
        # Seats reach the tail in other phases than they would have, which moves the end by part of an item.
        tail = run.point.cycles[makeup.task[self._tail :]] * self._measured(seen)[0].sum() / makeup.work(*seen)
        run.skipped.doubt += (doubt + unseen(self._budget)) * cycles.max() + tail.mean() / 4
        self._settled = self._long_enough(dropped.stop)
