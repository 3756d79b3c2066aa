"""How a played call's time would move with other constants, without playing it again.

This only steers a fit, and no prediction comes from it. Each launch is held between two bounds, that of its cores and
that of its memory. The cores' bound is scaled so that a soft maximum of the two is the time that was played.
"""

from typing import NamedTuple

from perfsim._model.call import Conditions, Timed, fixed_costs
from perfsim._model.estimate import dram_rate, estimate, miss_bandwidth
from perfsim._model.outcome import Played
from perfsim._model.pricing import EXPOSED, POWER, STREAMING, price
from perfsim._model.recording import LaunchRecording, Recording
from perfsim._profiles.constants import with_figures

_SHARPNESS = 5
# Of what a launch takes beyond its streaming, the most that is put down to the start and the end of one item.
_MOST_AHEAD = 0.9


class _Bounds(NamedTuple):
    """In seconds."""

    cores: float
    streaming: float
    unlooped: float
    """An item's time outside its loops, which the first and the last wave cannot hide."""


class Sketch:
    def __init__(self, recording: Recording, conditions: Conditions, timed: Timed) -> None:
        self._launches = list(zip(recording.launches, timed.launches, strict=True))
        self._recording = recording
        self._base = [_bounds(*pair, conditions) for pair in self._launches]
        self._seconds = [played.seconds for played in timed.launches]

    def move(self, conditions: Conditions) -> float:
        """The seconds under other conditions, from which later nudges start."""
        self._seconds = self._each(conditions, "")
        return sum(fixed_costs(self._recording, conditions)) + sum(self._seconds)

    def nudged(self, conditions: Conditions, name: str) -> float:
        """The seconds under conditions that differ only in the constant of this name."""
        return sum(fixed_costs(self._recording, conditions)) + sum(self._each(conditions, name))

    def _each(self, conditions: Conditions, name: str) -> list[float]:
        return [
            _moved(played.seconds, base, _bounds(launch, played, conditions)) if _acts(name, launch) else seconds
            for (launch, played), base, seconds in zip(self._launches, self._base, self._seconds, strict=True)
        ]


def _acts(name: str, launch: LaunchRecording) -> bool:
    if name in (EXPOSED, POWER, "clock_droop", "clock_lag"):
        return bool(launch.counts.flops)
    return name in launch.counts.marks or name.split(".")[0] in ("", "dram", "port", STREAMING)


def _moved(seconds: float, base: _Bounds, new: _Bounds) -> float:
    streaming = min(1.0, seconds / (base.streaming or 1))
    ahead = min(1.0, _MOST_AHEAD * max(0.0, seconds - base.streaming) / (base.unlooped or 1))
    memory, moved = (streaming * own.streaming + ahead * own.unlooped for own in (base, new))
    rest = max(0.0, seconds**_SHARPNESS - memory**_SHARPNESS)
    return float((moved**_SHARPNESS + rest * (new.cores / (base.cores or 1)) ** _SHARPNESS) ** (1 / _SHARPNESS))


def _bounds(launch: LaunchRecording, played: Played, conditions: Conditions) -> _Bounds:
    chip, counts, constants = conditions.chip, launch.counts, conditions.constants.get(launch.launch.generation, {})
    asked, fetched = (sum(reach[level] for reach in played.reads.values()) for level in (0, -1))
    moved = fetched + counts.written.total() * (1 - played.absorbed) + played.written_back
    streaming = moved / dram_rate(chip, constants)
    nearest = next(iter(chip.caches.values()))

    # The estimate takes every load to come from DRAM, so DRAM is given the figures of the mean load.
    missed, load = fetched / (asked or 1), min(1.0, streaming / (played.seconds + played.overhead or 1))
    latency = missed * chip.dram.latency * (1 + chip.dram.latency_rise * load)
    mean = {
        "dram.latency": latency + (1 - missed) * nearest.latency / chip.clock,
        "port.miss_bandwidth": 1 / (missed / miss_bandwidth(chip) + (1 - missed) / chip.port.bandwidth),
    }
    prices = price((section for section, _ in launch.sections()), chip, constants, launch.launch)
    cached = {name: 1 - min(1, reach[-1] / (counts.distinct.get(name) or 1)) for name, reach in played.reads.items()}
    point = estimate(launch, with_figures(chip, mean), constants, prices, cached, played.overhead)

    repeats, seats = launch.launch.repeats, len(launch.deal.seats)
    sharers = seats / len(launch.cores)
    in_turn = point.bursts**_SHARPNESS + (asked / len(launch.cores) / mean["port.miss_bandwidth"]) ** _SHARPNESS
    shared_out = (point.cycles @ repeats / seats) ** _SHARPNESS + in_turn * (1 - sharers**-_SHARPNESS)
    cycles = max(point.cycles[repeats > 0].max(), shared_out ** (1 / _SHARPNESS))
    unlooped = point.unlooped @ repeats / repeats.sum()
    through_cache = (asked + counts.written.total()) / nearest.bandwidth
    return _Bounds(cycles / point.clock, max(streaming, through_cache), unlooped / point.clock)
