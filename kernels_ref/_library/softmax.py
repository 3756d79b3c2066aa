"""Online softmax: the running state, and the bodies that every flash-style kernel shares."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from kernels_ref._frontends.tiles.core import Core, Order
from kernels_ref._frontends.tiles.notes import note_rows
from kernels_ref._frontends.tiles.tensors import Block, Blocks, Mask, Peer, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref.ir.formats import FORMATS, Array, Rounding

# Finite, so that a row or a split with no keys gives zeros and not NaN.
LOWEST = -1e38
# Weights are at most 1, and fp8 has few numbers below that; scaled up, small ones do not vanish.
FP8_HEADROOM = 256.0


class Shared(NamedTuple):
    """K or V, of which an item fetches only its `part`. The others of its cluster fetch the rest."""

    view: View
    part: View
    spread: bool
    """Each keeps only its part."""


Source = View | Shared


@dataclass(frozen=True, eq=False)
class Style:
    """How a kernel carries out a step of online softmax. All of a plan's tasks share one."""

    scale: float
    width_v: int
    format: str
    """The type of Q, which the weights are rounded to."""
    softcap: float | None = None
    stages: int = 2
    mode: str = ""
    """The matmul mode: a math fidelity, or a choice of instruction."""
    exp_mode: str = ""
    rereads: int = 1
    """How many groups of threads each read K and V from the scratchpad."""
    rounding: Rounding = "rtne"
    convert_instructions: float = 0.5
    q_space: str = "scratch"
    v_space: str = "scratch"
    k_order: Order = "rows"
    max_open: int = 0
    gather: bool = False
    """K and V are fetched row by row through the block table."""
    message_format: str = ""
    """The type that a partial output is sent in, if narrower than its accumulator."""
    message_statistics: int = 1
    """The width that a running maximum or sum is padded to in a message."""
    widen: bool = False
    """K and V are converted to Q's type, and written back to the scratchpad, before they are multiplied."""
    staged: float = 1.0
    """The share of the query tiles' rows that the core's own threads move in and out."""
    accumulators: str = "registers"
    """The memory space of the scores and of the output."""
    rounds_weights: bool = True
    """If not, fp8 weights need no headroom."""

    @property
    def weight_format(self) -> str:
        return "bf16" if FORMATS[self.format].scaled else self.format

    @property
    def state_format(self) -> str:
        return "fp64" if self.format == "fp64" else "fp32"

    @property
    def headroom(self) -> float:
        """The factor by which weights, and so their sums, are scaled up."""
        return FP8_HEADROOM if self.format == "fp8" and self.rounds_weights else 1.0

    # A kernel that does one of these parts of a step in its own way overrides it.

    def operand(self, core: Core, source: Source, block: Block, space: str = "scratch", order: Order = "rows") -> Tile:
        """A block of K or V, ready to be multiplied."""
        if isinstance(source, Shared):
            tile = core.load_together(source.view[block], source.part[block], space=space, spread=source.spread)
        else:
            tile = core.load(source[block], space=space, order=order, max_open=self.max_open)
        return core.move(core.convert(tile, self.format), "scratch") if self.widen else tile

    def multiply(self, core: Core, rows: Tile, operand: Tile, into: Tile | None = None) -> Tile:
        return core.matmul(rows, operand, into=into, mode=self.mode, rereads=self.rereads, space=self.accumulators)

    def weigh(self, core: Core, state: "Softmax", scores: Tile, scale: float) -> tuple["Softmax", Tile]:
        return state.weigh(core, scores, self, scale)


class Softmax(NamedTuple):
    """For each row: the largest score so far, the sum of weights below it, and the weighted sum of values."""

    top: Tile
    total: Tile
    output: Tile

    @classmethod
    def empty(cls, core: Core, rows: int, style: Style) -> Self:
        format = style.state_format
        return cls(
            core.full(rows, 1, LOWEST, format=format),
            core.full(rows, 1, format=format),
            core.full(rows, style.width_v, format=format, space=style.accumulators),
        )

    def weigh(self, core: Core, scores: Tile, style: Style, scale: float) -> tuple["Softmax", Tile]:
        """Take in a tile of scores. Gives the rescaled state, and the weights for `accumulate`."""
        core.mark("scores", scores.size)
        core.mark("rescale", self.output.size)
        top = core.maximum(self.top, core.row_max(scores) * scale)
        weights = core.exp(scores, scale=scale, minus=top, mode=style.exp_mode)
        if style.headroom != 1:
            weights = core.apply(np.multiply, weights, style.headroom, instructions=0)  # part of the exponent
        decay = core.exp(self.top, minus=top, mode=style.exp_mode)
        total = self.total * decay + core.row_sum(weights)
        weights = core.convert(
            weights, style.weight_format, rounding=style.rounding, instructions=style.convert_instructions
        )
        return Softmax(top, total, self.output * decay), weights

    def accumulate(self, core: Core, weights: Tile, values: Tile, style: Style) -> "Softmax":
        return self._replace(output=style.multiply(core, weights, values, self.output))

    def merge(self, core: Core, other: "Softmax") -> "Softmax":
        """The state of both key ranges together."""
        top = core.maximum(self.top, other.top)
        mine, theirs = core.exp(self.top, minus=top), core.exp(other.top, minus=top)
        return Softmax(top, self.total * mine + other.total * theirs, self.output * mine + other.output * theirs)

    def result(self, core: Core) -> Tile:
        """The normalised output. A row that saw no key gives zeros."""
        return self.output * core.apply(lambda total: 1 / np.where(total == 0, 1, total), self.total)

    def packed(self, core: Core) -> Tile:
        """The state as one tile, for global memory."""
        return core.join(self.output, self.top, self.total)

    @classmethod
    def unpacked(cls, tile: Tile) -> Self:
        width = tile.width - 2
        return cls(tile.columns(width, 1), tile.columns(width + 1, 1), tile.columns(0, width))

    def send(self, core: Core, to: Peer, style: Style) -> None:
        core.mark("partial")
        statistics = [core.join(*[tile] * style.message_statistics) for tile in (self.top, self.total)]
        core.send(to, *statistics, core.convert(self.output, style.message_format or style.state_format))

    def receive(self, core: Core, sender: Peer, style: Style) -> "Softmax":
        """This state merged with a peer's."""
        statistic = core.like(self.top.rows, style.message_statistics, style.state_format)
        output = core.like(*self.output.shape, style.message_format or style.state_format)
        top, total, output = core.receive(sender, statistic, statistic, output)
        state = self.merge(core, Softmax(top.columns(0, 1), total.columns(0, 1), output))
        core.merged(*state)
        core.mark("merged", output.size)
        return state


class Sweep(NamedTuple):
    """A run of key blocks. Only those at the edge of what the rows see need a mask."""

    blocks: Blocks
    mask: Mask | None


def scan(core: Core, queries: Tile, k: Source, v: Source | None, sweeps: tuple[Sweep, ...], style: Style) -> Softmax:
    """Attend from a tile of queries to some keys. With no `v`, values are the first columns of the keys."""
    state = Softmax.empty(core, queries.rows, style)
    for blocks, mask in sweeps:
        for block in core.loop(blocks, stages=style.stages):
            core.mark("step")
            keys = style.operand(core, k, block, order=style.k_order)
            scores = style.multiply(core, queries, keys.T)
            if style.softcap:
                scores = core.tanh(scores * (style.scale / style.softcap))
            if mask:
                scores = core.mask(scores, mask, block)
            state, weights = style.weigh(core, state, scores, style.softcap or style.scale)
            values = keys.columns(0, style.width_v) if v is None else style.operand(core, v, block, style.v_space)
            if style.gather:
                core.mark("gather", keys.size + (0 if v is None else values.size))
            state = state.accumulate(core, weights, values, style)
    return state


class WithLse(NamedTuple):
    """An output, and a column beside it for each row's log-sum-exp, by which it can be merged later."""

    out: View
    lse: View

    @property
    def shape(self) -> tuple[int, int]:
        return self.out.shape

    def rows(self, start: int, count: int, *, tile: int | None = None) -> "WithLse":
        return WithLse(self.out.rows(start, count, tile=tile), self.lse.rows(start, count, tile=tile))


class WithSinks(NamedTuple):
    """An output, and the sink of each head that its rows take in turn, from head `phase` on."""

    out: View
    sinks: View
    phase: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.out.shape

    def rows(self, start: int, count: int, *, tile: int | None = None) -> "WithSinks":
        return WithSinks(self.out.rows(start, count, tile=tile), self.sinks, (self.phase + start) % self.sinks.shape[0])

    def logits(self, core: Core, rows: int) -> Tile:
        """Each row's sink."""
        sinks = core.load(self.sinks, space="registers")
        turns = -(-(self.phase + rows) // sinks.rows)
        return core.repeat(sinks.T, turns).reshape(turns * sinks.rows, 1).row_range(self.phase, rows)


Output = View | WithLse | WithSinks


def log_sum_exp(top: Array, total: Array, sinks: Array | float = -np.inf, *, headroom: float = 1.0) -> Array:
    """From a softmax's statistics. A row that saw no key gives -inf, or its sink."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.logaddexp(top + np.log(total.astype(np.float64) / headroom), sinks))


def deliver(core: Core, state: Softmax, to: Output | Peer, style: Style) -> None:
    """Hand a state on: to a peer, to the output, or, if the view has room for its statistics, as a partial."""
    if isinstance(to, Peer):
        state.send(core, to, style)
    elif isinstance(to, WithSinks):
        # Sinks add their weights to the sums, and have no values.
        sinks = to.logits(core, state.top.rows)
        weights = core.exp(sinks, minus=state.top)
        total = state.total + (weights if style.headroom == 1 else weights * style.headroom)
        deliver(core, state._replace(total=total), to.out, style)
        # That sum overflows where a sink is far above every score.
        note_rows(core, to.out, partial(log_sum_exp, headroom=style.headroom), state.top, state.total, sinks)
    elif isinstance(to, WithLse):
        total = state.total if style.headroom == 1 else state.total * (1 / style.headroom)
        core.mark("partial")
        core.store(to.lse, core.maximum(state.top + core.log(total), LOWEST))
        deliver(core, state, to.out, style)
    elif to.shape[1] == style.width_v + 2:
        core.mark("partial")
        core.store(to, state.packed(core))
    else:
        core.mark("finish")
        output = core.convert(
            state.result(core), to.format, rounding=style.rounding, instructions=style.convert_instructions
        )
        core.store(to, output)
        note_rows(core, to, partial(log_sum_exp, headroom=style.headroom), state.top, state.total)


def attend(
    core: Core,
    *,
    q: View,
    k: Source,
    v: Source | None,
    sweeps: tuple[Sweep, ...],
    children: tuple[Peer, ...],
    to: Output | Peer,
    style: Style,
) -> None:
    """One tile of queries over its share of the keys, merged with what its children send."""
    core.mark("item")
    queries = core.load(q, space=style.q_space)
    core.mark("tile", style.staged * queries.rows * (queries.width + style.width_v))
    state = scan(core, queries, k, v, sweeps, style)
    for child in children:
        state = state.receive(core, child, style)
    deliver(core, state, to, style)


def combine(core: Core, *, partials: View, blocks: Blocks, out: Output, style: Style, alone: bool = False) -> None:
    """Merge partial results from global memory in one round. A row's parts lie next to each other.

    A part that is `alone` is only normalised.
    """
    rows = out.shape[0]
    parts = blocks.size // rows
    state = Softmax.empty(core, rows, style)
    for block in core.loop(blocks):
        core.mark("parts", times=parts)
        piece = Softmax.unpacked(core.load(partials[block], space="registers"))
        tops = core.apply(lambda top, total: np.where(total == 0, LOWEST, top), piece.top, piece.total)
        top = core.fold(tops, parts, "max")
        weights = core.exp(tops, minus=core.repeat(top, parts))
        total, output = core.fold(piece.total * weights, parts), core.fold(piece.output * weights, parts)
        state = state.merge(core, Softmax(top, total, output))
    if not alone:
        core.merged(*state)
    deliver(core, state, out, style)
