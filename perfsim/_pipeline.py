"""One call, end to end: plan, record, play, and explain."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from hwspecs.interface import Chip, ChipLike, chip_data, chip_names, load_chip
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.files import FilePath, check_writable
from hwspecs.support.units import format_bytes
from kernels_ref._api.execute import Inputs, check_work, count_ops
from kernels_ref._calls.arrays import generate, pose
from kernels_ref._calls.compute import compute
from kernels_ref._calls.prepare import Schedule, schedule
from kernels_ref._calls.registry import KernelLike, is_built_in, load_kernel
from kernels_ref._frontends.tiles.skeleton import Recorded, Skeleton, Studio
from kernels_ref._kernel import ConfigLike, Kernel
from kernels_ref.problems.problem import Problem
from kernels_ref.problems.workload import WorkloadLike
from perfsim._engine.call import play
from perfsim._engine.launch import EXACT, FOLDED
from perfsim._engine.recording import Recording, record
from perfsim._profiles.basis import Fitted, fitted
from perfsim._profiles.constants import with_figures
from perfsim._profiles.profile import Profile, ProfileLike, load_profile
from perfsim._request.case import Case, read_case
from perfsim._request.totals import whole_model
from perfsim._results import trace as tracing
from perfsim._results.assemble import assemble
from perfsim._results.result import Replay, Result, Trace

MAX_EXACT_OPS = 400_000_000
_MOST_VERIFIED_ITERATIONS = 20_000

# Called with how much is done, and of how much.
Progress = Callable[[int, int], None]


def simulate(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    model: FilePath | None = None,
    tp: int | None = None,
    layer: int | None = None,
    cache: str | None = None,
    timing: str | None = None,
    profile: ProfileLike = None,
    exact: bool = False,
    check: bool = False,
    inputs: Inputs = None,
    seed: int = 0,
    timeline: bool | Collection[int] = False,
    trace: FilePath | None = None,
    progress: Progress | None = None,
) -> Result:
    """Predict one call of a kernel on a chip (default: the kernel's home chip).

    `exact` plays every tile operation. `check` also computes the output, from `inputs` or from random ones,
    and plays that very run. `timeline` keeps what each core, or each of the given cores, did when; `trace`
    writes that to a file for Perfetto. Raises `Refusal` if the kernel or the chip cannot run the call, and
    `InputError` for any other bad input.
    """
    found = load_kernel(kernel)
    chip, constants = load_chip(hardware or found.home), load_profile(profile)
    case = read_case(found, workload, model=model, tp=tp, layer=layer, cache=cache, timing=timing)
    if trace is not None:
        check_writable(trace)
    problem, arrays = (found.pose(case.fields()), None) if inputs is None else pose(found, case.fields(), inputs)
    planned, verdict = schedule(found, problem, config, chip), None
    if check:
        check_work(planned)
        arrays = generate(problem, seed) if arrays is None else arrays
        output, planned = compute(planned, arrays, watch=True)
        verdict = problem.check(arrays, output).to_dict()
    elif exact:
        if (ops := count_ops(planned)) > MAX_EXACT_OPS:
            raise Refusal(
                f"Exact mode would play {ops:,} tile operations; the limit is {MAX_EXACT_OPS:,}. Leave it out, as "
                "the default mode counts the same bytes, or use a smaller batch or length."
            )
        planned = _verified(planned)
    elif not is_built_in(found):
        planned = _verified(planned, _MOST_VERIFIED_ITERATIONS)

    recording = record(planned)
    fit = fit_for(recording, constants)
    settings, stepwise = case.settings, exact or check
    counter = _counter(progress, recording.steps) if progress and stepwise else None
    call = play(
        recording,
        fit.chip,
        fit.constants,
        EXACT if stepwise else FOLDED,
        settings.cache,
        settings.timing,
        None,
        counter,
    )
    notes, spans, totals = _notes(recording, fit), None, None
    if timeline or trace is not None:
        cores = None if isinstance(timeline, bool) else timeline
        spans = tracing.trace(recording, fit, settings.cache, settings.timing, cores)
        notes += [spans.note] if spans.note else []
        if trace is not None:
            tracing.write_trace(spans, f"{found.name} on {chip.name}", trace)
    if case.model is not None:
        time = partial(_seconds, case, chip, config, constants)
        totals, remarks = whole_model(case, chip, problem.workload, call.seconds, time)
        notes += remarks
    return assemble(
        recording,
        call,
        fit,
        cache=settings.cache,
        timing=settings.timing,
        mode="exact" if stepwise else "folded",
        check=verdict,
        model=totals,
        notes=notes,
        timeline=spans if timeline else None,
        replay=Replay(
            chip=None if chip.name in chip_names() and chip == load_chip(chip.name) else chip_data(chip),
            built_in_kernel=is_built_in(found),
            config=found.configure(config).model_dump(mode="json", exclude_unset=True),
            figures=fit.figures,
            constants=fit.constants,
        ),
    )


def fit_for(recording: Recording, profile: Profile) -> Fitted:
    """The constants for a recording. The launch with the most FLOPs says what they rest on."""
    launches = sorted(recording.launches, key=lambda launch: -launch.counts.flops)
    return fitted(recording.schedule.chip, [launch.generation for launch in launches], profile)


def timeline_of(result: Result, kernel: Kernel | None = None, most_spans: int = tracing.MOST_SPANS) -> Trace:
    """A result's timeline, from playing its call again if it kept none."""
    if result.timeline is not None and kernel is None:
        return result.timeline
    replay = result.replay
    if kernel is None and not (replay.built_in_kernel and ".py" not in result.kernel):
        raise InputError(
            f"This result of {result.kernel} kept no timeline, and a result never runs a kernel file. "
            "Run it again with --timeline, or timeline=True."
        )
    kernel = kernel or load_kernel(result.kernel)
    chip = load_chip(result.hardware) if replay.chip is None else Chip.parse(replay.chip, "the result's chip")
    recording = record(schedule(kernel, kernel.pose(result.workload), replay.config, chip))
    fit = Fitted(with_figures(chip, replay.figures), replay.figures, replay.constants, result.basis, None, "")
    return tracing.trace(recording, fit, result.cache, result.timing, most_spans=most_spans)


def _seconds(case: Case, chip: Chip, config: ConfigLike, profile: Profile, problem: Problem) -> float:
    recording = record(schedule(case.kernel, problem, config, chip))
    fit = fit_for(recording, profile)
    return play(recording, fit.chip, fit.constants, FOLDED, case.settings.cache, case.settings.timing).seconds


def _verified(planned: Schedule, most: float = float("inf")) -> Schedule:
    """Compare each folded recording with an unrolled one, which catches what three iterations cannot show."""
    launches, studio = [], Studio()
    for scheduled in planned.launches:
        longest: dict[Skeleton, tuple[int, Recorded]] = {}
        for task in scheduled.tasks:
            length = sum(getattr(slot, "_count", 0) for slot in task.slots)
            if longest.get(task.skeleton, (-1,))[0] < length <= most and not task.skeleton.unrolled_because:
                longest[task.skeleton] = length, task
        wrong = {
            s for s, (_, task) in longest.items() if studio.unrolled(task.task, "").skeleton.parts != task.expanded()
        }
        because = "its operations change in later iterations"
        tasks = [studio.unrolled(task.task, because) if task.skeleton in wrong else task for task in scheduled.tasks]
        launches.append(replace(scheduled, tasks=tasks))
    return replace(planned, launches=launches)


def _counter(progress: Progress, total: int) -> Callable[[int], None]:
    done = 0

    def advance(steps: int) -> None:
        nonlocal done
        progress(done := done + steps, total)

    return advance


def _notes(recording: Recording, fit: Fitted) -> list[str]:
    tasks = (task for launch in recording.schedule.launches for task in launch.tasks)
    reasons = dict.fromkeys(task.skeleton.unrolled_because for task in tasks)
    notes = [f"A loop was unrolled, which is slow to simulate, because {reason}." for reason in reasons if reason]
    if recording.footprint > (capacity := fit.chip.dram.capacity):
        notes.append(
            f"Warning: this call's tensors take {format_bytes(recording.footprint)}, which exceeds the "
            f"{format_bytes(capacity)} of memory on {fit.chip.name}."
        )
    return notes
