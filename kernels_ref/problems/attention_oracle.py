"""Textbook attention in float64. It shares no code with the kernels, their views or their masks."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernels_ref.ir.errors import blamed
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems.problem import Arrays, Check, compare
from kernels_ref.problems.workload import Workload

_SCORES_AT_ONCE = 2**22

# From scaled scores, query heads and distances to the scores that a variant of attention wants.
Score = Callable[[Array, Array, Array], Array]
# `attend`, or the like of it from a problem that has a tolerance of its own.
Attend = Callable[..., tuple[Array, Array]]


def check(workload: Workload, arrays: Arrays, output: Array, score: Score, inner: Attend) -> Check:
    """Compare an output, in the workload's layout, with the oracle."""
    expected, tolerance = reference(workload, arrays, score, inner)
    return compare(output.swapaxes(1, 2) if workload.layout == "bshd" else output, expected, tolerance)


def reference(w: Workload, arrays: Arrays, score: Score, inner: Attend) -> tuple[Array, Array]:
    """The exact output as [batch, heads, tokens, width], and how far each element may be from it."""
    if w.layout == "bshd":
        arrays = {name: array.swapaxes(1, 2) if array.ndim == 4 else array for name, array in arrays.items()}
    expected = np.zeros((w.batch, w.heads_q, max(w.queries), w.head_dim_v))
    tolerance = np.zeros_like(expected)
    for b, (queries, keys) in enumerate(zip(w.queries, w.keys_each, strict=True)):
        for kv_head in range(w.heads_kv if keys and queries else 0):
            k = _cache(w, arrays, "k", b, kv_head)
            v = k[:, : w.head_dim_v] if w.latent else _cache(w, arrays, "v", b, kv_head)
            chunk = max(1, _SCORES_AT_ONCE // (keys * w.group))
            heads = slice(kv_head * w.group, (kv_head + 1) * w.group)
            for first in range(0, queries, chunk):
                tokens = np.arange(first, min(queries, first + chunk))
                newest = keys - queries + tokens[:, None] if w.causal else np.full((len(tokens), 1), keys - 1)
                age = newest - np.arange(keys)
                seen = (age >= 0) & (age < (w.window or keys))
                position = keys - queries + tokens[:, None]
                if w.attention_chunk:
                    seen &= position // w.attention_chunk == np.arange(keys) // w.attention_chunk
                times = _times_listed(arrays["indices"][b, tokens], keys) if w.top_k else 1
                q = arrays["q"][b, heads, first : tokens[-1] + 1].astype(np.float64)
                at = (b, heads, slice(first, tokens[-1] + 1))
                behind, terms = position - np.arange(keys), (k, v, seen & (times > 0))
                adjust = partial(_adjusted, score, np.arange(w.heads_q)[heads, None, None], behind, times)
                if w.sinks:
                    terms = _one_more_key(*terms)
                    adjust = partial(_with_sink, adjust, arrays["sinks"][heads, None, None])
                expected[at], tolerance[at] = inner(q, *terms, w.scale or 1.0, w.softcap, w.dtype, adjust)
    return expected, tolerance


def attend(
    q: Array,
    k: Array,
    v: Array,
    seen: Array,
    scale: float,
    softcap: float | None,
    format: str,
    adjust: Callable[[Array], Array] = np.asarray,
    written: str | None = None,
) -> tuple[Array, Array]:
    """softmax(q k^T) v over the keys that each row has `seen`, and the tolerance of each element.

    A kernel rounds each weight and each partial result to the operand format, which adds noise like a
    random walk and a bias where it truncates. It also computes scores in fp32, whose error the
    exponential magnifies. Last, it rounds the output to the format that it is `written` in, by default the same.
    """
    with np.errstate(all="ignore"):
        scores = q @ k.T * scale
        size = np.abs(q) @ np.abs(k).T * scale
        if softcap:
            scores = softcap * np.tanh(scores / softcap)
        scores = np.where(seen, adjust(scores), -np.inf)
        top = scores.max(axis=-1, keepdims=True)
        weights = np.exp(scores - np.where(top == -np.inf, 0, top))
        total = weights.sum(axis=-1, keepdims=True)
        weights /= np.where(total == 0, 1, total)
        out, mass, noise = weights @ v, weights @ np.abs(v), np.sqrt(weights**2 @ v**2)

        stored = FORMATS[written or format]
        operand = FORMATS["bf16" if FORMATS[format].scaled else format]
        arithmetic = FORMATS["fp64" if format == "fp64" else "fp32"]
        rounding = operand.roundoff * (4 * noise + 3 * np.abs(out) + mass / 32)
        largest = np.where(seen, size, 0).max(axis=-1, keepdims=True)
        summing = arithmetic.roundoff * mass * (8 + 4 * largest + np.sqrt(len(k)) / 4)
        return out, stored.step(np.abs(out) + rounding) + rounding + summing


def _adjusted(score: Score, heads: Array, distances: Array, times: Array | int, scores: Array) -> Array:
    """A key that is listed several `times` weighs as much as that many."""
    try:
        return np.asarray(np.broadcast_to(score(scores, heads, distances), scores.shape) + np.log(times))
    except Exception as error:
        raise blamed(error) from error


def _one_more_key(k: Array, v: Array, seen: Array) -> tuple[Array, Array, Array]:
    """A sink is a key that every query sees, with a score that is given and a value of zero."""
    return np.pad(k, [(0, 1), (0, 0)]), np.pad(v, [(0, 1), (0, 0)]), np.pad(seen, [(0, 0), (0, 1)], constant_values=1)


def _with_sink(adjust: Callable[[Array], Array], sinks: Array, scores: Array) -> Array:
    return np.concatenate([adjust(scores[..., :-1]), np.broadcast_to(sinks, (*scores.shape[:-1], 1))], axis=-1)


def _times_listed(lists: Array, keys: int) -> Array:
    return np.array([np.bincount(own[(own >= 0) & (own < keys)].astype(int), minlength=keys) for own in lists])


def _cache(w: Workload, arrays: Arrays, name: str, b: int, head: int) -> Array:
    """One head's whole K or V, oldest key first."""
    own = w.keys_each[b] - w.shared_prefix
    if w.page_size:
        pages = arrays["block_table"][b, : -(-own // w.page_size)]
        rows = arrays[name][pages, head].reshape(-1, arrays[name].shape[3])[:own]
    else:
        rows = arrays[name][b, head, :own]
    if w.kv_append:
        rows = np.concatenate([rows[: own - w.queries[b]], arrays[f"{name}_new"][b, head, : w.queries[b]]])
    if w.shared_prefix:
        rows = np.concatenate([arrays[f"{name}_prefix"][0, head, : w.shared_prefix], rows])
    return np.asarray(rows, np.float64)
