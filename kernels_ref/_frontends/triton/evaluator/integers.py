"""Integer operations that keep a value in its parts. Where one cannot, the elementwise rule applies."""

from collections.abc import Callable
from itertools import product

import numpy as np

from kernels_ref._frontends.triton.evaluator.elementwise import Function, order_of
from kernels_ref._frontends.triton.evaluator.values import Part, Value, apply
from kernels_ref._frontends.triton.ttir.tree import Op
from kernels_ref._frontends.triton.ttir.types import Number


def in_parts(op: Op, *operands: Value) -> Value | None:
    """An operation's result, if there is a way to it that writes no tile out."""
    a, b, source = operands[0], operands[-1], op.operands[0].type.own
    name = op.name.partition(".")[2]
    if source.is_float or source.bits == 1 or op.type.own.is_float or (op.type.own.bits == 1 and name != "cmpi"):
        return Value([*a.parts, *b.parts]) if name == "andi" else None
    match name:
        case "addi":
            found = add(a, b)
        case "subi":
            found = add(a, times(b, -1))
        case "addptr":
            step = apply(lambda x: x.astype(np.int64), b) if op.operands[1].type.own.bits == 1 else b
            found = add(a, times(step, op.type.number.size))
        case "muli" if a.scalar or b.scalar:
            found = multiply(a, b)
        case "extsi" | "trunci" | "bitcast" | "ptr_to_int":
            found = a
        case "extui" if a.bounds[0] >= 0:
            found = a
        case "divsi" | "remsi" if not a.scalar and a.bounds[0] >= 0 and 0 < b.bounds[0] == b.bounds[1]:
            found = _divided(a, b.bounds[0], name == "remsi")
        case "cmpi" if _comparable(a, op) and _comparable(b, op):
            return compare(order_of(op), a, b)
        case _:
            return None
    return wrapped(found, op.type.own)


def add(*values: Value) -> Value:
    return Value(part for value in values for part in value.parts)


def times(value: Value, factor: int) -> Value:
    return value.rearranged(lambda data: data * factor)


def multiply(a: Value, b: Value) -> Value:
    return add(*(apply(np.multiply, Value([x]), Value([y])) for x, y in product(a.parts, b.parts)))


def compare(order: Function, a: Value, b: Value) -> Value:
    """Lanes that lie wholly on one side of a bound are alike however far off they are, so few masks differ."""
    number, tiles = add(a, times(b, -1)).split()
    low, high = Value(tiles).bounds
    return apply(lambda x: order(x, 0), Value([Part(np.clip(number, -high - 1, -low + 1)), *tiles]))


def wrapped(value: Value, number: Number) -> Value:
    """Parts are summed in 64 bits, so a narrower value has to be written out if it may have overflowed."""
    if number.bits == 64 or -(2 ** (number.bits - 1)) <= value.bounds[0] <= value.bounds[1] < 2 ** (number.bits - 1):
        return value
    return apply(number.cast, value)


def _comparable(value: Value, op: Op) -> bool:
    """Whether a difference from it cannot overflow, and means the same with and without a sign."""
    least = 0 if op.word.startswith("u") else -(2**61)
    return least <= value.bounds[0] and value.bounds[1] < 2**61


def _divided(value: Value, divisor: int, remainder: bool) -> Value:
    """Lanes share a tile if their numbers leave the same remainder. If they are few, they can share it anyway."""
    number, tiles = value.split()
    whole, rest = np.divmod(number, divisor)
    low, high = Value(tiles).bounds
    # Most tiles lie between two multiples of a large divisor, and there a remainder only moves the tile.
    moved = np.where((rest + low >= 0) & (rest + high < divisor), rest + low, 0)
    operation: Callable[..., np.ndarray] = np.remainder if remainder else np.floor_divide
    tile = apply(lambda x: operation(x, divisor), Value([Part(rest - moved), *tiles]))
    return add(tile, Value.of(moved if remainder else whole))
