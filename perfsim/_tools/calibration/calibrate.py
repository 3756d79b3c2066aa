"""Calibrating chips: choosing rows and constants, fitting, and testing on rows that were left out."""

import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwspecs.interface import Chip, load_chip
from hwspecs.support.errors import InputError
from kernels_ref.interface import load_kernel
from kernels_ref.ir import Array
from perfsim._model.pricing import EXPOSED
from perfsim._pipeline import Progress
from perfsim._profiles.constants import chip_constants
from perfsim._profiles.coverage import joined
from perfsim._profiles.profile import ChipFit, Generation, Profile, ProfileLike, load_profile
from perfsim._results.display import Table
from perfsim._tools.calibration.cases import Measured, Tables, read_cases
from perfsim._tools.calibration.fit import ROUNDS, Fit, Observations
from perfsim._tools.calibration.retime import QUANTITIES, Request, Retimer, retimer
from perfsim._tools.calibration.unknowns import unknowns_of, worth_fitting
from perfsim._tools.workers import job_count

SAMPLE_ROWS = 40
_LEAST_TEST_ROWS = 10
_FOLDS = 5
# A count of fewer bytes than this is mostly the counter's own noise.
_LEAST_BYTES = 2**20
_ERRORS = ("mean_pct", "median_pct", "p90_pct", "worst_pct")


@dataclass(repr=False)
class Calibration:
    """A fitted profile, and how well it predicts rows that it was not fitted to."""

    profile: Profile
    suites: list[dict[str, Any]] = field(default_factory=list)
    constants: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, "suites": self.suites, "constants": self.constants, "warnings": self.warnings}

    def tables(self) -> list[Table]:
        constants = [[c[key] for key in ("hardware", "generation", "name", "shown", "meaning")] for c in self.constants]
        errors = [
            [s["suite"], s["method"], *(str(s[key]) for key in ("fitted_rows", "held_out_rows"))]
            + ["" if s[key] is None else f"{s[key]:.1f}" for key in ("fitted_mean_pct", *_ERRORS)]
            for s in self.suites
        ]
        headings = [
            "suite",
            "tested on",
            "fitted",
            "held out",
            "fitted mean %",
            "held-out mean %",
            "median %",
            "90th %",
            "worst %",
        ]
        return [
            Table(constants, ["chip", "kernel", "constant", "fitted value", "meaning"], 5),
            Table(errors, headings, 2),
        ]

    def __repr__(self) -> str:
        return "\n\n".join([*(table.text() for table in self.tables()), *self.warnings])

    def _repr_html_(self) -> str:
        return "".join(table.html() for table in self.tables())


def calibrate(
    tables: Tables,
    *,
    kernel: str | None = None,
    hardware: str | None = None,
    profile: ProfileLike = None,
    rows: int = SAMPLE_ROWS,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Calibration:
    """Fit each chip's constants to a seeded sample of `rows` rows a suite. `profile` has those that the rows
    leave open.
    """
    return calibrate_cases(read_cases(tables, kernel, hardware).rows, profile, rows, seed, jobs, progress)


def calibrate_cases(
    cases: Sequence[Measured],
    profile: ProfileLike,
    rows: int,
    seed: int = 0,
    jobs: int | None = None,
    progress: Progress | None = None,
) -> Calibration:
    if rows < 1:
        raise InputError(f"rows is {rows}, but a fit needs at least 1 of each suite. Raise it.")
    given, done = load_profile(profile), Calibration(Profile.parse({"chips": {}}))
    groups = families(cases, done.warnings)
    ticks = 0

    def advance(to: int | None = None) -> None:
        nonlocal ticks
        ticks = ticks + 1 if to is None else to
        if progress:
            progress(ticks, len(groups) * (ROUNDS + 1))

    for number, (chips, own) in enumerate(groups, 1):
        with retimer(own, job_count(jobs)) as timer:
            _calibrate(chips, own, timer, given, rows, seed, done, advance)
        advance(number * (ROUNDS + 1))
    if not done.profile.chips:
        raise InputError(
            "\n".join(["No row can be fitted: each needs a time_us and a case that runs.", *done.warnings[:5]])
        )
    return done


def fitted_rows(cases: Sequence[Measured], rows: int = SAMPLE_ROWS, seed: int = 0) -> set[int]:
    """Which cases are fitted to: all of a small suite, or a sample that runs evenly from the shortest call up."""
    chosen = set()
    for suite in dict.fromkeys(case.suite for case in cases):
        own = [index for index, case in enumerate(cases) if case.suite == suite]
        own.sort(key=lambda index: cases[index].time_us or 0)
        edges = np.linspace(0, len(own), min(rows, len(own)) + 1).round().astype(int)
        bands, draw = np.split(np.array(own), edges[1:-1]), random.Random(seed)
        # The shortest has the most to say of fixed costs, and of a chip that is nearly idle.
        sample = [own[0], *(draw.choice(band.tolist()) for band in bands[1:])]
        chosen |= set(sample if len(own) >= rows + _LEAST_TEST_ROWS else own)
    return chosen


def families(cases: Sequence[Measured], warnings: list[str]) -> list[tuple[list[Chip], list[Measured]]]:
    """Cases by chip. Chips that are the same silicon with other cores fused off are fitted as one."""
    found: list[tuple[list[Chip], list[Measured]]] = []
    for case in cases:
        try:
            if case.fault or all(getattr(case, name) is None for name in QUANTITIES):
                raise InputError(case.fault or f"it has no {' or '.join(QUANTITIES)}.")
            chip = load_chip(case.hardware or load_kernel(case.kernel).home)
        except InputError as error:
            warnings.append(f"{case.where} is left out: {error}")
            continue
        family = next((family for family in found if _same_silicon(family[0][0], chip)), None)
        if family is None:
            found.append(family := ([], []))
        family[0].extend([] if chip in family[0] else [chip])
        family[1].append(case)
    return found


def _same_silicon(a: Chip, b: Chip) -> bool:
    related = a.name == b.name or a.name == b.sibling or b.name == a.sibling
    return related and all(getattr(a, part) == getattr(b, part) for part in ("dram", "units", "clock", "caches"))


def _calibrate(
    chips: list[Chip],
    cases: list[Measured],
    timer: Retimer,
    given: Profile,
    sample: int,
    seed: int,
    done: Calibration,
    advance: Callable[[], None],
) -> None:
    chip = chips[0]
    done.warnings += [
        f"{c.where} is left out: {use.fault}" for c, use in zip(cases, timer.uses, strict=True) if use.fault
    ]
    usable = [row for row, use in enumerate(timer.uses) if not use.fault]
    if not usable:
        return
    rows = sorted(usable[index] for index in fitted_rows([cases[row] for row in usable], sample, seed))
    fit = Fit(timer, _observations(cases, rows), *unknowns_of(chip, cases, timer, rows, given))
    fit.keep(worth_fitting(fit))
    fit.run(advance)
    fit.drop_idle()

    errors, methods = _held_out(fit, cases, usable, seed)
    timed = fit.seen.quantity == 0
    own = dict(zip(fit.seen.row[timed].tolist(), (100 * np.abs(fit.best.errors[timed])).tolist(), strict=True))
    for suite, method in methods.items():
        fitted, tested = ([e for row, e in part.items() if cases[row].suite == suite] for part in (own, errors))
        stats = [float(np.mean(tested)), *np.percentile(tested, [50, 90, 100]).tolist()] if tested else [None] * 4
        done.suites.append(
            {"suite": suite, "method": method, "fitted_rows": len(fitted), "held_out_rows": len(tested)}
            | {"fitted_mean_pct": float(np.mean(fitted)) if fitted else None}
            | dict(zip(_ERRORS, stats, strict=True))
        )
    _report(fit, chip, done)
    entry = _entry(fit, chip, errors, usable)
    done.profile = Profile.parse({"chips": done.profile.chips | {member.name: entry for member in chips}})


def _observations(cases: list[Measured], rows: list[int]) -> Observations:
    """A suite's rows share its quirks, so its say grows only as the root of their number. Hit rates miss by points."""
    found = [(row, n, getattr(cases[row], name)) for row in rows for n, name in enumerate(QUANTITIES)]
    found = [own for own in found if own[2] is not None]
    sizes = Counter((cases[row].suite, n) for row, n, _ in found)
    weights = np.array([sizes[cases[row].suite, n] ** -0.5 for row, n, _ in found])
    scales = [(value, max(value, _LEAST_BYTES), 100)[n] for _, n, value in found]
    row, quantity, value = map(np.array, zip(*found, strict=True))
    return Observations(row, quantity, value, np.array(scales), weights / weights.sum())


def _held_out(fit: Fit, cases: list[Measured], usable: list[int], seed: int) -> tuple[dict[int, float], dict[str, str]]:
    """The absolute error of each time under constants that were not fitted to it, and each suite's method."""

    def errors(point: Array, rows: list[int]) -> dict[int, float]:
        times = fit.timer.predict(Request(rows, fit.values(point)))[:, 0, 0].tolist()
        return {row: 100 * abs(time / (cases[row].time_us or 1) - 1) for row, time in zip(rows, times, strict=True)}

    timed, fitted = [row for row in usable if cases[row].time_us], set(fit.seen.row.tolist())
    found = errors(fit.best.point, [row for row in timed if row not in fitted])
    methods = {cases[row].suite: f"{_FOLDS} folds" for row in usable} | {
        cases[row].suite: "other rows" for row in found
    }
    small = [row for row in timed if methods[cases[row].suite] != "other rows"]
    random.Random(seed).shuffle(small)
    small.sort(key=lambda row: cases[row].suite)
    for fold in range(_FOLDS if len(fitted) > 1 else 0):
        if left_out := sorted(small[fold::_FOLDS]):
            found |= errors(fit.without(left_out), left_out)
    return found, methods


def _report(fit: Fit, chip: Chip, done: Calibration) -> None:
    open_ended = fit.undetermined()
    for unknown, value in zip(fit.unknowns, fit.best.point.tolist(), strict=True):
        generation, name, constant, _ = unknown
        bound = min(value - constant.low, constant.high - value) <= 1e-3 * constant.typical
        done.constants.append(
            {"hardware": chip.name, "generation": generation, "name": name, "value": value}
            | {"shown": constant.shown(value), "meaning": constant.meaning}
            | {"on_bound": bound, "undetermined": unknown in open_ended}
        )
        who = f"{name} of {generation} on {chip.name}" if generation else f"{name} of {chip.name}"
        if unknown in fit.dropped:
            done.warnings.append(f"{who} is undetermined, and stays at {constant.shown(value)}: no row needs it moved.")
        elif bound:
            done.warnings.append(f"{who} is on a bound, at {constant.shown(value)}: the data ask for more, or nothing.")
        elif unknown in open_ended:
            done.warnings.append(f"{who} is undetermined: other constants can make up for it. Add other shapes.")


def _entry(fit: Fit, chip: Chip, errors: dict[int, float], usable: list[int]) -> ChipFit:
    """A mark that costs nothing is left out."""
    values = fit.values(fit.best.point)
    generations = {}
    for name, constants in values.constants.items():
        rows = [row for row in usable if next(iter(fit.timer.uses[row].marks)) == name]
        helped = [row for row in usable if name in fit.timer.uses[row].marks]
        tested = [errors[row] for row in rows if row in errors]
        generations[name] = Generation(
            constants={key: value for key, value in constants.items() if value or key == EXPOSED},
            error_pct=round(float(np.mean(tested)), 1) if tested else None,
            rows=len(rows),
            # A generation that only ever helped another has the rows in which it did.
            ranges=joined(own for row in rows or helped for own in fit.timer.uses[row].ranges),
        )
    known = chip_constants(chip, retired=True)
    figures = {path: known[path].written(value) for path, value in values.figures.items()}
    return ChipFit(figures=figures, generations=generations)
