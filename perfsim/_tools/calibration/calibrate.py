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
from perfsim._pipeline import Progress
from perfsim._profiles.basis import find_generation, fitted_figures
from perfsim._profiles.constants import MOST_A_CHIP, chip_constants, figure, generation_constants, written_figure
from perfsim._profiles.coverage import joined
from perfsim._profiles.profile import ChipFit, Generation, Profile, ProfileLike, load_profile
from perfsim._results.display import Table
from perfsim._tools.calibration.cases import Measured, Tables, read_cases
from perfsim._tools.calibration.fit import ROUNDS, Fit, Unknown
from perfsim._tools.calibration.retime import Retimer, Values, retimer
from perfsim._tools.workers import job_count

SAMPLE_ROWS = 40
_LEAST_TEST_ROWS = 10
_FOLDS = 5
_FEW_ROWS = 10
# A constant whose typical change moves no row by this much is left alone.
_LEAST_EFFECT = 0.002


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
            + [
                "" if s[key] is None else f"{s[key]:.1f}"
                for key in ("fitted_mean_pct", "mean_pct", "median_pct", "p90_pct")
            ]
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
    """Fit each chip's constants to a seeded sample of `rows` rows a suite, starting from `profile`."""
    if rows < 1:
        raise InputError(f"rows is {rows}, but a fit needs at least 1 of each suite. Raise it.")
    start, done = load_profile(profile), Calibration(Profile.parse({"chips": {}}))
    families = _families(read_cases(tables, kernel, hardware).rows, done.warnings)
    ticks = 0

    def advance(to: int | None = None) -> None:
        nonlocal ticks
        ticks = ticks + 1 if to is None else to
        if progress:
            progress(ticks, len(families) * (ROUNDS + 1))

    for number, (chips, cases) in enumerate(families, 1):
        with retimer(cases, job_count(jobs)) as timer:
            _calibrate(chips, cases, timer, start, rows, seed, done, advance)
        advance(number * (ROUNDS + 1))
    if not done.profile.chips:
        raise InputError(
            "\n".join(["No row can be fitted: each needs a time_us and a case that runs.", *done.warnings[:5]])
        )
    return done


def fitted_rows(cases: Sequence[Measured], rows: int = SAMPLE_ROWS, seed: int = 0) -> set[int]:
    """Which cases are fitted to: a sample of each suite, or all of a small one."""
    chosen = set()
    for suite in dict.fromkeys(case.suite for case in cases):
        own = [index for index, case in enumerate(cases) if case.suite == suite]
        chosen |= set(random.Random(seed).sample(own, rows) if len(own) >= rows + _LEAST_TEST_ROWS else own)
    return chosen


def _families(cases: Sequence[Measured], warnings: list[str]) -> list[tuple[list[Chip], list[Measured]]]:
    """Cases by chip. Chips that are the same silicon with other cores fused off are fitted as one."""
    families: list[tuple[list[Chip], list[Measured]]] = []
    for case in cases:
        try:
            if case.fault or case.time_us is None:
                raise InputError(case.fault or "it has no time_us.")
            chip = load_chip(case.hardware or load_kernel(case.kernel).home)
        except InputError as error:
            warnings.append(f"{case.where} is left out: {error}")
            continue
        family = next((family for family in families if _same_silicon(family[0][0], chip)), None)
        if family is None:
            families.append(family := ([], []))
        family[0].extend([] if chip in family[0] else [chip])
        family[1].append(case)
    return families


def _same_silicon(a: Chip, b: Chip) -> bool:
    related = a.name == b.name or a.name == b.sibling or b.name == a.sibling
    return related and all(getattr(a, part) == getattr(b, part) for part in ("dram", "units", "clock", "caches"))


def _calibrate(
    chips: list[Chip],
    cases: list[Measured],
    timer: Retimer,
    start: Profile,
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
    sizes = Counter(cases[row].suite for row in rows)
    weights = np.array([1 / (len(sizes) * sizes[cases[row].suite]) for row in rows])
    fit = Fit(
        timer,
        rows,
        np.array([cases[row].time_us for row in rows]),
        weights,
        *_unknowns(chip, cases, timer, usable, start),
    )
    fit.measure_slopes()
    felt = [
        n for n, u in enumerate(fit.unknowns) if np.abs(fit.slopes[:, n]).max() * u.constant.typical >= _LEAST_EFFECT
    ]
    if len(rows) < _FEW_ROWS:  # too few to overrule what is known of the memory and the clock
        felt = [n for n in felt if fit.unknowns[n].name.startswith(("overheads.", "port."))]
    figures = [n for n in felt if not fit.unknowns[n].generation][:MOST_A_CHIP]
    # A mark may be hidden behind memory at the start, and show only once other constants have moved.
    fit.keep(figures + [n for n, unknown in enumerate(fit.unknowns) if unknown.generation])
    fit.run(advance)

    errors, methods = _held_out(fit, cases, usable, seed)
    own = dict(zip(rows, (100 * np.abs(fit.predicted / fit.measured - 1)).tolist(), strict=True))
    for suite, method in methods.items():
        fitted, tested = ([e for row, e in part.items() if cases[row].suite == suite] for part in (own, errors))
        stats = [float(np.mean(tested)), *np.percentile(tested, [50, 90]).tolist()] if tested else [None] * 3
        done.suites.append(
            {"suite": suite, "method": method, "fitted_rows": len(fitted), "held_out_rows": len(tested)}
            | {"fitted_mean_pct": float(np.mean(fitted))}
            | dict(zip(("mean_pct", "median_pct", "p90_pct"), stats, strict=True))
        )
    _report(fit, chip, done)
    entry = _entry(fit, chip, errors, usable)
    done.profile = Profile.parse({"chips": done.profile.chips | {member.name: entry for member in chips}})


def _unknowns(
    chip: Chip, cases: list[Measured], timer: Retimer, rows: list[int], start: Profile
) -> tuple[list[Unknown], Values]:
    base = Values(fitted_figures(chip, start), {})
    unknowns = [
        Unknown("", path, constant, base.figures.get(path, constant.start or figure(chip, path)))
        for path, constant in chip_constants(chip).items()
        if path not in chip.pinned
    ]
    marks: dict[str, set[str]] = {}
    for row in rows:
        marks |= {name: marks.get(name, set()) | used for name, used in timer.uses[row].marks.items()}
    for generation, used in marks.items():
        first = next(row for row in rows if generation in timer.uses[row].marks)
        kernel, latent = load_kernel(cases[first].kernel), any("latent" in r.options for r in timer.uses[first].ranges)
        found = find_generation(chip, generation, kernel, latent, start)
        inherited = found.generation.constants if found else {}
        base.constants[generation] = dict(inherited) if found and found.name == generation else {}
        unknowns += [
            Unknown(generation, name, constant, inherited.get(name, constant.start))
            for name, constant in generation_constants(generation, kernel, used).items()
        ]
    return unknowns, base


def _held_out(fit: Fit, cases: list[Measured], usable: list[int], seed: int) -> tuple[dict[int, float], dict[str, str]]:
    """The absolute error of each row under constants that were not fitted to it, and each suite's method."""
    spare = sorted(set(usable) - set(fit.rows))
    predicted = dict(zip(spare, fit.predict(fit.point, spare).tolist(), strict=True))
    methods = {cases[row].suite: f"{_FOLDS} folds" for row in usable} | {
        cases[row].suite: "other rows" for row in spare
    }
    small = [row for row in fit.rows if methods[cases[row].suite] != "other rows"]
    random.Random(seed).shuffle(small)
    small.sort(key=lambda row: cases[row].suite)
    for fold in range(_FOLDS if len(fit.rows) > 1 else 0):
        if left_out := sorted(small[fold::_FOLDS]):
            point = fit.without(left_out)
            predicted |= dict(zip(left_out, fit.predict(point, left_out).tolist(), strict=True))
    return {row: 100 * abs(time / (cases[row].time_us or 1) - 1) for row, time in predicted.items()}, methods


def _report(fit: Fit, chip: Chip, done: Calibration) -> None:
    open_ended = fit.undetermined()
    for unknown, value in zip(fit.unknowns, fit.point.tolist(), strict=True):
        generation, name, constant, _ = unknown
        bound = min(value - constant.low, constant.high - value) <= 1e-3 * constant.typical
        done.constants.append(
            {"hardware": chip.name, "generation": generation, "name": name, "value": value}
            | {"shown": constant.shown(value), "meaning": constant.meaning}
            | {"on_bound": bound, "undetermined": unknown in open_ended}
        )
        who = f"{name} of {generation} on {chip.name}" if generation else f"{name} of {chip.name}"
        if bound:
            done.warnings.append(f"{who} is on a bound, at {constant.shown(value)}: the data ask for more, or nothing.")
        elif unknown in open_ended:
            done.warnings.append(f"{who} is undetermined: other constants can make up for it. Add other shapes.")


def _entry(fit: Fit, chip: Chip, errors: dict[int, float], usable: list[int]) -> ChipFit:
    values = fit.values(fit.point)
    generations = {}
    for name, constants in values.constants.items():
        rows = [row for row in usable if next(iter(fit.timer.uses[row].marks)) == name]
        helped = [row for row in usable if name in fit.timer.uses[row].marks]
        tested = [errors[row] for row in rows if row in errors]
        generations[name] = Generation(
            constants={key: float(f"{value:.4g}") if value > 1e-6 else 0.0 for key, value in constants.items()},
            error_pct=round(float(np.mean(tested)), 1) if tested else None,
            rows=len(rows),
            # A generation that only ever helped another has the rows in which it did.
            ranges=joined(own for row in rows or helped for own in fit.timer.uses[row].ranges),
        )
    figures = {path: written_figure(chip, path, value) for path, value in values.figures.items()}
    return ChipFit(figures=figures, generations=generations)
