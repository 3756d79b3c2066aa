"""Which keys each query attends to under `top_k`: those of a user's indices, or else some drawn at random."""

import numpy as np

from hwspecs.support.errors import InputError, Refusal
from kernels_ref._frontends.tiles.tensors import Picks
from kernels_ref.ir.formats import Array

MAX_QUERIES = 2**22
_MOST_RUNS = 2**25
# Beyond this many picks, neighbouring keys are drawn together. Each keeps its chance, so a cache hits as often.
_SINGLE_PICKS = 2**19
_FEWEST_DRAWS = 16


def drawn(low: Array, high: Array, top_k: int, overlap: float) -> Picks:
    """For queries that see keys `low` to `high`, both [sequences, tokens]: `top_k` of them each, or all if fewer.

    The keys are dealt round into as many groups as a query has draws, and it draws once from each. With the chance
    `overlap`, it keeps what the query before it drew there.
    """
    tokens, low, seen = low.shape[1], low.ravel(), (high - low).ravel()
    whole, choosing = np.flatnonzero((seen > 0) & (seen <= top_k)), np.flatnonzero(seen > top_k)
    together = min(1 << (len(choosing) * top_k // _SINGLE_PICKS).bit_length(), max(1, top_k // _FEWEST_DRAWS))
    slots = np.arange(0, top_k, together)
    if len(choosing) * len(slots) > _MOST_RUNS:
        raise Refusal(
            f"{len(choosing):,} queries each select top_k {top_k} keys; the limit is {_MOST_RUNS // len(slots):,} such "
            "queries. Simulate part of the batch, and scale the result."
        )
    random, sizes, stride = np.random.default_rng(0), np.minimum(together, top_k - slots), len(slots) * together
    options = (seen[choosing, None] - slots - sizes) // stride + 1
    choice = (random.random(options.shape) * options).astype(np.int64)
    if overlap:
        fresh = random.random(options.shape) >= overlap
        fresh[np.diff(choosing // tokens, prepend=-1) != 0] = True
        latest = np.maximum.accumulate(fresh * np.arange(len(choosing))[:, None])
        choice = np.take_along_axis(choice, latest, axis=0) % options
    runs = (choosing[:, None] * top_k + slots, low[choosing, None] + slots + choice * stride, sizes + 0 * options)
    at = np.searchsorted(choosing, whole) * len(slots)
    everything = (whole * top_k, low[whole], seen[whole])
    return Picks(tokens, top_k, *(np.insert(own.ravel(), at, rest) for own, rest in zip(runs, everything, strict=True)))


def given(indices: Array, low: Array, high: Array) -> Picks:
    """From [sequences, tokens, top_k]. Slots that name no visible key are skipped, and the rest move up."""
    for place in np.argwhere(indices < -1)[:1].tolist():
        raise InputError(f"indices{place} is {indices[tuple(place)]}, but should be a key from 0 up, or -1 for none.")
    valid = (indices >= low[..., None]) & (indices < high[..., None])
    _, tokens, top_k = indices.shape
    starts = np.flatnonzero(np.arange(top_k) < valid.sum(axis=-1, keepdims=True))
    return Picks(tokens, top_k, starts, indices[valid].astype(np.int64), np.ones_like(starts))


def as_indices(picks: Picks, sequences: int) -> Array:
    indices = np.full(sequences * picks.length, -1, np.int32)
    within = np.arange(picks.counts.sum()) - np.repeat(np.cumsum(picks.counts) - picks.counts, picks.counts)
    indices[np.repeat(picks.starts, picks.counts) + within] = np.repeat(picks.rows, picks.counts) + within
    return indices.reshape(sequences, picks.lists, picks.size)


def distinct_keys(picks: Picks, shared: int) -> int:
    """How many keys any query picks. The first `shared` of each sequence are the same ones."""
    low, high = picks.rows, picks.rows + picks.counts
    apart = (picks.starts // picks.length + 1) * max(shared, int(high.max(initial=0)))
    own = _covered(np.maximum(low, shared) + apart, np.maximum(high, shared) + apart)
    return own + (_covered(np.minimum(low, shared), np.minimum(high, shared)) if shared else 0)


def _covered(low: Array, high: Array) -> int:
    """The size of the union of some ranges. It does not depend on which end belongs to which start."""
    low, high = np.sort(low), np.sort(high)
    return int((high - np.maximum(low, np.append(0, high[:-1]))).sum()) if len(low) else 0
