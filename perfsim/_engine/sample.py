"""A slice of the chip that stands for the whole: some cores, their items, and their share of the memory."""

from dataclasses import replace

import numpy as np

from hwspecs._chip import Chip
from kernels_ref._schedule import Scheduled


def sample(scheduled: Scheduled, chip: Chip, cores: int) -> tuple[Scheduled, float]:
    """The launch on about `cores` cores, and how many cores each stands for.

    It keeps a run of neighbours from each wave, since those are the items that share data.
    """
    items, whole = scheduled.launch.items, scheduled.cores
    kept = -(-cores // chip.dispatch_domains) * chip.dispatch_domains
    if chip.noc or whole < 2 * kept or len(items) < whole:
        return scheduled, 1.0
    if items.core is not None:
        chosen = items.core < kept
    else:
        wave, place = np.divmod(np.arange(len(items)), whole)
        full, rest = divmod(len(items), whole)
        start = wave % (whole // kept) * kept
        chosen = np.where(wave < full, (place >= start) & (place < start + kept), place < rest * kept / whole)
    if not chosen.any():
        return scheduled, 1.0
    launch = replace(scheduled.launch, items=items.take(np.flatnonzero(chosen)))
    return replace(scheduled, launch=launch, cores=kept), whole / kept


def share_of(chip: Chip, parts: float) -> Chip:
    """The chip with one of `parts` shares of its caches and DRAM."""
    if parts == 1:
        return chip
    caches = {
        name: cache.model_copy(update={"capacity": cache.capacity / parts, "bandwidth": cache.bandwidth / parts})
        for name, cache in chip.caches.items()
    }
    dram = chip.dram.model_copy(update={"bandwidth": chip.dram.bandwidth / parts})
    return chip.model_copy(update={"caches": caches, "dram": dram})
