"""Kept recordings of measured cases, timed again and again with other constants."""

import math
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError
from kernels_ref.interface import load_kernel, prepare
from kernels_ref.ir.formats import Array
from perfsim._folding.budget import DEFAULT
from perfsim._folding.fold import play_within
from perfsim._model.call import Conditions, Timed
from perfsim._model.pricing import POWER, SETUP, STREAMING
from perfsim._model.recording import Recording
from perfsim._pipeline import play_fastest, record
from perfsim._profiles.basis import generations
from perfsim._profiles.constants import chip_constants, with_figures
from perfsim._profiles.coverage import Range, range_of
from perfsim._profiles.effects import idle_figures
from perfsim._profiles.profile import load_profile
from perfsim._request.case import Settings, read_case
from perfsim._tools.calibration.cases import Measured
from perfsim._tools.calibration.sketch import Sketch
from perfsim._tools.workers import pool

# What a fit can compare with a measurement. The bytes that are written are counted, so no constant moves them.
QUANTITIES = ("time_us", "dram_read_bytes", "l2_hit_pct")
_MOST_FILLINGS = 2
# Below this, more misses do not slow a call.
_LEAST_DRAM_LOAD = 0.05
# A row of more steps than this is played again only once its sketch has moved by this share.
_LONG_STEPS, _FARTHEST_SKETCH = 30_000, 0.15


class Values(NamedTuple):
    """A chip's figures by path, and constants by generation."""

    figures: dict[str, float]
    constants: dict[str, dict[str, float]]

    def changed(self, generation: str, name: str, value: float) -> "Values":
        """With another value of a generation's constant; or, with no generation, of a figure."""
        if not generation:
            return self._replace(figures=self.figures | {name: value})
        return self._replace(
            constants=self.constants | {generation: self.constants.get(generation, {}) | {name: value}}
        )


class Nudge(NamedTuple):
    generation: str
    name: str
    value: float


class Uses(NamedTuple):
    """What can matter to a case: the marks of each generation, the main one first, or else why it is refused."""

    marks: dict[str, set[str]]
    fault: str = ""
    figures: frozenset[str] = frozenset()
    """The chip's figures that are in play."""
    ranges: tuple[Range, ...] = ()
    """Its own, unless it is refused."""

    def reach(self, generation: str) -> Set[str]:
        return self.marks.get(generation, set()) if generation else self.figures


class Request(NamedTuple):
    rows: Sequence[int]
    values: Values
    nudges: Sequence[Nudge] = ()
    """With any, the request only steers a fit, and so a sketch may stand in for a long play."""
    hasty: bool = False
    """It may then stand in for any play, and how a cache's constants act is left out."""


class _Play(NamedTuple):
    values: Values
    timed: Timed


class _Answer(NamedTuple):
    quantities: list[list[float]]
    """With the request's values, and then with each nudge to those."""
    play: _Play | None
    """The one that they come from, if it can be sketched."""


class _Shard:
    """The recordings that one process keeps."""

    def __init__(self, cases: dict[int, Measured]) -> None:
        self.kept: dict[int, tuple[Recording, Chip, Settings]] = {}
        self.uses: dict[int, Uses] = {}
        self._counted = {row for row, measured in cases.items() if measured.counters}
        for row, measured in cases.items():
            try:
                kernel = load_kernel(measured.kernel)
                case = read_case(kernel, measured.workload)
                config = kernel.settings(measured.config) | measured.former_defaults()
                call = prepare(kernel, measured.hardware, case.fields(), config, timing=case.settings.timing)
                if call.plan.alternatives:
                    call = play_fastest(call, load_profile(None), case.settings).call
                self.kept[row] = record(call), call.chip, case.settings
            except InputError as error:
                self.uses[row] = Uses({}, str(error))
                continue
            marks = {name: {POWER, STREAMING, SETUP} for name in generations(call)}
            for launch, counts in zip(call.launches, call.counts, strict=True):
                marks[launch.generation] |= {*counts.marks, *(["exposed"] if launch.overlap else [])}
            idle = idle_figures(call, case.settings.cache, case.settings.timing)
            figures = chip_constants(call.chip).keys() - idle - _unfelt(self.kept[row][0], call.chip, measured)
            fault = "" if marks else "all its sequences are idle."
            self.uses[row] = Uses(marks, fault, frozenset(figures), (range_of(call),))

    def predict(self, request: Request, earlier: Mapping[int, _Play]) -> dict[int, _Answer]:
        return {row: self._predict(row, request, earlier.get(row)) for row in request.rows if row in self.kept}

    def _predict(self, row: int, request: Request, play: _Play | None) -> _Answer:
        (recording, chip, settings), (_, values, nudges, hasty) = self.kept[row], request

        def conditions(own: Values) -> Conditions:
            return Conditions(with_figures(chip, own.figures), own.constants, settings.cache, settings.timing)

        def played(own: Values) -> _Play:
            return _Play(own, play_within(recording, conditions(own), DEFAULT))

        def sketched(own: _Play) -> Sketch | None:
            # It knows nothing of a network, or of units that cores share.
            knows = nudges and chip.has("warps") and chip.caches
            return Sketch(recording, conditions(own.values), own.timed) if knows else None

        def feels_caches(own: _Play) -> bool:
            fitted = any(name.startswith("caches.") and name in self.uses[row].figures for _, name, _ in nudges)
            fetching = _quantities(own.timed, chip)[1] / chip.dram.bandwidth
            return fitted and (row in self._counted or fetching > _LEAST_DRAM_LOAD * own.timed.seconds)

        long = play and not feels_caches(play) and sum(launch.steps for launch in play.timed.launches) > _LONG_STEPS
        sketch = sketched(play) if play and (long or hasty) else None
        seconds = sketch.move(conditions(values)) if sketch else math.inf
        if not (play and sketch) or (not hasty and abs(seconds / play.timed.seconds - 1) > _FARTHEST_SKETCH):
            play = played(values)
            sketch, seconds = sketched(play), play.timed.seconds
        found = [[1e6 * seconds, *_quantities(play.timed, chip)[1:]]]
        for nudge in nudges:
            of_cache = nudge.name.startswith("caches.")
            if nudge.name not in self.uses[row].reach(nudge.generation) or (
                of_cache and (hasty or not feels_caches(play))
            ):
                found.append(found[0])
            elif sketch and not of_cache:
                found.append([1e6 * sketch.nudged(conditions(values.changed(*nudge)), nudge.name), *found[0][1:]])
            else:
                found.append(_quantities(played(values.changed(*nudge)).timed, chip))
        return _Answer(found, play if sketch else None)


def _quantities(timed: Timed, chip: Chip) -> list[float]:
    reached = np.sum([reach for launch in timed.launches for reach in launch.reads.values()], axis=0)
    level = [*chip.caches, "l2"].index("l2")
    hit = 100 * (1 - reached[level + 1] / reached[level]) if "l2" in chip.caches and reached[level] else 0.0
    return [1e6 * timed.seconds, float(reached[-1]), float(hit)]


def _unfelt(recording: Recording, chip: Chip, measured: Measured) -> set[str]:
    """How a cache chooses its victims shows in the time only of calls whose data about fill it."""
    sizes = {name: recording.footprint / (cache.capacity * cache.domains) for name, cache in chip.caches.items()}
    far = [name for name, size in sizes.items() if size < 1 / chip.caches[name].partitions or size > _MOST_FILLINGS]
    return set() if measured.counters else {f"caches.{name}.{key}" for name in far for key in ("protected", "mirrored")}


# A worker process keeps its shard here from one request to the next.
_worker: list[_Shard] = []


def _keep(cases: dict[int, Measured]) -> None:
    _worker[:] = [_Shard(cases)]


def _uses() -> dict[int, Uses]:
    return _worker[0].uses


def _predict(request: Request, earlier: Mapping[int, _Play]) -> dict[int, _Answer]:
    return _worker[0].predict(request, earlier)


class Retimer:
    """Times this process's rows, and those that some workers keep."""

    def __init__(self, own: dict[int, Measured], workers: Sequence[Any]) -> None:
        pending = [worker.submit(_uses) for worker in workers]
        self._workers, self._own = workers, _Shard(own)
        uses = self._own.uses | {row: use for future in pending for row, use in future.result().items()}
        self.uses = [uses[row] for row in range(len(uses))]
        self._plays: dict[int, _Play] = {}

    def predict(self, request: Request) -> Array:
        """[rows, 1 + nudges, quantities]"""
        pending = [worker.submit(_predict, request, self._plays) for worker in self._workers]
        found = self._own.predict(request, self._plays)
        found |= {row: own for future in pending for row, own in future.result().items()}
        self._plays |= {row: own.play for row, own in found.items() if own.play}
        shape = (len(request.rows), 1 + len(request.nudges), len(QUANTITIES))
        return np.array([found[row].quantities for row in request.rows]).reshape(shape)


@contextmanager
def retimer(cases: Sequence[Measured], jobs: int) -> Iterator[Retimer]:
    shards = min(jobs, len(cases) // 8 + 1)
    own, *others = (dict(list(enumerate(cases))[first::shards]) for first in range(shards))
    with ExitStack() as stack:
        yield Retimer(own, [stack.enter_context(pool(1, partial(_keep, rows))) for rows in others])
