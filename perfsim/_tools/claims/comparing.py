"""A claim's measured values against what it asks of them."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from perfsim._results.display import format_settings
from perfsim._tools.claims.claim import Claim
from perfsim._tools.claims.formula import Formula
from perfsim._tools.claims.observed import Observed

RELATIONS = {"formula": "", "at_least": "at least ", "at_most": "at most "}
# Two ways to one real number may differ in their last bits.
_ROUNDING = 1e-12
_OVER: dict[str, Callable[[list[float]], float]] = {
    "max": max,
    "min": min,
    "mean": statistics.fmean,
    "geomean": lambda values: statistics.geometric_mean(values) if min(values) > 0 else 0.0,
}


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


def compare(claim: Claim, formulas: Mapping[str, Formula], cases: Sequence[Observed]) -> list[Comparison]:
    """A comparison for each case; or, with `over`, for what is taken of them all, against the first one's bounds."""
    values = [formulas["measured"](case.numbers) for case in cases]

    def bounds(case: Observed) -> dict[str, float]:
        return {key: formulas[key](case.numbers) for key in RELATIONS if key in formulas}

    if claim.over == "each":
        return [_within(claim, c.labels, value, bounds(c)) for c, value in zip(cases, values, strict=True)]
    if claim.over == "range":
        ends = {"at_least": min(values), "at_most": max(values)}
        return [_within(claim, {}, ends[key], {"formula": end}) for key, end in bounds(cases[0]).items()]
    return [_within(claim, {}, _OVER[claim.over](values), bounds(cases[0]))]


def number(value: float, digits: int = 3) -> str:
    if value == int(value) and abs(value) < 1e18:
        return f"{int(value):,}"
    return f"{value:,.0f}" if 10**digits <= abs(value) < 1e15 else f"{value:.{digits}g}"


def _within(claim: Claim, labels: dict[str, Any], value: float, bounds: Mapping[str, float]) -> Comparison:
    found = []
    for key, bound in bounds.items():
        whole = value == int(value) and bound == int(bound)
        slack = (claim.tolerance + _ROUNDING * (not whole)) * abs(bound)
        low, high = (-math.inf if key == "at_most" else bound), (math.inf if key == "at_least" else bound)
        passed = low - slack <= value <= high + slack
        found.append(Comparison(labels, value, RELATIONS[key], bound, value / bound if bound else None, passed))
    return min(found, key=lambda comparison: comparison.passed)
