"""Which constants a prediction uses, and so what it rests on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from hwspecs.interface import Chip, chip_names, load_chip
from hwspecs.support.errors import InputError, suggestion
from hwspecs.support.units import Dimension
from perfsim._profiles.constants import chip_constants, figure, with_figures
from perfsim._profiles.profile import Generation, Profile

Basis = Literal["calibrated", "transferred", "datasheet"]

# A generation with no timings on a chip borrows from the first of these that has some. All leave the same marks.
_PREFILL = ("flash", "fa3", "fa2", "aiter-v3", "tt-prefill", "flash-decode")
_DECODE = ("flash-decode", "fa3", "fa2", "tt-decode", "aiter-v3", "flash")
_FALLBACKS = {
    "flash-decode": _DECODE,
    "tt-decode": ("tt-decode", *_DECODE),
    "moa-decode": _DECODE,
    "flashmla": ("fa3-mla", "flashinfer-mla", *_DECODE),
    "fa3-mla": ("flashinfer-mla", *_DECODE),
    "flashinfer-mla": ("fa3-mla", *_DECODE),
    "flashinfer-hopper": _PREFILL,
}
# Tensix cores are alike across generations, so a kernel's cycle counts carry over; the chips' figures do not.
_SAME_CORES = {"wormhole-n150": "blackhole-p100a", "blackhole-p100a": "wormhole-n150"}


@dataclass(frozen=True)
class Fitted:
    """A chip with its fitted figures in place, and the constants of some kernel generations."""

    chip: Chip
    figures: dict[str, float]
    constants: dict[str, dict[str, float]]
    basis: Basis
    typical_error_pct: float | None
    origin: str


def fitted(chip: Chip, generations: Iterable[str], profile: Profile) -> Fitted:
    """The first of `generations` is the call's main one, and sets the basis."""
    figures = fitted_figures(chip, profile)
    found = {name: find_generation(chip, name, profile) for name in generations}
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


def find_generation(chip: Chip, generation: str, profile: Profile) -> tuple[str, str, Generation] | None:
    """The chip and generation whose constants stand for this one, and those constants."""
    owners = [relative.name for relative in _lineage(chip)]
    owners += [_SAME_CORES[name] for name in owners if name in _SAME_CORES]
    for name in (generation, *_FALLBACKS.get(generation, _PREFILL)):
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
