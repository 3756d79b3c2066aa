"""Global memory, and the arguments through which a body addresses it.

A plan builds views, blocks and peers. A body may read only their tile shapes, so one recording serves
every task whose arguments differ just in where they point and how long they run. The same goes for masks,
unless the body looks inside one.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import EllipsisType
from typing import NamedTuple, get_args

import numpy as np

from kernels_ref.ir.errors import caller, check_choice, integer, slip
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.ir.memory import Role


class Unfoldable(BaseException):
    """A loop depends on its index, so it has to be recorded iteration by iteration."""


@dataclass(frozen=True, eq=False)
class Picks:
    """For each sequence, `lists` lists of its own rows, each with room for `size`. They are held as runs.

    Run n is `counts[n]` rows from `rows[n]` on. It lies at position `starts[n]` of all the lists, end to end.
    """

    lists: int
    size: int
    starts: Array
    rows: Array
    counts: Array

    @property
    def length(self) -> int:
        """The positions of one sequence."""
        return self.lists * self.size


@dataclass(frozen=True, eq=False)
class Tensor:
    """An array in global memory, shaped [sequences, heads, rows, width]. An axis of 1 serves all items."""

    name: str
    shape: tuple[int, int, int, int]
    format: str
    role: Role = "temporary"
    lengths: tuple[int, ...] | None = None
    """The rows that each sequence really has. The rest read as zeros."""
    page_size: int | None = None
    shared: int = 0
    """Leading rows that all sequences share."""
    copied: bool = False
    """Each sequence reads a copy of the shared rows of its own, so caches cannot share them."""
    on_chip: bool = False
    """Sharded over the cores' scratchpads: it takes room there, and causes no traffic."""
    scaled: bool = False
    """Each row is stored with one fp32 scale."""
    label: str = ""
    """The name that its traffic goes under, if not its own."""
    constant: Callable[[int, Array, Array], Array] | None = None
    """For a table that the host prepares: its values, from a sequence and the numbers of rows and columns."""

    def __post_init__(self) -> None:
        check_choice("number type", self.format, FORMATS)
        check_choice("role", self.role, get_args(Role))
        if len(self.shape) != 4 or min(self.shape) < 0:
            raise slip(f"'{self.name}' has shape {self.shape}, but needs [sequences, heads, rows, width].")
        counts = {
            "shape": tuple([integer("an axis", size) for size in self.shape]),
            "lengths": None if self.lengths is None else tuple([integer("a length", own) for own in self.lengths]),
            "page_size": self.page_size and integer("page_size", self.page_size),
            "shared": integer("shared", self.shared),
        }
        vars(self).update(counts)
        if self.lengths and (len(self.lengths) != self.shape[0] or max(self.lengths) > self.shape[2]):
            raise slip(f"'{self.name}' needs {self.shape[0]} lengths of at most {self.shape[2]}, one a sequence.")

    @property
    def row_extra(self) -> int:
        """The bytes that each row has beside its elements."""
        return 4 * self.scaled

    def bytes(self, rows: int, width: int) -> int:
        """The size of a tile of this tensor."""
        return FORMATS[self.format].bytes(rows, width) + rows * self.row_extra

    @cached_property
    def size(self) -> int:
        """The bytes that the whole tensor occupies."""
        sequences, heads, rows, width = self.shape
        lengths = self.lengths or (rows,) * sequences
        repeats = 0 if self.copied else max(0, sum(map(bool, lengths)) - 1)
        return self.bytes(heads * (sum(lengths) - self.shared * repeats), width)

    def at(
        self,
        *,
        pack: int = 1,
        share: int = 1,
        stride: int | None = None,
        offset: int = 0,
        shift: int = 0,
        joined: bool = False,
        whole: bool = False,
        picks: Picks | None = None,
    ) -> "View":
        """The rows that belong to a work item's sequence and head.

        The item's head h selects head `h // share * stride + offset`, of its sequence plus `shift`.
        `pack` interleaves that many consecutive heads, so that rows are (token, head) pairs; `stride`
        defaults to it. `joined` runs the tokens of all sequences together. `whole` moves padding too.
        With `picks`, the rows are those of a sequence's lists, one list after another.
        """
        sequences, _, rows, width = self.shape
        pack, share = integer("pack", pack, 1), integer("share", share, 1)
        stride = pack if stride is None else integer("stride", stride, -math.inf)
        shift, offset = integer("shift", shift, -math.inf), integer("offset", offset, -math.inf)
        tokens = sum(self.lengths or (rows,) * sequences) if joined else picks.length if picks else rows
        place = Place(
            self,
            pack,
            share,
            stride,
            joined,
            whole,
            caller() if min(shift, offset) < 0 else "",
            picks,
            offset % pack == 0,
        )
        return View(place, (shift, offset), Extent(0, tokens * pack, tokens * pack), Extent(0, width, width))


class Place(NamedTuple):
    """How a work item's sequence and head pick a slab of a tensor. See `Tensor.at`."""

    tensor: Tensor
    pack: int
    share: int
    stride: int
    joined: bool
    whole: bool
    line: str
    """Where it was made, if it reaches back. Whether that goes too far depends on the items."""
    picks: Picks | None
    aligned: bool
    """Its first head is a multiple of `pack`, if its stride is."""


class Extent(NamedTuple):
    """`real` rows or columns from `start`, in a tile padded to `tile`."""

    start: int
    real: int
    tile: int

    def part(self, start: int, count: int, tile: int | None, what: str) -> "Extent":
        start, count = integer("start", start, -math.inf), integer("count", count, -math.inf)
        tile = count if tile is None else integer("tile", tile)
        if start < 0 or count < 0 or start + count > self.real:
            raise slip(f"{what} {start} to {start + count} are out of bounds: there are {self.real}. Clip them.")
        if tile < count:
            raise slip(f"{count} {what} do not fit a tile of {tile}. Enlarge the tile.")
        return Extent(self.start + start, count, tile)


class View:
    """A rectangle of a tensor.

    In a body, `view[block]` takes a block of rows, `view[:, block]` of columns, and `view[rows, columns]` both.
    """

    __slots__ = ("_across", "_blocks", "_down", "_place", "_shift", "_slot")

    def __init__(
        self,
        place: Place,
        shift: tuple[int, int],
        down: Extent,
        across: Extent,
        slot: int = -1,
        blocks: "tuple[Block | None, Block | None]" = (None, None),
    ) -> None:
        self._place, self._down, self._across = place, down, across
        self._shift = shift  # in sequences and in heads
        self._slot, self._blocks = slot, blocks

    def rows(self, start: int, count: int, *, tile: int | None = None) -> "View":
        """Some rows, in a tile padded with zeros to `tile` rows. For plans."""
        self._in_plan()
        down = self._down.part(start, count, tile, f"rows of '{self.name}'")
        return View(self._place, self._shift, down, self._across)

    def columns(self, start: int, count: int, *, tile: int | None = None) -> "View":
        """Some columns, in a tile padded with zeros to `tile` columns. For plans."""
        self._in_plan()
        across = self._across.part(start, count, tile, f"columns of '{self.name}'")
        return View(self._place, self._shift, self._down, across)

    def __getitem__(self, index: "Block | tuple[slice | EllipsisType | Block, slice | EllipsisType | Block]") -> "View":
        given = index if isinstance(index, tuple) else (index, slice(None))
        blocks = list(self._blocks)
        for axis, part in enumerate(given):
            if axis < 2 and isinstance(part, Block) and blocks[axis] is None:
                blocks[axis] = part
            elif part is not ... and not (isinstance(part, slice) and part == slice(None)):
                raise slip(f"'{self.name}' takes one block of core.loop on an axis, as in k[block] or out[:, block].")
        return View(self._place, self._shift, self._down, self._across, self._slot, (blocks[0], blocks[1]))

    @property
    def name(self) -> str:
        return self._place.tensor.name

    @property
    def format(self) -> str:
        return self._place.tensor.format

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and columns of the tile that it loads as."""
        down, across = self._blocks
        return down.size if down else self._down.tile, across.size if across else self._across.tile

    def _in_plan(self) -> None:
        if self._slot >= 0:
            raise slip("a body cannot narrow a view. Pass the narrow view from the plan, or slice the loaded tile.")


class Blocks:
    """Positions `start` to `stop` in blocks of `size`, for `core.loop`. The last block is padded.

    If that makes fewer than `at_least`, empty blocks follow.
    """

    __slots__ = ("_at_least", "_count", "_slot", "_start", "_stop", "size")

    def __init__(self, start: int, stop: int, size: int, *, at_least: int = 0) -> None:
        start, stop, size = integer("start", start), integer("stop", stop, -math.inf), integer("size", size, 1)
        self._start, self._stop, self.size = start, max(start, stop), size
        self._at_least = at_least and integer("at_least", at_least)
        self._count = max(self._at_least, -(-(self._stop - start) // size))
        self._slot = -1

    def __bool__(self) -> bool:
        return self._count > 0


class Block:
    """One iteration of a loop. Reading its position works, but stops the loop from being folded."""

    __slots__ = ("_blocks", "_index", "size")

    def __init__(self, blocks: Blocks, index: int | None) -> None:
        self._blocks, self._index, self.size = blocks, index, blocks.size

    @property
    def index(self) -> int:
        if self._index is None:
            raise Unfoldable("the body reads a block's position")
        return self._index

    @property
    def start(self) -> int:
        return self._blocks._start + self.index * self.size

    @property
    def stop(self) -> int:
        return min(self.start + self.size, self._blocks._stop)


@dataclass(frozen=True)
class Mask:
    """Which keys each row of a tile sees. Row r holds token `(first + r) // pack`."""

    keys: int
    first: int = 0
    pack: int = 1
    past: int = 0
    """Keys that come before token 0."""
    causal: bool = False
    window: int | None = None
    chunk: int | None = None
    """A row sees only the keys in its own run of this many."""

    def positions(self, rows: int) -> Array:
        """Each row's own position among the keys."""
        return (self.first + np.arange(rows)) // self.pack + self.past

    def bounds(self, rows: int) -> tuple[Array, Array]:
        """For each row, the first key that it sees and one past the last."""
        high = np.minimum(self.positions(rows) + 1, self.keys) if self.causal else np.full(rows, self.keys)
        low = high - (self.window or self.keys)
        if self.chunk:
            first = self.positions(rows) // self.chunk * self.chunk
            return np.maximum(low, first), np.minimum(high, first + self.chunk)
        return low, high


class Peer:
    """Another work item of the same team, by its rank."""

    __slots__ = ("_rank", "_slot")

    def __init__(self, rank: int) -> None:
        self._rank, self._slot = integer("rank", rank, -math.inf), -1
