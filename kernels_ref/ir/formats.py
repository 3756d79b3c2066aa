"""Number formats, bit-exact. Values stay in float32 (float64 for fp64), rounded onto the format's grid."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator

from hwspecs.support.errors import unknown

Array = NDArray[Any]
Rounding = Literal["rtne", "rtna", "rtz"]

_FP8_LARGEST, _FP4_LARGEST, _INT8_LARGEST = 448.0, 6.0, 127
_BF16_NAN = np.uint32(0x7FFF0000).view(np.float32)  # the one that GPUs give


@dataclass(frozen=True)
class Format:
    """A number format. `digits` are its significant bits."""

    name: str
    bits: int
    digits: int
    smallest: float
    numpy_name: str
    block: int = 0
    """The values of a row that share a scale, of `block_bytes`."""
    block_bytes: int = 1
    row_bytes: int = 0
    """Of a scale that a whole row shares."""
    widening: float = 0
    """Instructions that convert one value for a unit that multiplies another type. These counts are assumed."""

    @property
    def scaled(self) -> bool:
        return bool(self.block or self.row_bytes)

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
        scales = -(-width // self.block) * self.block_bytes if self.block else self.row_bytes
        return rows * (-(-width * self.bits // 8) + scales)

    def step(self, values: Array) -> Array:
        """The gap between neighbouring numbers at each of `values`, or more."""
        size = np.abs(values)
        if self.scaled:
            size = _largest(values, self.block or values.shape[-1])
        return np.asarray(np.maximum(2 * self.roundoff * size, self.smallest))


FORMATS = {
    format.name: format
    for format in (
        Format("fp64", 64, 53, 2.0**-1022, "float64"),
        Format("fp32", 32, 24, 2.0**-126, "float32"),
        Format("fp16", 16, 11, 2.0**-24, "float16"),
        Format("bf16", 16, 8, 2.0**-126, "bfloat16"),
        Format("fp8", 8, 4, 2.0**-9, "float8_e4m3fn", widening=0.5),
        Format("fp8-e5m2", 8, 3, 2.0**-16, "float8_e5m2", widening=0.5),
        Format("int8", 8, 7, 2.0**-126, "float32", row_bytes=4, widening=1.5),
        Format("bfp8", 8, 7, 2.0**-126, "float32", block=16),
        Format("bfp4", 4, 3, 2.0**-126, "float32", block=16),
        Format("mxfp4", 4, 2, 2.0**-126, "float32", block=32, widening=1.5),
        Format("nvfp4", 4, 2, 2.0**-126, "float32", block=16, widening=1.5),
        # FlashMLA's cache entries, of 656 and 584 bytes. What they have beyond a byte a value is spread over the row.
        Format("fp8-mla-576", 8, 4, 2.0**-126, "float32", block=36, block_bytes=5),
        Format("fp8-mla-512", 8, 4, 2.0**-126, "float32", block=64, block_bytes=9),
    )
}
_SPELLINGS = {
    "fp64": ("float64", "f64", "double"),
    "fp32": ("float32", "f32", "float", "single"),
    "fp16": ("float16", "f16", "half"),
    "bf16": ("bfloat16",),
    "fp8": ("float8", "f8", "e4m3", "fp8_e4m3", "float8_e4m3", "float8_e4m3fn"),
    "fp8-e5m2": ("e5m2", "fp8_e5m2", "float8_e5m2", "bf8"),
    "int8": ("i8", "s8"),
    "bfp8": ("bfloat8_b", "bfp8_b"),
    "bfp4": ("bfloat4_b", "bfp4_b"),
    "mxfp4": ("mx_fp4", "mx-fp4"),
    "nvfp4": ("nv_fp4", "nv-fp4"),
}
# Those that a workload may name. The others are one kernel's way to store one of them.
NUMBER_TYPES = tuple(_SPELLINGS)


def format_name(given: object) -> str:
    """The name of a format, from any common spelling or a NumPy type."""
    text = str(getattr(given, "__name__", given)).strip().lower().rpartition(".")[2]
    for name, spellings in _SPELLINGS.items():
        if text == name or text in spellings:
            return name
    raise unknown("number type", given, NUMBER_TYPES)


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
        if format == "bf16":
            return _bfloat16(single, rounding)
        if not FORMATS[format].scaled:
            return _saturated(single, FORMATS[format].numpy_name)
        finite = np.isfinite(single)
        rounded = _SCALED[format](np.where(finite, single, 0), FORMATS[format]) if single.size else single
        # These formats have no NaN; keeping it lets poisoned memory show in the output.
        return np.where(finite, rounded, single).astype(np.float32)


def _saturated(values: Array, numpy_name: str) -> Array:
    import ml_dtypes

    largest = float(ml_dtypes.finfo(dtype := getattr(ml_dtypes, numpy_name)).max)
    return np.asarray(np.clip(values, -largest, largest).astype(dtype), np.float32)


def _bfloat16(values: Array, rounding: Rounding) -> Array:
    if rounding == "rtne":
        rounded = values.astype(FORMATS["bf16"].dtype).astype(np.float32)
    else:
        half = np.uint32(0x8000 if rounding == "rtna" else 0)
        rounded = ((values.view(np.uint32) + half) & np.uint32(0xFFFF0000)).view(np.float32)
    return np.where(np.isnan(values), _BF16_NAN, rounded)


def _block_float(values: Array, format: Format) -> Array:
    """Tenstorrent's host encoding: align to the block's exponent, then round to even and clamp."""
    blocks, digits = _blocks(values, format.block), format.digits
    bits = blocks.view(np.uint32).astype(np.int64)
    exponent = (bits >> 23) & 0xFF
    shared = exponent.max(axis=-1, keepdims=True)
    aligned = np.where(exponent == 0, 0, (bits & 0x7FFFFF) | 0x800000) >> np.minimum(shared - exponent, 31)
    magnitude = np.minimum(np.rint(aligned / 2.0 ** (24 - digits)), 2**digits - 1)
    signed = np.where(blocks < 0, -magnitude, magnitude) + 0.0  # the sum turns -0 into +0
    decoded = np.ldexp(signed, (shared - 126 - digits).astype(np.int32)).astype(np.float32)
    return _unblocked(decoded, values.shape)


def _int8(values: Array, _: Format) -> Array:
    scale = _largest(values, values.shape[-1]) / np.float32(_INT8_LARGEST)
    return np.asarray(np.rint(_over(values, scale)) * scale)


def _mxfp4(values: Array, format: Format) -> Array:
    scale = np.ldexp(1.0, np.maximum(np.frexp(_largest(values, format.block))[1] - 3, -127))
    return np.asarray(_saturated(values / scale, "float4_e2m1fn") * scale)


def _nvfp4(values: Array, format: Format) -> Array:
    """The tensor's own scale is taken to be a power of two, so that a tile rounds as the whole tensor does."""
    wanted = _largest(values, format.block).astype(np.float64) / _FP4_LARGEST
    whole = _power_above(wanted.max() / _FP8_LARGEST)
    scale = _saturated(wanted / whole, "float8_e4m3fn") * whole
    return np.asarray(_saturated(_over(values, scale), "float4_e2m1fn") * scale)


def _mla_entry(group: int, values: Array, _: Format) -> Array:
    """e4m3 values, each `group` under a power of two, and then 64 rotated ones in bf16."""
    plain, rotated = values[..., :-64], values[..., -64:]
    scale = _power_above(_largest(plain, group).astype(np.float64) / _FP8_LARGEST)
    return np.concatenate([_saturated(plain / scale, "float8_e4m3fn") * scale, _bfloat16(rotated, "rtne")], axis=-1)


_SCALED: dict[str, Callable[[Array, Format], Array]] = {
    "int8": _int8,
    "bfp8": _block_float,
    "bfp4": _block_float,
    "mxfp4": _mxfp4,
    "nvfp4": _nvfp4,
    "fp8-mla-576": partial(_mla_entry, 128),
    "fp8-mla-512": partial(_mla_entry, 64),
}


def _over(values: Array, scale: Array) -> Array:
    return np.asarray(values / np.where(scale == 0, 1, scale))


def _power_above(values: Array) -> Array:
    return np.asarray(2.0 ** np.ceil(np.log2(np.maximum(values, 2.0**-127))))


def _largest(values: Array, block: int) -> Array:
    """For each value, the largest magnitude in its block."""
    largest = np.abs(_blocks(values, block)).max(axis=-1, keepdims=True)
    return _unblocked(np.repeat(largest, block, axis=-1), values.shape)


def _blocks(values: Array, block: int) -> Array:
    padding = [(0, 0)] * (values.ndim - 1) + [(0, -values.shape[-1] % block)]
    padded = np.pad(values, padding)
    return padded.reshape(*values.shape[:-1], padded.shape[-1] // block, block)


def _unblocked(blocks: Array, shape: tuple[int, ...]) -> Array:
    return blocks.reshape(*shape[:-1], blocks.shape[-2] * blocks.shape[-1])[..., : shape[-1]]
