"""One copy of a cache: which runs of rows it has seen, and how much has passed through it since.

Replacement is LRU with a soft edge. Reuse within `usable` of the capacity always hits; hits then fall
away linearly, and are gone at twice that or at the full capacity.
"""

from bisect import bisect_right
from collections import defaultdict

from hwspecs.interface import Cache as Spec

Key = tuple[int, int, int]
_EPOCHS_A_CAPACITY = 32


class Visit:
    """One load, or all loads of one stride, as later readers of the same rows see it."""

    __slots__ = ("drag", "end", "pace", "patience", "ready", "start")

    def __init__(self, start: float, patience: float = 0.0) -> None:
        self.start = self.end = self.ready = start
        self.patience = patience
        """How much longer the stride takes if it misses than if it hits."""
        self.pace = 0.0
        """Where its speed lies between that of hits (0) and that of misses (1)."""
        self.drag = 0.0
        """The bytes that hit, but so close behind another stride that they come at the pace of misses."""


# From, to, the epoch of the last touch, who touched it, and the bytes of one row.
Segment = tuple[int, int, int, Visit, float]


def hit_share(spec: Spec, distance: float) -> float:
    """The share of data that is still there after `distance` other bytes."""
    sure, gone = spec.usable * spec.capacity, min(1, 2 * spec.usable) * spec.capacity
    return 1.0 if distance <= sure else 0.0 if distance >= gone else (gone - distance) / (gone - sure)


class Cache:
    """Distances are counted in epochs: `_live[e]` holds the bytes whose last touch was in epoch e."""

    def __init__(self, spec: Spec) -> None:
        self.free = 0.0
        self._spec = spec
        self._sure = spec.usable * spec.capacity
        self._epoch_bytes = spec.capacity / _EPOCHS_A_CAPACITY
        self._slabs: dict[Key, tuple[list[int], list[Segment]]] = {}
        self._live = [0.0]
        self._oldest = 0
        self._held = 0.0
        self._filled = 0.0

    def touch(self, key: Key, low: int, high: int, unit: float, visit: Visit, prior: float) -> float:
        """Touch rows `low` to `high`, and return the share that missed. Unseen rows hit with share `prior`."""
        live = self._live
        slab = self._slabs.get(key)
        if slab is None:
            slab = self._slabs[key] = [], []
        stops, segments = slab
        first = last = bisect_right(stops, low)
        seen = hits = 0.0
        while last < len(stops) and segments[last][0] < high:
            start, stop, epoch, earlier, each = segments[last]
            last += 1
            rows = (stop if stop < high else high) - (start if start > low else low)
            seen += rows
            lag = visit.start - earlier.start
            if earlier.end > visit.start:  # both are streaming now, so only what came in between counts
                share = hit_share(self._spec, lag * self._filled / earlier.end)
            elif epoch < self._oldest:
                continue
            elif self._held <= self._sure:
                share = 1.0
            else:
                share = hit_share(self._spec, sum(live[epoch:]) - (live[epoch] - (stop - start) * each) / 2)
            if epoch >= self._oldest:
                live[epoch] -= rows * each
                self._held -= rows * each
            if share:
                hits += rows * share
                if earlier.ready > visit.ready:
                    visit.ready = earlier.ready
                if lag < earlier.pace * visit.patience:
                    visit.drag += rows * unit * share * (earlier.pace - lag / visit.patience)

        pieces = [(low, high, self.pass_through((high - low) * unit), visit, unit)]
        if last > first:
            if (head := segments[first])[0] < low:
                pieces.insert(0, (head[0], low, *head[2:]))
            if (tail := segments[last - 1])[1] > high:
                pieces.append((high, *tail[1:]))
        segments[first:last] = pieces
        stops[first:last] = [high] if len(pieces) == 1 else [piece[1] for piece in pieces]
        self._filled += (high - low - hits) * unit
        return 1 - (hits + (high - low - seen) * prior) / (high - low)

    def pass_through(self, size: float) -> int:
        """Take in bytes, which push older ones out. Returns their epoch."""
        live = self._live
        if live[-1] >= self._epoch_bytes:
            live.append(0.0)
            while self._oldest < len(live) - 1 and (
                live[self._oldest] < 1 or self._held - live[self._oldest] >= self._spec.capacity
            ):
                self._held -= live[self._oldest]
                self._oldest += 1
        live[-1] += size
        self._held += size
        return len(live) - 1

    def resident(self, streams: set[int]) -> dict[int, float]:
        """The bytes of some streams that a later launch would still find."""
        shares, behind = {}, 0.0
        for epoch in reversed(range(self._oldest, len(self._live))):
            size = self._live[epoch]
            shares[epoch] = sum(hit_share(self._spec, behind + size * (n + 0.5) / 4) for n in range(4)) / 4
            behind += size
        found: dict[int, float] = defaultdict(float)
        for key, (_, segments) in self._slabs.items():
            if key[0] in streams:
                found[key[0]] += sum((b - a) * unit * shares.get(epoch, 0.0) for a, b, epoch, _, unit in segments)
        return found
