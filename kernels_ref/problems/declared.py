"""The inputs and outputs that a user's problem declares."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import InputError, shown
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.errors import check_choice, integer, slip
from kernels_ref.ir.formats import FORMATS, Array, quantize
from kernels_ref.problems.workload import Workload

Axes = Sequence[int | str]


@dataclass(frozen=True)
class Declared:
    """An array as users have it, and the tensor of four axes that a kernel sees."""

    tensor: Tensor
    axes: Axes
    shape: tuple[int, ...]
    format: str
    """A number format, or "int"."""
    follows_dtype: bool
    values: Array | None

    @property
    def meaning(self) -> str:
        return f"[{', '.join(map(str, self.axes))}]" + "; optional" * (self.values is not None)

    def as_tensor(self, array: Array | None) -> Array:
        name = self.tensor.name
        if array is None:
            raise InputError(f"The array '{name}' {self.meaning} is missing. Add it.")
        if array.shape != self.shape:
            raise InputError(f"'{name}' has shape {array.shape}, but this workload needs {self.shape}: {self.meaning}.")
        return array.astype("f8" if self.format == "fp64" else "f4", copy=False).reshape(self.tensor.shape)

    def as_array(self, values: Array) -> Array:
        return values.reshape(self.shape).astype(np.int32 if self.format == "int" else values.dtype)


def declare(
    workload: Workload,
    taken: Collection[str],
    role: Literal["input", "output"],
    name: str,
    axes: Axes,
    format: str | None,
    default: ArrayLike | None = None,
) -> Declared:
    """Check a declaration, and report a slip in it at the user's line."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z][a-z0-9_]*", name)):
        raise slip(f"an array is called {shown(name)}. Use lower-case letters, digits and underscores.")
    if name in taken:
        raise slip(f"the problem already has an array called '{name}'. Choose another name.")
    if not (isinstance(axes, tuple | list) and 1 <= len(axes) <= 4):
        raise slip(f"'{name}' has the axes {shown(axes)}, but needs a tuple of 1 to 4 sizes or workload fields.")
    for field in (axis for axis in axes if isinstance(axis, str)):
        check_choice("workload field", field, type(workload).model_fields)
    sizes = (getattr(workload, axis) if isinstance(axis, str) else axis for axis in axes)
    shape = tuple(integer(f"an axis of '{name}'", size, 1) for size in sizes)
    check_choice("number type", kind := format or workload.dtype, [*FORMATS, "int"])
    values = None if default is None else np.asarray(default)
    if values is None and kind == "int" and role == "input":
        raise slip(f"'{name}' holds whole numbers, which cannot be drawn at random. Give it a default.")
    if values is not None:
        if values.shape != shape:
            raise slip(f"the default of '{name}' has shape {values.shape}, but should have {shape}.")
        if kind == "int" and values.dtype.kind not in "iub":
            raise slip(f"the default of '{name}' holds {values.dtype}, but should hold whole numbers.")
        values = values if kind == "int" else quantize(values, kind)
    sequences, heads, rows, width = (1, 1, 1, *shape)[-4:]
    # A whole number has the size of an fp32 value.
    tensor = Tensor(name, (sequences, heads, rows, width), "fp32" if kind == "int" else kind, role)
    return Declared(tensor, tuple(axes), shape, kind, format is None, values)
