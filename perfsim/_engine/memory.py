"""The way from a core to DRAM: its port, the NoC, the caches and DRAM, each a pipe with a next free time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from perfsim._engine.caches import Cache, Visit
from perfsim._engine.machine import Fetch, Machine
from perfsim._engine.network import Links
from perfsim._engine.program import Transfer

# By tensor: the bytes of reads that reach each level.
Tally = dict[str, list[float]]
# A load, the positions that it covers, how many times over, and what fetching its tiles takes.
Read = tuple[Transfer, int, int, int, Fetch]


class Demand:
    """What some reads ask of the pipes."""

    __slots__ = ("camping", "port", "reach", "wire")

    def __init__(self, levels: int) -> None:
        self.reach = [0.0] * levels
        self.port = self.wire = self.camping = 0.0


class Memory:
    """`priors` give, by tensor and cache level, the share of first touches that hit on what was there before."""

    def __init__(
        self, machine: Machine, links: Links | None, priors: Mapping[str, list[float]], dirty: float, parts: float
    ) -> None:
        self.machine, self.links, self.dirty = machine, links, dirty / parts
        self.parts = parts
        """How many such memories the chip has: more than 1 where a few cores stand for all."""
        self.levels = len(machine.latency)
        self.caches = [[Cache(spec) for _ in range(spec.domains)] for spec in machine.chip.caches.values()]
        self.drained = 0.0
        """When the last store has landed."""
        self._caches_of = [[copies[core % len(copies)] for copies in self.caches] for core in range(machine.chip.cores)]
        self._priors = priors
        self.dram_free = 0.0
        self._reading = [0.0] * machine.chip.cores
        self._writing = [0.0] * machine.chip.cores
        self._camped: set[int] = set()

    def tally(self) -> Tally:
        return defaultdict(([0.0] * self.levels).copy)

    def look(
        self, core: int, item: tuple[int, int], reads: Iterable[Read], visit: Visit, demand: Demand, tally: Tally
    ) -> None:
        """Find which level serves each of some reads, and add them to `demand`."""
        reach, caches = demand.reach, self._caches_of[core]
        for transfer, low, high, repeats, (port, wire, camping, _) in reads:
            name, stream, place, _, _, _, unit, shared, _ = transfer
            left = once = (high - low) * unit
            left *= repeats
            demand.wire += left * wire
            counted, level = tally[name], 0
            if caches:
                key, prior = (stream, *place.slab(*item)), self._priors[name]
                for cache in caches:
                    if shared <= low:
                        onward = once * cache.touch(key, low, high, unit, visit, prior[level])
                    else:
                        edge = min(shared, high)
                        missed = cache.touch((stream, -1, key[2]), low, edge, unit, visit, prior[level]) * (edge - low)
                        if edge < high:
                            missed += cache.touch(key, edge, high, unit, visit, prior[level]) * (high - edge)
                        onward = missed * unit
                    reach[level] += left
                    counted[level] += left
                    if onward < left:
                        demand.port += (left - onward) * port[level]
                        left = onward
                    level += 1
                    if left <= 0:
                        break
            if left > 0:
                reach[level] += left
                counted[level] += left
                demand.port += left * port[level]
            if camping and core not in self._camped:
                self._camped.add(core)
                demand.camping += camping

    def serve(self, core: int, now: float, demand: Demand) -> tuple[float, float]:
        """Reserve the pipes. Returns when the core's port is done, and when the shared pipes are."""
        port = self._reading[core] = max(now, self._reading[core]) + demand.port
        done = self._through(core, now, demand.reach, demand.camping)
        if self.links and demand.wire:
            done = max(done, self.links.dram("reads", core, now, demand.wire))
        return port, done

    def load(self, core: int, item: tuple[int, int], transfer: Transfer, at: int, now: float, tally: Tally) -> float:
        """When one iteration of a load, issued now, has arrived."""
        visit, demand = Visit(now), Demand(self.levels)
        low, high = transfer.span(at, at + 1)
        if high <= low:
            return now
        fetch = self.machine.fetch(transfer.shape)
        self.look(core, item, ((transfer, low, high, 1, fetch),), visit, demand, tally)
        port, shared = self.serve(core, now, demand)
        latency = self.blend(demand, self.machine.latency)
        if fetch.waits:
            port -= latency
        visit.ready = visit.end = max(visit.ready, shared + latency)
        return max(visit.ready, port + latency)

    def store(self, core: int, item: tuple[int, int], transfer: Transfer, first: int, stop: int, now: float) -> float:
        """Write some iterations of a store through to DRAM. Returns when the pipes have taken them."""
        size = transfer.size(first, stop)
        if size <= 0:
            return now
        machine = self.machine
        for cache in self._caches_of[core]:
            if transfer.tensor in self._priors:  # something reads it
                key = (transfer.stream, *transfer.place.slab(*item))
                cache.touch(key, *transfer.span(first, stop), transfer.unit, Visit(now), 0.0)
            else:
                cache.pass_through(size)
        done = max(self.leave(core, now, size), self._through(core, now, [size] * self.levels, 0.0))
        if self.links:
            done = max(done, self.links.dram("writes", core, now, size * machine.fetch(transfer.shape).wire))
        self.drained = max(self.drained, done + machine.latency[0])
        return done

    def hold(self, core: int, now: float, cycles: float) -> None:
        """Keep a core's port from its next load for a while."""
        self._reading[core] = max(now, self._reading[core]) + cycles

    def leave(self, core: int, now: float, size: float, width: float | None = None) -> float:
        """When bytes have left a core by its outgoing port."""
        done = self._writing[core] = max(now, self._writing[core]) + size / (width or self.machine.chip.port.bandwidth)
        return done

    def relay(self, core: int, now: float, size: float) -> tuple[float, float]:
        """Pass bytes through the nearest level that all cores share. Returns when, and that level's latency."""
        level = shared_level(self.machine)
        reach = [size if at <= level else 0.0 for at in range(self.levels)]
        return self._through(core, now, reach, 0.0), self.machine.latency[level]

    def blend(self, demand: Demand, by_level: list[float]) -> float:
        """The mean of a figure over the levels that served a demand."""
        reach = demand.reach
        mean = by_level[0]
        for level in range(1, self.levels):
            if reach[level]:
                mean += (by_level[level] - by_level[level - 1]) * reach[level] / reach[0]
        return mean

    def _through(self, core: int, now: float, reach: list[float], camping: float) -> float:
        pipe, done = self.machine.pipe, now
        for level, cache in enumerate(self._caches_of[core]):
            if reach[level]:
                cache.free = (cache.free if cache.free > now else now) + reach[level] * pipe[level]
                if cache.free > done:
                    done = cache.free
        if size := reach[-1]:
            if self.dirty:  # each line brought in pushes a dirty one out
                evicted = min(self.dirty, size)
                self.dirty -= evicted
                size += evicted
            self.dram_free = (self.dram_free if self.dram_free > now else now) + (size + camping) * pipe[-1]
            if self.dram_free > done:
                done = self.dram_free
        return done


def shared_level(machine: Machine) -> int:
    """The nearest level that all cores share."""
    domains = [cache.domains for cache in machine.chip.caches.values()]
    return [*domains, 1].index(1)
