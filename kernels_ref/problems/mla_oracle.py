"""MLA by its definition, in float64: expand every key and value, and attend. It shares no code with the kernel."""

import numpy as np

from hwspecs.support.errors import Refusal
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems import attention_oracle
from kernels_ref.problems.problem import Arrays, Check, compare
from kernels_ref.problems.workload import Workload

MAX_EXPANSION_FLOPS = 4 * 10**12
_SCORES_AT_ONCE = 2**22


def check(workload: Workload, arrays: Arrays, output: Array) -> Check:
    """Compare an output, in the workload's layout, with the oracle."""
    expected, tolerance = reference(workload, arrays)
    return compare(output.swapaxes(1, 2) if workload.layout == "bshd" else output, expected, tolerance)


def reference(w: Workload, arrays: Arrays) -> tuple[Array, Array]:
    """The exact output as [batch, heads, tokens, width], and how far each element may be from it."""
    queries = arrays["q"].swapaxes(1, 2) if w.layout == "bshd" else arrays["q"]
    active = [b for b in range(w.batch) if w.queries[b] and w.keys_each[b]]
    tokens = w.shared_prefix + sum(w.keys_each[b] - w.shared_prefix for b in active)
    if (flops := 2 * tokens * (arrays["w_uk"].size + arrays["w_uv"].size)) > MAX_EXPANSION_FLOPS:
        raise Refusal(
            f"The oracle would take {flops:,} FLOPs to expand {tokens:,} tokens; the limit is "
            f"{MAX_EXPANSION_FLOPS:,}. Check a smaller batch, head count or length."
        )
    prefix = arrays["kv_prefix"] if w.shared_prefix else np.zeros((0, arrays["kv"].shape[2]))
    expected = np.zeros((w.batch, w.heads_q, max(w.queries), w.head_dim_v))
    tolerance = np.zeros_like(expected)
    for head in range(w.heads_q):
        w_uk, w_uv = (arrays[name][head].astype(np.float64) for name in ("w_uk", "w_uv"))
        shared = _expand(prefix, w_uk, w_uv)
        for b in active:
            own = _expand(_own(w, arrays, b), w_uk, w_uv)
            cache, k, v = (np.concatenate(pair) for pair in zip(shared, own, strict=True))
            count, keys = w.queries[b], w.keys_each[b]
            chunk = max(1, _SCORES_AT_ONCE // keys)
            for first in range(0, count, chunk):
                rows = np.arange(first, min(count, first + chunk))
                seen = np.arange(keys) <= (keys - count + rows if w.causal else np.full(len(rows), keys))[:, None]
                q = queries[b, head, rows].astype(np.float64)
                out, allowed = attention_oracle.attend(q, k, v, seen, w.scale or 1.0, w.softcap, w.dtype)
                expected[b, head, rows] = out
                tolerance[b, head, rows] = allowed + _intermediates(w, q, k, v, seen, cache, w_uk, w_uv)
    return expected, tolerance


def _own(w: Workload, arrays: Arrays, b: int) -> Array:
    """A sequence's cache rows after the prefix, oldest first."""
    own = w.keys_each[b] - w.shared_prefix
    if w.page_size:
        rows = arrays["kv"][arrays["block_table"][b, : -(-own // w.page_size)]].reshape(-1, arrays["kv"].shape[2])
    else:
        rows = arrays["kv"][b]
    if w.kv_append:
        return np.concatenate([rows[: own - w.queries[b]], arrays["kv_new"][b, : w.queries[b]]])
    return rows[:own]


def _expand(cache: Array, w_uk: Array, w_uv: Array) -> tuple[Array, Array, Array]:
    """Cache rows in float64, and one head's keys and values for them."""
    cache = cache.astype(np.float64)
    latent, rotated = np.split(cache, [w_uk.shape[1]], axis=1)
    return cache, np.hstack([latent @ w_uk.T, rotated]), latent @ w_uv.T


def _intermediates(
    w: Workload, q: Array, k: Array, v: Array, seen: Array, cache: Array, w_uk: Array, w_uv: Array
) -> Array:
    """What a kernel may lose, beyond plain attention's errors, by storing what lies between its stages.

    It rounds either expanded keys and values, or projected queries and latent outputs; and the outputs of
    the prefix and of the rest before it merges them. Independent errors add like a random walk.
    """
    rank, scale = w_uk.shape[1], w.scale or 1.0

    def lost(values: Array, format: str) -> Array:
        """The most that storing loses, and the noise of the sum that made the values."""
        summing = FORMATS["fp64" if format == "fp64" else "fp32"].roundoff * np.sqrt(rank)
        return np.asarray(FORMATS[format].step(values) / 2 + summing * np.abs(values))

    with np.errstate(all="ignore"):
        scores = q @ k.T * scale
        scores = np.where(seen, w.softcap * np.tanh(scores / w.softcap) if w.softcap else scores, -np.inf)
        p = np.nan_to_num(np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)))

        projected = np.hstack([q[:, : len(w_uk)] @ w_uk, q[:, len(w_uk) :]])
        shift = p * scale * np.sqrt(lost(projected, w.dtype) ** 2 @ (cache**2).T + q**2 @ (lost(k, w.kv_dtype) ** 2).T)
        scored = np.sqrt(shift**2 @ v**2) + np.abs(p @ v) * np.sqrt((shift**2).sum(axis=1, keepdims=True))
        scored += shift @ np.abs(v) / np.sqrt(rank)  # a query's error is the same for every key
        error = 3 * (scored + np.sqrt(p**2 @ lost(v, w.kv_dtype) ** 2))
        for part in (slice(w.shared_prefix), slice(w.shared_prefix, None)):
            latent = p[:, part] @ cache[part, :rank]
            error += 3 * np.sqrt(lost(latent, w.dtype) ** 2 @ (w_uv**2).T) + lost(p[:, part] @ v[part], w.dtype)
        return np.asarray(error)
