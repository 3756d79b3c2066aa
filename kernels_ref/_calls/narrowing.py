"""Rounding a user's array to a number type, and saying so where that does more than round."""

import numpy as np

from hwspecs.support.errors import InputError
from kernels_ref.ir.formats import FORMATS, Array, Format, quantize


def narrowed(name: str, array: Array, format: str) -> tuple[Array, list[str]]:
    """The array on a format's grid, and notes."""
    notes = _of_integers(name, array, FORMATS[format]) if array.dtype.kind in "iu" and array.itemsize <= 2 else []
    with np.errstate(over="ignore"):
        rounded = quantize(array, format)
    if FORMATS[format].scaled or array.dtype.name != FORMATS[format].numpy_name:
        notes += _out_of_range(name, array, rounded, FORMATS[format])
    return rounded, notes


def _of_integers(name: str, array: Array, format: Format) -> list[str]:
    """NumPy has no bf16 or fp8, so people save their bits as integers. Nothing in a file tells those from values."""
    if 8 * array.itemsize == format.bits and not format.scaled:
        module = "numpy" if hasattr(np, format.numpy_name) else "ml_dtypes"
        raise InputError(
            f"'{name}' holds {array.dtype}, which could be the bit patterns of {format.name} or whole numbers. Save "
            f"{name}.view({module}.{format.numpy_name}) for bit patterns, or {name}.astype(numpy.float32) for numbers."
        )
    if format.name == array.dtype.name:
        return []
    likely = FORMATS["bf16" if array.itemsize == 2 else "fp8"].numpy_name
    return [
        f"'{name}' holds {array.dtype}, and is read as whole numbers. If those are the bit patterns of a narrow type, "
        f"save a view of that type, such as {name}.view(ml_dtypes.{likely})."
    ]


def _out_of_range(name: str, array: Array, rounded: Array, format: Format) -> list[str]:
    import ml_dtypes

    largest, notes = float(ml_dtypes.finfo(format.dtype).max), []
    size = np.abs(array.astype(np.float32 if array.itemsize <= 4 else np.float64))
    if (over := (size > np.float64(largest)) & (np.isfinite(size) | np.isfinite(rounded))).any():
        became = "infinity" if np.isinf(rounded[over]).any() else "that"
        notes.append(
            f"Warning: {over.sum():,} values of '{name}' overflow {format.name}: they reach {size[over].max():.4g}, "
            f"its largest is {largest:.5g}, and they became {became}. The output, and any check of it, are for those "
            "changed inputs. Scale them down, or use a wider type."
        )
    if (lost := np.count_nonzero(size) - np.count_nonzero(rounded)) > np.count_nonzero(rounded):
        notes.append(
            f"Warning: most values of '{name}' ({lost:,}) are too small for {format.name}, and became 0. The output, "
            "and any check of it, are for those changed inputs. Scale them up, or use a wider type."
        )
    return notes
