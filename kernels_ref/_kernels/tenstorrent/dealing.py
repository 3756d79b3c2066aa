"""Dealing Q chunks to cores for Tenstorrent's prefill."""

from typing import NamedTuple

import numpy as np

from kernels_ref._library.tiling import cdiv
from kernels_ref.ir.formats import Array


class Deal(NamedTuple):
    """For each Q chunk: its sequence, head and number, and its core. A core's own are listed in its order."""

    sequence: Array
    head: Array
    chunk: Array
    core: Array

    def take(self, indices: Array) -> "Deal":
        return Deal(*(column[indices] for column in self))


class Teams(NamedTuple):
    """For each entry of a list: its rank among those with equal keys, their number, and the index of the first."""

    rank: Array
    size: Array
    first: Array


def teams(*keys: Array) -> Teams:
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.any([np.diff(key[order], prepend=-1) != 0 for key in keys], axis=0))
    sizes = np.diff(starts, append=len(order))
    start, back = np.repeat(starts, sizes), np.argsort(order)
    return Teams((np.arange(len(order)) - start)[back], np.repeat(sizes, sizes)[back], order[start][back])


def deal_pairs(chunks: Array, heads: int, cores: int, causal: bool) -> Deal:
    """One flat list, cut into nearly equal runs. `chunks` has each sequence's count.

    Causal chunks alternate between the lightest and the heaviest. If their count is even, such a pair is never split.
    """
    sequence, head, place = _every_chunk(chunks, heads)
    chunk = np.where(place % 2, chunks[sequence] - 1 - place // 2, place // 2) if causal else place
    follows = causal & (chunks[sequence] % 2 == 0) & (place % 2 == 1)
    unit = np.cumsum(~follows) - 1
    each, odd = divmod(int(unit[-1]) + 1, cores)
    owners = np.repeat(np.arange(cores), each + (np.arange(cores) < odd))
    return Deal(sequence, head, chunk, owners[unit])


def deal_blocked(chunks: Array, heads: int, cores: int, causal: bool) -> Deal:
    """Cores go to the batch first, then to heads, then to chunks. Each axis is cut into contiguous blocks."""
    over_batch = min(len(chunks), cores)
    over_heads = min(cores // over_batch, heads)
    over_chunks = min(cores // (over_batch * over_heads), int(chunks.max()))
    sequence, head, place = _every_chunk(chunks, heads)
    count = chunks[sequence]
    each = -(-count // over_chunks)
    block, turn = np.divmod(place, each)
    half = each // 2  # a balanced core takes half its chunks from the front, then their partners from the back
    paired = np.where(turn < half, block * half + turn, count - 1 - (block * half + turn - half))
    chunk = np.where(causal & (count % (2 * over_chunks) == 0), paired, place)
    row = sequence // cdiv(len(chunks), over_batch) * over_heads + head // cdiv(heads, over_heads)
    return Deal(sequence, head, chunk, row * over_chunks + block)


def spread(deal: Deal, group: int, gang: int) -> Deal:
    """A deal of gangs of `gang` query heads to gangs of as many cores, as a deal of single heads to single cores."""
    seat = np.tile(np.arange(gang), len(deal.core))
    sequence, head, chunk, core = (np.repeat(column, gang) for column in deal)
    kv_head, part = np.divmod(head, cdiv(group, gang))
    member = part * gang + seat
    return Deal(sequence, kv_head * group + member, chunk, core * gang + seat).take(member < group)


def _every_chunk(chunks: Array, heads: int) -> tuple[Array, Array, Array]:
    totals = chunks * heads
    sequence = np.repeat(np.arange(len(chunks)), totals)
    head, place = np.divmod(np.arange(len(sequence)) - (np.cumsum(totals) - totals)[sequence], chunks[sequence])
    return sequence, head, place
