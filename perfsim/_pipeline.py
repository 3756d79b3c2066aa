"""The one way from a request to a result: prepare, play, assemble."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from hwspecs.interface import Chip, ChipLike, chip_data, chip_names, load_chip
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.files import FilePath, check_writable
from hwspecs.support.ledger import one_command
from kernels_ref.interface import (
    Call,
    ConfigLike,
    Inputs,
    Kernel,
    KernelLike,
    compute,
    is_built_in,
    judge,
    load_kernel,
    prepare,
    with_inputs,
)
from kernels_ref.problems.workload import WorkloadLike, how_read
from perfsim._folding.budget import DEFAULT, EXACT, Budget
from perfsim._folding.fold import play_within
from perfsim._model.call import Conditions, Timed, Watcher
from perfsim._model.recording import Recording
from perfsim._model.run import Process, Run
from perfsim._profiles.basis import Fitted, borrowed, fitted
from perfsim._profiles.constants import with_figures
from perfsim._profiles.effects import ineffective
from perfsim._profiles.profile import Profile, ProfileLike, load_profile
from perfsim._request.advice import with_advice
from perfsim._request.case import Settings, read_case
from perfsim._request.totals import whole_model
from perfsim._results import trace as tracing
from perfsim._results.assemble import assemble
from perfsim._results.notes import call_notes, too_large
from perfsim._results.result import Replay, Result, Trace, chip_of

if TYPE_CHECKING:
    from kernels_ref.triton_interface import TritonCall

MAX_EXACT_OPS = 20_000_000_000
_STEPS_A_REPORT = 2_000_000

# Called with how much is done, and of how much.
Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Outcome:
    """A call, and how it went."""

    call: Call
    recording: Recording
    fit: Fitted
    conditions: Conditions
    timed: Timed

    @property
    def summary(self) -> dict[str, Any]:
        return {"time_us": self.timed.seconds * 1e6, "basis": self.fit.basis, "what_if": self.call.what_if}


@one_command()
def simulate(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    model: FilePath | None = None,
    tp: int | None = None,
    layer: int | None = None,
    mla_form: str | None = None,
    params: str | float | None = None,
    weight_dtype: str | None = None,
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
    of_model = {"tp": tp, "layer": layer, "mla_form": mla_form, "params": params, "weight_dtype": weight_dtype}
    case = read_case(found, workload, model=model, cache=cache, timing=timing, **of_model)
    if trace is not None:
        check_writable(trace)
    settings, verdict = case.settings, None
    prepared = partial(prepare, found, chip, config=config, timing=settings.timing)
    call = with_advice(case, partial(prepared, inputs=inputs, thorough=exact))
    if check:
        call = with_inputs(play_fastest(call, constants, settings).call if call.plan.alternatives else call, seed)
        outputs, call = compute(call, watch=True)
        verdict = judge(call, outputs).to_dict()
        done = play(call, constants, settings, EXACT, progress)
    else:
        done = play_fastest(call, constants, settings, EXACT if exact else DEFAULT, progress)

    call, spans, totals = done.call, None, None
    notes = [
        *how_read(case.own),
        *ineffective(call, settings.cache, settings.timing),
        *call_notes(call, done.recording.footprint, done.timed.seconds, settings.cache),
    ]
    if timeline or trace is not None:
        spans = tracing.trace(done.recording, done.conditions, None if isinstance(timeline, bool) else timeline)
        notes += [spans.note] if spans.note else []
        if trace is not None:
            tracing.write_trace(spans, f"{found.name} on {chip.name}", trace)
    if case.model is not None:

        def time(kernel: Kernel, fields: WorkloadLike, own: ConfigLike) -> dict[str, Any]:
            other = prepared(fields) if own is None else prepare(kernel, chip, fields, own, timing=settings.timing)
            return play_fastest(other, constants, settings).summary

        totals, remarks = whole_model(case, chip, call.problem.workload, done.summary, time)
        notes += remarks
    return assemble(
        call,
        done.timed,
        done.fit,
        cache=settings.cache,
        timing=settings.timing,
        mode="exact" if exact or check else "folded",
        check=verdict,
        model=totals,
        notes=notes,
        timeline=spans if timeline else None,
        replay=_replay(chip, done.fit, is_built_in(found), call.given.model_dump(mode="json", exclude_unset=True)),
    )


def simulate_launch(call: "TritonCall", profile: Profile, settings: Settings, exact: bool, timeline: bool) -> Result:
    """Predict one Triton launch. A result cannot run it again, so it may keep the start of its `timeline`."""
    from perfsim._results.launches import assemble_launch

    recording = Recording(call.launches, call.counts, call.chip)
    fit = borrowed(call.chip, call.launches[0].generation, profile)
    conditions = Conditions(fit.chip, fit.constants, settings.cache, settings.timing)
    timed = play_within(recording, conditions, EXACT if exact else DEFAULT)
    return assemble_launch(
        call,
        timed,
        fit,
        _replay(call.chip, fit, False, {}),
        cache=settings.cache,
        timing=settings.timing,
        mode="exact" if exact else "folded",
        notes=[*call.notes, *too_large(recording.footprint, call.chip)],
        timeline=tracing.trace(recording, conditions, most_spans=tracing.KEPT_SPANS) if timeline else None,
    )


def play(
    call: Call, profile: Profile, settings: Settings, budget: Budget = DEFAULT, progress: Progress | None = None
) -> Outcome:
    """Time a call with the constants that a profile has for it."""
    if budget is EXACT and call.operations > MAX_EXACT_OPS:
        raise Refusal(
            f"Exact mode would play {call.operations:,} tile operations; the limit is {MAX_EXACT_OPS:,}. Leave it "
            "out, as the default mode counts the same bytes, or use a smaller batch or length."
        )
    recording, fit = record(call), fitted(call, profile)
    conditions = Conditions(fit.chip, fit.constants, settings.cache, settings.timing)
    watcher = _reporter(progress, recording) if progress else None
    return Outcome(call, recording, fit, conditions, play_within(recording, conditions, budget, watcher))


def play_fastest(
    call: Call, profile: Profile, settings: Settings, budget: Budget = DEFAULT, progress: Progress | None = None
) -> Outcome:
    """The same for a call and each alternative that its plan offers. Of equal times, the plan's own choice wins."""
    outcomes = (play(own, profile, settings, budget, progress) for own in (call, *call.alternatives()))
    return min(outcomes, key=lambda outcome: outcome.timed.seconds)


def record(call: Call) -> Recording:
    call.check_stores()
    return Recording(call.launches, call.counts, call.chip)


def timeline_of(
    result: Result, kernel: Kernel | None = None, most_spans: int = tracing.MOST_SPANS, most_cores: int | None = None
) -> Trace:
    """A result's timeline, from playing its call again if it kept none."""
    if result.timeline is not None and kernel is None:
        return result.timeline
    replay = result.replay
    if kernel is None and not (replay.built_in_kernel and ".py" not in result.kernel):
        raise InputError(
            f"This result of {result.kernel} kept no timeline, and a result never runs a kernel file. "
            "Run it again with --timeline, or timeline=True."
        )
    chip = chip_of(result)
    call = prepare(kernel or result.kernel, chip, result.workload, replay.config, timing=result.timing)
    # The plan's own choice need not be the one that the result is of.
    call = next((own for own in call.alternatives() if own.config == result.config), call)
    conditions = Conditions(with_figures(chip, replay.figures), replay.constants, result.cache, result.timing)
    return tracing.trace(record(call), conditions, most_spans=most_spans, most_cores=most_cores)


def _replay(chip: Chip, fit: Fitted, built_in: bool, config: dict[str, Any]) -> Replay:
    kept = None if chip.name in chip_names() and chip == load_chip(chip.name) else chip_data(chip)
    return Replay(chip=kept, built_in_kernel=built_in, config=config, figures=fit.figures, constants=fit.constants)


def _reporter(progress: Progress, recording: Recording) -> Watcher:
    def report(run: Run) -> Process:
        earlier = sum(launch.steps for launch in recording.launches[: recording.launches.index(run.recording)])
        while True:
            yield run.after(_STEPS_A_REPORT)
            progress(earlier + run.steps, recording.steps)

    return report
