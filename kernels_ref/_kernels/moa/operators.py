"""The few operators of the Mathematics of Arrays that decode attention needs."""

import operator
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import InputError, shown
from kernels_ref.ir.formats import Array


def rho(array: ArrayLike) -> tuple[int, ...]:
    """The shape."""
    return np.shape(array)


def psi(index: Sequence[int], array: ArrayLike) -> Array:
    """The part of an array at an index, without a copy: a scalar for a full index, a sub-array for a shorter one."""
    whole = np.asarray(array)
    part: Array = whole[_within(index, whole.shape)]
    return part


def gamma(index: Sequence[int], shape: Sequence[int]) -> int:
    """The row-major offset of an index. A short index gives the offset at which its sub-array starts."""
    positions, offset = _within(index, shape), 0
    for axis, length in enumerate(shape):
        offset = offset * length + (positions[axis] if axis < len(positions) else 0)
    return offset


def concatenate(first: ArrayLike, second: ArrayLike) -> Array:
    """`first # second`: the two joined along the first axis. `second` may be a single item of `first`."""
    head, tail = np.asarray(first), np.asarray(second)
    if head.ndim and tail.shape == head.shape[1:]:
        tail = tail[None]
    if not head.ndim or tail.ndim != head.ndim or tail.shape[1:] != head.shape[1:]:
        raise InputError(f"Cannot join shapes {head.shape} and {tail.shape}. Make them agree after the first axis.")
    return np.concatenate([head, tail])


def _within(index: Sequence[int], shape: Sequence[int]) -> tuple[int, ...]:
    try:
        positions = tuple(map(operator.index, index))
    except TypeError:
        raise InputError(f"The index is {shown(index)}, but should list whole numbers, as in (2, 1) or (2,).") from None
    if len(positions) > len(shape) or not all(0 <= at < length for at, length in zip(positions, shape, strict=False)):
        raise InputError(f"The index {positions} is outside the shape {tuple(shape)}. Count each axis from 0.")
    return positions
