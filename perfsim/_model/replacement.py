"""What a cache's figures come to: how much it holds, and for how long."""

import math
from typing import NamedTuple

from hwspecs.interface import Cache, Chip
from perfsim._model.rules.cache import FILLINGS


class Replacement(NamedTuple):
    """Of one copy, as in `Copy`."""

    capacity: float
    protected: float
    partitions: int
    mirrored: float

    @staticmethod
    def of(cache: Cache) -> "Replacement":
        if cache.usable is None:
            return Replacement(cache.capacity, cache.protected * cache.capacity, cache.partitions, cache.mirrored)
        # An older file says where hits begin to fade, and where they end. Such a cache holds what lies halfway.
        share = (cache.usable + min(1, (cache.fade or 2) * cache.usable)) / 2
        return Replacement(share * cache.capacity, cache.usable * cache.capacity, 1, 0)

    @property
    def sure(self) -> float:
        """Data that comes back within this many bytes always hits."""
        return self.protected / (1 + self.mirrored * (self.partitions - 1))

    @property
    def memory(self) -> float:
        """After this many bytes, nothing is left of what came before."""
        return (self.protected + FILLINGS * (self.capacity - self.protected)) / self._least_room

    def left(self, distance: float) -> float:
        """About the share of some data that is there after `distance` new bytes."""
        excess = distance * self._least_room - self.capacity
        return math.exp(-max(0.0, excess) / max(1.0, self.capacity - self.protected))

    @property
    def _least_room(self) -> float:
        return 1 + self.mirrored * (1 - 1 / self.partitions)


def left_dirty(chip: Chip) -> tuple[float, float]:
    """The dirty bytes that a cold call finds in the last cache, and their share of what it evicts."""
    if not chip.caches:
        return 0.0, 0.0
    cache = list(chip.caches.values())[-1]
    size = cache.left_dirty if chip.dram.dirty is None else chip.dram.dirty * cache.capacity
    share = min(1.0, size / cache.capacity)
    return share * cache.capacity * cache.domains, share
