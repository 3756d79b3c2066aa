"""Global memory: buffers, and the rectangles of them that loads and stores name."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeVar

import numpy as np

from kernels_ref.ir.affine import Affine
from kernels_ref.ir.formats import FORMATS, Array

Number = TypeVar("Number", int, Array)
Role = Literal["input", "output", "temporary"]


@dataclass(frozen=True, slots=True)
class Buffer:
    """`rows` rows of `width` elements, one after another. Buffers of one name are the same memory."""

    name: str
    rows: int
    width: int
    format: str
    size: int
    """The bytes that hold data, which leaves out rows that are only reserved."""
    role: Role = "temporary"
    label: str = ""
    """The name that its traffic goes under, if not its own."""
    row_extra: int = 0
    """Bytes that come with any part of a row, such as its scale."""
    on_chip: bool = False
    """Sharded over the cores' own memories, so that using it is no traffic."""
    alias_of: str = ""
    """A buffer whose very rows it has. Their traffic is counted apart, but a cache holds them once."""

    @property
    def memory(self) -> str:
        return self.alias_of or self.name

    @property
    def encoding(self) -> tuple[int, int, int, int]:
        """What `row_bytes` needs beside the columns."""
        format = FORMATS[self.format]
        return (
            format.bits,
            format.block or 1,
            format.block_bytes * bool(format.block),
            format.row_bytes + self.row_extra,
        )


def row_bytes(
    columns: Number, bits: Number | int, block: Number | int, scale: Number | int, extra: Number | int
) -> Number:
    """The bytes of some columns of one row, with `scale` more for each block."""
    size: Number = (columns * bits + 7) // 8 + scale * ((columns + block - 1) // block) + extra * (columns > 0)
    return size


@dataclass(frozen=True, eq=False)
class Table:
    """An index table, held as runs: position `starts[n] + i` is row `rows[n] + i`. A row of -1 is no memory."""

    starts: Array
    rows: Array
    page: int = 0
    """The positions that one entry stands for, if a core has to follow entries as it goes."""
    lists: int = 0
    """If it holds lists that each pick some of the rows: the positions of one. Each list begins a run."""

    @staticmethod
    def of(starts: Array, rows: Array, page: int = 0) -> "Table":
        """A table with empty runs left out, and each run that goes on from the one before joined to it."""
        filled = np.append(np.diff(starts) > 0, True)
        starts, rows = starts[filled], rows[filled]
        follows = (np.diff(rows) == np.diff(starts)) & (rows[:-1] >= 0)
        kept = np.append(True, ~follows)
        return Table(starts[kept], rows[kept], page)

    @cached_property
    def hulls(self) -> tuple[Array, Array]:
        """For each list: the lowest row that it picks, and one past the highest. An empty one has them crossed."""
        firsts, real = self.run(np.arange(0, self.starts[-1], self.lists)), self.rows[:-1] >= 0
        low = np.minimum.reduceat(np.where(real, self.rows[:-1], np.iinfo(np.int64).max), firsts)
        return low, np.maximum.reduceat(real * (self.rows[:-1] + np.diff(self.starts)), firsts)

    def run(self, positions: Array | int) -> Array:
        """The number of the run that each position lies in."""
        return np.asarray(np.searchsorted(self.starts, positions, side="right") - 1)

    def look_up(self, positions: Array) -> Array:
        run = self.run(positions)
        return np.where(self.rows[run] < 0, -1, self.rows[run] + positions - self.starts[run])


@dataclass(frozen=True, slots=True)
class Span:
    """`size` positions from `first`, cut short at `stop`. Both depend on parameters alone."""

    first: Affine
    stop: Affine
    size: int
    loop: int | None = None
    """The loop that moves it on by `size` each iteration, by its depth: 0 is the outermost around the access."""
    edges: Affine | None = None
    """If its steps are uneven: where they are listed in the launch's `edges`. `size` is then the largest."""


@dataclass(frozen=True, slots=True)
class Access:
    """A rectangle of a buffer. Position p of `rows` is this row:

        base + p % ways * way_stride + p // ways                    with no table
        base + p % ways * way_stride + table[entry + p // ways]     with one

    So a tile may take its rows in turn from `ways` places. Two accesses overlap only if their bytes do.
    """

    buffer: Buffer
    rows: Span
    columns: Span
    base: Affine = Affine()
    ways: int = 1
    way_stride: int = 0
    table: Table | None = None
    entry: Affine = Affine()
    padded: bool = False
    """The whole tile moves, even where a span is cut short."""

    @property
    def values(self) -> tuple[Affine, ...]:
        """What differs between items, in the order of the constants below."""
        return self.rows.first, self.rows.stop, self.columns.first, self.columns.stop, self.base, self.entry


TOP, BOTTOM, LEFT, RIGHT, BASE, ENTRY = range(6)
