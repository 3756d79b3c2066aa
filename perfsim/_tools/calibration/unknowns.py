"""Which constants a fit may move, and where they start."""

import numpy as np

from hwspecs.interface import Chip
from kernels_ref.interface import load_kernel
from perfsim._profiles.basis import find_generation, fitted_figures
from perfsim._profiles.constants import MOST_A_CHIP, chip_constants, figure, generation_constants
from perfsim._profiles.profile import Profile, load_profile
from perfsim._tools.calibration.cases import Measured
from perfsim._tools.calibration.fit import Fit, Unknown
from perfsim._tools.calibration.retime import Retimer, Values

# With fewer rows than this, a fit builds on the profile that it is given. With more, it owes that nothing.
ENOUGH_ROWS = 30
# Fewer than this cannot overrule what is known of the memory and the clock.
_FEW_ROWS = 10
# A constant whose typical change moves no row by this much is left alone.
_LEAST_EFFECT = 0.002


def unknowns_of(
    chip: Chip, cases: list[Measured], timer: Retimer, rows: list[int], given: Profile
) -> tuple[list[Unknown], Values]:
    """The constants that some rows can feel, and the values that are taken as they are."""
    start = given if len(rows) < ENOUGH_ROWS else load_profile("datasheet")
    base = Values(fitted_figures(chip, start), {})
    unknowns = [
        Unknown("", path, constant, base.figures.get(path, constant.start or figure(chip, path)))
        for path, constant in chip_constants(chip).items()
        if path not in chip.pinned
    ]
    marks: dict[str, set[str]] = {}
    for use in timer.uses:
        marks |= {name: marks.get(name, set()) | used for name, used in use.marks.items()}
    for generation, used in marks.items():
        first = next(row for row, use in enumerate(timer.uses) if generation in use.marks)
        kernel, latent = load_kernel(cases[first].kernel), any("latent" in r.options for r in timer.uses[first].ranges)
        found = find_generation(chip, generation, kernel, latent, start)
        inherited = found.generation.constants if found else {}
        base.constants[generation] = dict(inherited) if found and found.name == generation else {}
        unknowns += [
            Unknown(generation, name, constant, inherited.get(name, constant.start))
            for name, constant in generation_constants(generation, kernel, used).items()
        ]
    return unknowns, base


def worth_fitting(fit: Fit) -> list[int]:
    """The numbers of the figures that the rows feel, the most important first, and of all kernels' constants.

    A mark may be hidden behind memory at the start, and show only once other constants have moved.
    """
    felt = np.abs(fit.best.slopes).max(axis=0) >= _LEAST_EFFECT
    names = [unknown.name for unknown in fit.unknowns]
    if {"clock_droop", "clock_lag"} <= set(names):  # a lag shows only once there is a droop
        felt[names.index("clock_lag")] = felt[names.index("clock_droop")]
    figures = [n for n, unknown in enumerate(fit.unknowns) if felt[n] and not unknown.generation]
    if len(set(fit.seen.row.tolist())) < _FEW_ROWS:
        figures = [n for n in figures if fit.unknowns[n].name.startswith(("overheads.", "port."))]
    return figures[:MOST_A_CHIP] + [n for n, unknown in enumerate(fit.unknowns) if unknown.generation]
