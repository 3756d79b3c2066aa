"""The NoC's links. Each serves transfers in the order that they were asked for, and the busiest sets the time."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hwspecs.interface import Link, Network, Noc, Position
from kernels_ref.ir.formats import Array


class Path(NamedTuple):
    """The links of a transfer, and the cycles that one byte of it takes on each."""

    links: Array
    cycles: Array


class _Floor:
    """A floor plan's routes, as link numbers."""

    def __init__(self, noc: Noc) -> None:
        self.noc = noc
        self.numbers: dict[Link, int] = {}
        self._spreads: dict[tuple[Network, Position], tuple[Array, Array]] = {}

    def route(self, network: Network, source: Position, target: Position) -> list[int]:
        return [self.numbers.setdefault(link, len(self.numbers)) for link in self.noc.route(network, source, target)]

    def spread(self, network: Network, core: Position) -> tuple[Array, Array]:
        """The links between a core and the banks, and the share of interleaved pages that crosses each."""
        if (network, core) not in self._spreads:
            ends = [(bank, core) if network == "reads" else (core, bank) for bank in self.noc.banks]
            uses = Counter(link for end in ends for link in self.route(network, *end))
            self._spreads[network, core] = np.array(list(uses), int), np.array(list(uses.values())) / len(ends)
        return self._spreads[network, core]


@lru_cache(maxsize=8)
def _floor(noc: Noc) -> _Floor:
    return _Floor(noc)


class Links:
    """Back-pressure slows the links that several of the launch's cores use, and no others."""

    def __init__(self, noc: Noc, cores: list[int], columns: int | None) -> None:
        self.noc = noc
        self._floor = _floor(noc.model_copy(update={"contended_efficiency": 1.0}))
        fits = columns and columns <= len(noc.columns) and max(cores) < columns * len(noc.rows)
        self.positions = {core: noc.position(core, columns if fits else None) for core in cores}
        count = 4 * noc.size[0] * noc.size[1]
        self._free, self.busy = np.zeros(count), np.zeros(count)
        networks: tuple[Network, ...] = ("reads", "writes")
        spreads = {(net, core): self._floor.spread(net, at) for net in networks for core, at in self.positions.items()}
        users = np.bincount(np.concatenate([links for links, _ in spreads.values()]), minlength=count)
        self._cycles = 1 / (noc.link * np.where(users > 1, noc.contended_efficiency, 1.0))
        self._paths = {key: Path(links, shares * self._cycles[links]) for key, (links, shares) in spreads.items()}
        self._carried: Counter[tuple[Network, int]] = Counter()
        self._last_sender = np.full(count, -1)

    def dram(self, network: Network, core: int, now: float, size: float) -> float:
        """When `size` bytes have crossed between a core and the banks."""
        links, cycles = self._paths[network, core]
        self._carried[network, core] += size  # type: ignore[assignment]
        done = np.maximum(self._free[links], now)
        done += cycles * size
        self._free[links] = done
        return float(done.max(initial=now))

    def send(self, core: int, targets: list[int], now: float, size: float, messages: int) -> tuple[float, list[float]]:
        """When messages of `size` bytes have left, and how much later they reach each target."""
        noc = self.noc
        routes = [self._floor.route("writes", self.positions[core], self.positions[to]) for to in targets]
        links = np.array(list({link for route in routes for link in route}), int)
        wire = messages * (size + noc.link * -(-size // noc.packet))
        contended = (self._free[links] > now) & (self._last_sender[links] != core)
        cycles = wire / (noc.link * np.where(contended, noc.contended_efficiency, 1.0))
        self._free[links] = done = np.maximum(self._free[links], now) + cycles
        self._last_sender[links] = core
        self.busy[links] += cycles
        return float(done.max(initial=now)), [noc.message + noc.hop * len(route) for route in routes]

    def loads(self) -> dict[Link, float]:
        """The cycles for which each link was busy."""
        busy = self.busy.copy()
        for key, size in self._carried.items():
            busy[self._paths[key].links] += self._paths[key].cycles * size
        cycles = busy.tolist()
        return {link: cycles[number] for link, number in self._floor.numbers.items() if cycles[number]}
