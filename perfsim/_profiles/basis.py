"""Which constants a prediction uses, and so what it rests on."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hwspecs.interface import Chip, chip_names, lineage, load_chip
from hwspecs.support.errors import InputError, shown, suggestion
from hwspecs.support.units import SIZE, Dimension
from kernels_ref.interface import Call, Kernel, declared_generation
from perfsim._profiles.constants import DIRTY, chip_constants, figure, last_cache_bytes, with_figures
from perfsim._profiles.coverage import range_of, uncovered
from perfsim._profiles.profile import ChipFit, Generation, Profile, load_profile

Basis = Literal["calibrated", "transferred", "datasheet"]

_UNTIMED = "no timings of such a kernel on such a chip"


@dataclass(frozen=True)
class Fitted:
    """A chip with its fitted figures in place, and the constants of some kernel generations."""

    chip: Chip
    figures: dict[str, float]
    constants: dict[str, dict[str, float]]
    basis: Basis
    typical_error_pct: float | None
    origin: str


class Lender(NamedTuple):
    """The chip and the generation that some constants were fitted to."""

    chip: str
    name: str
    generation: Generation


def fitted(call: Call, profile: Profile) -> Fitted:
    """The constants for a call. Its main generation says what they rest on."""
    chip, figures, latent = call.chip, fitted_figures(call.chip, profile), call.problem.workload.latent
    found = {name: find_generation(chip, name, call.kernel, latent, profile) for name in generations(call)}
    constants = {name: _prices(lender, chip) for name, lender in found.items() if lender}
    basis: Basis = "datasheet"
    error, origin = None, _UNTIMED
    if main := next(iter(found.values()), None):
        own = all(lender and lender[:2] == (chip.name, name) for name, lender in found.items())
        changed = _changed(chip, profile)
        gap = uncovered(range_of(call), main.generation.ranges) if main.generation.ranges else ""
        gap = gap or ("no timing had this config" if call.plan.what_if else "")
        gap = gap or ("its design is partly assumed" if call.kernel.assumed else "")
        covered = own and not changed and not gap
        lent = profile.chips[main.chip].lent_error_pct
        basis, error = ("calibrated", main.generation.error_pct) if covered else ("transferred", lent)
        origin = f"fitted to {main.name} on {main.chip}" + (", before the chip was changed" if changed else "")
        origin += f"; {gap}" if gap else ""
    return Fitted(with_figures(chip, figures), figures, constants, basis, error, origin)


def borrowed(chip: Chip, generation: str, profile: Profile) -> Fitted:
    """The constants for code that no case can name, and so no timing stands behind."""
    figures, lender = fitted_figures(chip, profile), find_generation(chip, generation, None, False, profile)
    if lender is None:
        return Fitted(with_figures(chip, figures), figures, {}, "datasheet", None, _UNTIMED)
    origin = f"fitted to {lender.name} on {lender.chip}; no timing had a Triton kernel"
    return Fitted(
        with_figures(chip, figures), figures, {generation: _prices(lender, chip)}, "transferred", None, origin
    )


def _prices(lender: Lender, chip: Chip) -> dict[str, float]:
    own = {"exposed"}.intersection(chip.pinned)  # the user's own figure wins
    return {name: price for name, price in lender.generation.constants.items() if name not in own}


def _changed(chip: Chip, profile: Profile) -> bool:
    """Whether a chip differs from the one whose constants it uses. A user's own is taken to be as it was timed."""
    if chip.name in chip_names():
        return chip.pinned != load_chip(chip.name).pinned or chip.origin not in (None, chip.name)
    return bool(chip.overridden if chip.name in profile.chips else chip.pinned)


def generations(call: Call) -> list[str]:
    """Those of a call's launches. The main one is first: that of the launch with the most FLOPs."""
    launches = sorted(zip(call.launches, call.counts, strict=True), key=lambda pair: -pair[1].flops)
    return list(dict.fromkeys(launch.generation for launch, _ in launches))


def fitted_figures(chip: Chip, profile: Profile) -> dict[str, float]:
    """A chip's own fitted figures; for the rest, its relatives', in the same ratio to the data sheet."""
    bounds = chip_constants(chip, retired=True)
    figures: dict[str, float] = {}
    for relative, fit in reversed(list(fits_of(chip, profile))):
        # The constants of a built-in chip were fitted to it as it ships, whatever has been changed since.
        timed = load_chip(relative.name) if relative.name in chip_names() else relative
        for path, value in _figures(timed, fit, chip).items():
            if path not in bounds or (path in chip.pinned and timed is not chip):
                continue
            if relative is not chip and figure(relative, path):
                value *= figure(chip, path) / figure(relative, path)
            figures[path] = min(value, max(bounds[path].high, figure(chip, path)))
    return figures


def find_generation(chip: Chip, name: str, kernel: Kernel | None, latent: bool, profile: Profile) -> Lender | None:
    """A generation's constants on a chip or a relative; or else those of the first that it borrows from.

    A latent cache takes code of its own in every vendor's kernel, so lenders that were timed with the call's kind
    of cache come before the others.
    """
    fits = {relative.name: fit for relative, fit in fits_of(chip, profile)}
    cousins = [relative.same_cores for relative in lineage(chip) if relative.same_cores]
    fits |= {cousin: profile.chips[cousin] for cousin in cousins if cousin in profile.chips and cousin not in fits}
    lenders = [
        Lender(owner, wanted, fit.generations[wanted])
        for wanted in (name, *declared_generation(name, kernel).borrows)
        for owner, fit in fits.items()
        if wanted in fit.generations
    ]
    return min(lenders, key=lambda own: own.name != name and not _timed_with(latent, own), default=None)


def _timed_with(latent: bool, lender: Lender) -> bool:
    ranges = lender.generation.ranges
    return not ranges or any(("latent" in own.options) == latent for own in ranges)


def fits_of(chip: Chip, profile: Profile) -> Iterator[tuple[Chip, ChipFit]]:
    """What a profile has for a chip and for its relatives, the nearest first."""
    for relative in lineage(chip):
        fit = profile.chips.get(relative.name)
        namesake = relative.origin not in (None, relative.name) and fit == load_profile(None).chips.get(relative.name)
        if fit and not namesake:  # a chip does not become another by taking its name
            yield relative, fit


def _figures(timed: Chip, fit: ChipFit, chip: Chip) -> dict[str, float]:
    """The figures that were fitted on `timed`, for use on `chip`."""
    known, figures = chip_constants(timed, retired=True), {}
    for path, written in fit.figures.items():
        where = f"The profile's {path} of {timed.name}"
        if path not in known:
            if path.split(".")[0] in {pinned.split(".")[0] for pinned in timed.pinned}:
                continue  # the user has removed what it belongs to
            raise InputError(f"{where} is not a figure that can be fitted. {suggestion(path, known)}")
        constant = known[path]
        try:
            if path == DIRTY and str(written).lower().endswith("b"):  # a size, which does not grow with the cache
                figures[path] = SIZE.parse(written) / max(1, last_cache_bytes(chip))
                continue
            value = constant.unit.parse(written) if isinstance(constant.unit, Dimension) else float(written)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        except ValueError:
            size = ', or a size such as "4 MiB"' if path == DIRTY else ""
            raise InputError(f"{where} is {shown(written)}, but should be a number{size}.") from None
        if not min(constant.low, figure(timed, path)) <= value <= max(constant.high, figure(timed, path)):
            raise InputError(
                f"{where} is {written}, outside {constant.shown(constant.low)} to {constant.shown(constant.high)}."
            )
        figures[path] = value
    return figures
