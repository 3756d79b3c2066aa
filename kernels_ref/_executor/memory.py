"""Global memory as NumPy arrays, reached through the very accesses that the engine times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernels_ref.ir import Access, Array, Buffer, Span
from kernels_ref.ir.errors import slip


@dataclass
class Contents:
    """A buffer's values, as an array of its rows."""

    values: Array
    writable: bool = False
    written: Array | None = None
    """Which elements have been stored to, where that is wanted."""


class Where(NamedTuple):
    """All that an access depends on."""

    parameters: Sequence[int]
    coordinates: Sequence[int]
    iterations: Sequence[int]


class Memory:
    """`fill` gives a buffer's contents when it is first used. `notes` has the same addresses, and is never timed."""

    def __init__(self, fill: Callable[[Buffer], Contents], notes: "Memory | None" = None) -> None:
        self._fill, self.notes = fill, notes
        self._contents: dict[str, Contents] = {}

    def __getitem__(self, buffer: Buffer) -> Contents:
        if buffer.name not in self._contents:
            self._contents[buffer.name] = self._fill(buffer)
        return self._contents[buffer.name]

    def load(self, access: Access, where: Where) -> Array:
        """The tile, with zeros wherever it has no memory."""
        contents, (real, rows, columns) = self[access.buffer], _locate(access, where)
        found: Array = contents.values[rows, columns]
        if found.shape == (shape := (access.rows.size, access.columns.size)):
            return found.copy() if contents.writable else found  # a later store must not change a loaded tile
        tile = np.zeros(shape, found.dtype)
        tile[real, : found.shape[1]] = found
        return tile

    def store(self, access: Access, where: Where, tile: Array) -> None:
        contents, (real, rows, columns) = self[access.buffer], _locate(access, where)
        if not contents.writable:
            name = access.buffer.name
            raise slip(f"'{name}' is an input, and may not be written. Store to the output or a new Tensor.")
        contents.values[rows, columns] = tile[real, : columns.stop - columns.start]
        if contents.written is not None:
            contents.written[rows, columns] = True


def _locate(access: Access, where: Where) -> tuple[Array | slice, Array | slice, slice]:
    """The rows of the tile that have memory, and the buffer's rows and columns behind them."""
    (top, bottom), columns = covered(access.rows, where), slice(*covered(access.columns, where))
    base = access.base.at(where.parameters, where.coordinates)
    if access.ways == 1 and access.table is None:
        return slice(bottom - top), slice(base + top, base + bottom), columns
    rows, way = np.divmod(np.arange(top, bottom), access.ways)
    if access.table is not None:
        rows = access.table.look_up(rows + access.entry.at(where.parameters, where.coordinates))
    real = np.flatnonzero(rows >= 0)
    return real, (base + way * access.way_stride + rows)[real], columns


def covered(span: Span, where: Where) -> tuple[int, int]:
    """The first position of a span, and one past its last."""
    first = span.first.at(where.parameters) + (0 if span.loop is None else where.iterations[span.loop] * span.size)
    return first, max(first, min(first + span.size, span.stop.at(where.parameters)))
