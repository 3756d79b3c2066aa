"""The denotational normal form of decode attention: what is computed, with no layout, tiles or storage."""

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import InputError
from kernels_ref._kernels.moa.operators import psi, rho
from kernels_ref.ir.formats import Array


def decode_dnf(q: ArrayLike, k: ArrayLike, v: ArrayLike, *, scale: float | None = None) -> Array:
    """softmax(q k^T * scale) v for one query token, in fp32 or the inputs' wider type.

    One head is q [d_k], k [n, d_k] and v [n, d_v]. With a leading axis of heads on all three, query
    head h selects KV head h // (h_q / h_kv), which is GQA and MQA with no copy of K or V.
    """
    q, k, v = operands(q, k, v)
    if q.ndim == 2:
        group = len(q) // len(k)
        heads = [(psi([h], q), psi([h // group], k), psi([h // group], v)) for h in range(len(q))]
        return np.stack([decode_dnf(*head, scale=scale) for head in heads])

    (n, d_k), (_, d_v) = rho(k), rho(v)
    number = np.result_type(q.dtype, k.dtype, v.dtype).type
    # <j, l> psi transpose(K) reduces to <l, j> psi K, so a score needs only its own row of K.
    s = np.array([np.sum(q * psi([key], k)) for key in range(n)], number) * number(scale or d_k**-0.5)
    e = np.exp(s - s.max(initial=-np.inf))
    z = e.sum()
    return sum((psi([key], e) * (1 / z) * psi([key], v) for key in range(n)), np.zeros(d_v, number))


def operands(q: ArrayLike, k: ArrayLike, v: ArrayLike) -> tuple[Array, Array, Array]:
    """q, K and V of one decode step as arrays of fp32 or fp64, if their shapes agree."""
    q, k, v = (a.astype("f8" if a.dtype == np.float64 else "f4", copy=False) for a in map(np.asarray, (q, k, v)))
    agree = q.ndim in (1, 2) and k.ndim == v.ndim == q.ndim + 1 and k.shape[:-1] == v.shape[:-1]
    if not agree or not q.size or q.shape[-1] != k.shape[-1] or (q.ndim == 2 and (not len(k) or len(q) % len(k))):
        raise InputError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}. Make them [d_k], [n, d_k] and [n, d_v], or "
            "[h_q, d_k], [h_kv, n, d_k] and [h_kv, n, d_v] with h_q a multiple of h_kv."
        )
    return q, k, v
