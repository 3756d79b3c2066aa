"""Predicting a table of cases, and measuring how far off the predictions are."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, write_text
from kernels_ref.interface import load_kernel
from perfsim._pipeline import Progress, simulate
from perfsim._profiles.profile import ProfileLike, sendable
from perfsim._results.display import Table, format_settings, format_time
from perfsim._tools.calibration.cases import PREDICTED, RESTS_ON, Measured, Tables, read_cases
from perfsim._tools.calibration.counter_errors import CounterError, Reading, counter_errors, counter_tables
from perfsim._tools.calibration.counters import predicted_counters
from perfsim._tools.explore.caveats import Caveats, label
from perfsim._tools.tables import csv_text
from perfsim._tools.workers import each

_WORST_ROWS = 5
_HEADINGS = ("case", "measured", "predicted", "error", "basis")
_ERRORS = {
    "mean %": "mean_pct",
    "median %": "median_pct",
    "90th %": "p90_pct",
    "worst %": "worst_pct",
    "roofline mean %": "roofline_mean_pct",
}


class Prediction(NamedTuple):
    case: Measured
    predicted_us: float | None
    floor_us: float | None
    error: str = ""
    caveats: Caveats = Caveats()
    predicted_dram_read_bytes: float | None = None
    predicted_dram_write_bytes: float | None = None
    predicted_l2_hit_pct: float | None = None

    @property
    def readings(self) -> list[Reading]:
        """The counters that the row carries, if it could be predicted."""
        return [
            Reading(self.case.suite, name, measured, getattr(self, f"predicted_{name}"))
            for name, measured in self.case.counters.items()
            if not self.error
        ]

    @property
    def error_pct(self) -> float | None:
        """Above zero where the prediction is too slow."""
        measured = self.case.time_us
        return None if self.predicted_us is None or measured is None else 100 * (self.predicted_us / measured - 1)


@dataclass(frozen=True)
class SuiteError:
    """Absolute errors in percent, over the rows that have both a timing and a prediction."""

    suite: str
    rows: int
    mean_pct: float
    median_pct: float
    p90_pct: float
    roofline_mean_pct: float
    worst_pct: float = math.nan


@dataclass(frozen=True, repr=False)
class Validation:
    """Predictions in the order of the input."""

    columns: list[str]
    predictions: list[Prediction]
    unread_columns: list[str]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The input's cells, then the predicted time with its error, the predicted counters, and what they rest on."""
        return [
            {name: p.case.cells.get(name, "") for name in self.columns}
            | {name: getattr(p, name) for name in PREDICTED}
            | {f"predicted_{name}": cell for name, cell in p.caveats.cells().items()}
            for p in self.predictions
        ]

    @property
    def suites(self) -> list[SuiteError]:
        return summarize(self.predictions)

    @property
    def counters(self) -> list[CounterError]:
        """The errors of each counter that a suite carries, whether or not its rows have times."""
        return counter_errors(reading for p in self.predictions for reading in p.readings)

    @property
    def worst(self) -> list[Prediction]:
        compared = [p for p in self.predictions if p.error_pct is not None]
        return sorted(compared, key=lambda p: -abs(p.error_pct or 0))[:_WORST_ROWS]

    def save(self, path: FilePath) -> None:
        write_text(path, csv_text([*self.columns, *PREDICTED, *RESTS_ON], self.rows))

    def to_dict(self) -> dict[str, Any]:
        suites, counters = [asdict(suite) for suite in self.suites], [asdict(own) for own in self.counters]
        return {"schema": 1, "suites": suites, "counters": counters, "rows": self.rows}

    def tables(self) -> list[Table]:
        found = []
        if suites := self.suites:
            rows = [[s.suite, f"{s.rows:,}", *(f"{getattr(s, key):.1f}" for key in _ERRORS.values())] for s in suites]
            found.append(Table(rows, ["suite", "rows", *_ERRORS]))
            found.append(Table([_line(p) for p in self.worst], ["worst rows", *_HEADINGS], 2))
        elif predicted := [p for p in self.predictions if p.predicted_us is not None]:
            found.append(Table([_line(p) for p in predicted[:20]], ["row", *_HEADINGS], 2))
        return found + counter_tables(self.counters)

    def __repr__(self) -> str:
        return "\n\n".join(table.text() for table in self.tables())

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())


def validate(
    tables: Tables,
    *,
    kernel: str | None = None,
    hardware: str | None = None,
    profile: ProfileLike = None,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Validation:
    """Predict each row of some CSV files. A row that cannot be predicted keeps its reason, and the rest go on."""
    cases = read_cases(tables, kernel, hardware)
    return Validation(cases.columns, predict_all(cases.rows, profile, jobs, progress), cases.unread)


def predict_all(
    cases: Sequence[Measured], profile: ProfileLike, jobs: int | None, progress: Progress | None = None
) -> list[Prediction]:
    found: dict[int, Prediction] = {}
    for index, prediction in each(partial(predict, sendable(profile)), cases, jobs):
        found[index] = prediction
        if progress:
            progress(len(found), len(cases))
    return [found[index] for index in range(len(cases))]


def predict(profile: ProfileLike, case: Measured) -> Prediction:
    try:
        if case.fault:
            raise InputError(case.fault)
        former = case.former_defaults()
        config = load_kernel(case.kernel).settings(case.config) | former
        result = simulate(case.kernel, case.hardware, case.workload, config, profile=profile)
    except InputError as error:
        return Prediction(case, None, None, f"{case.where}: {' '.join(str(error).split())}")
    caveats = Caveats.of_result(result)
    if former:
        note = f"The row is taken to be timed with {format_settings(former)}. If it was not, say so in its config."
        caveats = caveats._replace(notes=[note, *caveats.notes])
    counters = {f"predicted_{name}": value for name, value in predicted_counters(result).items()}
    return Prediction(case, result.time_us, result.floor_us, "", caveats, **counters)


def summarize(predictions: Sequence[Prediction]) -> list[SuiteError]:
    errors: dict[str, list[tuple[float, float]]] = {}
    for p in predictions:
        if p.error_pct is not None and p.floor_us is not None and p.case.time_us:
            errors.setdefault(p.case.suite, []).append((abs(p.error_pct), 100 * abs(p.floor_us / p.case.time_us - 1)))
    suites = []
    for suite, pairs in errors.items():
        ours, roofline = np.array(pairs).T
        median, p90, worst = np.percentile(ours, [50, 90, 100]).tolist()
        suites.append(SuiteError(suite, len(pairs), float(ours.mean()), median, p90, float(roofline.mean()), worst))
    return suites


def _line(p: Prediction) -> list[str]:
    shape: dict[str, str] = {
        name: p.case.workload[name][:24]
        for name in ("batch", "heads_q", "heads_kv", "seq_q", "seq_kv")
        if name in p.case.workload
    }
    measured = "" if p.case.time_us is None else format_time(p.case.time_us)
    error = "" if p.error_pct is None else f"{p.error_pct:+.1f}%"
    return [
        p.case.where,
        f"{p.case.kernel} {format_settings(shape)}",
        measured,
        format_time(p.predicted_us or 0),
        error,
        label([p.caveats]),
    ]
