"""A radix selection: count a row's scores into bins, emit those above the k-th's bin, and sift that bin."""

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, View
from kernels_ref.ir.formats import Array

_BINS = 256
# Assumed, for each score: its bin takes a conversion, a flip and a shift, and then an atomic add or two comparisons.
_INSTRUCTIONS = 6
_NONE = -1


def select(core: Core, *, scores: View, blocks: Blocks, order: Mask, out: View, stages: int) -> None:
    core.mark("item")
    top_k, counts = out.shape[1], core.full(1, _BINS, space="scratch")
    with core.stage("count"):
        for block in core.loop(blocks, stages=stages):
            row = core.mask(core.load(scores[block], space="registers").T, order, block, fill=np.nan)
            core.mark("binned", row.size, busy=True)
            counts = core.compute(_counted, counts, row, like=counts, instructions=_INSTRUCTIONS * row.size)
    cutoff = core.compute(lambda own: _cutoff(own, top_k), counts, like=core.like(1, 1, "fp32"), instructions=_BINS * 8)
    # Row 0 has the winners, and rows 1 and 2 the keys and scores of the bin that has yet to be sifted.
    lists = core.full(3, top_k, _NONE, space="scratch")
    with core.stage("emit"):
        for block in core.loop(blocks, stages=stages):
            row = core.mask(core.load(scores[block], space="registers").T, order, block, fill=np.nan)
            core.mark("binned", row.size, busy=True)
            behind = core.distance(row, order, block)
            lists = core.compute(
                _emitted, lists, row, behind, cutoff, like=lists, instructions=_INSTRUCTIONS * row.size
            )
    core.mark("sift", busy=True)
    core.mark("finish")
    core.store(out, core.compute(_sifted, lists, like=core.like(1, top_k, "fp32"), instructions=top_k))


def pass_through(core: Core, *, blocks: Blocks, order: Mask, out: View) -> None:
    """A row with no more keys than are wanted is not read."""
    core.mark("item")
    for block in core.loop(blocks):
        keys = -core.distance(core.full(*out.shape), order, block)
        core.store(out, core.mask(keys, order, block, fill=_NONE))


def _bins(scores: Array) -> Array:
    """The top 8 bits of each score as fp16, in the order of the scores. Padding, which is NaN, gets -1."""
    bits = (scores + 0).astype(np.float16).view(np.uint16)
    return np.where(np.isnan(scores), _NONE, (np.where(bits & 0x8000, ~bits, bits | 0x8000) >> 8).astype(int))


def _counted(counts: Array, row: Array) -> Array:
    return np.asarray(counts + np.bincount(_bins(row[0]) + 1, minlength=_BINS + 1)[1:])


def _cutoff(counts: Array, top_k: int) -> Array:
    """The bin that holds the k-th largest score."""
    return np.array([[_BINS - 1 - np.searchsorted(np.cumsum(counts[0, ::-1]), top_k)]])


def _emitted(lists: Array, row: Array, behind: Array, cutoff: Array) -> Array:
    bins, keys, (winners, tied, scores) = _bins(row[0]), -behind[0], lists
    winners = np.append(winners[winners != _NONE], keys[bins > cutoff[0]])
    scores = np.append(scores[tied != _NONE], row[0, bins == cutoff[0]])
    tied = np.append(tied[tied != _NONE], keys[bins == cutoff[0]])
    # The real kernel sifts the bin at the end, 8 bits a round. Keeping its best as they come picks the same scores.
    best, updated = np.argsort(-scores, kind="stable")[: lists.shape[1]], np.full_like(lists, _NONE)
    updated[0, : len(winners)], updated[1:, : len(best)] = winners, (tied[best], scores[best])
    return updated


def _sifted(lists: Array) -> Array:
    winners, tied, _ = lists
    return np.append(winners[winners != _NONE], tied)[None, : len(winners)]
