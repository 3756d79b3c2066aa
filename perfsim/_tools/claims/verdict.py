"""From the numbers of a claim's cases to its verdict."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from hwspecs.support.errors import InputError, suggestion
from perfsim._results.display import format_settings
from perfsim._tools.claims import vacuity
from perfsim._tools.claims.claim import Claim, Verdict
from perfsim._tools.claims.comparing import RELATIONS, Comparison, compare, number
from perfsim._tools.claims.formula import Formula
from perfsim._tools.claims.observed import Observed, is_predicted
from perfsim._tools.claims.outcome import Finding, Outcome
from perfsim._tools.explore.grid import plain_value

_TAKEN = {"max": "the largest", "min": "the smallest", "mean": "the mean", "geomean": "the geometric mean"}


def judge(claim: Claim, observed: Sequence[Observed]) -> Outcome:
    formulas = claim.formulas()
    for key in (key for condition in _conditions(claim) for key in condition if key not in observed[0].labels):
        raise InputError(f"only_when names '{key}', which is not varied. {suggestion(key, observed[0].labels)}")
    cases = sorted(observed, key=lambda case: (case.numbers.get("flops", 0), case.numbers.get("requested_bytes", 0)))
    compared = compare(claim, formulas, cases)
    failed = [comparison for comparison in compared if not comparison.passed]
    inside = [comparison for comparison in compared if _meets(comparison.case, claim)]

    verdict: Verdict = "holds" if not failed else "does not hold"
    detail, ours, passing = "", _measured(compared), [] if failed else cases
    found = ours
    if failed and inside and all(comparison.passed for comparison in inside):
        verdict, detail = "holds only when", claim.condition or " or ".join(map(format_settings, _conditions(claim)))
        ours = f"then {_measured(inside)}; else {_measured(failed)}"
        found = f"{_measured(inside)} then, and {_measured(failed)} otherwise"
        passing = [case for case in cases if _meets(case.labels, claim)]
    elif claim.over != "each":
        ours += f" ({claim.over} of {len(cases)} cases)"
        span = " to ".join(number(comparison.measured) for comparison in compared)
        found = f"{span} as {_TAKEN.get(claim.over, 'the range')} of {len(cases)} cases"
    if claim.unchecked and not failed:  # what was measured is needed for the claim, but does not prove it
        verdict, detail, passing = "cannot be checked", claim.unchecked, []

    predicted = claim.on_hardware or any(is_predicted(name) for own in formulas.values() for name in own.names)
    finding: Finding = "not reproduced" if predicted and verdict == "does not hold" else verdict
    warnings = vacuity.absences(cases)
    if any(_conditions(claim)) and not inside:
        cause = "no case has those values" if claim.over == "each" else f"over = {claim.over} joins the cases"
        warnings.append(f"only_when has no effect, because {cause}.")
    if passing and (why := vacuity.why_untested(claim, formulas, passing)):
        finding = "not tested"
        warnings.append(f"It passes without a test, because {why}.")
    elif passing and vacuity.holds_without_effect(claim, formulas, passing):
        warnings.append("It would also hold if the baseline made no difference. To claim an effect, narrow its bounds.")
    return _outcome(
        claim,
        ours=ours,
        verdict=verdict,
        detail=detail,
        passed=claim.expect in (verdict, finding),
        cases=len(compared),
        failures=len(failed),
        smallest_failure=failed[0] if failed else None,
        finding=finding,
        found=f"{found}, against {_asked(claim, formulas, cases)}",
        predicted=predicted,
        basis=tuple(dict.fromkeys(ground for case in cases for ground in case.grounds)),
        notes=tuple(dict.fromkeys(note for case in cases for note in case.notes)),
        warnings=tuple(warnings),
    )


def unchecked(claim: Claim, reason: str) -> Outcome:
    """A claim that lacks only something on this computer, such as a compiler, is no failure."""
    nothing = {"ours": "", "cases": 0, "failures": 0, "smallest_failure": None}
    return _outcome(
        claim, verdict="cannot be checked", finding="cannot be checked", detail=reason, passed=True, **nothing
    )


def _outcome(claim: Claim, **fields: Any) -> Outcome:
    signs = {"=": claim.formula, ">=": claim.at_least, "<=": claim.at_most}
    stated = " and ".join(f"{sign} {bound}" for sign, bound in signs.items() if bound is not None)
    return Outcome(
        name=claim.name,
        source=claim.source,
        claimed=claim.claimed or f"{claim.measured} {stated}",
        expected="does not hold" if claim.expect == "not reproduced" else claim.expect,
        fitted=getattr(claim, "fitted", ""),
        note=claim.note,
        tolerance=claim.tolerance,
        **fields,
    )


def _conditions(claim: Claim) -> list[dict[str, Any]]:
    return claim.only_when if isinstance(claim.only_when, list) else [claim.only_when]


def _meets(labels: Mapping[str, Any], claim: Claim) -> bool:
    def allows(key: str, given: Any) -> bool:
        values = given if isinstance(given, list) else [given]
        return str(labels.get(key)).lower() in (str(plain_value(key, value)).lower() for value in values)

    return any(all(allows(key, own) for key, own in c.items()) for c in _conditions(claim) if c)


def _asked(claim: Claim, formulas: Mapping[str, Formula], cases: Sequence[Observed]) -> str:
    """The values that the claim's formula or bounds come to."""
    used = cases if claim.over == "each" else cases[:1]
    bounds = {key: _summary(formulas[key](case.numbers) for case in used) for key in RELATIONS if key in formulas}
    if claim.over == "range":
        return " to ".join(bounds.values())
    return " and ".join(RELATIONS[key] + text for key, text in bounds.items())


def _measured(compared: Sequence[Comparison]) -> str:
    return _summary(comparison.measured for comparison in compared)


def _summary(values: Iterable[float]) -> str:
    texts = list(dict.fromkeys(map(number, sorted(values))))
    return ", ".join(texts) if len(texts) <= 4 else f"{texts[0]} to {texts[-1]}"
