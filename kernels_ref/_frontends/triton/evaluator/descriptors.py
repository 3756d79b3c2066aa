"""Tensor descriptors. One is held as a row of integers: its address, its padding, its shape and its strides."""

import numpy as np

from kernels_ref._frontends.triton.evaluator.integers import add, compare, multiply, times
from kernels_ref._frontends.triton.evaluator.values import Value, apply
from kernels_ref._frontends.triton.ttir.tree import Op

_ADDRESS, _PADS_WITH_NAN, _SHAPE = range(3)
_PAD_NAN = "2"


def describe(op: Op, address: Value, *sizes: Value) -> Value:
    padding = Value.of(np.array([op.attribute("padding") == _PAD_NAN], np.int64))
    return apply(lambda *fields: np.stack(np.broadcast_arrays(*fields), -1), address, padding, *sizes)


def block(op: Op, descriptor: Value, *indices: Value) -> tuple[Value, Value, Value]:
    """The addresses of a block's elements, the mask of those within the tensor, and what the others read as."""
    shape, number = op.tile.shape, op.tile.number
    rank = len(shape)

    def spread(scalar: Value) -> Value:
        return scalar.rearranged(lambda data: data.reshape(-1, *(1,) * rank))

    def field(place: int) -> Value:
        return spread(apply(lambda fields: fields[:, place], descriptor))

    address, masks = field(_ADDRESS), []
    for axis, index in enumerate(indices):
        steps = np.arange(shape[axis]).reshape(1, *(size if own == axis else 1 for own, size in enumerate(shape)))
        at = add(spread(index), Value.of(steps))
        address = add(address, multiply(at, times(field(_SHAPE + rank + axis), number.size)))
        masks += [compare(np.less, at, field(_SHAPE + axis)), compare(np.greater_equal, at, Value.of(0 * steps))]
    fill = np.nan if number.is_float else 0
    padding = apply(lambda nan: np.where(nan, fill, 0).astype(number.held), field(_PADS_WITH_NAN))
    return address, Value(part for mask in masks for part in mask.parts), padding
