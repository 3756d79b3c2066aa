"""Running claims."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from hwspecs.support.errors import InputError, shown
from perfsim._pipeline import Progress
from perfsim._profiles.profile import Profile, ProfileLike, sendable
from perfsim._results.display import format_settings
from perfsim._tools.claims.cases import Case, Run, cases_of, run_of
from perfsim._tools.claims.claim import Claim, ClaimLike, Published, load_claims, published
from perfsim._tools.claims.observed import BASELINE, Absent, Observed
from perfsim._tools.claims.outcome import Outcome
from perfsim._tools.claims.verdict import judge, unchecked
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
                    judge(claim, _observed(claim, [case], answers))
    keys = [key for key in todo if key not in answers]
    for done, (index, answer) in enumerate(each(work, [todo[key] for key in keys], jobs), 1):
        answers[keys[index]] = answer
        if progress:
            progress(done, len(keys))
    return [_outcome(claim, cases, answers) for claim, cases in zip(loaded, grids, strict=True)]


def assert_claim(claim: ClaimLike | None = None, /, *, profile: ProfileLike = None, **keys: Any) -> None:
    """For a test: raise `AssertionError`, with the smallest failing case, unless a claim holds.

    The claim is a formula file, a built-in name, a dict, or the keys of one given directly. A doubt about
    the claim itself, such as that nothing could break it, is a `UserWarning`.
    """
    __tracebackhide__ = True
    if keys and not (claim is None or isinstance(claim, Mapping)):
        raise InputError(f"Give either {shown(claim)} or the keys of a claim, not both.")
    outcomes = check_claims(
        dict(claim or {}) | keys if claim is None or isinstance(claim, Mapping) else claim, profile=profile
    )
    for outcome in outcomes:
        for warning in outcome.warnings:
            warnings.warn(f"Claim {shown(outcome.name)}: {warning}", stacklevel=2)
    if failed := [outcome for outcome in outcomes if not outcome.passed]:
        raise AssertionError("\n".join(map(str, failed)))


def _answer(profile: Profile | str | None, job: Job) -> Run | list[Observed] | str:
    if not isinstance(job, str):
        return run_of(profile, job)
    from perfsim._tools.claims import probes

    try:
        return list(getattr(probes, job)(profile)) or "no case could be run"
    except InputError as error:
        return str(error)


def _outcome(claim: Claim, cases: list[Case], answers: Mapping[Any, Any]) -> Outcome:
    if claim.measured is None:
        return unchecked(claim, claim.unchecked)
    if probe := getattr(claim, "probe", ""):
        return unchecked(claim, answers[probe]) if isinstance(answers[probe], str) else judge(claim, answers[probe])
    with _naming(claim):
        return judge(claim, _observed(claim, cases, answers))


def _observed(claim: Claim, cases: list[Case], answers: Mapping[Any, Any]) -> list[Observed]:
    names, observed = {name for formula in claim.formulas().values() for name in formula.names}, []
    for case in cases:
        runs: dict[str, Run] = {}
        for prefix, point in (("", case.point), (BASELINE, case.baseline)):
            if point is not None:
                if isinstance(answer := answers[point.identity, claim.check], str):
                    which = "the baseline of the case" if prefix else "the case"
                    raise InputError(f"{which} {format_settings(point.labels)}: {answer}")
                runs[prefix] = answer
        observed.append(_joined(case, runs, names))
    return observed


def _joined(case: Case, runs: Mapping[str, Run], names: set[str]) -> Observed:
    """A case's runs as one, with each run's names after its prefix."""
    numbers, inputs, absent = dict(case.given), set(case.given), dict[str, Absent]()
    for prefix, run in runs.items():
        numbers |= {prefix + name: value for name, value in run.numbers.items()}
        read = {prefix + name: name for name in run.numbers if prefix + name in names}
        inputs |= {full for full, name in read.items() if name in run.inputs}
        absent |= {full: why for full, name in read.items() if (why := run.absent(name))}
    own, baseline = runs[""], runs.get(BASELINE)
    theirs = [f"In the baseline: {note}" for note in (baseline.notes if baseline else ()) if note not in own.notes]
    return Observed(
        case.labels,
        numbers,
        grounds=tuple(run.ground for run in runs.values()),
        notes=(*own.notes, *theirs),
        inputs=frozenset(inputs),
        absent=absent,
        own_baseline=baseline is not None and (baseline.ground, baseline.call) == (own.ground, own.call),
    )


@contextmanager
def _naming(claim: Claim) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"Claim {shown(claim.name)}: {error}") from None
