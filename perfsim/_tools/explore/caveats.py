"""What a number rests on, in the words that tables, charts and reports put beside it."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from perfsim._results.result import Result

COLUMNS = ("basis", "typical_error_pct", "basis_detail", "what_if", "notes")

_BETWEEN_NOTES = " | "
_UNSAID = "These rows were saved by a version that kept no notes and marked no what-if. Sweep again to see them."
_STRONGEST_FIRST = ("calibrated", "transferred", "datasheet")
_MOST_FOOTNOTES = 30


class Caveats(NamedTuple):
    """The fields of a result that say how far to trust it. A refused run has no `basis`."""

    basis: str = ""
    typical_error_pct: float | None = None
    basis_detail: str = ""
    what_if: bool = False
    notes: Sequence[str] = ()

    @classmethod
    def of_result(cls, result: Result) -> "Caveats":
        return cls(*(getattr(result, name) for name in COLUMNS))

    @classmethod
    def of_row(cls, row: Mapping[str, Any], prefix: str = "") -> "Caveats":
        """Of a sweep's row or, with the prefix "baseline_", of the run that its speed-up is over."""
        basis, error, detail, what_if, notes = (row.get(prefix + name) for name in COLUMNS)
        if not basis:
            return cls()
        listed = str(notes or "").split(_BETWEEN_NOTES) if f"{prefix}what_if" in row else [_UNSAID]
        error = error if isinstance(error, int | float) else None
        return cls(str(basis), error, str(detail or ""), bool(what_if), list(filter(None, listed)))

    def cells(self) -> dict[str, Any]:
        notes = _BETWEEN_NOTES.join(" ".join(note.split()) for note in self.notes)
        return self._asdict() | {"basis_detail": self.basis_detail or None, "notes": notes or None}

    @property
    def remarks(self) -> list[str]:
        """Its notes, and then what its basis means."""
        error = "" if self.typical_error_pct is None else f"; typical error {self.typical_error_pct:.1f}%"
        detail = f"{self.basis_detail}{error}".removeprefix("; ")
        return [*self.notes, *([f"Basis {self.basis}: {detail}."] if detail else [])]


def label(runs: Iterable[Caveats]) -> str:
    """For a number or a line that rests on several runs: the weakest basis, and whether any is a what-if."""
    known = [run for run in runs if run.basis]
    rank = {basis: place for place, basis in enumerate(_STRONGEST_FIRST)}
    weakest = max((run.basis for run in known), key=lambda basis: rank.get(basis, len(rank)), default="")
    return weakest + ", what-if" * any(run.what_if for run in known)


def remarks(runs: Iterable[Caveats]) -> list[str]:
    """Each remark once, in an order to cut short: warnings first, and last those that differ only in figures."""
    kinds: Counter[str] = Counter()
    places = {}
    for text in dict.fromkeys(text for run in runs for text in run.remarks):
        kinds[kind := _kind(text)] += 1
        places[text] = kinds[kind], "what-if" not in text, not text.startswith("Warning")
    return sorted(places, key=places.__getitem__)


def in_kinds(notes: Iterable[str]) -> list[str]:
    """The first of each lot of notes that differ only in their figures."""
    firsts: dict[str, str] = {}
    for note in notes:
        firsts.setdefault(_kind(note), note)
    return list(firsts.values())


def _kind(text: str) -> str:
    return re.sub(r"\b\d[\d.,]*", "", text)


class Footnotes:
    """Numbers the remarks of a table's runs. It lists all those of the runs shown, and some of the others'."""

    def __init__(self, shown: Iterable[Caveats], others: Iterable[Caveats] = ()) -> None:
        texts = dict.fromkeys(remarks(shown))
        rest = [text for text in remarks(others) if text not in texts]
        self._numbers = {text: number for number, text in enumerate(texts, 1)}
        self.lines = [f"[{number}] {text}" for text, number in self._numbers.items()]
        self.lines += [f"In rows not shown: {text}" for text in rest[:_MOST_FOOTNOTES]]
        if len(rest) > _MOST_FOOTNOTES:
            self.lines.append(f"The notes column has {len(rest) - _MOST_FOOTNOTES:,} more.")

    def cell(self, *runs: Caveats) -> str:
        """Such as "transferred, what-if [1,3]"."""
        numbers = sorted({self._numbers[text] for run in runs for text in run.remarks})
        return label(runs) + (f" [{','.join(map(str, numbers))}]" if numbers else "")
