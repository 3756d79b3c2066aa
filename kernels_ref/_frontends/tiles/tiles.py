"""Tiles: the two-dimensional values that a body holds on its core."""

from typing import TYPE_CHECKING, Any

import numpy as np

from kernels_ref.ir.errors import slip
from kernels_ref.ir.formats import FORMATS

if TYPE_CHECKING:
    from kernels_ref._frontends.tiles.core import Core


class Tile:
    """A tile in a core's scratchpad or registers. Arithmetic is elementwise, and an axis of 1 broadcasts.

    A body cannot look at a tile's values: the same body also runs with shapes alone.
    """

    __slots__ = ("_core", "_holders", "_maker", "_number", "_value", "format", "shape", "space")
    __array_ufunc__ = None  # so that `numpy_scalar * tile` comes here

    def __init__(
        self,
        core: "Core",
        shape: tuple[int, int],
        format: str,
        space: str,
        number: int,
        maker: str,
        value: Any,
        holders: int = 1,
    ) -> None:
        self._holders = holders  # the cores of a cluster that each keep a part of it
        self._core, self._number, self._maker, self._value = core, number, maker, value
        self.shape, self.format, self.space = shape, format, space

    @property
    def rows(self) -> int:
        return self.shape[0]

    @property
    def width(self) -> int:
        return self.shape[1]

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def T(self) -> "Tile":
        """The transpose. It swaps indices and copies nothing."""
        return self._alias((self.width, self.rows), None if self._value is None else self._value.swapaxes(1, 2))

    def columns(self, start: int, count: int) -> "Tile":
        """Some columns, without a copy."""
        self._within(start, count, 1)
        value = None if self._value is None else self._value[:, :, start : start + count]
        return self._alias((self.rows, count), value)

    def row_range(self, start: int, count: int) -> "Tile":
        """Some rows, without a copy."""
        self._within(start, count, 0)
        value = None if self._value is None else self._value[:, start : start + count]
        return self._alias((count, self.width), value)

    def reshape(self, rows: int, width: int) -> "Tile":
        """The same values in row-major order, without a copy."""
        if rows * width != self.size:
            raise slip(f"a {self.rows} x {self.width} tile cannot be reshaped to {rows} x {width}.")
        value = None if self._value is None else self._value.reshape(len(self._value), rows, width)
        return self._alias((rows, width), value)

    def __add__(self, other: "Tile | float") -> "Tile":
        return self._core._map("alu", np.add, (self, other), 1)

    def __sub__(self, other: "Tile | float") -> "Tile":
        return self._core._map("alu", np.subtract, (self, other), 1)

    def __rsub__(self, other: float) -> "Tile":
        return self._core._map("alu", np.subtract, (other, self), 1)

    def __mul__(self, other: "Tile | float") -> "Tile":
        return self._core._map("alu", np.multiply, (self, other), 1)

    def __truediv__(self, other: "Tile | float") -> "Tile":
        return self._core._map("alu", np.divide, (self, other), 1)

    def __rtruediv__(self, other: float) -> "Tile":
        return self._core._map("alu", np.divide, (other, self), 1)

    def __neg__(self) -> "Tile":
        return self._core._map("alu", np.negative, (self,), 1)

    __radd__, __rmul__ = __add__, __mul__

    def __bool__(self) -> bool:
        raise slip("a body cannot branch on a tile's values. Use core.apply with numpy.where, or core.mask.")

    def __repr__(self) -> str:
        return f"<{self.rows} x {self.width} {self.format} tile in {self.space}>"

    def _bytes(self) -> int:
        return FORMATS[self.format].bytes(*self.shape) // self._holders

    def _alias(self, shape: tuple[int, int], value: Any) -> "Tile":
        return Tile(self._core, shape, self.format, self.space, self._number, self._maker, value, self._holders)

    def _within(self, start: int, count: int, axis: int) -> None:
        if start < 0 or count < 1 or start + count > self.shape[axis]:
            raise slip(f"{('rows', 'columns')[axis]} {start} to {start + count} are outside {self}.")
