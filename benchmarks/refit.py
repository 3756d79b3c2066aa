"""Fit every shipped constant again from the data sheets, and write the figures that follow into the docs.

PERFSIM_TIMINGS=FOLDER python benchmarks/refit.py
"""

import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import perfsim
from hwspecs import Chip
from perfsim._profiles.constants import chip_constants, figure
from perfsim._profiles.profile import ChipFit, ship
from perfsim._tools.calibration.calibrate import calibrate_cases, families, fitted_rows
from perfsim._tools.calibration.cases import Measured, read_cases
from perfsim._tools.calibration.validate import Prediction, predict_all

ROOT = Path(__file__).resolve().parents[1]
FITTED_ROWS = 80
# Of each suite, for the roofline and for another chip's constants.
SAMPLE_ROWS = 20
# Each of these is predicted with the other's constants.
LENDERS = {"a100": "h100", "h100": "a100"}
ERRORS = ("mean_pct", "median_pct", "p90_pct", "worst_pct")


def timed_cases(folder: str) -> list[Measured]:
    """A table with a column that means nothing here may time something else than its rows would say."""
    tables = [read_cases(path) for path in sorted(Path(folder).glob("*.csv"))]
    return [case for table in tables if not table.unread for case in table.rows]


def fit(cases: list[Measured]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    chips, suites = {}, []
    for members, own in families(cases, []):
        start = time.perf_counter()
        done = calibrate_cases(own, "datasheet", FITTED_ROWS)
        print(f"{members[0].name}: {len(own):,} rows in {time.perf_counter() - start:.0f} s", flush=True)
        chips |= {name: moved(members[0], entry) for name, entry in done.profile.chips.items()}
        suites += [suite | {"chip": members[0].name} for suite in done.suites]
    return dict(sorted(chips.items())), sorted(suites, key=lambda suite: suite["suite"])


def moved(chip: Chip, fit: ChipFit) -> ChipFit:
    """Without the figures that are still the data sheet's."""
    known = chip_constants(chip)
    figures = {path: own for path, own in fit.figures.items() if own != known[path].written(figure(chip, path))}
    return fit.model_copy(update={"figures": figures})


def sampled(cases: Sequence[Measured]) -> list[Measured]:
    return [cases[row] for row in sorted(fitted_rows(cases, SAMPLE_ROWS, seed=1))]


def borrowing(cases: Sequence[Measured], name: str, lender: str) -> list[float]:
    """A chip's errors as a stranger's would be: its data sheet, with another chip's constants."""
    stranger = perfsim.load_chip({"base": name, "name": "stranger", "sibling": lender})
    own = [replace(case, hardware=stranger) for case in sampled(cases) if case.hardware == name]
    return [abs(prediction.error_pct) for prediction in predict_all(own, None, None)]


def roofline_errors(predictions: Iterable[Prediction]) -> dict[str, float]:
    errors = defaultdict(list)
    for own in predictions:
        errors[own.case.suite].append(100 * abs(own.floor_us / own.case.time_us - 1))
    return {suite: float(np.mean(own)) for suite, own in errors.items()}


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = ([f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row] for row in (headings, *rows))
    first, *rest = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, "|---" * len(headings) + "|", *rest])


def rewrite(page: str, **parts: str) -> None:
    """Each part lies between two comments of its name."""
    text = (ROOT / page).read_text()
    for name, part in parts.items():
        before, _, after = text.split(mark := f"<!-- {name} -->")
        text = f"{before}{mark}\n\n{part}\n\n{mark}{after}"
    (ROOT / page).write_text(text)


def mean_of(suites: Sequence[dict[str, Any]], key: str) -> float:
    return float(np.average([suite[key] for suite in suites], weights=[suite["rows"] for suite in suites]))


def main(folder: str) -> None:
    cases = timed_cases(folder)
    chips, suites = fit(cases)
    cases = [case for case in cases if case.suite in {suite["suite"] for suite in suites}]
    ship(perfsim.Profile.parse({"chips": chips}))
    lent = {name: borrowing(cases, name, lender) for name, lender in LENDERS.items()}
    for name, lender in LENDERS.items():
        chips[lender] = chips[lender].model_copy(update={"lent_error_pct": round(float(np.mean(lent[name])), 1)})
    ship(perfsim.Profile.parse({"chips": chips}))

    roofline = roofline_errors(predict_all(sampled(cases), None, None))
    for suite in suites:
        suite["rows"], suite["roofline"] = sum(case.suite == suite["suite"] for case in cases), roofline[suite["suite"]]
    unfitted = predict_all(read_cases(Path(__file__).with_name("unfitted.csv")).rows, None, None)
    report(suites, lent, unfitted)


def report(suites: list[dict[str, Any]], lent: dict[str, list[float]], unfitted: list[Prediction]) -> None:
    headings = ["Mean %", "Median %", "90th %", "Worst %"]
    by_suite = [
        [
            f"`{own['suite']}`",
            own["rows"],
            own["method"] if "folds" in own["method"] else f"{own['held_out_rows']} others",
            *(own[key] for key in ERRORS),
            round(own["roofline"]),
        ]
        for own in suites
    ]
    chips = {own["chip"]: [suite for suite in suites if suite["chip"] == own["chip"]] for own in suites}
    by_chip = [
        [f"`{name}`", sum(suite["rows"] for suite in own), mean_of(own, "mean_pct")] for name, own in chips.items()
    ]
    by_lender = [
        [f"`{name}`", f"`{LENDERS[name]}`", len(own), float(np.mean(own)), *np.percentile(own, [50, 90, 100]).tolist()]
        for name, own in lent.items()
    ]
    by_case = [
        [
            f"`{own.case.hardware}`",
            f"`{own.case.kernel}`, {own.case.cells['case']}",
            own.case.cells["source"],
            own.case.time_us,
            own.predicted_us,
            f"{own.error_pct:+.0f}",
        ]
        for own in unfitted
    ]
    rewrite(
        "docs/accuracy.md",
        chips=table(["Chip", "Rows", "Mean %"], by_chip),
        suites=table(["Suite", "Rows", "Tested on", *headings, "Roofline's mean %"], by_suite),
        lenders=table(["Chip", "With the constants of", "Rows", *headings], by_lender),
        unfitted=table(["Chip", "Call", "Source", "Measured us", "Predicted us", "Error %"], by_case),
    )
    readme = (ROOT / "README.md").read_text()
    rows, ours, theirs = sum(own["rows"] for own in suites), mean_of(suites, "mean_pct"), mean_of(suites, "roofline")
    for pattern, value in ((r"[\d,]+(?= public timings)", f"{rows:,}"), (r"(?<=fitted to is )[\d.]+", f"{ours:.1f}")):
        readme = re.sub(pattern, value, readme)
    (ROOT / "README.md").write_text(re.sub(r"(?<=roofline alone is )\d+", f"{theirs:.0f}", readme))


if __name__ == "__main__":
    main(os.environ.get("PERFSIM_TIMINGS") or sys.exit("Set PERFSIM_TIMINGS to a folder of the public timing tables."))
