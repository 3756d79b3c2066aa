"""A chip's figures in cycles, at the clock and the DRAM load of one launch."""

import math
from typing import NamedTuple

from hwspecs.interface import Chip
from perfsim._engine.program import Shape


class Fetch(NamedTuple):
    """What fetching tiles of one shape takes."""

    port: list[float]
    """Cycles of the core's port for each byte, by the level that serves it."""
    wire: float
    """Bytes on a NoC link for each byte of data: every page has a header flit."""
    camping: float
    """The bytes that DRAM could have moved while idle banks waited, if this is a core's first such tile."""
    waits: bool
    """The reader waits for its open requests, so latency is already part of `port`."""


class Machine:
    """Levels are the caches, nearest first, and then DRAM."""

    def __init__(self, chip: Chip, clock: float | None = None, dram_load: float = 0.0) -> None:
        self.chip, self.clock = chip, clock or chip.clock
        caches, dram, port = chip.caches.values(), chip.dram, chip.port
        loaded = dram.latency * self.clock * (1 + dram.latency_rise * dram_load)
        self.latency = [*(cache.latency for cache in caches), loaded]
        self.pipe = [cache.domains * self.clock / cache.bandwidth for cache in caches]
        """Cycles a byte, for one copy of each level."""
        self.pipe.append(self.clock / (dram.bandwidth * dram.efficiency))
        self._port = [1 / port.bandwidth] * len(caches) + [1 / min(port.bandwidth, port.miss_bandwidth or math.inf)]
        self._fetches: dict[Shape, Fetch] = {}

    def fetch(self, shape: Shape) -> Fetch:
        found = self._fetches.get(shape)
        if found is None:
            found = self._fetches[shape] = self._fetch(shape)
        return found

    def _fetch(self, shape: Shape) -> Fetch:
        chip = self.chip
        if chip.dram.page is None:
            return Fetch(self._port, 1.0, 0.0, False)
        across = -(-shape.width // chip.dram.page[1])
        pages = across * -(-shape.rows // chip.dram.page[0])
        waits = -(-pages // shape.open_limit) if shape.open_limit else 0
        port = [
            max(rate, pages * chip.port.request / shape.bytes) + waits * latency / shape.bytes
            for rate, latency in zip(self._port, self.latency, strict=True)
        ]
        if chip.noc is None:
            return Fetch(port, 1.0, 0.0, waits > 0)
        # Going down a column of pages visits only every gcd-th bank.
        idle = math.gcd(len(chip.noc.banks), across) - 1 if shape.by_columns else 0
        camping = shape.bytes * min(1, chip.dram.lockstep / across) * idle
        return Fetch(port, 1 + pages * chip.noc.link / shape.bytes, camping, waits > 0)
