"""Number formats, bit-exact. Values stay in float32 (float64 for fp64), rounded onto the format's grid."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from hwspecs.support.errors import unknown

Array = NDArray[Any]
Rounding = Literal["rtne", "rtna", "rtz"]

BLOCK = 16
_FP8_LARGEST = 448.0
_BF16_NAN = np.uint32(0x7FFF0000).view(np.float32)  # the one that GPUs give


@dataclass(frozen=True)
class Format:
    """A number format. `digits` are its significant bits; a block format shares an exponent among 16."""

    name: str
    bits: int
    digits: int
    smallest: float
    numpy_name: str
    block: bool = False

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type that holds it."""
        if not hasattr(np, self.numpy_name):
            import ml_dtypes  # noqa: F401  It registers its types, and is slow to import.
        return np.dtype(self.numpy_name)

    @property
    def roundoff(self) -> float:
        """The largest relative error of rounding to nearest."""
        return 2.0**-self.digits

    def bytes(self, rows: int, width: int) -> int:
        """The size of a tile."""
        return rows * (-(-width * self.bits // 8) + (-(-width // BLOCK) if self.block else 0))

    def step(self, values: Array) -> Array:
        """The gap between neighbouring numbers at each of `values`, or more."""
        size = np.abs(values)
        if self.block:
            largest = _blocks(size).max(axis=-1, keepdims=True)
            size = _unblocked(np.repeat(largest, BLOCK, axis=-1), values.shape)
        return np.asarray(np.maximum(2 * self.roundoff * size, self.smallest))


FORMATS = {
    format.name: format
    for format in (
        Format("fp64", 64, 53, 2.0**-1022, "float64"),
        Format("fp32", 32, 24, 2.0**-126, "float32"),
        Format("fp16", 16, 11, 2.0**-24, "float16"),
        Format("bf16", 16, 8, 2.0**-126, "bfloat16"),
        Format("fp8", 8, 4, 2.0**-9, "float8_e4m3fn"),
        Format("bfp8", 8, 7, 2.0**-126, "float32", block=True),
        Format("bfp4", 4, 3, 2.0**-126, "float32", block=True),
    )
}
_SPELLINGS = {
    "fp64": ("float64", "f64", "double"),
    "fp32": ("float32", "f32", "float", "single"),
    "fp16": ("float16", "f16", "half"),
    "bf16": ("bfloat16",),
    "fp8": ("float8", "f8", "e4m3", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn"),
    "bfp8": ("bfloat8_b", "bfp8_b"),
    "bfp4": ("bfloat4_b", "bfp4_b"),
}


def format_name(given: object) -> str:
    """The name of a format, from any common spelling or a NumPy type."""
    text = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    for name, spellings in _SPELLINGS.items():
        if text == name or text in spellings:
            return name
    raise unknown("number type", given, FORMATS)


FormatName = Annotated[str, BeforeValidator(format_name)]


def quantize(values: Array, format: str, rounding: Rounding = "rtne") -> Array:
    """Round onto a format's grid. Only bf16 has rounding modes; fp8 saturates; blocks run along rows."""
    format = format if format in FORMATS else format_name(format)
    if rounding not in ("rtne", "rtna", "rtz"):
        raise unknown("rounding mode", rounding, ("rtne", "rtna", "rtz"))
    if format == "fp64":
        return np.asarray(values, np.float64)
    if format == "fp32":
        return np.asarray(values, np.float32)
    with np.errstate(all="ignore"):
        if format == "fp16":
            return np.asarray(values, np.float16).astype(np.float32)
        single = np.asarray(values, np.float32)
        if format == "fp8":
            return np.clip(single, -_FP8_LARGEST, _FP8_LARGEST).astype(FORMATS["fp8"].dtype).astype(np.float32)
        if format == "bf16":
            return _bfloat16(single, rounding)
        return _block_float(single, FORMATS[format].digits)


def _bfloat16(values: Array, rounding: Rounding) -> Array:
    if rounding == "rtne":
        rounded = values.astype(FORMATS["bf16"].dtype).astype(np.float32)
    else:
        half = np.uint32(0x8000 if rounding == "rtna" else 0)
        rounded = ((values.view(np.uint32) + half) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isnan(values), _BF16_NAN, rounded)


def _block_float(values: Array, digits: int) -> Array:
    """Tenstorrent's host encoding: align to the block's exponent, then round to even and clamp."""
    blocks = _blocks(values)
    bits = blocks.view(np.uint32).astype(np.int64)
    exponent = (bits >> 23) & 0xFF
    shared = exponent.max(axis=-1, keepdims=True)
    aligned = np.where(exponent == 0, 0, (bits & 0x7FFFFF) | 0x800000) >> np.minimum(shared - exponent, 31)
    magnitude = np.minimum(np.rint(aligned / 2.0 ** (24 - digits)), 2**digits - 1)
    signed = np.where(blocks < 0, -magnitude, magnitude) + 0.0  # the sum turns -0 into +0
    decoded = np.ldexp(signed, (shared - 126 - digits).astype(np.int32)).astype(np.float32)
    # The format has no NaN; keeping it lets poisoned memory show in the output.
    return _unblocked(np.where(np.isfinite(blocks), decoded, blocks), values.shape)


def _blocks(values: Array) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % BLOCK)]
    padded = np.pad(values, padding)
    return padded.reshape(*values.shape[:-1], padded.shape[-1] // BLOCK, BLOCK)


def _unblocked(blocks: Array, shape: tuple[int, ...]) -> Array:
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * BLOCK)[..., : shape[-1]]
