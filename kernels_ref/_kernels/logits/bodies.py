"""The bodies of MQA logits. A query tile's rows are (token, head) pairs, and the output's rows are tokens."""

from typing import NamedTuple

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, View
from kernels_ref._frontends.tiles.tiles import Tile

# A 32-bit lane holds two elements, and packing loads and stores each lane once.
_PACK_INSTRUCTIONS = 1


class Walk(NamedTuple):
    """Runs of one sequence's keys, and where their logits go for the tile's tokens from `first` on."""

    k: View
    runs: tuple[Blocks, ...]
    first: int
    mask: Mask
    out: View


def pack_queries(core: Core, *, q: View, packed: View) -> None:
    """Gather Q into the order of an outer product's operand: two neighbouring elements of a head to a lane."""
    with core.stage("pack_q"):
        queries = core.load(q)
        core.mark("gather", queries.size)
        core.store(packed, core.move(queries, "scratch", instructions=_PACK_INSTRUCTIONS))


def fill_tail(core: Core, *, out: View, blocks: Blocks) -> None:
    """Write -inf beyond the last key."""
    with core.stage("mask"):
        for block in core.loop(blocks):
            core.store(out[:, block], core.full(out.shape[0], block.size, -np.inf))


def score_pages(core: Core, *, q: View, weights: View, walk: Walk, heads: int, stages: int) -> None:
    """Arm SME: pack each page of keys once, then score it by outer products, a token at a time."""
    with core.stage("schedule"):
        core.mark("item")
        queries, factors = core.load(q), core.load(weights)
    for blocks in walk.runs:
        for page in core.loop(blocks, stages=stages):
            with core.stage("pack_k"):
                keys = core.move(core.load(walk.k[page]), "scratch", instructions=_PACK_INSTRUCTIONS)
                core.mark("transpose", keys.size)
            rows = [
                _score_token(core, queries.row_range(row, heads), factors.row_range(row, heads), keys)
                for row in range(0, queries.rows, heads)
            ]
            with core.stage("mask"):
                core.store(walk.out[:, page], core.mask(core.join(*rows, axis=0), walk.mask, page))


def score_blocks(
    core: Core, *, q: View, weights: View, walks: tuple[Walk, ...], heads: int, tile_kv: int, stages: int, height: int
) -> None:
    """DeepGEMM: each warpgroup multiplies its `height` keys by the whole query tile, and sums heads in registers."""
    with core.stage("schedule"):
        core.mark("item")
        queries, factors = core.load(q), core.load(weights, space="registers")
    for k, runs, first, mask, out in walks:
        for blocks in runs:
            for block in core.loop(blocks, stages=stages):
                with core.stage("score"):
                    # Where two sequences meet in a step, each has a narrower block and its share of the barrier.
                    core.mark("step", times=block.size / tile_kv)
                    warpgroups = -(-block.size // height)
                    scores = core.matmul(core.load(k[block]), queries.T, rereads=warpgroups).T
                logits = _sum_heads(core, scores, factors, heads)
                with core.stage("mask"):
                    core.store(out[:, block], core.mask(logits.row_range(first, out.shape[0]), mask, block))


def _score_token(core: Core, query: Tile, factors: Tile, keys: Tile) -> Tile:
    with core.stage("score"):
        scores = core.matmul(query, keys.T)
        core.mark("scores", scores.size)
    return _sum_heads(core, scores, factors, query.rows)


def _sum_heads(core: Core, scores: Tile, factors: Tile, heads: int) -> Tile:
    """ReLU and the weighted sum: a maximum and a multiply-add for each score."""
    with core.stage("reduce"):
        logits = core.fold(core.apply(lambda x, factor: np.maximum(x, 0) * factor, scores, factors), heads)
        core.mark("logits", logits.size)
    return logits
