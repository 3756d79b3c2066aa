"""Operations that make tiles, move their elements about, multiply them or reduce them."""

import re
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from kernels_ref._frontends.triton.evaluator.elementwise import function_of
from kernels_ref._frontends.triton.evaluator.values import Value, align, apply
from kernels_ref._frontends.triton.ttir.tree import Block, Op, Var
from kernels_ref.ir import Array

Scope = Mapping[Var, Value]
Rule = Callable[..., Value | list[Value]]


def whole(data: Array, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(data, (len(data), *shape))


def _constant(op: Op) -> Value:
    written, number = re.sub(r"^dense<|>$", "", op.text.rpartition(" : ")[0].strip() or op.word), op.type.number
    if written.startswith('"'):  # many different elements, as their bytes
        return Value.of(
            np.frombuffer(bytes.fromhex(written[3:-1]), number.stored).astype(number.held).reshape(1, *op.type.shape)
        )
    elements = []
    for word in re.findall(r"[^\s,\[\]]+", written):
        if word.startswith("0x"):
            elements.append(number.from_bits(np.array([int(word, 16)], np.uint64))[0])
        else:
            elements.append(word == "true" if number.bits == 1 else float(word) if number.is_float else int(word))
    shape = op.type.shape if len(elements) > 1 else (1,) * len(op.type.shape)
    return Value.of(number.cast(np.array(elements)).reshape(1, *shape))


def _poison(op: Op) -> Value:
    return Value.of(np.zeros((1,) * (1 + len(op.type.shape)), op.type.own.held))


def _range(op: Op) -> Value:
    return Value.of(np.arange(int(op.attribute("start")), int(op.attribute("end")))[None])


def _reshape(op: Op, value: Value) -> Value:
    before, after = op.operands[0].type.shape, op.type.shape

    def reshaped(data: Array) -> Array:
        if data.size == len(data):
            return data.reshape(-1, *(1,) * len(after))
        return whole(data, before).reshape(-1, *after)

    return value.rearranged(reshaped)


def _expand(op: Op, value: Value) -> Value:
    return value.rearranged(partial(np.expand_dims, axis=_axis(op)))


def _transpose(op: Op, value: Value) -> Value:
    order = re.findall(r"array<i32: ([^>]*)>", op.text)[0].split(",")
    return value.rearranged(lambda data: data.transpose(0, *(1 + int(axis) for axis in order)))


def _split(op: Op, value: Value) -> list[Value]:
    return [value.rearranged(partial(np.take, indices=end, axis=-1)) for end in (0, -1)]


def _densely(function: Callable[..., Array]) -> Rule:
    """A rule from a function of the operation and of whole tiles, with a row of each for every row of the others."""

    def rule(op: Op, *values: Value) -> Value:
        return apply(lambda *tiles: function(op, *_full(op, tiles)), *values)

    return rule


def _full(op: Op, tiles: tuple[Array, ...] | list[Array]) -> list[Array]:
    rows = max(map(len, tiles))
    return [np.broadcast_to(tile, (rows, *var.type.shape)) for tile, var in zip(tiles, op.operands, strict=True)]


def _dot(op: Op, a: Array, b: Array, addend: Array) -> Array:
    """tf32 products keep all their digits. Integers go through float64, which is exact and has a fast product."""
    if op.type.number.is_float:
        return op.type.number.cast(np.ascontiguousarray(a) @ np.ascontiguousarray(b) + addend)
    return op.type.number.cast((a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64) + addend)


def _histogram(op: Op, values: Array, mask: Array | bool = True) -> Array:
    bins = op.type.elements
    places = (values + bins * np.arange(len(values))[:, None])[mask & (values >= 0) & (values < bins)]
    return np.bincount(places, minlength=bins * len(values)).reshape(-1, bins)


def _gather(op: Op, source: Array, indices: Array) -> Array:
    return np.take_along_axis(source, indices % source.shape[_axis(op)], _axis(op))


def fold(op: Op, scope: Scope, *values: Value) -> list[Value]:
    """A reduction or a scan, in as many rounds as a tree has levels. Elements stay in their order."""
    rows, tiles = align(*values)
    tiles = [np.moveaxis(tile, _axis(op), 0) for tile in _full(op, tiles)]

    def combined(first: slice, second: slice) -> list[Array]:
        halves = [tile[part] for part in (first, second) for tile in tiles]
        results = _combine(op.blocks[0], scope, dict(zip(op.blocks[0].arguments, halves, strict=True)))
        return [np.broadcast_to(result, halves[0].shape) for result in results]

    if op.name == "tt.reduce":
        while len(tiles[0]) > 1:
            tiles = combined(slice(0, None, 2), slice(1, None, 2))
        return [Value.of(tile[0], rows) for tile in tiles]
    order = slice(None, None, -1 if op.attribute("reverse") == "true" else 1)
    tiles = [tile[order] for tile in tiles]
    for reach in (1 << level for level in range(len(tiles[0]).bit_length() - 1)):
        later = combined(slice(-reach), slice(reach, None))
        tiles = [np.concatenate([tile[:reach], own]) for tile, own in zip(tiles, later, strict=True)]
    return [Value.of(np.moveaxis(tile[order], 0, _axis(op)), rows) for tile in tiles]


def _combine(block: Block, scope: Scope, known: dict[Var, Array]) -> list[Array]:
    """A function of scalars, on whole arrays. All that it takes from outside is constant."""

    def value(var: Var) -> Array:
        return known[var] if var in known else scope[var].parts[0].data

    for op in block.ops:
        operands = list(map(value, op.operands))
        if op.name == "scf.if":
            sides = zip(*(_combine(own, scope, known) for own in op.blocks), strict=True)
            known.update(zip(op.results, (np.where(operands[0], *pair) for pair in sides), strict=True))
        elif op.name == "arith.constant":
            known[op.results[0]] = _constant(op).parts[0].data
        elif function := function_of(op):
            known[op.results[0]] = function(*operands)
        else:
            raise op.slip(f"perfsim cannot run {op.name} in the function that a reduction or a scan combines with.")
    return list(map(value, block.yields))


def _axis(op: Op) -> int:
    return 1 + int(op.attribute("axis"))


FOLDS = ("tt.reduce", "tt.scan")
# Those that only name a tile's elements anew, or make a constant. They take no instructions.
FREE: dict[str, Rule] = {
    "arith.constant": _constant,
    "ub.poison": _poison,
    "tt.make_range": _range,
    "tt.broadcast": lambda op, value: value,
    **dict.fromkeys(("tt.splat", "tt.unsplat", "tt.reshape"), _reshape),
    "tt.expand_dims": _expand,
    "tt.trans": _transpose,
    "tt.split": _split,
    "tt.join": _densely(lambda op, *tiles: np.stack(tiles, -1)),
    "tt.cat": _densely(lambda op, *tiles: np.concatenate(tiles, 1)),
}
RULES = FREE | {"tt.dot": _densely(_dot), "tt.histogram": _densely(_histogram), "tt.gather": _densely(_gather)}
