"""A launch's queues, and the seats that take items from them."""

from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref.ir import Array, Launch
from perfsim._model.rules.records import rows
from perfsim._model.rules.state import NONE, Queue, Seat


class Deal(NamedTuple):
    queues: Any
    queued: Array
    """The items of one queue after another."""
    owner: Array
    """Each item's queue."""
    seats: Any


def deal(launch: Launch, lengths: Array, chip: Chip) -> Deal:
    """A queue for each dispatch domain, or for each core if items are fixed to cores. `lengths` are by task.

    Items of about one length that share cores are dealt round instead. A core favours its oldest item, so its
    slots come free one by one and a last, partial wave spreads over all cores. Taking turns, as items do here,
    would free a core's slots together and pile that wave on the first few.
    """
    if launch.core is not None:
        core = np.flatnonzero(np.bincount(launch.core))
        owner, slot, queue = np.searchsorted(core, launch.core), 0 * core, np.arange(len(core))
    else:
        domains, cluster = min(chip.dispatch_domains, launch.cores), launch.cluster
        slot, core, place = _seats(launch, domains)
        queue, item = core % domains, np.arange(len(launch))
        owner = item // cluster % domains
        used = place < np.bincount(owner, minlength=domains)[queue]
        slot, core, place, queue = slot[used], core[used], place[used], queue[used]
        even = lengths.max() <= (1 + chip.deal_within) * lengths.min() and launch.teams is None and cluster == 1
        if even and launch.resident > 1 and len(launch) > len(core):
            seat_at = np.zeros((domains, place.max() + 1), np.int64)
            seat_at[queue, place] = np.arange(len(core))
            owner, queue = seat_at[owner, item // domains % np.bincount(queue)[owner]], np.arange(len(core))
    sizes, number = np.bincount(owner), np.arange(len(core))
    places = {"number": number, "core": core, "slot": slot, "queue": queue, "leader": number - number % launch.cluster}
    return Deal(
        rows(Queue, len(sizes), next=np.cumsum(sizes) - sizes, end=np.cumsum(sizes)),
        np.argsort(owner.astype(np.min_scalar_type(len(sizes))), kind="stable"),  # narrow keys sort by radix
        owner,
        rows(Seat, len(core), item=NONE, loop=NONE, opening=1, **places),
    )


def _seats(launch: Launch, domains: int) -> tuple[Array, Array, Array]:
    """Each seat's slot, core, and place in its domain. They fill slot by slot, and a cluster's are neighbours."""
    slot, core = np.divmod(np.arange(launch.resident * launch.cores), launch.cores)
    rank, domain = np.divmod(core, domains)
    usable = -(-(launch.cores - domain) // domains) // launch.cluster * launch.cluster
    order = np.lexsort((domain, rank // launch.cluster, slot))
    order = order[(rank < usable)[order]]
    return slot[order], core[order], (slot * usable + rank)[order]
