"""From the numbers of a claim's cases to its verdict."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, suggestion
from perfsim._results.display import format_settings
from perfsim._tools.claims.claim import Claim, Verdict
from perfsim._tools.claims.formula import Formula

# Two ways to one real number may differ in their last bits.
_ROUNDING = 1e-12
_OVER: dict[str, Callable[[list[float]], float]] = {
    "max": max,
    "min": min,
    "mean": statistics.fmean,
    "geomean": lambda values: statistics.geometric_mean(values) if min(values) > 0 else 0.0,
}


class Observed(NamedTuple):
    labels: dict[str, Any]
    numbers: Mapping[str, float]


@dataclass(frozen=True)
class Comparison:
    """One case's measured value against what the claim asks of it."""

    case: dict[str, Any]
    measured: float
    relation: str
    expected: float
    ratio: float | None
    passed: bool

    def __str__(self) -> str:
        where = f"{format_settings(self.case)}: " if self.case else ""
        ratio = "" if self.ratio is None else f" (ratio {self.ratio:.6g})"
        return f"{where}measured {number(self.measured, 6)}, expected {self.relation}{number(self.expected, 6)}{ratio}"


@dataclass(frozen=True)
class Outcome:
    """`passed` says that the verdict is the expected one, which for most claims is that they hold."""

    name: str
    source: str
    claimed: str
    ours: str
    verdict: Verdict
    detail: str
    """The condition under which it holds, or the reason why it cannot be checked."""
    expected: Verdict
    passed: bool
    fitted: str
    note: str
    cases: int
    failures: int
    smallest_failure: Comparison | None

    @property
    def sentence(self) -> str:
        joint = " " if self.verdict == "holds only when" else ": "
        return self.verdict + (joint + self.detail if self.detail else "")

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, **asdict(self)}

    def __str__(self) -> str:
        lines = [f"{self.name}: {self.sentence}" + ("" if self.passed else f"  <- expected: {self.expected}")]
        failure = (
            f"{self.smallest_failure}; {self.failures} of {self.cases} cases fail" if self.smallest_failure else ""
        )
        rows = {"source": self.source, "claimed": self.claimed, "ours": self.ours, "fitted to": self.fitted}
        rows |= {"smallest failing case": failure, "note": self.note}
        return "\n".join(lines + [f"    {name}: {text}" for name, text in rows.items() if text])


def judge(claim: Claim, observed: Sequence[Observed]) -> Outcome:
    formulas = claim.formulas()
    for key in (key for condition in _conditions(claim) for key in condition if key not in observed[0].labels):
        raise InputError(f"only_when names '{key}', which is not varied. {suggestion(key, observed[0].labels)}")
    ordered = sorted(observed, key=lambda case: (case.numbers.get("flops", 0), case.numbers.get("requested_bytes", 0)))
    values = [formulas["measured"](case.numbers) for case in ordered]
    if claim.over == "each":
        compared = [_compare(claim, formulas, case, value) for case, value in zip(ordered, values, strict=True)]
    else:
        compared = [_compare(claim, formulas, Observed({}, ordered[0].numbers), _OVER[claim.over](values))]
    failed = [comparison for comparison in compared if not comparison.passed]
    inside = [comparison for comparison in compared if _meets(comparison.case, claim)]

    verdict: Verdict = "holds" if not failed else "does not hold"
    detail, ours = "", _summary(compared)
    if failed and inside and all(comparison.passed for comparison in inside):
        verdict, detail = "holds only when", claim.condition or " or ".join(map(format_settings, _conditions(claim)))
        ours = f"then {_summary(inside)}; else {_summary(failed)}"
    elif claim.over != "each":
        ours += f" ({claim.over} of {len(values)} cases)"
    if claim.unchecked and not failed:  # what was measured is needed for the claim, but does not prove it
        verdict, detail = "cannot be checked", claim.unchecked
    return _outcome(claim, ours, verdict, detail, len(compared), failed, verdict == claim.expect)


def unchecked(claim: Claim, reason: str) -> Outcome:
    """A claim that lacks only something on this computer, such as a compiler, is no failure."""
    return _outcome(claim, "", "cannot be checked", reason, 0, [], True)


def number(value: float, digits: int = 3) -> str:
    if value == int(value) and abs(value) < 1e18:
        return f"{int(value):,}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _outcome(
    claim: Claim, ours: str, verdict: Verdict, detail: str, cases: int, failed: list[Comparison], passed: bool
) -> Outcome:
    signs = {"=": claim.formula, ">=": claim.at_least, "<=": claim.at_most}
    stated = f"{claim.measured} " + " and ".join(
        f"{sign} {bound}" for sign, bound in signs.items() if bound is not None
    )
    return Outcome(
        name=claim.name,
        source=claim.source,
        claimed=claim.claimed or stated,
        ours=ours,
        verdict=verdict,
        detail=detail,
        expected=claim.expect,
        passed=passed,
        fitted=getattr(claim, "fitted", ""),
        note=claim.note,
        cases=cases,
        failures=len(failed),
        smallest_failure=failed[0] if failed else None,
    )


def _compare(claim: Claim, formulas: dict[str, Formula], case: Observed, value: float) -> Comparison:
    found = []
    for key, relation in (("formula", ""), ("at_least", "at least "), ("at_most", "at most ")):
        if key in formulas:
            bound = formulas[key](case.numbers)
            whole = value == int(value) and bound == int(bound)
            slack = (claim.tolerance + _ROUNDING * (not whole)) * abs(bound)
            low, high = (-math.inf if key == "at_most" else bound), (math.inf if key == "at_least" else bound)
            passed = low - slack <= value <= high + slack
            found.append(Comparison(case.labels, value, relation, bound, value / bound if bound else None, passed))
    return min(found, key=lambda comparison: comparison.passed)


def _conditions(claim: Claim) -> list[dict[str, Any]]:
    return claim.only_when if isinstance(claim.only_when, list) else [claim.only_when]


def _meets(labels: Mapping[str, Any], claim: Claim) -> bool:
    def allowed(given: Any) -> list[str]:
        return [str(value).lower() for value in (given if isinstance(given, list) else [given])]

    return any(
        all(str(labels.get(key)).lower() in allowed(own) for key, own in c.items()) for c in _conditions(claim) if c
    )


def _summary(compared: Sequence[Comparison]) -> str:
    values = sorted(comparison.measured for comparison in compared)
    texts = list(dict.fromkeys(number(value) for value in values))
    return ", ".join(texts) if len(texts) <= 4 else f"{texts[0]} to {texts[-1]}"
