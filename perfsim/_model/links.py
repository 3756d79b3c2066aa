"""A NoC's floor plan as the arrays that the rules read."""

from collections import Counter
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Link, Network, Noc, Position
from kernels_ref.ir import Array
from perfsim._model.rules import state
from perfsim._model.rules.network import link_number
from perfsim._model.rules.records import rows

_NETWORKS: tuple[Network, ...] = ("reads", "writes")


class Wiring(NamedTuple):
    network: state.Network
    cores: dict[str, Any]
    """Fields of `Core`, for the cores that were asked for."""
    positions: list[Position]


class _Floor:
    """A floor plan's routes between cores and banks."""

    def __init__(self, noc: Noc) -> None:
        self._noc = noc
        self._spreads: dict[tuple[Network, Position], tuple[Array, Array]] = {}

    def spread(self, network: Network, core: Position) -> tuple[Array, Array]:
        """The links between a core and the banks, and the share of interleaved pages that crosses each."""
        if (network, core) not in self._spreads:
            noc = self._noc
            ends = [(bank, core) if network == "reads" else (core, bank) for bank in noc.banks]
            uses = Counter(link for end in ends for link in noc.route(network, *end))
            numbers = [link_number(*noc.size, _NETWORKS.index(network), int(a[0] == b[0]), *a) for _, a, b in uses]
            self._spreads[network, core] = np.array(numbers, np.int64), np.array(list(uses.values())) / len(ends)
        return self._spreads[network, core]


@lru_cache(maxsize=8)
def _floor(noc: Noc) -> _Floor:
    return _Floor(noc)


def wire(noc: Noc | None, cores: list[int], columns: int | None) -> Wiring:
    """Back-pressure slows the links that several of the launch's cores use, and no others."""
    if noc is None:
        return Wiring(state.Network(rows(state.Grid), rows(state.Hop, 0), rows(state.Wire, 0)), {}, [])
    floor = _floor(noc.model_copy(update={"contended_efficiency": 1.0}))
    fits = columns and columns <= len(noc.columns) and max(cores) < columns * len(noc.rows)
    positions = [noc.position(core, columns if fits else None) for core in cores]
    spreads = [floor.spread(network, position) for position in positions for network in _NETWORKS]
    links, shares = (np.concatenate(part) for part in zip(*spreads, strict=True))
    rates = noc.link * np.where(np.bincount(links)[links] > 1, noc.contended_efficiency, 1.0)
    edges = np.cumsum([0, *(len(own) for own, _ in spreads)])
    figures = {name: getattr(noc, name) for name in ("link", "multicast", "packet", "hop", "message")}
    figures |= {"contended_efficiency": noc.contended_efficiency, "first_axis": "xy".index(noc.writes[1])}
    figures |= {f"{axis}_step": 1 if f"+{axis}" in noc.writes else -1 for axis in "xy"}
    network = state.Network(
        rows(state.Grid, width=noc.size[0], height=noc.size[1], banks=len(noc.banks), **figures),
        rows(state.Hop, len(links), link=links, cycles=shares / rates),
        rows(state.Wire, 4 * noc.size[0] * noc.size[1], sender=state.NONE),
    )
    x, y = zip(*positions, strict=True)
    fields = {"x": x, "y": y, "read_hops": edges[:-1:2], "write_hops": edges[1::2], "end_hops": edges[2::2]}
    return Wiring(network, fields, positions)


def link_named(noc: Noc, number: int) -> Link:
    """The link that has this `link_number`."""
    way, rest = divmod(number, noc.size[0] * noc.size[1])
    network, here = _NETWORKS[way // 2], (rest % noc.size[0], rest // noc.size[0])
    return network, here, noc.neighbour(network, here, "xy"[way % 2])
