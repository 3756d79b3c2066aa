"""Playing a whole call in simpy: its launches in turn, each on the caches that the one before it left."""

from collections.abc import Callable, Generator, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import simpy

from hwspecs.interface import Chip
from perfsim._model import machine
from perfsim._model.caches import end_launch
from perfsim._model.compiling import worth_compiling
from perfsim._model.estimate import estimate
from perfsim._model.links import wire
from perfsim._model.outcome import Played, outcome
from perfsim._model.pricing import SETUP, Constants, price
from perfsim._model.recording import LaunchRecording, Recording
from perfsim._model.replacement import Replacement, left_dirty
from perfsim._model.rules.records import as_lists, only
from perfsim._model.run import Process, Run
from perfsim._model.timeline import Timeline

CacheState = Literal["cold", "warm"]
Timing = Literal["kernel", "graph", "host"]
Watcher = Callable[[Run], Process]


class Skipper(Protocol):
    """Something that watches long launches, and may leave out parts of them."""

    def wants(self, launch: LaunchRecording) -> bool: ...
    def watchers(self) -> Iterable[Watcher]: ...


@dataclass(frozen=True)
class Conditions:
    """How a call is played. `constants` are the fitted ones of each kernel generation in it."""

    chip: Chip
    constants: Mapping[str, Constants]
    cache: CacheState = "cold"
    timing: Timing = "kernel"


@dataclass(frozen=True)
class Timed:
    launches: list[Played]
    seconds: float
    """With each launch's overhead, and that of replaying a graph or of the host's call."""
    skipped_share: float

    @property
    def error(self) -> float:
        """The share by which the time may be off for what was skipped."""
        return sum(launch.doubt for launch in self.launches) / (self.seconds or 1)


def play(
    recording: Recording,
    conditions: Conditions,
    skipper: Skipper | None = None,
    timeline: Timeline | None = None,
    watcher: Watcher | None = None,
) -> Timed:
    """Time a recording. A warm call is played twice, and the first time only fills the caches.

    Nothing is skipped while a `timeline` is kept. `watcher` runs beside every launch.
    """
    player = _Player(recording, conditions, skipper, watcher)
    if player.warm:
        player.play(rehearsal=True, timeline=None)
    return player.play(rehearsal=False, timeline=timeline)


def fixed_costs(recording: Recording, conditions: Conditions) -> list[float]:
    """That of replaying a graph or of the host's call, and then that of each launch."""
    if not recording.launches:
        return [0.0]
    costs = conditions.chip.overheads
    later = costs.launch if costs.next_launch is None else costs.next_launch
    before = {"kernel": 0.0, "graph": costs.graph, "host": costs.host}[conditions.timing]
    starts = [costs.launch, *(0.0 if own.launch.chained else later for own in recording.launches[1:])]
    # The launches that only copy or merge are plain kernels, whichever generation they help.
    setups = (
        conditions.constants.get(own.launch.generation, {}).get(SETUP, 0.0) * bool(own.counts.flops)
        for own in recording.launches
    )
    return [before, *(start + cycles / conditions.chip.clock for start, cycles in zip(starts, setups, strict=True))]


class _Player:
    """What lasts from one launch to the next."""

    def __init__(
        self, recording: Recording, conditions: Conditions, skipper: Skipper | None, watcher: Watcher | None
    ) -> None:
        self._recording, self._conditions, self._skipper, self._watcher = recording, conditions, skipper, watcher
        chip = self._chip = conditions.chip
        self._lasting = [cache for cache in chip.caches.values() if not cache.flushed]
        self.warm = conditions.cache == "warm" and bool(self._lasting)
        skips = skipper is not None and any(map(skipper.wants, recording.launches))
        self._plain = not (worth_compiling(recording.steps * (1 + self.warm)) or skips)
        self._caches = recording.geometry.empty(chip, recording.runs_a_turn, self.warm)
        self._dirty = left_dirty(chip)[0] if conditions.cache == "cold" else 0.0
        self._passed = 0
        self._touched: dict[str, tuple[int, int]] = {}
        """By buffer: how many bytes had passed before the last launch that touched it, and how many it touched."""

    def play(self, rehearsal: bool, timeline: Timeline | None) -> Timed:
        env = simpy.Environment()
        launches = env.run(env.process(self._call(env, rehearsal, timeline))) or []
        steps = self._recording.steps
        return Timed(launches, env.now, (steps - sum(launch.steps for launch in launches)) / (steps or 1))

    def _call(
        self, env: simpy.Environment, rehearsal: bool, timeline: Timeline | None
    ) -> Generator[simpy.Event, Any, list[Played]]:
        (first, *overheads), played = fixed_costs(self._recording, self._conditions), []
        yield env.timeout(first)
        for launch, overhead in zip(self._recording.launches, overheads, strict=True):
            yield env.timeout(overhead)
            played.append((yield from self._launch(env, launch, overhead, rehearsal, timeline)))
        return played

    def _launch(
        self,
        env: simpy.Environment,
        launch: LaunchRecording,
        overhead: float,
        rehearsal: bool,
        timeline: Timeline | None,
    ) -> Generator[simpy.Event, Any, Played]:
        chip, constants = self._chip, self._conditions.constants.get(launch.launch.generation, {})
        prices = price((section for section, _ in launch.sections()), chip, constants, launch.launch)
        point = estimate(launch, chip, constants, prices, self._cached(launch), overhead)
        wiring = wire(chip.noc, launch.cores, launch.launch.columns)
        skipping = self._skipper is not None and self._skipper.wants(launch) and timeline is None
        options: dict[str, Any] = {"dirty": self._dirty, "by_item": skipping}
        options |= {"traced": timeline.cores if timeline else (), "notes": timeline.room(launch) if timeline else 0}
        built = machine.build(launch, chip, prices, point, wiring, self._caches, **options)
        preceded = bool(self._lasting and self._passed)
        followed = bool(self._lasting) and (rehearsal or launch is not self._recording.launches[-1])
        state = as_lists(built) if self._plain else built
        run = Run(env, launch, chip, prices, point, state, rehearsal, preceded, followed)

        skippers = self._skipper.watchers() if self._skipper and skipping else ()
        for watcher in filter(None, (*skippers, self._watcher, timeline.watch if timeline else None)):
            env.process(watcher(run))
        yield env.process(run.play())
        if timeline:
            timeline.read(run)
        played = outcome(run, overhead, wiring.positions, self._dirty)
        self._carry_over(run)
        return played

    def _cached(self, launch: LaunchRecording) -> dict[str, float]:
        """Roughly the share of each buffer that the launch will find in a cache, for its DRAM load."""

        def left(distance: float) -> float:
            return max((Replacement.of(own).left(distance / own.domains) for own in self._lasting), default=0.0)

        shares = {}
        for name, size in launch.counts.distinct.items():
            since, touched = self._touched.get(name, (0, 0))
            recent = left(min(self._passed - since, self._recording.footprint)) * min(1, touched / max(1, size))
            shares[name] = max(recent, left(self._recording.footprint) * self.warm)
        return shares

    def _carry_over(self, run: Run) -> None:
        distinct = run.recording.counts.distinct
        self._touched |= {name: (self._passed, size) for name, size in distinct.items()}
        self._passed += sum(distinct.values())
        self._dirty, self._caches = only(run.machine.totals, "dirty"), run.machine.caches
        end_launch(self._caches, self._chip, run.cycles)
