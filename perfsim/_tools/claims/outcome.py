"""A claim's verdict, as data and as a sentence."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from perfsim._tools.claims.claim import Verdict
from perfsim._tools.claims.comparing import Comparison
from perfsim._tools.claims.observed import Ground

Finding = Verdict | Literal["not reproduced", "not tested"]

_MOST_NOTES_SHOWN = 5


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
    finding: Finding
    """The verdict, but "not reproduced" where only the model is against it, and "not tested" where it cannot fail."""
    found: str = ""
    """The measured values, against those that the claim asks for."""
    tolerance: float = 0.0
    predicted: bool = False
    """The verdict rests on the model, and not on counting or computing alone."""
    basis: tuple[Ground, ...] = ()
    notes: tuple[str, ...] = ()
    """Those of the results behind it."""
    warnings: tuple[str, ...] = ()
    """Doubts about the claim itself."""

    @property
    def what_if(self) -> bool:
        return any(ground.what_if for ground in self.basis)

    @property
    def model_error_pct(self) -> float | None:
        """The largest typical error of the predictions behind it, if all are known."""
        errors = [ground.typical_error_pct for ground in self.basis if ground.typical_error_pct is not None]
        return max(errors) if self.predicted and errors and len(errors) == len(self.basis) else None

    @property
    def headline(self) -> str:
        if not self.detail:
            return self.finding
        return (
            f"{self.finding} {self.detail}" if self.verdict == "holds only when" else f"{self.finding} ({self.detail})"
        )

    @property
    def comparison(self) -> str:
        """What was claimed and found, and how far apart the two may be."""
        claimed = f'claimed "{self.claimed}"'
        if not self.found:
            return f"{claimed}."
        text = f"{claimed}; found {self.found}; tolerance {100 * self.tolerance:g}%."
        return f"{text} The model's own error is {self._errors()}." if self.predicted and self.basis else text

    @property
    def sentence(self) -> str:
        return f"{self.headline}: {self.comparison}"

    def to_dict(self) -> dict[str, Any]:
        fields = {key: list(value) if isinstance(value, tuple) else value for key, value in asdict(self).items()}
        derived = {"sentence": self.sentence, "model_error_pct": self.model_error_pct, "what_if": self.what_if}
        return {"schema": 1, **fields, **derived}

    def __str__(self) -> str:
        failure = self.smallest_failure and f"{self.smallest_failure}; {self.failures} of {self.cases} cases fail"
        more = len(self.notes) - _MOST_NOTES_SHOWN
        expected = "not reproduced" if self.expected == self.verdict else self.expected
        rows = [
            ("FAILED; expected", "" if self.passed else expected),
            *(("warning", warning) for warning in self.warnings),
            ("smallest failing case", failure),
            ("source", self.source),
            ("note", self.note),
            ("figures fitted to", self.fitted),
            *(("basis", line) for line in self.bases()),
            *(("from the results", note) for note in self.notes[:_MOST_NOTES_SHOWN]),
            ("more notes", f"{more}, which --json lists" if more > 0 else ""),
        ]
        return "\n".join([f"{self.name}: {self.sentence}", *(f"    {name}: {text}" for name, text in rows if text)])

    def bases(self) -> list[str]:
        """A line for each basis of each kernel and chip, with the details of its smallest case."""
        first: dict[tuple[str, str, bool], Ground] = {}
        for ground in self.basis:
            first.setdefault((ground.where, ground.basis, ground.what_if), ground)
        return list(map(str, first.values()))

    def _errors(self) -> str:
        clauses = []
        for where in dict.fromkeys(ground.where for ground in self.basis):
            grounds = [ground for ground in self.basis if ground.where == where]
            errors = [ground.typical_error_pct for ground in grounds if ground.typical_error_pct is not None]
            others = " or ".join(dict.fromkeys(own.basis for own in grounds if own.typical_error_pct is None))
            if not errors:
                clauses.append(f"unknown for {where} (basis: {others})")
            else:
                rest = f" (unknown in the cases whose basis is {others})" if others else ""
                clauses.append(f"about {max(errors):.2g}% for {where}{rest}")
        return ", and ".join(clauses)
