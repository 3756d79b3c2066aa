"""Ways in which a claim can pass without having been put to a test."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from hwspecs.support.errors import InputError
from perfsim._tools.claims.claim import Claim
from perfsim._tools.claims.comparing import compare
from perfsim._tools.claims.formula import Formula
from perfsim._tools.claims.observed import BASELINE, Observed

# Beyond any count of bytes or FLOPs, and any time.
_HUGE = 1e18
_SHARES = ("_busy", "check_passed")


def absences(cases: Sequence[Observed]) -> list[str]:
    """Warnings of names that read 0 for want of a tensor or a level. An optional one counts if no case has it."""
    found = {
        f"{name} counts as 0, because {absent.why}."
        for case in cases
        for name, absent in case.absent.items()
        if not absent.optional or all(name in other.absent for other in cases)
    }
    return sorted(found)


def why_untested(claim: Claim, formulas: Mapping[str, Formula], cases: Sequence[Observed]) -> str:
    """Why cases that all pass show nothing, if that is so."""
    measured = formulas["measured"].names
    if all(case.numbers.get("work_items") == 0 for case in cases) and "work_items" not in measured:
        return "no case gives the kernel any work"
    if all(_lacking(case) & measured and measured <= _lacking(case) | case.inputs for case in cases):
        return "what it measures does not occur in any case"
    if _reads_baseline(formulas) and all(case.own_baseline for case in cases):
        return "its baseline is the same call in every case"
    for changed in _other_results(formulas, cases):
        with suppress(InputError):  # such as a division by zero
            if not all(comparison.passed for comparison in compare(claim, formulas, changed)):
                return ""
    return "no result could break it"


def holds_without_effect(claim: Claim, formulas: Mapping[str, Formula], cases: Sequence[Observed]) -> bool:
    """Whether a claim's bounds leave room on both sides of a baseline that makes no difference."""
    if "formula" in formulas or not _reads_baseline(formulas):
        return False
    alike = [
        case._replace(numbers={**case.numbers, **{BASELINE + name: own for name, own in case.numbers.items()}})
        for case in cases
    ]
    with suppress(InputError):
        return all(own.passed and own.measured != own.expected for own in compare(claim, formulas, alike))
    return False


def _reads_baseline(formulas: Mapping[str, Formula]) -> bool:
    return any(name.startswith(BASELINE) for formula in formulas.values() for name in formula.names)


def _lacking(case: Observed) -> set[str]:
    return {name for name, absent in case.absent.items() if not absent.optional}


def _other_results(formulas: Mapping[str, Formula], cases: Sequence[Observed]) -> Iterator[list[Observed]]:
    """The cases with results that a kernel might have given: each number at either end, against all the rest."""
    names = sorted({name for formula in formulas.values() for name in formula.names})
    for low in (1 / _HUGE, 0.0):
        for high in ({*names}, set(), *({name} for name in names), *({*names} - {name} for name in names)):
            ends = {name: (1.0 if name.endswith(_SHARES) else _HUGE) if name in high else low for name in names}
            yield [
                case._replace(numbers=ends | {n: case.numbers[n] for n in ends.keys() & (case.inputs | _lacking(case))})
                for case in cases
            ]
