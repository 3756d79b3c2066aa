"""Filling buffers from a problem's arrays, and reading outputs back."""

from collections.abc import Mapping

import numpy as np

from kernels_ref._executor.memory import Contents
from kernels_ref._frontends.tiles.layout import Layout
from kernels_ref.ir import Array, Buffer
from kernels_ref.ir.errors import slip


def fill(layouts: Mapping[str, Layout], arrays: Mapping[str, Array], buffer: Buffer) -> Contents:
    """What a buffer holds at first. Memory is strict: what neither the arrays nor a kernel have written is NaN."""
    name, layout = buffer.name, layouts[buffer.name]
    if name in arrays:
        values = _pooled(layout, arrays) if layout.pooled else _woven(layout, _fitted(arrays[name], layout.shape))
        # A cache takes the new tokens that come with it.
        writable = buffer.role != "input" or f"{name}_new" in layouts or f"{name}_new" in arrays
        return Contents(values.reshape(buffer.rows, buffer.width), writable)
    if buffer.role == "input":
        raise slip(f"the input '{name}' is not one of the problem's arrays.")
    return Contents(np.full((buffer.rows, buffer.width), np.nan, "f8" if buffer.format == "fp64" else "f4"), True)


def as_tensor(rows: Array, layout: Layout, shape: tuple[int, ...]) -> Array:
    """A plain tensor of this shape, from its buffer's rows."""
    sequences, heads, tokens, width = layout.shape
    by_head = rows.reshape(sequences, heads // layout.woven, tokens, layout.woven, width).swapaxes(2, 3)
    return _fitted(by_head.reshape(layout.shape), shape)


def _woven(layout: Layout, array: Array) -> Array:
    sequences, heads, tokens, width = layout.shape
    return array.reshape(sequences, heads // layout.woven, layout.woven, tokens, width).swapaxes(2, 3)


def _fitted(array: Array, shape: tuple[int, ...]) -> Array:
    """An array with its spare room cut off, or with zeros for what it lacks."""
    array = array[tuple(map(slice, shape))]
    return (
        array if array.shape == shape else np.pad(array, [(0, b - a) for a, b in zip(array.shape, shape, strict=True)])
    )


def _pooled(layout: Layout, arrays: Mapping[str, Array]) -> Array:
    tensor, (_, heads, _, width) = layout.tensor, layout.shape
    pages = _fitted(arrays[tensor.name], (layout.pages, heads, layout.page_rows, width))
    prefixes = [arrays[f"{tensor.name}_prefix"][0, :, : tensor.shared]] * layout.copies if tensor.shared else []
    return np.concatenate([*prefixes, pages.swapaxes(0, 1).reshape(heads, -1, width)], axis=1)
