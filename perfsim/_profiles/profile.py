"""A profile: fitted constants by chip and by kernel generation, as a TOML or JSON file."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Literal

from pydantic import Field

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_version, read_table, write_text
from hwspecs.support.records import Model
from perfsim._profiles.constants import kernel_constant
from perfsim._profiles.coverage import Range

SHIPPED = Path(__file__).with_name("profile.toml")
_HEADER = "# Every value here is fitted, by `perfsim calibrate`. `perfsim hw CHIP` gives their meanings and units.\n"


class Generation(Model):
    """One kernel generation's constants, and their mean error on rows that they were not fitted to.

    `ranges` hold all those rows. A profile of version 0.1 has none, and is taken to cover every call.
    """

    constants: dict[str, float] = {}
    error_pct: float | None = Field(None, ge=0)
    rows: int = Field(0, ge=0)
    ranges: tuple[Range, ...] = ()


class ChipFit(Model):
    """`figures` replace the chip's own, by dotted path.

    `lent_error_pct` is the mean error that these constants gave on another chip, whose own rows they never saw.
    """

    lent_error_pct: float | None = Field(default=None, ge=0)
    figures: dict[str, float | str] = {}
    generations: dict[str, Generation] = {}


class Profile(Model):
    """Fitted constants. They are laid over the ones that ship with perfsim."""

    version: Literal[1] = Field(1, alias="schema")
    chips: dict[str, ChipFit]

    @classmethod
    def load(cls, path: FilePath) -> "Profile":
        data = read_table(path)
        check_version(data, 1, path)
        profile = cls.parse(data, str(path))
        for chip, fit in profile.chips.items():
            for name, generation in fit.generations.items():
                for key, value in generation.constants.items():
                    bounds = kernel_constant(key)
                    if not bounds.low <= value <= bounds.high:
                        raise InputError(
                            f"{path}: {key} of {name} on {chip} is {value:g}, outside {bounds.shown(bounds.low)} "
                            f"to {bounds.shown(bounds.high)}. Correct it, or calibrate again."
                        )
        return profile

    def save(self, path: FilePath) -> None:
        data = self.model_dump(by_alias=True, exclude_none=True)
        if Path(path).suffix.lower() in (".json", ".yaml", ".yml"):  # JSON is also YAML
            write_text(path, json.dumps(data, indent=2) + "\n")
        else:
            import tomli_w

            text = re.sub(r"\[\n +(\d+),\n +(\d+),\n\]", r"[\1, \2]", tomli_w.dumps(data))  # a span on one line
            write_text(path, _HEADER + text)

    def over(self, base: "Profile") -> "Profile":
        """This profile's values, and `base`'s where it has none."""
        chips = dict(base.chips)
        for name, fit in self.chips.items():
            under = chips.get(name, ChipFit())
            chips[name] = ChipFit(
                lent_error_pct=fit.lent_error_pct or under.lent_error_pct,
                figures=under.figures | fit.figures,
                generations=under.generations | fit.generations,
            )
        return Profile.parse({"chips": chips})


ProfileLike = Profile | FilePath | None


@cache
def _shipped() -> Profile:
    return Profile.parse(read_table(SHIPPED))  # a test checks its bounds, which takes importing every kernel


def ship(profile: Profile) -> None:
    """Make a profile the one that comes with perfsim."""
    profile.save(SHIPPED)
    _shipped.cache_clear()


def load_profile(profile: ProfileLike) -> Profile:
    """The shipped constants, under any that are given. "datasheet" gives none at all."""
    if profile is None:
        return _shipped()
    if str(profile).lower() == "datasheet":
        return Profile.parse({"chips": {}})
    return (profile if isinstance(profile, Profile) else Profile.load(profile)).over(_shipped())


def sendable(profile: ProfileLike) -> Profile | str | None:
    """A profile in a form that a process on another machine can load."""
    if profile is None or isinstance(profile, Profile):
        return profile
    return "datasheet" if str(profile).lower() == "datasheet" else Profile.load(profile)
