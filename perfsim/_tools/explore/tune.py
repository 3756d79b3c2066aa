"""Searching a kernel's own config space: at a rough budget, and then the leaders in full."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError, Refusal, shown, unknown
from kernels_ref.interface import (
    Call,
    Choices,
    ConfigLike,
    Kernel,
    KernelLike,
    guarding,
    load_kernel,
    prepare,
    rebuild_keys,
)
from kernels_ref.ir.errors import KernelError, source_of
from kernels_ref.problems.workload import WorkloadLike, given_fields
from perfsim._folding.budget import DEFAULT, ROUGH, Budget
from perfsim._model.compiling import prefer_compiled
from perfsim._pipeline import Progress, play_fastest
from perfsim._profiles.profile import Profile, ProfileLike, load_profile, sendable
from perfsim._request.case import read_case
from perfsim._results.result import NEAR_TIE, Result
from perfsim._tools.explore.caveats import Caveats
from perfsim._tools.explore.grid import Grid, Point, Vary
from perfsim._tools.explore.search import Search
from perfsim._tools.explore.tuning import Tuning
from perfsim._tools.workers import Crew

MAX_TRIALS = 50_000
# The steps that a search plays for each shape before it looks for a place to stop.
_EFFORT = 3_000_000
# Planning a call, and taking shortcuts in it, last about as long as this many steps.
_PLANNING, _SKIPPING = 12_000, 60_000
# The rough budget may have misplaced these.
_RUNNERS_UP = 5


class Trial(NamedTuple):
    """A config's times on each shape, a digest of its plans, or else why it is refused."""

    config: dict[str, Any]
    times_us: tuple[float, ...] = ()
    plan: str = ""
    refusal: str = ""
    chosen: Mapping[str, Any] = {}
    """The config with all that the plan decided."""
    effort: float = _PLANNING
    skipped: bool = False
    """Whether a shortcut was taken, so that a larger budget may give other times."""

    @property
    def score(self) -> float:
        """The geometric mean, which gives short and long shapes an equal say."""
        return statistics.geometric_mean([time for time in self.times_us if time]) if any(self.times_us) else 0.0


def tune(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    vary: Vary | None = None,
    include: Iterable[str] = (),
    rebuild: bool = True,
    exhaustive: bool = False,
    top: int = 5,
    jobs: int | None = None,
    profile: ProfileLike = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Tuning:
    """The `top` fastest configs. Keys in `config` stay fixed.

    With workload fields in `vary`, one config must serve all those shapes; a config key there gives the
    values to try. Keys that change the numbers, or that no vendor ships, are tried only if in `include`.
    Without `rebuild`, only values that the real kernel's caller can set are tried. A space that is slow to play is
    searched from the fastest configs outwards, unless `exhaustive`.
    """
    if top < 1:
        raise InputError(f"top is {top}, but should be 1 or more.")
    found = load_kernel(kernel)
    grid = Grid(found, hardware, given_fields(workload) | given_fields(settings), config, vary)
    grid.refuse_set_and_varied()
    if len(grid.kernels) > 1 or len(grid.all_chips) > 1:
        raise InputError("tune takes one kernel and one chip. Run it for each, or compare them with a sweep.")
    own = {key: grid.axes.pop(key) for key in list(grid.axes) if grid.kinds[key] == "config"}
    shapes = [grid.point(labels) for labels in grid.labels()]
    with guarding(found):
        found.configure(grid.config)
        space = _space(found, shapes, [include] if isinstance(include, str) else include, own)
    space = {key: values for key, values in space.items() if key not in grid.config}
    if (count := math.prod(map(len, space.values())) * len(shapes)) > MAX_TRIALS:
        raise InputError(f"That is {count:,} trials; the limit is {MAX_TRIALS:,}. Fix some keys, or vary fewer shapes.")
    configs = [{}, *(dict(zip(space, values, strict=True)) for values in itertools.product(*space.values()) if space)]
    if not rebuild:
        with guarding(found):
            configs = list({repr(kept): kept for kept in (_as_shipped(shapes, each) for each in configs)}.values())

    prefer_compiled()
    rough, full = (partial(_trial, shapes, sendable(profile), budget) for budget in (ROUGH, DEFAULT))
    with Crew(jobs) as crew:
        trials = (
            crew.in_order(rough, configs, progress)
            if exhaustive
            else _searched(crew, rough, space, configs, _EFFORT * len(shapes), progress)
        )
        leaders, distinct = _leaders(trials, top + _RUNNERS_UP, with_default=not own)
        replayed = iter(crew.in_order(full, [trial.config for trial in (trials[0], *leaders) if trial.skipped]))
        default, *finals = (next(replayed) if trial.skipped else trial for trial in (trials[0], *leaders))
        if not (default.refusal or own or any(trial.plan == default.plan for trial in finals)):
            finals.insert(0, default)
        best = sorted(finals, key=lambda trial: trial.score)[:top]
        results = crew.in_order(partial(_simulated, shapes, sendable(profile)), [trial.config for trial in best])

    refused, ties = sum(bool(t.refusal) for t in trials), sum(t.score <= (1 + NEAR_TIE) * best[0].score for t in best)
    shared = {
        "configs": len(configs),
        "tried": len(trials),
        "refused": refused,
        "merged": len(trials) - refused - distinct,
        "no_effect": _idle_keys(space, trials),
        "default_time_us": None if default.refusal else default.score,
    }
    return Tuning(
        _result(found, each, space, trial, shared | {"rank": rank, "near_tie": rank <= ties > 1})
        for rank, (trial, each) in enumerate(zip(best, results, strict=True), 1)
    )


def tuned_point(point: Point, profile: Profile | str | None, rebuild: bool) -> tuple[Point, dict[str, Any]]:
    """A point with its best config, and what the tuner says of that. It runs in this process alone."""
    best = tune(
        point.kernel(), point.chip, point.workload, point.config, rebuild=rebuild, top=1, jobs=1, profile=profile
    )[0]
    return replace(point, config=best.replay.config), best.tuning or {}


def _space(kernel: Kernel, shapes: list[Point], include: Iterable[str], own: Choices) -> dict[str, list[Any]]:
    space: dict[str, list[Any]] = {}
    for shape in shapes:
        for key, values in kernel.choices(kernel.pose(read_case(kernel, shape.workload).fields()), shape.chip).items():
            if kernel.key(key) not in kernel.config.model_fields or isinstance(values, str):
                raise KernelError(
                    f"{source_of(kernel.space if callable(kernel.space) else kernel.plan)}: the space of {kernel.name} "
                    f"gives {shown(values)} for {shown(key)}. Give a list of values for a key of its config."
                )
            space[key] = list(dict.fromkeys([*space.get(key, ()), *values]))
    for given in include:
        if (key := kernel.key(given)) not in (*kernel.optional_space, *space):
            raise unknown(f"optional key of {kernel.name}", given, kernel.optional_space)
        space[key] = list(kernel.optional_space.get(key) or space[key])
    return space | {key: list(values) for key, values in own.items()}


def _as_shipped(shapes: list[Point], config: dict[str, Any]) -> dict[str, Any]:
    """A config less the keys whose values would need the real kernel rebuilt."""
    for shape in shapes:
        with suppress(Refusal):  # its trial says so
            if rebuilt := config.keys() & rebuild_keys(replace(shape, config=shape.config | config).plan().notes):
                return _as_shipped(shapes, {key: value for key, value in config.items() if key not in rebuilt})
    return config


def _searched(
    crew: Crew,
    attempt: Callable[[dict[str, Any]], Trial],
    space: Choices,
    configs: list[dict[str, Any]],
    effort: float,
    progress: Progress | None,
) -> list[Trial]:
    """The trials of a search that starts at the default, in the order of `configs`."""
    trials = {0: attempt(configs[0])}
    search, numbers = Search(space, configs, trials[0].chosen, effort), [0]
    while numbers:
        for number in numbers:
            search.learn(number, None if trials[number].refusal else trials[number].score, trials[number].effort)
        numbers = search.next_round()
        if progress:
            spent = int(len(configs) * sum(trial.effort for trial in trials.values()) / effort)
            progress(min(max(len(trials), spent), len(configs) - 1) if numbers else len(configs), len(configs))
        trials |= zip(numbers, crew.in_order(attempt, [configs[number] for number in numbers]), strict=True)
    return [trials[number] for number in sorted(trials)]


def _leaders(trials: list[Trial], count: int, with_default: bool) -> tuple[list[Trial], int]:
    """The fastest trials of different plans, and how many plans there are."""
    distinct: dict[str, Trial] = {}
    for trial in trials[not with_default :]:
        if not trial.refusal and (trial.config or with_default):
            distinct.setdefault(trial.plan, trial)
    if not distinct:
        first = trials[min(not with_default, len(trials) - 1)]
        raise Refusal(f"None of the {len(trials)} configs tried can run. The first: {first.refusal}")
    return sorted(distinct.values(), key=lambda trial: trial.score)[:count], len(distinct)


def _trial(shapes: list[Point], profile: Profile | str | None, budget: Budget, config: dict[str, Any]) -> Trial:
    times, digest, effort, skipped = [], hashlib.sha256(), 0.0, False
    for shape in shapes:
        kernel = shape.kernel()
        case = read_case(kernel, shape.workload)
        try:
            given = shape.config | config
            call = prepare(kernel, shape.chip, case.fields(), given, advise=False, timing=case.settings.timing)
        except Refusal as refusal:
            return Trial(config, refusal=str(refusal))
        if config.keys() & call.plan.facts.get("what_if_keys", ()):
            return Trial(config, refusal=" ".join(call.plan.notes))
        done = play_fastest(call, load_profile(profile), case.settings, budget)
        times.append(1e6 * done.timed.seconds)
        digest.update(_fingerprint(done.call))
        played = done.recording.steps * (1 - done.timed.skipped_share) * (1 + (case.settings.cache == "warm"))
        effort += (_PLANNING + played + _SKIPPING * bool(done.timed.skipped_share)) * (1 + len(call.plan.alternatives))
        skipped |= bool(done.timed.skipped_share or call.plan.alternatives)
    return Trial(config, tuple(times), digest.hexdigest(), "", done.call.config, effort, skipped)


def _fingerprint(call: Call) -> bytes:
    """Equal for two calls that do the same things in the same places."""
    parts: list[Any] = []
    for launch in call.launches:
        arrays = [launch.task, launch.coordinates, launch.core, *(tasks.parameters for tasks in launch.groups)]
        parts += [array.tobytes() for array in arrays if array is not None]
        parts += [launch.generation, launch.cores, min(launch.resident, -(-len(launch) // launch.cores))]
        parts += [launch.columns, launch.cluster, *(repr(tasks.program.body) for tasks in launch.groups)]
    return repr(parts).encode()


def _idle_keys(space: dict[str, list[Any]], trials: list[Trial]) -> list[str]:
    """The keys that never change the time, whatever the others are."""
    idle = []
    for key in space:
        groups: dict[str, list[tuple[float, ...]]] = {}
        for trial in trials[1:]:
            if not trial.refusal:
                groups.setdefault(repr(trial.config | {key: None}), []).append(trial.times_us)
        if any(len(times) > 1 for times in groups.values()) and all(len(set(times)) == 1 for times in groups.values()):
            idle.append(key)
    return idle


def _simulated(shapes: list[Point], profile: Profile | str | None, config: dict[str, Any]) -> list[Result]:
    return [replace(shape, config=shape.config | config).simulate(profile) for shape in shapes]


def _result(kernel: Kernel, results: list[Result], keys: Iterable[str], trial: Trial, shared: dict[str, Any]) -> Result:
    """The full result on the slowest shape, with what the time on each shape rests on."""
    result = results[trial.times_us.index(max(trial.times_us))]
    # Over several shapes, a key that is left to the plan has no one value.
    chosen = {key: result.config.get(key) if len(results) == 1 else trial.config.get(key) for key in keys}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    default = shared["default_time_us"]
    about: dict[str, Any] = {
        "config": chosen,
        "vendor_config": {kernel.vendor_names.get(k, k): v for k, v in chosen.items()},
        "rebuild_keys": list(dict.fromkeys(key for own in results for key in own.plan.get("rebuild_keys", ()))),
        "time_us": trial.score,
        "times_us": list(trial.times_us),
        "shapes": [Caveats.of_result(own)._asdict() for own in results],
        "speedup": default / trial.score if default else None,
    }
    return result.model_copy(update={"tuning": about | shared})
