"""A value in many lanes at once. A lane is one program, or one iteration of one program's loop.

Written out, the addresses of a production call would fill terabytes. But a tile of them is nearly always a sum of a
number for each lane and of a few vectors, and a mask is a conjunction of such. So values are kept in those parts, and
lanes whose parts are equal share them.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np

from kernels_ref._frontends.triton.ragged import edges_of, factorize
from kernels_ref.ir import Array


class Part(NamedTuple):
    """Rows of tiles, whose axes have a length of 1 where nothing changes along them.

    Lane i has row `rows[i]`. With no `rows`, it has row i, or the only one.
    """

    data: Array
    rows: Array | None = None

    @staticmethod
    def of(data: Array, rows: Array | None = None) -> "Part":
        """Scalars are too small to be worth sharing."""
        if rows is None or len(data) == 1:
            return Part(data)
        return Part(data[rows]) if data.size == len(data) else Part(data, rows)

    @property
    def scalar(self) -> bool:
        return self.data.size == len(self.data)

    @property
    def uniform(self) -> bool:
        return len(self.data) == 1

    @property
    def kind(self) -> tuple[tuple[int, ...], bool]:
        """Parts of one kind are no larger as one."""
        return self.data.shape[1:], self.uniform and not self.scalar

    def take(self, lanes: Array) -> "Part":
        return self if self.uniform else Part.of(self.data, lanes if self.rows is None else self.rows[lanes])

    def written_out(self) -> Array:
        return self.data if self.rows is None else self.data[self.rows]


class Value:
    """The sum of some parts, or for a mask their conjunction. A float has just one."""

    def __init__(self, parts: Iterable[Part]) -> None:
        kinds: dict[Any, list[Part]] = {}
        for part in parts:
            kinds.setdefault(part.kind, []).append(part)
        self.parts = [own[0] if len(own) == 1 else _merged(own) for own in kinds.values()]

    @staticmethod
    def of(data: Array, rows: Array | None = None) -> "Value":
        return Value([Part.of(data, rows)])

    @property
    def scalar(self) -> bool:
        """Whether all elements of a lane's tile are equal."""
        return len(self.parts) == 1 and self.parts[0].scalar

    @property
    def size(self) -> int:
        return max(part.data.size for part in self.parts)

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """Of an integer: no element lies outside these."""
        return sum(int(part.data.min()) for part in self.parts), sum(int(part.data.max()) for part in self.parts)

    def split(self) -> tuple[Array, list[Part]]:
        """Of an integer: the number that each lane adds to its whole tile, and the other parts."""
        tiles = [part for part in self.parts if not part.scalar]
        zero = np.zeros((1,) * self.parts[0].data.ndim, np.int64)
        return next((part.data for part in self.parts if part.scalar), zero), tiles

    def each(self, lanes: int) -> Array:
        """Of a scalar: its value in each lane."""
        return np.broadcast_to(self.parts[0].data.ravel(), lanes)

    def take(self, lanes: Array) -> "Value":
        return Value(part.take(lanes) for part in self.parts)

    def rearranged(self, move: Callable[[Array], Array]) -> "Value":
        """With the elements of each part moved in the same way."""
        return Value(Part(move(part.data), part.rows) for part in self.parts)


def apply(function: Callable[..., Array], *values: Value) -> Value:
    """Any function of whole tiles, worked out once for each different set of them."""
    rows, tiles = align(*values)
    return Value.of(function(*tiles), rows)


def align(*values: Value) -> tuple[Array | None, list[Array]]:
    """Each value as one array. Their rows correspond, and the first result is each lane's row."""
    parts = [part for value in values for part in value.parts]
    rows, arrays = (None, [part.data for part in parts]) if all(part.scalar for part in parts) else shared(parts)
    remaining = iter(arrays)
    return rows, [total([next(remaining) for _ in value.parts]) for value in values]


def shared(parts: Sequence[Part]) -> tuple[Array | None, list[Array]]:
    """The different combinations that lanes have of some parts: each lane's number, and each part's rows."""
    varying = [part for part in parts if not part.uniform]
    if varying and all(part.scalar or part.rows is not None for part in varying):
        keys = (
            part.data.ravel().view(f"i{part.data.itemsize}") if part.rows is None else part.rows for part in varying
        )
        rows, lanes = factorize(*keys)
        if len(lanes) < len(rows):
            return rows, [part.take(lanes).written_out() for part in parts]
    return None, [part.written_out() for part in parts]


def total(arrays: Sequence[Array]) -> Array:
    return reduce(np.logical_and if arrays[0].dtype == bool else np.add, arrays)


def gather(pieces: Sequence[tuple[Array, Value]], lanes: int) -> Value:
    """One value from those of several sets of lanes, as after a branch."""
    if len(pieces) == 1:
        return pieces[0][1]
    sample = pieces[0][1].parts[0].data
    if sample.dtype.kind == "f":  # it has to stay one part
        return Value([_gathered([(own, value.parts[0]) for own, value in pieces], lanes)])
    nothing = Part(np.full((1,) * sample.ndim, sample.dtype == bool, sample.dtype))
    kinds = [{part.kind: part for part in value.parts} for _, value in pieces]
    return Value(
        _gathered([(own, parts.get(kind, nothing)) for (own, _), parts in zip(pieces, kinds, strict=True)], lanes)
        for kind in dict.fromkeys(kind for parts in kinds for kind in parts)
    )


def _gathered(pieces: Sequence[tuple[Array, Part]], lanes: int) -> Part:
    first = pieces[0][1]
    if all(part.uniform and np.array_equal(part.data, first.data) for _, part in pieces):
        return first
    shape = np.broadcast_shapes(*(part.data.shape[1:] for _, part in pieces))
    tables = [np.broadcast_to(part.data, (len(part.data), *shape)) for _, part in pieces]
    rows = np.empty(lanes, np.int64)
    for (own, part), start in zip(pieces, edges_of(np.array([len(table) for table in tables])), strict=False):
        rows[own] = start + (np.arange(len(part.data)) if part.rows is None else part.rows)
    used, sample = factorize(rows)
    return Part.of(np.concatenate(tables)[rows[sample]], used)


def _merged(parts: list[Part]) -> Part:
    rows, arrays = (None, [part.data for part in parts]) if parts[0].scalar else shared(parts)
    return Part.of(total(arrays), rows)
