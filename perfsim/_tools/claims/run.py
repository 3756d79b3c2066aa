"""Running claims."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hwspecs.support.errors import InputError, shown
from perfsim._pipeline import Progress
from perfsim._profiles.profile import Profile, ProfileLike, sendable
from perfsim._results.display import format_settings
from perfsim._tools.claims.cases import Case, Numbers, cases_of, numbers_of
from perfsim._tools.claims.claim import Claim, ClaimLike, Published, load_claims, published
from perfsim._tools.claims.verdict import Observed, Outcome, judge, unchecked
from perfsim._tools.explore.grid import Point
from perfsim._tools.workers import each

# A run and whether it computes its output, or the name of a probe.
Job = tuple[Point, bool] | str


def check_claims(
    *claims: ClaimLike, profile: ProfileLike = None, jobs: int | None = None, progress: Progress | None = None
) -> list[Outcome]:
    """Check claims given as dicts, formula files or built-in names; by default, all built-in ones."""
    loaded = load_claims(claims) if claims else list(published())
    work, answers = partial(_answer, sendable(profile)), dict[Any, Any]()
    grids: list[list[Case]] = []
    todo: dict[Any, Job] = {}
    for claim in loaded:
        probe = getattr(claim, "probe", "")
        with _naming(claim):
            grids.append([] if claim.measured is None or probe else cases_of(claim))
            todo |= {probe: probe} if probe else {}
            for number, case in enumerate(grids[-1]):
                runs = {(p.identity, claim.check): (p, claim.check) for p in (case.point, case.baseline) if p}
                todo |= runs
                if not number and not isinstance(claim, Published):  # so that a misspelt name is refused at once
                    answers |= {key: work(run) for key, run in runs.items() if key not in answers}
                    judge(claim, [_observed(claim, case, answers)])
    keys = [key for key in todo if key not in answers]
    for done, (index, answer) in enumerate(each(work, [todo[key] for key in keys], jobs), 1):
        answers[keys[index]] = answer
        if progress:
            progress(done, len(keys))
    return [_outcome(claim, cases, answers) for claim, cases in zip(loaded, grids, strict=True)]


def assert_claim(claim: ClaimLike | None = None, /, *, profile: ProfileLike = None, **keys: Any) -> None:
    """For a test: raise `AssertionError`, with the smallest failing case, unless a claim holds.

    The claim is a formula file, a built-in name, a dict, or the keys of one given directly.
    """
    __tracebackhide__ = True
    if keys and not (claim is None or isinstance(claim, Mapping)):
        raise InputError(f"Give either {shown(claim)} or the keys of a claim, not both.")
    outcomes = check_claims(
        dict(claim or {}) | keys if claim is None or isinstance(claim, Mapping) else claim, profile=profile
    )
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        raise AssertionError("\n".join(map(str, failed)))


def _answer(profile: Profile | str | None, job: Job) -> Numbers | list[Observed] | str:
    if not isinstance(job, str):
        return numbers_of(profile, job)
    from perfsim._tools.claims import probes

    try:
        return list(getattr(probes, job)(profile))
    except InputError as error:
        return str(error)


def _outcome(claim: Claim, cases: list[Case], answers: Mapping[Any, Any]) -> Outcome:
    if claim.measured is None:
        return unchecked(claim, claim.unchecked)
    if probe := getattr(claim, "probe", ""):
        return unchecked(claim, answers[probe]) if isinstance(answers[probe], str) else judge(claim, answers[probe])
    with _naming(claim):
        return judge(claim, [_observed(claim, case, answers) for case in cases])


def _observed(claim: Claim, case: Case, answers: Mapping[Any, Any]) -> Observed:
    numbers = dict(case.given)
    for prefix, point in (("", case.point), ("baseline_", case.baseline)):
        if point is not None:
            answer = answers[point.identity, claim.check]
            if isinstance(answer, str):
                raise InputError(
                    f"the {'baseline of the ' * bool(prefix)}case {format_settings(point.labels)}: {answer}"
                )
            numbers |= {prefix + name: value for name, value in answer.items()}
    return Observed(case.labels, numbers)


@contextmanager
def _naming(claim: Claim) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Claim {shown(claim.name)}: {error}") from None
