"""Quantities with units. A field holds a float in base units and is written as text, such as "64 KiB"."""

import math
import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field, PlainSerializer, WithJsonSchema

from hwspecs.support.errors import InputError, shown

_QUANTITY = re.compile(r"([-+]?(?:\d[\d_]*\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?)(.*)", re.ASCII)
_DECIMAL = {"": 1.0, "k": 1e3, "M": 1e6, "G": 1e9, "T": 1e12}
_PREFIXES = _DECIMAL | {"Ki": 2.0**10, "Mi": 2.0**20, "Gi": 2.0**30, "Ti": 2.0**40}
_SMALLEST, _LARGEST = 1e-15, 1e21


@dataclass(frozen=True)
class Dimension:
    """A kind of quantity, with the units that it may be written in."""

    name: str
    units: dict[str, float]
    example: str

    def parse(self, value: object) -> float:
        """The value of text such as "288 GB/s" in base units. A bare number is refused."""
        match = _QUANTITY.fullmatch(" ".join(value.split())) if isinstance(value, str) and len(value) < 100 else None
        scale = self._scale(match[2]) if match else None
        if match is None or scale is None:
            raise InputError(
                f"{shown(value)} is not a {self.name}. Write a number and one of "
                f'{", ".join(self.units)}, as in "{self.example}".'
            )
        number = float(f"{float(match[1].replace('_', '')) * scale:.15g}")
        if number != 0 and not _SMALLEST <= number <= _LARGEST:
            raise InputError(f'{shown(value)} is out of range for a {self.name}; a usual one is "{self.example}".')
        return number

    def format(self, value: float) -> str:
        """The shortest text that parses back to `value`."""
        fitting = [unit for unit, scale in self.units.items() if scale <= value] or [next(iter(self.units))]
        texts = [f"{value / self.units[unit]:.15g} {unit}" for unit in reversed(fitting)]
        return min(texts, key=lambda text: len(text.split()[0].replace(".", "")))

    def _scale(self, unit: str) -> float | None:
        unit = unit.replace(" ", "").replace("\N{MICRO SIGN}", "u").replace("\N{GREEK SMALL LETTER MU}", "u")
        if "b" in unit and unit[0].isupper():  # "Gb/s" means bits
            return None
        if unit[:1] in "mM" and unit[:1].swapcase() + unit[1:] in self.units and unit[1:] in self.units:
            return None  # "mHz" is not "MHz", nor "Ms" "ms", though "mhz" can only be meant as the first
        spellings = {name.lower(): scale for name, scale in self.units.items()}
        return spellings.get(unit.lower()) or spellings.get(unit.lower().removesuffix("s"))


SIZE = Dimension("size", {f"{p}B": s for p, s in _PREFIXES.items()}, "64 KiB")
BANDWIDTH = Dimension("bandwidth", {f"{p}B/s": s for p, s in _PREFIXES.items()}, "288 GB/s")
FREQUENCY = Dimension("frequency", {f"{p}Hz": s for p, s in _DECIMAL.items()}, "1.35 GHz")
DURATION = Dimension("time", {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0}, "2.4 us")
CYCLES = Dimension("cycle count", {"cycle": 1.0, "cycles": 1.0}, "280 cycles")
WIDTH = Dimension("width in bytes a cycle", {"B/cycle": 1.0}, "32 B/cycle")
RATE = Dimension("rate a cycle", {"op/cycle": 1.0, "FLOP/cycle": 1.0}, "4096 FLOP/cycle")
DROOP = Dimension("clock droop", {"%/PFLOPS": 0.01}, "25 %/PFLOPS")


def _carried(dimension: Dimension, positive: bool = True) -> tuple[object, ...]:
    def parse(value: object) -> float:
        number = dimension.parse(value)
        if positive and number == 0:
            raise InputError(f'a {dimension.name} must be above zero, as in "{dimension.example}".')
        return number

    schema = {"type": "string", "description": f"A {dimension.name}", "examples": [dimension.example]}
    return BeforeValidator(parse), PlainSerializer(dimension.format), WithJsonSchema(schema)


_size, _spare = _carried(SIZE), _carried(SIZE, positive=False)
_bandwidth, _frequency, _width, _rate = map(_carried, (BANDWIDTH, FREQUENCY, WIDTH, RATE))
_duration, _cycles, _droop = (_carried(kind, positive=False) for kind in (DURATION, CYCLES, DROOP))

Bytes = Annotated[float, *_size]
SpareBytes = Annotated[float, *_spare]
BytesPerSecond = Annotated[float, *_bandwidth]
Hertz = Annotated[float, *_frequency]
BytesPerCycle = Annotated[float, *_width]
PerCycle = Annotated[float, *_rate]
Seconds = Annotated[float, *_duration]
Cycles = Annotated[float, *_cycles]
Droop = Annotated[float, *_droop]
Share = Annotated[float, Field(ge=0.01, le=1)]


def format_bytes(count: float) -> str:
    """A byte count for people: "17 MiB", "257.5 KiB"."""
    power = min(4, int(math.log2(count)) // 10) if count >= 1 else 0
    return f"{count / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
