"""The context object: a body's only door to the machine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, Protocol, get_args

import numpy as np

from kernels_ref._executor import stacks
from kernels_ref._frontends.tiles.recorder import Action, Flow, Message, Recorder, Transfer
from kernels_ref._frontends.tiles.tensors import Block, Blocks, Mask, Peer, Unfoldable, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref.ir import MERGE, Mark, Matmul, Vector
from kernels_ref.ir.errors import caller, check_at_least, check_choice, integer, slip
from kernels_ref.ir.formats import FORMATS, Array, Rounding, quantize

Order = Literal["rows", "columns"]
_ORDERS, _ROUNDINGS = get_args(Order), get_args(Rounding)


class Values(Protocol):
    """Where a run with values finds memory and the rest of its team. Each array is a stack of tiles."""

    def load(self, view: View) -> Array: ...
    def store(self, view: View, value: Array) -> None: ...
    def notes(self) -> "Values | None": ...
    def send(self, rank: int, values: Sequence[Array]) -> None: ...
    def receive(self, rank: int) -> Sequence[Array]: ...


class Core:
    """One core, running one work item. Each method computes its result, records itself, or both.

    Arithmetic is in fp32 (fp64 if an operand is), and its results live in registers. An elementwise
    result takes the place of an operand that is not used again.
    """

    def __init__(self, recorder: Recorder | None, values: Values | None) -> None:
        self._recorder, self._values, self._stage = recorder, values, ""

    def loop(self, blocks: Blocks, *, stages: int = 1) -> Iterator[Block]:
        """Iterate over blocks. Each load in the loop has `stages` buffers, and is issued when one frees."""
        if not isinstance(blocks, Blocks) or blocks._slot < 0:
            raise slip("core.loop takes Blocks that the plan passed to the body.")
        stages = integer("stages", stages, 1)
        if self._recorder:
            return self._recorder.loop(blocks, stages)
        return (Block(blocks, index) for index in range(blocks._count))

    def load(self, view: View, *, space: str = "scratch", order: Order = "rows", max_open: int = 0) -> Tile:
        """Read a tile from global memory. It asks for DRAM pages in `order`, `max_open` at a time."""
        op = self._transfer(True, view, order, max_open)
        value = self._values.load(view) if self._values else None
        return self._make(op, (), view.shape, view.format, value, self._space(space), view.name)

    def load_together(self, view: View, part: View, *, space: str = "scratch", spread: bool = False) -> Tile:
        """Read a tile with the other items of a cluster. This one fetches `part`, and gets the rest from them.

        A tile that is `spread` stays in the cores that fetched it, as for a product that they compute together.
        """
        op = self._transfer(True, part)
        value = self._values.load(view) if self._values else None
        holders = view.shape[1] // part.shape[1] if spread else 1
        tile = self._tile(view.shape, view.format, value, self._space(space), view.name, "", True, holders)
        self._record(op, (), (tile,))
        return tile

    def store(self, view: View, tile: Tile, *, rounding: Rounding = "rtne") -> None:
        """Write a tile to global memory, in the tensor's format."""
        op = self._transfer(False, view)
        check_choice("rounding mode", rounding, _ROUNDINGS)
        if tile.shape != view.shape:
            raise slip(f"cannot store {tile} in a {view.shape[0]} x {view.shape[1]} view of '{view.name}'.")
        if self._values:
            self._values.store(view, stacks.rounded(tile._value, view.format, rounding))
        self._record(op, (tile,))

    def send(self, to: Peer | Sequence[Peer], *tiles: Tile, room: int = 0) -> None:
        """Send tiles as one message; to several peers, it is a multicast.

        With `room`, it waits while a peer has that many of this item's messages unread. Otherwise it never waits.
        """
        peers, room = self._peers(to), integer("room", room, 0)
        for peer in peers if self._values else ():
            self._values.send(peer._rank, [tile._value for tile in tiles])  # type: ignore[union-attr]
        size = sum(tile._bytes() for tile in tiles)
        if peers:
            slots, shapes = tuple(peer._slot for peer in peers), tuple(tile.shape for tile in tiles)
            self._record(Message(True, slots, size, caller(), room, shapes), tiles)

    def receive(self, sender: Peer, *like: Tile | View) -> tuple[Tile, ...]:
        """Wait for a peer's next message, whose tiles have the shapes and formats of `like`."""
        (peer,) = self._peers(sender)
        values: Sequence[Any] = self._values.receive(peer._rank) if self._values else [None] * len(like)
        if self._values and (sent := [v.shape[1:] for v in values]) != (wanted := [part.shape for part in like]):
            raise slip(f"rank {peer._rank} sent tiles of {sent}, but {wanted} are expected here.")
        tiles = tuple(
            self._tile(part.shape, part.format, value, "scratch", getattr(part, "name", "inbox"), "", True)
            for part, value in zip(like, values, strict=True)
        )
        size = sum(tile._bytes() for tile in tiles)
        self._record(Message(False, (peer._slot,), size, caller(), 0, tuple(tile.shape for tile in tiles)), (), tiles)
        return tiles

    def like(self, rows: int, width: int, format: str) -> Tile:
        """A shape and format for `receive`, where no tile or view at hand has them. It holds no values."""
        return Tile(
            self, (integer("rows", rows), integer("width", width)), self._known(format), "scratch", -1, "", None
        )

    def full(self, rows: int, width: int, fill: float = 0.0, *, format: str = "fp32", space: str = "registers") -> Tile:
        """A tile of one value."""
        rows, width = integer("rows", rows), integer("width", width)
        self._known(format)
        value = stacks.shared(quantize(np.full((rows, width), fill), format)) if self._values else None
        return self._make(self._alu(rows * width), (), (rows, width), format, value, self._space(space))

    def matmul(
        self, a: Tile, b: Tile, *, into: Tile | None = None, mode: str = "", rereads: int = 1, space: str = "registers"
    ) -> Tile:
        """`a @ b` in `space`, added to `into` if given. `rereads` is how often `b` is read from the scratchpad."""
        shape = (a.shape[0], b.shape[1])
        if a.shape[1] != b.shape[0] or (into is not None and into.shape != shape):
            raise slip(f"cannot multiply {a} by {b}" + (f" into {into}." if into is not None else ". Is a .T missing?"))
        check_at_least(0, rereads=rereads)
        operands = (a, b) if into is None else (a, b, into)
        value = None
        if self._values:
            a._value = stacks.for_product(a._value, shape[1])  # kept, since a loop multiplies by it again
            value = stacks.product(a._value, b._value)
            value = value if into is None else stacks.update(np.add, value, into._value)
        if not self._recorder:
            return self._make(None, operands, shape, _wide(operands), value, space)
        format = max(a.format, b.format, key=lambda name: FORMATS[name].bits)
        read = (a.space == "scratch") * a._bytes() + (b.space == "scratch") * b._bytes() * rereads
        # A product stays with the matrix unit only while it is being added to earlier ones.
        handed = sum(tile._bytes() for tile in (a, b) if tile._maker == "vector")
        handed += 4 * shape[0] * shape[1] * (into is None or into._maker == "vector")
        op = Matmul((*shape, a.shape[1]), format, mode, read, handed, self._stage, (a.format, b.format))
        return self._make(op, operands, shape, _wide(operands), value, self._space(space), in_place=into is not None)

    def apply(self, function: Callable[..., Any], *operands: Tile | float, instructions: float = 1) -> Tile:
        """Any elementwise NumPy function, at a stated number of instructions an element."""
        check_at_least(0, instructions=instructions)
        stacked = function if isinstance(function, np.ufunc) else partial(stacks.each, function)
        return self._map("alu", stacked, operands, instructions)

    def rescale(self, accumulator: Tile, factors: Tile) -> Tile:
        """`accumulator * factors`, where those are nearly always 1 and the work is then left out. It costs nothing."""
        value = accumulator._value * factors._value if self._values else None
        op, space = self._alu(0), accumulator.space
        tile = self._make(op, (accumulator, factors), accumulator.shape, accumulator.format, value, space)
        tile._maker = accumulator._maker
        return tile

    def compute(self, function: Callable[..., Any], *tiles: Tile, like: Tile, instructions: float) -> Tile:
        """Any NumPy function of whole tiles, such as a histogram, at a stated number of instructions in all.

        Its result has the shape, format and space of `like`.
        """
        check_at_least(0, instructions=instructions)

        def checked(*values: Array) -> Array:
            value = quantize(function(*values), like.format)
            if value.shape != like.shape:
                raise slip(f"the function gave a shape of {value.shape}, but `like` has {like.shape}.")
            return value

        value = stacks.each(checked, *[tile._value for tile in tiles]) if self._values else None
        return self._make(self._alu(instructions), tiles, like.shape, like.format, value, like.space)

    def maximum(self, a: Tile, b: Tile | float) -> Tile:
        return self._map("alu", np.maximum, (a, b), 1)

    def exp(self, tile: Tile, *, scale: float = 1.0, minus: Tile | None = None, mode: str = "") -> Tile:
        """`exp(tile * scale - minus)`. The argument is one fused multiply-add."""
        if minus is None and scale == 1:
            return self._map("exp", np.exp, (tile,), 1, mode)
        operands = tile, 0.0 if minus is None else minus
        argument = self._map("alu", lambda x, m: stacks.update(np.subtract, x * scale, m), operands, 1)
        return self._map("exp", lambda x: np.exp(x, out=x), (argument,), 1, mode)

    def tanh(self, tile: Tile) -> Tile:
        return self._map("exp", np.tanh, (tile,), 1)

    def log(self, tile: Tile) -> Tile:
        return self._map("exp", np.log, (tile,), 1)

    def convert(
        self,
        tile: Tile,
        format: str,
        *,
        rounding: Rounding = "rtne",
        instructions: float = 0.5,
        space: str = "registers",
    ) -> Tile:
        """Round to another format. The default cost is one instruction for two elements."""
        check_choice("rounding mode", rounding, _ROUNDINGS)
        check_at_least(0, instructions=instructions)
        if tile.format == self._known(format):
            return tile
        value = stacks.rounded(tile._value, format, rounding) if self._values else None
        return self._make(self._alu(tile.size * instructions), (tile,), tile.shape, format, value, self._space(space))

    def move(self, tile: Tile, space: str, *, instructions: float = 0) -> Tile:
        """A copy in another memory space."""
        check_at_least(0, instructions=instructions)
        op = self._alu(tile.size * instructions)
        return self._make(op, (tile,), tile.shape, tile.format, tile._value, self._space(space))

    def row_max(self, tile: Tile, *, instructions: float = 1) -> Tile:
        return self._reduce(tile, np.maximum, instructions)

    def row_sum(self, tile: Tile, *, instructions: float = 1) -> Tile:
        return self._reduce(tile, np.add, instructions)

    def fold(self, tile: Tile, group: int, how: Literal["sum", "max"] = "sum") -> Tile:
        """Reduce each run of `group` rows to one."""
        check_choice("reduction", how, ("sum", "max"))
        if tile.rows % (group := integer("group", group, 1)):
            raise slip(f"the rows of {tile} do not divide into groups of {group}.")
        shape = (tile.rows // group, tile.width)
        value = getattr(tile._value.reshape(-1, shape[0], group, shape[1]), how)(axis=2) if self._values else None
        return self._make(self._alu(tile.size), (tile,), shape, _wide((tile,)), value)

    def repeat(self, tile: Tile, group: int) -> Tile:
        """Each row `group` times over: a broadcast, so it costs nothing."""
        group = integer("group", group, 1)
        value = np.repeat(tile._value, group, axis=1) if self._values else None
        return tile._alias((tile.rows * group, tile.width), value)

    def join(self, *tiles: Tile, axis: Literal[0, 1] = 1) -> Tile:
        """Tiles side by side, or with `axis=0` one below another. It only names their places."""
        if axis not in (0, 1):
            raise slip(f"axis is {axis!r}, but should be 0 or 1.")
        if len({tile.shape[1 - axis] for tile in tiles}) != 1:
            raise slip(f"cannot join {', '.join(map(repr, tiles))}: their other sides differ.")
        long, side = sum(tile.shape[axis] for tile in tiles), tiles[0].shape[1 - axis]
        value = stacks.joined([tile._value for tile in tiles], axis) if self._values else None
        format = max((tile.format for tile in tiles), key=lambda name: FORMATS[name].bits)
        shape = (side, long) if axis else (long, side)
        joined = self._make(self._alu(0), tiles, shape, format, value, tiles[0].space)
        joined._maker = ""
        return joined

    def mask(self, scores: Tile, mask: Mask, block: Block, *, fill: float = -np.inf) -> Tile:
        """Put `fill` wherever a row does not see a key of this block, padding included."""
        if scores.width != block.size:
            raise slip(f"{scores} does not span this block of {block.size} keys.")

        def masked(values: Array) -> Array:
            low, high = mask.bounds(scores.rows)
            keys = block.start + np.arange(block.size)
            seen = (keys >= low[:, None]) & (keys < np.minimum(high, block.stop)[:, None])
            return np.where(stacks.shared(seen), values, fill)

        return self._map("alu", masked, (scores,), 1)

    def distance(self, scores: Tile, mask: Mask, block: Block) -> Tile:
        """How far behind its query each key of a score tile lies, for position biases."""
        value = None
        if self._values:
            behind = mask.positions(scores.rows)[:, None] - block.start - np.arange(block.size)
            value = stacks.shared(behind.astype(scores._value.dtype))
        return self._make(self._alu(scores.size), (), scores.shape, _wide((scores,)), value)

    def mark(
        self, name: str, elements: float | None = None, *, times: float = 1, reader: bool = False, busy: bool = False
    ) -> None:
        """Leave a mark for a profile to price: `times` over, and if `elements` is given, for each 1,024 of them.

        It stalls the work item. A `reader` mark holds up the core's later loads instead, and a `busy` one takes
        the vector unit, so that other items on the core wait too.
        """
        if self._recorder:
            amount = times if elements is None else times * elements / 1024
            check_at_least(0, times=times, elements=elements or 0)
            self._record(Mark(name, amount, reader, self._stage, busy), ())

    def merged(self, *tiles: Tile) -> None:
        """Note that these tiles are the outcome of one merge of partial results: one reduction round."""
        if self._recorder and self._recorder.folding and self._recorder.looping:
            raise Unfoldable("a loop merges partial results")
        self._record(Mark(MERGE, stage=self._stage), tiles)

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Name the operations inside, so that the result shows their time."""
        outer, self._stage = self._stage, name
        try:
            yield
        finally:
            self._stage = outer

    def _map(
        self,
        kind: Literal["alu", "exp"],
        function: Callable[..., Any],
        operands: Sequence[Tile | float],
        cost: float,
        mode: str = "",
    ) -> Tile:
        tiles: list[Tile] = []
        values: list[Any] = []
        rows, width, format, value = 1, 1, "fp32", None
        for operand in operands:
            if not isinstance(operand, Tile):
                values.append(float(operand) if self._values else None)
                continue
            r, w = operand.shape
            if tiles and ((r != rows and r != 1 and rows != 1) or (w != width and w != 1 and width != 1)):
                raise slip(f"the shapes of {tiles[0]} and {operand} do not match. Only an axis of 1 broadcasts.")
            rows, width = rows if r == 1 else r, width if w == 1 else w
            format = "fp64" if operand.format == "fp64" else format
            tiles.append(operand)
            values.append(operand._value)
        if self._values:
            value = np.asarray(function(*values), FORMATS[format].dtype)
            if value.shape[1:] != (rows, width):
                raise slip(f"the function gave a shape of {value.shape[1:]}, but must be elementwise: {rows, width}.")
        op = Vector(kind, rows * width * cost, mode, self._stage) if self._recorder else None
        return self._make(op, tiles, (rows, width), format, value)

    def _reduce(self, tile: Tile, function: np.ufunc, instructions: float) -> Tile:
        if self._recorder:
            check_at_least(0, instructions=instructions)
        value = function.reduce(tile._value, axis=2, keepdims=True) if self._values else None
        op = self._alu(tile.size * instructions) if self._recorder else None
        return self._make(op, (tile,), (tile.shape[0], 1), _wide((tile,)), value)

    def _alu(self, amount: float) -> Vector:
        return Vector("alu", amount, "", self._stage)

    def _transfer(self, loads: bool, view: View, order: Order = "rows", max_open: int = 0) -> Transfer:
        if not isinstance(view, View) or view._slot < 0:
            method = "load" if loads else "store"
            raise slip(f"core.{method} takes a view that the plan passed to the body, such as q or k[block].")
        if not (recorder := self._recorder):
            return Transfer(loads, view._slot, ())
        check_choice("page order", order, _ORDERS)
        max_open = integer("max_open", max_open)
        indices = [recorder.index(block) if block else None for block in view._blocks]
        if recorder.folding and indices[0] and indices[0] == indices[1]:
            raise Unfoldable("one block picks both rows and columns")
        return Transfer(loads, view._slot, tuple(indices), order == "columns", max_open, caller())

    def _peers(self, given: Peer | Sequence[Peer]) -> Sequence[Peer]:
        peers = given if isinstance(given, tuple | list) else (given,)
        if not all(isinstance(peer, Peer) and peer._slot >= 0 for peer in peers):
            raise slip("messages go to and come from a Peer that the plan passed to the body.")
        return peers

    def _known(self, format: str) -> str:
        check_choice("number type", format, FORMATS)
        return format

    def _space(self, space: str) -> str:
        if self._recorder:
            check_choice("memory space", space, self._recorder.spaces)
        return space

    def _make(
        self,
        op: Action | None,
        operands: Sequence[Tile],
        shape: tuple[int, int],
        format: str,
        value: Any,
        space: str = "registers",
        name: str = "",
        in_place: bool = True,
    ) -> Tile:
        if not (self._recorder and op):  # a run that only computes may spare itself making the operation
            return Tile(self, shape, format, space, -1, "", value)
        unit = "" if not operands else "matrix" if isinstance(op, Matmul) else "vector"
        tile = self._tile(shape, format, value, space, name, unit, isinstance(op, Transfer))
        self._record(op, operands, (tile,), in_place)
        return tile

    def _tile(
        self,
        shape: tuple[int, int],
        format: str,
        value: Any,
        space: str,
        name: str,
        maker: str,
        staged: bool,
        holders: int = 1,
    ) -> Tile:
        tile = Tile(self, shape, format, space, -1, maker, value, holders)
        if recorder := self._recorder:
            name = name or f"{shape[0]} x {shape[1]} {format} values"
            tile._number = recorder.hold(name, space, tile._bytes(), staged)
        return tile

    def _record(self, op: Action, reads: Sequence[Tile], makes: Sequence[Tile] = (), in_place: bool = True) -> None:
        if self._recorder:
            numbers = tuple([tile._number for tile in reads]), tuple([tile._number for tile in makes])
            self._recorder.add(Flow(op, *numbers, in_place))


def _wide(tiles: Sequence[Tile]) -> str:
    for tile in tiles:
        if tile.format == "fp64":
            return "fp64"
    return "fp32"
