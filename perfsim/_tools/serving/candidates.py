"""Which kernels might run a model on a chip, and how each does."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref.interface import Kernel, Untaken, guarding, kernel_names, load_kernel
from perfsim._profiles.profile import Profile
from perfsim._request.case import read_case
from perfsim._request.forms import INDEXER, SELECTION, form_of
from perfsim._request.remarks import lacking, served_form
from perfsim._results.result import Result
from perfsim._tools.explore.grid import Point
from perfsim._tools.explore.tune import tuned_point

# It runs on any chip, but nobody ships it.
STAND_IN = "flash"


class Attempt(NamedTuple):
    """A kernel on a chip: its result, or why it has none."""

    kernel: str
    result: Result | None = None
    refusal: str = ""
    mla_form: str | None = None
    whole: bool = True
    """Whether it has all of the model's features, such as sinks."""

    @property
    def order(self) -> tuple[bool, float]:
        """A kernel that leaves part of the model out wins only if no other runs."""
        assert self.result and self.result.model
        return not self.whole, self.result.model["total_us"]


def vendor_kernels() -> list[Kernel]:
    """The built-in attention kernels that someone ships."""
    found = map(load_kernel, kernel_names())
    return [own for own in found if own.runs_on and form_of(own, "absorbed") not in (INDEXER, SELECTION)]


def written_for(kernels: Sequence[Kernel], chip: Chip) -> list[Kernel]:
    return [own for own in kernels if own.runs_on is None or chip.architecture in own.runs_on]


def attempt_each(profile: Profile | str | None, tune: bool, task: tuple[list[Point], Point | None]) -> list[Attempt]:
    """A chip's kernels and then, if none of them runs, the stand-in."""
    points, stand_in = task
    attempts = [_attempt(profile, tune, point) for point in points]
    if stand_in and not any(own.result for own in attempts):
        attempts.append(_attempt(profile, tune, stand_in))
    return attempts


def _attempt(profile: Profile | str | None, tune: bool, point: Point) -> Attempt:
    """Run a point's kernel as a server would, if the real one takes the call and every layer of the model."""
    kernel = point.kernel()
    with guarding(kernel):
        try:
            workload: dict[str, Any] = {"mla_form": served_form(read_case(kernel, point.workload))} | point.workload
            point = replace(point, workload=workload)
            _check_real(point)
            result = (tuned_point(point, profile, rebuild=False)[0] if tune else point).simulate(profile)
        except Refusal as refusal:
            return Attempt(kernel.name, refusal=" ".join(str(refusal).split()))
    assert result.model
    if result.model["total_us"] is None:
        return Attempt(kernel.name, refusal=next(note for note in result.notes if note.startswith("There is no total")))
    case = read_case(kernel, workload)
    return Attempt(kernel.name, result, "", case.layer[1].latent and case.settings.mla_form, not lacking(case))


def _check_real(point: Point) -> None:
    plan = point.plan()
    if plan.runs_on and point.chip.architecture not in plan.runs_on:
        raise Refusal(f"The real kernel runs this call only on {' or '.join(plan.runs_on)}.")
    if untaken := [note for note in plan.notes if plan.what_if or isinstance(note, Untaken)]:
        raise Refusal(untaken[0])
