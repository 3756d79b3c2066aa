"""Skipping work items: once windows of them agree, whole waves of the same make-up are dropped from the queues."""

import math
from bisect import bisect

import numpy as np

from perfsim._folding.budget import Budget
from perfsim._folding.evidence import Evidence, measured
from perfsim._folding.makeup import Makeup, Stretch
from perfsim._folding.order import first_order, reordered
from perfsim._folding.windows import backlog, unseen
from perfsim._model.rules.state import NONE
from perfsim._model.run import Process, Run

# The warm-up, each window and the tail have at least this many waves. The first two also take a share of the budget.
_WAVES, _SHARE = 2, 1 / 6
_MOST_WINDOWS = 16
# How much is evicted too early depends on how waves and data happen to line up, so a few windows may agree by chance.
_WINDOWS_IF_EVICTING = 5


def skip_items(budget: Budget, run: Run) -> Process:
    """Look now and then at the items that have finished, and drop what they can stand for."""
    if len(run.recording.launch) < 5 * _WAVES * len(run.recording.deal.seats):
        return
    watch = _Watch(run, budget)
    while True:
        cycles, waiting = run.now, backlog(run)
        yield run.after(int(max(budget.steps * _SHARE / 2, (run.steps - watch.last_drop) / 8)))
        if backlog(run) - waiting <= 10 * budget.tolerance * (run.now - cycles):
            watch.look()


class _Watch:
    def __init__(self, run: Run, budget: Budget) -> None:
        self._run, self._budget, self._tolerance = run, budget, budget.tolerance
        self._wave = len(run.recording.deal.seats)
        self.last_drop = 0
        """The steps that had been played by then."""
        makeup = self._makeup = Makeup(run, first_order(run))
        # What an earlier launch left in the caches has to be gone before a window, and what a later one finds real.
        self._settled = max(self._long_enough(0), makeup.distinct.reaches(0, makeup.capacity) if run.preceded else 0)
        self._tail = len(makeup) - _WAVES * self._wave
        if run.followed:
            self._tail = min(self._tail, makeup.distinct.reaches(len(makeup), -makeup.capacity) - 1)

    def look(self) -> None:
        run, since = self._run, Stretch(self._settled, self._finished())
        if since.start >= since.stop:
            return
        missed = float(measured(run, self._makeup, since)[1][..., -1].sum() / max(1, self._makeup.moved(*since)))
        if len(windows := self._windows(since, missed)) < 2:
            return
        evidence = Evidence(run, self._makeup, windows)
        if evidence.pace_margin > self._tolerance:
            return
        if evidence.refetched > self._tolerance and len(windows) < _WINDOWS_IF_EVICTING:
            return
        if (coming := Stretch(since.stop, self._tail)).size > 0 and evidence.imbalance(coming) > self._tolerance / 2:
            # Queues go at different paces, so a stretch of time is a different stretch of each.
            self._makeup = Makeup(run, reordered(run, self._makeup.order, evidence.queue_paces))
            evidence = Evidence(run, self._makeup, windows)
        if dropped := self._droppable(evidence, missed):
            self._drop_if_sure(evidence, dropped, missed)

    def _long_enough(self, start: int) -> int:
        return max(start + _WAVES * self._wave, self._makeup.steps.reaches(start, _SHARE * self._budget.steps))

    def _finished(self) -> int:
        """The place before which all items have finished."""
        queues, running = np.asarray(self._run.machine.queues), np.asarray(self._run.machine.seats)["item"]
        coming = self._run.recording.deal.queued[queues["next"][queues["next"] < queues["end"]]]
        return int(self._makeup.place[np.append(running[running != NONE], coming)].min(initial=len(self._makeup)))

    def _windows(self, since: Stretch, missed: float) -> list[Stretch]:
        """The last stretches of one length, which is the shortest of those that are most like the whole launch."""
        makeup, shortest = self._makeup, self._long_enough(since.start) - since.start
        lengths = np.arange(max(shortest, since.size // _MOST_WINDOWS), since.size // 2 + 1)
        if not len(lengths):
            return []
        last_two = ((since.stop - (n + 1) * lengths, since.stop - n * lengths) for n in (0, 1))
        worst = np.maximum(*(makeup.unlike(own, (0, len(makeup)), missed) for own in last_two))
        length = int(lengths[worst <= worst.min() + self._tolerance / 100][0])
        starts = np.arange(since.start + since.size % length, since.stop, length)
        # Where the make-up changes along the launch, early windows no longer tell of it.
        unlike = makeup.unlike((starts, starts + length), (starts[-1], since.stop), missed)
        stale = np.flatnonzero(unlike > 2 * self._tolerance).max(initial=-1)
        return [Stretch(start, start + length) for start in starts[stale + 1 :].tolist()]

    def _droppable(self, evidence: Evidence, missed: float) -> Stretch | None:
        """The most whole waves, from the first item that has not started, that are like those seen and in balance."""
        makeup, queued = self._makeup, self._run.recording.deal.queued
        start = int(makeup.place[queued[np.asarray(self._run.machine.queues)["next"] - 1]].max()) + 1
        start += int(makeup.clean[start:].argmax())
        stops = np.arange(start + self._wave, self._tail + 1, self._wave)
        stops = stops[makeup.clean[stops] & (makeup.unlike(evidence.seen, (start, stops), missed) <= self._tolerance)]

        def lopsided(stop: int) -> bool:
            return evidence.imbalance(Stretch(start, stop)) > self._tolerance

        # Short stretches are lopsided too, by rounding, so one that is not has to be found before its end is sought.
        low = high = len(stops)
        while low and lopsided(stops[low - 1]):
            low, high = low * 3 // 4, low - 1
        return Stretch(start, int(stops[bisect(stops, False, low, high, key=lopsided) - 1])) if low else None

    def _drop_if_sure(self, evidence: Evidence, dropped: Stretch, missed: float) -> None:
        run, makeup = self._run, self._makeup
        imbalance, unsure = evidence.imbalance(dropped), evidence.reads_margin(dropped)
        if unsure.max() > self._tolerance:
            return
        passed_on, overpaid = evidence.passed_on(dropped)
        reads, cycles = evidence.reads(dropped, passed_on), evidence.cycles(dropped)
        fetched = reads[:, -1].sum()
        if overpaid > self._tolerance * fetched:
            return
        unlike = float(makeup.unlike(evidence.seen, dropped, missed))
        np.asarray(run.machine.skipped)[makeup.order[slice(*dropped)]] = 1
        run.skipped.cycles += cycles
        run.skipped.reads += reads
        run.skipped.byte_doubt += math.hypot(unsure[-1], unlike) * fetched + overpaid
        run.skipped.doubt += math.hypot(evidence.pace_margin, imbalance, unlike, unseen(self._budget)) * cycles.max()
        # Seats reach the tail in other phases than they would have, which moves the end by part of an item.
        run.skipped.doubt += evidence.pace * run.point.cycles[makeup.task[self._tail :]].mean() / 4
        self._settled, self.last_drop = self._long_enough(dropped.stop), run.steps
