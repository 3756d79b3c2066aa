"""Chains: cores that hold Q chunks of one head, of which the first reads K and V and the others are sent them."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kernels_ref._kernels.tenstorrent.dealing import Deal, Teams, teams


class Chain(NamedTuple):
    sequence: int
    head: int
    members: list[int]
    """The cores, in the order in which a chunk passes them. The first is the reader."""
    held: dict[int, int]
    """How many of the head's Q chunks each core has, whether it is a member or not."""

    def can_multicast(self, columns: int) -> bool:
        """Its members lie in one row, hold equally many chunks, and have no other core of the head between them."""
        first, last = min(self.members), max(self.members)
        between = [count for core, count in self.held.items() if first <= core <= last]
        return first // columns == last // columns and len(between) == len(self.members) and len(set(between)) == 1


def build_chains(deal: Deal, noc_x: Callable[[int], int]) -> list[Chain]:
    """At most one chain for each head, and one for each core. `noc_x` gives a core's column on the NoC."""
    totals = np.bincount(deal.core)
    chains: list[Chain] = []
    taken: set[int] = set()
    for sequence, head, held in _split_heads(deal):
        cores = list(held)
        free = [core for core in cores[:-1] if core not in taken]
        if not free:
            continue
        start = cores.index(next((core for core in free if held[core] == totals[core]), free[0]))
        around = cores[start:] + cores[:start]
        members = around[: next((n for n, core in enumerate(around) if core in taken), None)]
        if len(members) < 2:
            continue
        if len({held[core] for core in members}) > 1:
            members.sort(key=lambda core: -held[core])  # so that each is sent K and V for all of its chunks
        elif readers := {noc_x(chain.members[0]) for chain in chains}:
            farthest = int(np.argmax([min(abs(noc_x(core) - x) for x in readers) for core in members]))
            members[0], members[farthest] = members[farthest], members[0]
        taken.update(members)
        chains.append(Chain(sequence, head, members, held))
    return chains


def chain_teams(deal: Deal, chains: list[Chain]) -> Teams:
    """The Q chunks that share a pass over K and V: each member's first of the head, each one's second, and so on."""
    links = np.full((int(deal.core.max()) + 1, 3), -1)
    for chain in chains:
        links[chain.members] = [(chain.sequence, chain.head, place) for place in range(len(chain.members))]
    sequence, head, place = links[deal.core].T
    chained = (sequence == deal.sequence) & (head == deal.head)
    turn = teams(deal.sequence, deal.head, deal.core).rank
    found = teams(deal.sequence, deal.head, turn, np.where(chained, 0, 1 + deal.core))
    return found._replace(rank=np.where(chained, place, 0))


def _split_heads(deal: Deal) -> Iterator[tuple[int, int, dict[int, int]]]:
    """In order, each head that lies on several cores: its sequence, its number, and each core's count of chunks."""
    shares = teams(deal.sequence, deal.head, deal.core)
    visits, counts = deal.take(shares.rank == 0), shares.size[shares.rank == 0]
    split = teams(visits.sequence, visits.head).size > 1
    rows = np.column_stack([visits.sequence, visits.head, visits.core, counts])[split]
    heads: dict[tuple[int, int], dict[int, int]] = {}
    for sequence, head, core, count in sorted(rows.tolist()):
        heads.setdefault((sequence, head), {})[core] = count
    return ((sequence, head, held) for (sequence, head), held in heads.items())
