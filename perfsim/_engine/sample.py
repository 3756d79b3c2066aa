"""A slice of the chip that stands for the whole: some cores, their items, and their share of the memory."""

import math
from dataclasses import replace

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._calls.prepare import Scheduled
from perfsim._engine.recording import LaunchRecording
from perfsim._engine.waves import find_period

_LEAST_CORES = 16
_WAVE_SLACK = 0.03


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


def miniature(recording: LaunchRecording, chip: Chip) -> tuple[Scheduled, float]:
    """The same launch with fewer items on fewer cores, where that changes nothing; and how many times smaller it is.

    Equal items that share data only with their neighbours behave alike in any number, so long as they
    come in whole periods and make the same waves.
    """
    scheduled = recording.scheduled
    items, cores = scheduled.launch.items, scheduled.cores
    private = any(cache.domains > chip.dispatch_domains for cache in chip.caches.values())
    if chip.noc or private or items.core is not None or not recording.even or recording.broadcasts:
        return scheduled, 1.0
    period, periodic = find_period(items, recording.sharing)
    if periodic < len(items):
        return scheduled, 1.0
    period, waves = math.lcm(period, chip.dispatch_domains), len(items) / cores
    for kept in range(math.lcm(_LEAST_CORES, chip.dispatch_domains), cores // 2, chip.dispatch_domains):
        count = round(waves * kept / period) * period
        same = math.ceil(count / kept) == math.ceil(waves) and abs(count / kept - waves) <= _WAVE_SLACK
        if same and min(count, kept) >= max(_LEAST_CORES, period):
            launch = replace(scheduled.launch, items=items.take(np.arange(count)))
            return replace(scheduled, launch=launch, cores=kept), len(items) / count
    return scheduled, 1.0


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
