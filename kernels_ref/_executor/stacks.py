"""Arithmetic on stacks: arrays of [items, rows, width] that hold one tile for each item of a batch.

A tile that all the items share is a stack of one. An item's result never depends on the others in its stack.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernels_ref.ir.formats import FORMATS, Array, Rounding, quantize


def each(function: Callable[..., Any], *operands: Array | float) -> Array:
    """Call a function on copies of one item's tiles at a time: it may look across them, or write over them."""
    items = max([len(own) for own in operands if isinstance(own, np.ndarray)], default=1)
    results = [
        function(*[own[item % len(own)].copy() if isinstance(own, np.ndarray) else own for own in operands])
        for item in range(items)
    ]
    return np.asarray(results[0])[None] if items == 1 else np.stack(results)


def rounded(stack: Array, format: str, rounding: Rounding = "rtne") -> Array:
    if FORMATS[format].scaled:  # a scale may come from the whole tile
        return each(lambda tile: quantize(tile, format, rounding), stack)
    return quantize(stack, format, rounding)


def joined(stacks: Sequence[Array], axis: int) -> Array:
    """Tiles end to end along one of their two axes."""
    items = max(map(len, stacks))
    return np.concatenate(
        [own if len(own) == items else np.broadcast_to(own, (items, *own.shape[1:])) for own in stacks], axis + 1
    )


def update(function: np.ufunc, fresh: Array, other: Array | float) -> Array:
    """`function(fresh, other)`, written over `fresh` if it fits there. Nothing else may hold `fresh`."""
    fits = isinstance(other, float) or (fresh.dtype == other.dtype and np.broadcast(fresh, other).shape == fresh.shape)
    result: Array = function(fresh, other, out=fresh if fits else None)
    return result


def product(a: Array, b: Array) -> Array:
    if _by_columns(a.shape[1], b.shape[2]):
        return np.asarray(b.swapaxes(1, 2) @ a.swapaxes(1, 2)).swapaxes(1, 2)
    return np.asarray(a @ b)


def for_product(a: Array, width: int) -> Array:
    """The same values, laid out as their product of this width is. BLAS is fastest then."""
    return np.ascontiguousarray(a.swapaxes(1, 2)).swapaxes(1, 2) if _by_columns(a.shape[1], width) else a


def shared(tile: Array) -> Array:
    """The stack of a tile that is the same for all items, laid out as a product of its shape is."""
    return np.asarray(tile, order="F" if _by_columns(*tile.shape) else "C")[None]


def _by_columns(rows: int, width: int) -> bool:
    """NumPy pays for each run of adjacent values in a reduction or a broadcast, so runs go along the longer side."""
    return rows >= width
