"""Attention as separate operations, each of which reads its whole input from memory and writes its whole output."""

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.notes import carry_notes, note_rows
from kernels_ref._frontends.tiles.tensors import Block, Blocks, Mask, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._library.softmax import LOWEST, Style, log_sum_exp


def transpose(core: Core, *, source: View, target: View, blocks: Blocks, style: Style) -> None:
    core.mark("item")
    for block in core.loop(blocks, stages=style.stages):
        core.store(target[:, block], core.move(core.load(source[block]).T, "registers", instructions=1))


def score(core: Core, *, q: View, k: View, transposed: bool, scores: View, blocks: Blocks, style: Style) -> None:
    """The first matmul: a tile of queries times some keys, scaled."""
    queries = core.load(q)
    core.mark("item")
    for block in core.loop(blocks, stages=style.stages):
        core.mark("step")
        keys = core.load(k[:, block]) if transposed else core.load(k[block]).T
        product = core.matmul(queries, keys, mode=style.mode) * style.scale
        core.store(scores[:, block], core.convert(product, scores.format))


def softmax(core: Core, *, scores: View, blocks: Blocks, mask: Mask | None, style: Style) -> None:
    """Turn rows of scores into probabilities, in place. One block spans the rows, so they are read once."""
    core.mark("item")
    for block in core.loop(blocks):
        logits = _logits(core, scores, block, mask, style)
        top = core.maximum(core.row_max(logits), LOWEST)
        weights = core.exp(logits, minus=top)
        total = core.row_sum(weights)
        core.store(scores[:, block], core.convert(weights * _reciprocal(core, total), scores.format))
        note_rows(core, scores[:, block], log_sum_exp, top, total)


def long_softmax(core: Core, *, scores: View, blocks: Blocks, mask: Mask | None, style: Style) -> None:
    """The same for rows that a core cannot hold: one pass for the maximum and the sum, and another to divide."""
    core.mark("item")
    top = core.full(scores.shape[0], 1, LOWEST, format=style.state_format)
    total = core.full(scores.shape[0], 1, format=style.state_format)
    for block in core.loop(blocks, stages=style.stages):
        logits = _logits(core, scores, block, mask, style)
        before, top = top, core.maximum(top, core.row_max(logits))
        total = total * core.exp(before, minus=top) + core.row_sum(core.exp(logits, minus=top))
    share = _reciprocal(core, total)
    for block in core.loop(blocks, stages=style.stages):
        weights = core.exp(_logits(core, scores, block, mask, style), minus=top)
        core.store(scores[:, block], core.convert(weights * share, scores.format))
        note_rows(core, scores[:, block], log_sum_exp, top, total)


def weigh(core: Core, *, scores: View, v: View, out: View, blocks: Blocks, style: Style) -> None:
    """The second matmul: rows of probabilities times V."""
    core.mark("item")
    output = core.full(*out.shape, format=style.state_format)
    for block in core.loop(blocks, stages=style.stages):
        core.mark("step")
        output = core.matmul(core.load(scores[:, block]), core.load(v[block]), into=output, mode=style.mode)
        carry_notes(core, scores[:, block], out)
    core.store(out, core.convert(output, out.format))


def _logits(core: Core, scores: View, block: Block, mask: Mask | None, style: Style) -> Tile:
    logits = core.load(scores[:, block], space="registers")
    core.mark("scores", logits.size)
    if style.softcap:
        logits = core.tanh(logits / style.softcap) * style.softcap
    return core.mask(logits, mask, block) if mask else logits


def _reciprocal(core: Core, total: Tile) -> Tile:
    """A row that sees no key sums to 0, and stays 0."""
    return core.apply(lambda total: 1 / np.where(total == 0, 1, total), total)
