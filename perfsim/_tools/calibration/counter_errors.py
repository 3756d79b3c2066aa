"""How far predicted counters are from measured ones, by suite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from perfsim._results.display import Table
from perfsim._tools.calibration.counters import HIT_RATE


class Reading(NamedTuple):
    """One counter of one row."""

    suite: str
    counter: str
    measured: float
    predicted: float | None

    @property
    def error(self) -> float | None:
        """In points for the hit rate, and else in percent. Above zero where the prediction is too high."""
        if self.predicted is None:
            return None
        if self.counter == HIT_RATE or self.predicted == self.measured:
            return self.predicted - self.measured
        return 100 * (self.predicted / self.measured - 1) if self.measured else None


@dataclass(frozen=True)
class CounterError:
    """Absolute errors in `unit`, over `rows`. The rows `left_out` have the counter, but no error can be given."""

    suite: str
    counter: str
    unit: str
    rows: int
    left_out: int
    mean: float | None = None
    median: float | None = None
    p90: float | None = None
    worst: float | None = None


def counter_errors(readings: Iterable[Reading]) -> list[CounterError]:
    groups: dict[tuple[str, str], list[float | None]] = {}
    for reading in readings:
        groups.setdefault((reading.suite, reading.counter), []).append(reading.error)
    found = []
    for (suite, counter), every in groups.items():
        errors = [abs(error) for error in every if error is not None]
        spread = [float(np.mean(errors)), *np.percentile(errors, [50, 90, 100]).tolist()] if errors else []
        unit = "points" if counter == HIT_RATE else "%"
        found.append(CounterError(suite, counter, unit, len(errors), len(every) - len(errors), *spread))
    suites = {suite: place for place, suite in enumerate(dict.fromkeys(suite for suite, _ in groups))}
    return sorted(found, key=lambda own: (suites[own.suite], own.counter))


def counter_tables(errors: Sequence[CounterError]) -> list[Table]:
    rows, remarks = [], []
    for own in errors:
        spread = ("" if x is None else f"{x:.1f}" for x in (own.mean, own.median, own.p90, own.worst))
        rows.append([own.suite, own.counter, own.unit, f"{own.rows:,}", *spread])
        if own.left_out:
            why = "no L2 is read in the prediction" if own.counter == HIT_RATE else "0 was measured, and more predicted"
            count = f"{own.left_out:,} of {own.left_out + own.rows:,} rows"
            remarks.append(("left out", f"{own.suite}, {own.counter}: {count}, where {why}"))
    columns = ["suite", "counter", "error in", "rows", "mean", "median", "90th", "worst"]
    return [table for table in (Table(rows, columns, left=3), Table(remarks)) if table.rows]
