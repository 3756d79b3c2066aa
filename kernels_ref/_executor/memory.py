"""Global memory as NumPy arrays, reached through the very accesses that the engine times."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kernels_ref.ir import Access, Array, Buffer, Span
from kernels_ref.ir.errors import slip


@dataclass
class Contents:
    """A buffer's values, as an array of its rows."""

    values: Array
    writable: bool = False
    written: Array | None = None
    """Which elements have been stored to, where that is wanted."""
    stored: int = 0
    """The elements that went into `written`, each as often as it did."""


class Where(NamedTuple):
    """What an item's accesses depend on, beside the iterations of its loops."""

    parameters: Sequence[int]
    coordinates: Sequence[int]


class Memory:
    """`fill` gives a buffer's contents when it is first used. `notes` has the same addresses, and is never timed."""

    def __init__(self, fill: Callable[[Buffer], Contents], notes: "Memory | None" = None) -> None:
        self._fill, self.notes = fill, notes
        self._contents: dict[str, Contents] = {}

    def __getitem__(self, buffer: Buffer) -> Contents:
        if buffer.name not in self._contents:
            self._contents[buffer.name] = self._fill(buffer)
        return self._contents[buffer.name]


class Window:
    """One access, as a batch of items makes it. They may start at different rows, but cover as many, and the same
    columns.
    """

    def __init__(self, memory: Memory, access: Access, items: Sequence[Where]) -> None:
        self._access, self._contents = access, memory[access.buffer]
        self._rows, self._columns = (ends(span, items[0]) for span in (access.rows, access.columns))
        places = [(access.rows.first.at(*own), access.base.at(*own), access.entry.at(*own)) for own in items]
        self._repeats = len(places) if len(set(places)) == 1 else 1  # items that all reach the same rows share a tile
        self._places = places[:: self._repeats]
        self._runs = self._as_runs()

    def load(self, iterations: Sequence[int]) -> Array:
        """A stack of the items' tiles, with zeros wherever they have no memory."""
        access, contents = self._access, self._contents
        rows, columns = self._covered(iterations)
        if self._runs is not None:
            found = self._runs[:, rows, columns]
            found = found.copy() if contents.writable else found  # a later store must not change a loaded tile
        else:
            behind, real = self._behind(rows)
            if real.all():
                found = contents.values[behind, columns]
            else:
                part = contents.values[behind[real], columns]
                found = np.zeros((*real.shape, part.shape[1]), part.dtype)
                found[real] = part
        if found.shape[1:] == (shape := (access.rows.size, access.columns.size)):
            return found
        tiles = np.zeros((len(found), *shape), found.dtype)
        tiles[:, : found.shape[1], : found.shape[2]] = found
        return tiles

    def store(self, iterations: Sequence[int], tiles: Array) -> None:
        contents = self._contents
        if not contents.writable:
            name = self._access.buffer.name
            raise slip(f"'{name}' is an input, and may not be written. Store to the output or a new Tensor.")
        rows, columns = self._covered(iterations)
        behind, real = self._behind(rows)
        tiles = tiles[: len(behind), : real.shape[1], : columns.stop - columns.start]
        if not real.all():
            behind, tiles = behind[real], np.broadcast_to(tiles, (*real.shape, tiles.shape[2]))[real]
        contents.values[behind, columns] = tiles
        if contents.written is not None:
            contents.written[behind, columns] = True
            contents.stored += behind.size * tiles.shape[-1] * self._repeats

    def _covered(self, iterations: Sequence[int]) -> tuple[slice, slice]:
        """The rows, counted from each item's first, and the columns."""
        first, stop = self._rows
        return (
            covered(self._access.rows, 0, stop - first, iterations),
            covered(self._access.columns, *self._columns, iterations),
        )

    def _behind(self, rows: slice) -> tuple[Array, Array]:
        """For each item, the buffer's row behind each of `rows`, and whether there is one."""
        access, (first, base, entry) = self._access, np.array(self._places).T[:, :, None]
        found, way = np.divmod(first + np.arange(rows.start, rows.stop), access.ways)
        if access.table is not None:
            found = access.table.look_up(found + entry)
        return base + way * access.way_stride + found, found >= 0

    def _as_runs(self) -> Array | None:
        """All that the items reach, without a copy, if each has one run of rows and those are evenly spaced."""
        values, length = self._contents.values, self._rows[1] - self._rows[0]
        starts = [first + base for first, base, _ in self._places]
        step = starts[1] - starts[0] if len(starts) > 1 else 0
        plain = self._access.ways == 1 and self._access.table is None
        inside = 0 <= min(starts) <= max(starts) + length <= len(values) and length > 0
        if not (plain and inside and starts == [starts[0] + step * n for n in range(len(starts))]):
            return None
        shape, strides = (len(starts), length, values.shape[1]), (step * values.strides[0], *values.strides)
        return as_strided(values[starts[0] :], shape, strides, writeable=False)


def ends(span: Span, where: Where) -> tuple[int, int]:
    """The first position of a span in its first iteration, and one past the last of any."""
    return span.first.at(where.parameters), span.stop.at(where.parameters)


def covered(span: Span, first: int, stop: int, iterations: Sequence[int]) -> slice:
    """The positions of a span with these ends, in one iteration."""
    if span.loop is not None:
        first += iterations[span.loop] * span.size
    return slice(first, max(first, min(first + span.size, stop)))
