"""Searching a kernel's own config space: everything at a rough budget, then the leaders in full."""

import hashlib
import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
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
from perfsim._pipeline import Progress, play_fastest
from perfsim._profiles.profile import Profile, ProfileLike, load_profile, sendable
from perfsim._request.case import read_case
from perfsim._results.display import Table, format_settings, format_time, printable
from perfsim._results.result import NEAR_TIE, Result
from perfsim._tools.explore.caveats import Caveats, Footnotes
from perfsim._tools.explore.grid import Grid, Point, Vary
from perfsim._tools.explore.rows import paragraphs
from perfsim._tools.workers import in_order

MAX_TRIALS = 50_000
# The rough budget is rarely off by more than this, so anything further behind cannot win.
_CONTENDERS_WITHIN = 1.12
_MOST_CONTENDERS = 48


class Trial(NamedTuple):
    """A config's times on each shape, a digest of its plans, or else why it is refused."""

    config: dict[str, Any]
    times_us: tuple[float, ...] = ()
    plan: str = ""
    refusal: str = ""

    @property
    def score(self) -> float:
        """The geometric mean, which gives short and long shapes an equal say."""
        return statistics.geometric_mean([time for time in self.times_us if time]) if any(self.times_us) else 0.0


class Tuning(list[Result]):
    """The best results, best first. Each one's `tuning` has its gain, and its keys under the vendor's names."""

    @property
    def best(self) -> Result:
        return self[0]

    def table(self) -> Table:
        rows, footnotes = [], self._footnotes()
        for result in self:
            about = result.tuning or {}
            gain = "" if about["speedup"] is None else f"{about['speedup']:.2f}x"
            vendor = about["vendor_config"] if about["vendor_config"] != about["config"] else {}
            rebuilt = f"needs a rebuild for {', '.join(about['rebuild_keys'])}" * bool(about["rebuild_keys"])
            names = "\n".join(filter(None, (format_settings(about["config"]), format_settings(vendor), rebuilt)))
            basis, time = footnotes.cell(*_rests_on(result)), format_time(about["time_us"])
            rows.append(
                [
                    f"{about['rank']}{' tie' * about['near_tie']}",
                    names or "the default",
                    result.bound,
                    basis,
                    time,
                    gain,
                ]
            )
        return Table(rows, ["", "config", "bound by", "basis", "time", "over the default"], 4)

    def summary(self) -> str:
        about = self.best.tuning or {}
        lines = [
            *self._footnotes().lines,
            f"Tried {about['tried']:,} configs: {about['refused']:,} do not fit or are refused, and "
            f"{about['merged']:,} have the same plan as another.",
            f"The default takes {format_time(about['default_time_us'])}."
            if about["default_time_us"] is not None
            else "The default is refused.",
        ]
        if about["near_tie"]:
            lines.append(f"A tie is within {NEAR_TIE:.0%} of the best, which is closer than the model can tell apart.")
        if any((result.tuning or {})["rebuild_keys"] for result in self):
            lines.append("--no-rebuild tries only what the real kernel takes as arguments.")
        if len(about["times_us"]) > 1:
            lines.append(f"Times are geometric means over {len(about['times_us'])} shapes.")
        return "\n".join([*lines, *(f"{key} has no effect here." for key in about["no_effect"])])

    def __repr__(self) -> str:
        return f"{self.table().text()}\n{printable(self.summary())}"

    def _repr_html_(self) -> str:
        return self.table().html() + paragraphs(self.summary())

    def _footnotes(self) -> Footnotes:
        return Footnotes(run for result in self for run in _rests_on(result))


def _rests_on(result: Result) -> list[Caveats]:
    shapes = (result.tuning or {}).get("shapes")
    return [Caveats(**own) for own in shapes] if shapes else [Caveats.of_result(result)]


def tune(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    vary: Vary | None = None,
    include: Iterable[str] = (),
    rebuild: bool = True,
    top: int = 5,
    jobs: int | None = None,
    profile: ProfileLike = None,
    progress: Progress | None = None,
    **settings: Any,
) -> Tuning:
    """The `top` fastest configs. Keys in `config` stay fixed.

    With workload fields in `vary`, one config must serve all those shapes; a config key there gives the
    values to try. Keys that change the numbers, or that no vendor ships, are tried only if in `include`.
    Without `rebuild`, only values that the real kernel's caller can set are tried.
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

    def attempt(budget: Budget, tried: Sequence[dict[str, Any]], report: Progress | None) -> list[Trial]:
        return in_order(partial(_trial, shapes, sendable(profile), budget), tried, jobs, report)

    trials = attempt(ROUGH, configs, progress)
    distinct: dict[str, Trial] = {}
    for trial in trials[1:] + trials[:1] if own else trials:
        if not trial.refusal and (trial.config or not own):
            distinct.setdefault(trial.plan, trial)
    if not distinct:
        raise Refusal(f"None of the {len(trials)} configs tried can run. The first: {trials[bool(own)].refusal}")
    ranked = sorted(distinct.values(), key=lambda trial: trial.score)
    close = sum(trial.score <= ranked[0].score * _CONTENDERS_WITHIN for trial in ranked)
    leaders = [trial.config for trial in ranked[: max(2 * top, min(close, _MOST_CONTENDERS))]]
    default, *finals = attempt(DEFAULT, [{}, *leaders], None)
    if not (default.refusal or own or any(trial.plan == default.plan for trial in finals)):
        finals.insert(0, default)

    refused = sum(bool(trial.refusal) for trial in trials)
    search = {"tried": len(trials), "refused": refused, "merged": len(trials) - refused - len(distinct)}
    shared = search | {
        "no_effect": _idle_keys(space, trials),
        "default_time_us": None if default.refusal else default.score,
    }
    best = sorted(finals, key=lambda trial: trial.score)[:top]
    tied = [trial for trial in best if trial.score <= (1 + NEAR_TIE) * best[0].score]
    return Tuning(
        _result(found, shapes, profile, space, trial, shared | {"rank": rank, "near_tie": rank <= len(tied) > 1})
        for rank, trial in enumerate(best, 1)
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


def _trial(shapes: list[Point], profile: Profile | str | None, budget: Budget, config: dict[str, Any]) -> Trial:
    times, digest = [], hashlib.sha256()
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
    return Trial(config, tuple(times), digest.hexdigest())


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


def _result(
    kernel: Kernel,
    shapes: list[Point],
    profile: ProfileLike,
    keys: Iterable[str],
    trial: Trial,
    shared: dict[str, Any],
) -> Result:
    """The full result on the slowest shape, with what the time on each shape rests on."""
    results = [replace(shape, config=shape.config | trial.config).simulate(sendable(profile)) for shape in shapes]
    result = results[trial.times_us.index(max(trial.times_us))]
    # Over several shapes, a key that is left to the plan has no one value.
    chosen = {key: result.config.get(key) if len(shapes) == 1 else trial.config.get(key) for key in keys}
    chosen = {key: value for key, value in chosen.items() if value is not None}
    default = shared["default_time_us"]
    about = {
        "config": chosen,
        "vendor_config": {kernel.vendor_names.get(k, k): v for k, v in chosen.items()},
        "rebuild_keys": list(dict.fromkeys(key for own in results for key in own.plan.get("rebuild_keys", ()))),
    }
    about |= {
        "time_us": trial.score,
        "times_us": list(trial.times_us),
        "shapes": [Caveats.of_result(own)._asdict() for own in results],
        "speedup": default / trial.score if default else None,
    }
    return result.model_copy(update={"tuning": about | shared})
