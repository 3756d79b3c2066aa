"""What a claim's case came to: its numbers, and what those rest on."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from perfsim._results.result import Result

Numbers = dict[str, float]

BASELINE = "baseline_"
_PREDICTED = re.compile(r"(?<!floor)_us$|_busy$|tflops$|_per_s$|clock_mhz$|^(baseline_)?shortcut_")


@dataclass(frozen=True)
class Ground:
    """What the times of one kernel on one chip rest on. The fields are those of a result."""

    kernel: str
    hardware: str
    basis: str
    basis_detail: str
    typical_error_pct: float | None
    what_if: bool

    @classmethod
    def of(cls, result: Result) -> Self:
        return cls(
            result.kernel, result.hardware, result.basis, result.basis_detail, result.typical_error_pct, result.what_if
        )

    @property
    def where(self) -> str:
        return f"{self.kernel} on {self.hardware}"

    def __str__(self) -> str:
        return f"{self.where}: {self.basis}{', a what-if' if self.what_if else ''} ({self.basis_detail})"


class Absent(NamedTuple):
    """Why a name reads 0 although the run does not have it."""

    why: str
    optional: bool
    """The run could have had it, as with the partial results of a split."""


class Observed(NamedTuple):
    labels: dict[str, Any]
    numbers: Mapping[str, float]
    grounds: tuple[Ground, ...] = ()
    notes: tuple[str, ...] = ()
    inputs: frozenset[str] = frozenset()
    """The names that say what was asked for, and not what came of it."""
    absent: Mapping[str, Absent] = {}
    own_baseline: bool = False
    """The baseline is the very same call."""


def is_predicted(name: str) -> bool:
    """Whether a number comes from the model of time, and not from counting or computing."""
    return bool(_PREDICTED.search(name))
