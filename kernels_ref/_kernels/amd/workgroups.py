"""Attention as AMD's workgroups run it: waves that share K in the scratchpad, on dies that share no L2."""

from typing import NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._library.softmax import Softmax, Style, Sweep, attend, deliver
from kernels_ref.ir.formats import Array

PACK_INSTRUCTIONS = 0.5
"""One instruction packs two bf16 values, whatever the rounding."""


def attend_parked(
    core: Core,
    *,
    q: View,
    parked: View | None,
    k: View,
    v: View,
    sweeps: tuple[Sweep, ...],
    to: View,
    style: Style,
    rescaling: float,
) -> None:
    """Attend from queries held in registers, and from more that are parked in the scratchpad."""
    core.mark("item")
    held = core.load(q, space="registers")
    more = None if parked is None else core.load(parked)
    state = Softmax.empty(core, to.shape[0], style)
    for blocks, mask in sweeps:
        for block in core.loop(blocks, stages=style.stages):
            core.mark("step")
            keys = core.load(k[block])
            scores = core.matmul(held, keys.T, rereads=style.rereads)
            if more is not None:
                # The fragments of K are in registers by now, so only the parked queries are read.
                scores = core.join(scores, core.matmul(more, keys.T, rereads=0), axis=0)
            if mask:
                scores = core.mask(scores, mask, block)
            state, weights = _weigh_lazily(core, state, scores, style, rescaling)
            state = state.accumulate(core, weights, core.load(v[block], space=style.v_space), style)
    deliver(core, state, to, style)


def _weigh_lazily(core: Core, state: Softmax, scores: Tile, style: Style, rescaling: float) -> tuple[Softmax, Tile]:
    """`Softmax.weigh`, where only a share of the steps, `rescaling`, pay for rescaling the output."""
    core.mark("scores", scores.size)
    # The maximum takes three operands, so it covers two scores an instruction.
    half = -(-scores.width // 2)
    pairs = core.apply(np.maximum, scores.columns(0, half), scores.columns(scores.width - half, half), instructions=0)
    top = core.maximum(state.top, core.row_max(pairs) * style.scale)
    weights = core.exp(scores, scale=style.scale, minus=top)
    decay = core.exp(state.top, minus=top)
    total = state.total * decay + core.row_sum(weights)
    output = core.apply(np.multiply, state.output, decay, instructions=rescaling)
    weights = core.convert(weights, style.format, rounding=style.rounding, instructions=style.convert_instructions)
    return Softmax(top, total, output), weights


def rescaling_share(steps: int, rows: int) -> float:
    """The share of steps in which any of `rows` finds a new maximum, if keys come in no special order."""
    step = np.arange(1, steps + 1)
    return float(np.mean(1 - (1 - 1 / step) ** rows))


class Turn(NamedTuple):
    """One query tile, the keys that it sees, and its rows of the output."""

    q: View
    sweeps: tuple[Sweep, ...]
    to: View


def attend_in_turn(core: Core, *, turns: tuple[Turn, ...], k: View, v: View, style: Style) -> None:
    """Several query tiles, one after another."""
    for q, sweeps, to in turns:
        attend(core, q=q, k=k, v=v, sweeps=sweeps, children=(), to=to, style=style)


def swizzled(heads: int, tiles: int, dies: int) -> Array:
    """A new order for items listed head by head, which keeps each head on one die.

    Item i runs on die i mod `dies`. Heads after the last full group of `dies` keep their order.
    """
    plain = np.arange(heads * tiles)
    grouped = heads // dies * dies * tiles
    return np.concatenate([plain[:grouped].reshape(-1, dies, tiles).swapaxes(1, 2).ravel(), plain[grouped:]])


def same_order(heads: int, chip: Chip) -> str:
    """Why a swizzle left the workgroups in the order that they had."""
    if chip.dispatch_domains == 1:
        return f"{chip.name} has one die"
    if heads < chip.dispatch_domains:
        return f"it takes a head for each of the {chip.dispatch_domains} dies, and this call has {heads}"
    return "the workgroups are in that order already"
