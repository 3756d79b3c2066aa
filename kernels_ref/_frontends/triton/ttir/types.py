"""TTIR's types, and how their values are held: integers as int64, and floats as float32 on their own grid."""

import math
import re
from functools import cache
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np

from kernels_ref.ir import Array

_FLOATS = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "f8E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "f8E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}
_NUMBER = rf"(?:[su]?i(?:1|8|16|32|64)|{'|'.join(_FLOATS)})\b"
_ELEMENT = rf"(?:!tt\.ptr<{_NUMBER}[^>]*>|{_NUMBER})"
TYPE = rf"!tt\.tensordesc<[^>]*>+|tensor<(?:\d+x)*{_ELEMENT}>|(?<!\w){_ELEMENT}"


class Number(NamedTuple):
    """A type that memory can hold. Whether an integer has a sign is up to each operation."""

    stored: np.dtype[Any]
    is_float: bool

    @property
    def size(self) -> int:
        return self.stored.itemsize

    @property
    def bits(self) -> int:
        return 1 if self.stored.kind == "b" else 8 * self.size

    @property
    def held(self) -> type:
        if self.is_float:
            return np.float64 if self.bits == 64 else np.float32
        return bool if self.bits == 1 else np.int64

    def cast(self, values: Array) -> Array:
        """Integers wrap, and floats round to nearest. 8-bit floats saturate, as the GPUs' conversions do."""
        if self.bits == 1 and values.dtype != bool:
            values = values & 1
        if self.is_float and self.bits == 8:
            largest = float(ml_dtypes.finfo(self.stored).max)
            values = np.clip(values, -largest, largest)
        return values.astype(self.stored, copy=False).astype(self.held, copy=False)

    def unsigned(self, values: Array) -> Array:
        return values.astype(np.uint64) & np.uint64(2**self.bits - 1)

    def from_bits(self, bits: Array) -> Array:
        return bits.astype(f"i{self.size}").view(self.stored).astype(self.held)

    def to_bits(self, values: Array) -> Array:
        return values.astype(self.stored).view(f"i{self.size}")


BOOL, INT64 = Number(np.dtype(bool), False), Number(np.dtype(np.int64), False)


class Type(NamedTuple):
    """A scalar has the shape (). For a pointer or a descriptor, `number` is what it points to."""

    shape: tuple[int, ...]
    number: Number
    kind: Literal["number", "pointer", "descriptor"] = "number"

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def own(self) -> Number:
        """The type of its own values: an address is an integer."""
        return self.number if self.kind == "number" else INT64


def types_in(text: str) -> list[Type]:
    return [_read(match) for match in re.findall(TYPE, text)]


@cache
def _read(text: str) -> Type:
    shape, name = tuple(map(int, re.findall(r"(\d+)x", text))), re.findall(_NUMBER, text)[0]
    if name in _FLOATS:
        number = Number(np.dtype(_FLOATS[name]), True)
    else:
        bits = int(name.lstrip("sui"))
        number = BOOL if bits == 1 else Number(np.dtype(f"i{bits // 8}"), False)
    return Type(shape, number, "descriptor" if "tensordesc" in text else "pointer" if "ptr" in text else "number")
