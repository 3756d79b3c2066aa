"""Global memory as NumPy arrays. It is strict: what no kernel has written is NaN."""

from typing import Any

import numpy as np

from kernels_ref._frontends.tiles.tensors import Place, Tensor, View
from kernels_ref.ir.errors import slip
from kernels_ref.ir.formats import Array


class Memory:
    """Resolves views through packed heads, shared prefixes and block tables."""

    def __init__(self, arrays: dict[str, Array]) -> None:
        self.arrays = arrays
        self.written: dict[str, Array] = {}

    def load(self, view: View, sequence: int, head: int) -> Array:
        rows, columns = _region(view)
        tensor = view._place.tensor
        if tensor.constant:
            table = np.zeros(view.shape, np.float32)
            table[: len(rows), : len(columns)] = tensor.constant(sequence, np.array(rows), np.array(columns))
            return table
        array = self._array(tensor)
        parts = self._locate(view._place, sequence, head, rows)
        if len(parts) == 1 and (len(rows), len(columns)) == view.shape:
            name, index, target = parts[0]
            found: Array = self.arrays[name][(*index, slice(columns.start, columns.stop))]
            if len(found) == len(rows):
                return found
        tile = np.zeros(view.shape, array.dtype)
        for name, index, target in parts:
            tile[target, : len(columns)] = self.arrays[name][(*index, slice(columns.start, columns.stop))]
        return tile

    def store(self, view: View, sequence: int, head: int, tile: Array) -> None:
        rows, columns = _region(view)
        tensor = view._place.tensor
        self._array(tensor)
        if tensor.role == "input" and f"{tensor.name}_new" not in self.arrays:
            raise slip(f"'{tensor.name}' is an input, and may not be written. Store to the output or a new Tensor.")
        for name, index, target in self._locate(view._place, sequence, head, rows):
            where = (*index, slice(columns.start, columns.stop))
            self.arrays[name][where] = tile[target, : len(columns)]
            if name in self.written:
                self.written[name][where] = True

    def _array(self, tensor: Tensor) -> Array:
        if tensor.name not in self.arrays:
            if tensor.role == "input":
                raise slip(f"the input '{tensor.name}' is not one of the problem's arrays.")
            self.arrays[tensor.name] = np.full(tensor.shape, np.nan, "f8" if tensor.format == "fp64" else "f4")
        return self.arrays[tensor.name]

    def _locate(self, place: Place, sequence: int, head: int, rows: range) -> list[tuple[str, tuple[Any, ...], Any]]:
        """Where rows are kept: an array's name, an index into it, and which rows of the tile those are."""
        tensor = place.tensor
        sequence, head = place.slab(sequence, head)
        lengths = tensor.lengths or (tensor.shape[2],) * tensor.shape[0]
        if place.pack == 1 and not (place.joined or tensor.page_size or tensor.shared):
            stop = max(rows.start, min(rows.stop, lengths[sequence]))
            return [(tensor.name, (sequence, head, slice(rows.start, stop)), slice(0, stop - rows.start))]

        tokens, heads = np.divmod(np.arange(rows.start, rows.stop), place.pack)
        heads += head
        sequences = np.full(len(rows), sequence)
        if place.joined:
            ends = np.cumsum(lengths)
            sequences = np.searchsorted(ends, tokens, side="right")
            tokens -= (ends - lengths)[sequences]
        real = tokens < np.asarray(lengths)[sequences]
        parts: list[tuple[str, tuple[Any, ...], Any]] = []
        if len(shared := np.flatnonzero(real & (tokens < tensor.shared))):
            parts.append((f"{tensor.name}_prefix", (0, heads[shared], tokens[shared]), shared))
        if len(own := np.flatnonzero(real & (tokens >= tensor.shared))):
            outer, inner = sequences[own], tokens[own] - tensor.shared
            if tensor.page_size:
                page, inner = np.divmod(inner, tensor.page_size)
                outer = self.arrays["block_table"][outer, page]
            parts.append((tensor.name, (outer, heads[own], inner), own))
        return parts


def _region(view: View) -> tuple[range, range]:
    """The real rows and columns of a view, without its padding."""
    spans = [range(extent.start, extent.start + extent.real) for extent in (view._down, view._across)]
    if block := view._block:
        spans[view._axis] = spans[view._axis][block.start : block.stop]
    return spans[0], spans[1]
