"""Which constants a prediction uses, and so what it rests on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from hwspecs.interface import Chip, chip_names, load_chip
from hwspecs.support.errors import InputError, suggestion
from hwspecs.support.units import Dimension
from kernels_ref.interface import Call, declared_generation
from perfsim._profiles.constants import chip_constants, figure, with_figures
from perfsim._profiles.profile import Generation, Profile

Basis = Literal["calibrated", "transferred", "datasheet"]


@dataclass(frozen=True)
class Fitted:
    """A chip with its fitted figures in place, and the constants of some kernel generations."""

    chip: Chip
    figures: dict[str, float]
    constants: dict[str, dict[str, float]]
    basis: Basis
    typical_error_pct: float | None
    origin: str


def fitted(call: Call, profile: Profile) -> Fitted:
    """The constants for a call. Its main generation says what they rest on."""
    chip, figures = call.chip, fitted_figures(call.chip, profile)
    found = {
        name: find_generation(chip, (name, *declared_generation(name, call.kernel).borrows), profile)
        for name in generations(call)
    }
    constants = {name: dict(entry[2].constants) for name, entry in found.items() if entry}
    main = next(iter(found), "")
    basis: Basis = "datasheet"
    error, origin = None, "no timings of such a kernel on such a chip"
    if entry := found.get(main):
        owner, name, generation = entry
        unchanged = not chip.pinned or (chip.name not in chip_names() and chip.name in profile.chips)
        own = (
            (owner, name) == (chip.name, main)
            and unchanged
            and all(e and e[:2] == (owner, n) for n, e in found.items())
        )
        basis, error = ("calibrated", generation.error_pct) if own else ("transferred", None)
        origin = f"fitted to {name} on {owner}" + ("" if unchanged else ", before the chip was changed")
    return Fitted(with_figures(chip, figures), figures, constants, basis, error, origin)


def generations(call: Call) -> list[str]:
    """Those of a call's launches. The main one is first: that of the launch with the most FLOPs."""
    launches = sorted(zip(call.launches, call.counts, strict=True), key=lambda pair: -pair[1].flops)
    return list(dict.fromkeys(launch.generation for launch, _ in launches))


def fitted_figures(chip: Chip, profile: Profile) -> dict[str, float]:
    """A chip's own fitted figures; for the rest, its sibling's, in the same ratio to the data sheet."""
    bounds = chip_constants(chip)
    figures: dict[str, float] = {}
    for relative in reversed(_lineage(chip)):
        for path, value in _figures(relative, profile).items():
            if path not in bounds or (path in chip.pinned and (relative is not chip or chip.name in chip_names())):
                continue
            if relative is not chip and figure(relative, path):
                value *= figure(chip, path) / figure(relative, path)
            figures[path] = min(value, max(bounds[path].high, figure(chip, path)))
    return figures


def find_generation(chip: Chip, names: Iterable[str], profile: Profile) -> tuple[str, str, Generation] | None:
    """The first of some generations that has constants on a chip or a relative: that chip, its name, and those."""
    relatives = _lineage(chip)
    owners = [own.name for own in relatives] + [own.same_cores for own in relatives if own.same_cores]
    for name in names:
        for owner in owners:
            if owner in profile.chips and name in profile.chips[owner].generations:
                return owner, name, profile.chips[owner].generations[name]
    return None


def _lineage(chip: Chip) -> list[Chip]:
    chips = [chip]
    while (sibling := chips[-1].sibling) in chip_names() and all(sibling != other.name for other in chips):
        chips.append(load_chip(str(sibling)))
    return chips


def _figures(chip: Chip, profile: Profile) -> dict[str, float]:
    if chip.name not in profile.chips:
        return {}
    known = chip_constants(load_chip(chip.name) if chip.name in chip_names() else chip)
    figures = {}
    for path, written in profile.chips[chip.name].figures.items():
        where = f"The profile's {path} of {chip.name}"
        if path not in known:
            raise InputError(f"{where} is not a figure that can be fitted. {suggestion(path, known)}")
        constant = known[path]
        try:
            value = constant.unit.parse(written) if isinstance(constant.unit, Dimension) else float(written)
        except ValueError as error:
            raise InputError(f"{where}: {error}") from None
        if not min(constant.low, figure(chip, path)) <= value <= max(constant.high, figure(chip, path)):
            raise InputError(
                f"{where} is {written}, outside {constant.shown(constant.low)} to {constant.shown(constant.high)}."
            )
        figures[path] = value
    return figures
