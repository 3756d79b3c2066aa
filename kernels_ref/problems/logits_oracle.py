"""MQA logits from their definition, in float64. It shares no code with the kernel, its views or its masks."""

import numpy as np

from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems.problem import Arrays, Check, compare
from kernels_ref.problems.workload import Workload

COS_DIFF_LIMIT = 5e-6


def check(workload: Workload, arrays: Arrays, output: Array) -> Check:
    """The contest's check, and one of each element: `cos_diff` alone lets an error of 0.3% in every logit pass."""
    expected, tolerance = reference(workload, arrays)
    difference = cos_diff(output, expected)
    elements = compare(output, expected, tolerance, cos_diff=difference)
    return Check(elements.passed and difference < COS_DIFF_LIMIT, elements.max_abs_error, elements.metrics)


def cos_diff(x: Array, y: Array) -> float:
    """1 - 2 sum(x y) / sum(x^2 + y^2), with NaN and infinity as zeros, in a form that does not cancel."""
    x, y = (np.where(np.isfinite(values), values, 0).astype(np.float64) for values in (x, y))
    size = float(np.sum(x * x + y * y))
    return float(np.sum((x - y) ** 2)) / size if size else 0.0


def reference(w: Workload, arrays: Arrays) -> tuple[Array, Array]:
    """The exact logits as [batch * tokens, max_model_len], and how far fp32 sums may be from each."""
    tokens = max(w.queries)
    expected = np.full((w.batch * tokens, w.max_model_len or max(w.keys_each)), -np.inf)
    tolerance = np.zeros_like(expected)
    single = FORMATS["fp32"]
    roundoff = single.roundoff * (4 + np.sqrt(w.head_dim) + np.sqrt(w.heads_q))
    with np.errstate(all="ignore"):
        for b, (queries, length) in enumerate(zip(w.queries, w.keys_each, strict=True)):
            keys, present = _keys(w, arrays, b, length)
            norms = np.linalg.norm(keys, axis=1)
            for n in range(max(0, queries - length), queries):
                row, seen = b * tokens + n, length - queries + n + 1
                q, weights = arrays["q"][b, n].astype(np.float64), arrays["weights"][row].astype(np.float64)
                logits = (np.maximum(keys[:seen] @ q.T, 0) * weights).sum(axis=1)
                expected[row, :seen] = np.where(present[:seen], logits, -np.inf)
                # No partial sum exceeds this, by the Cauchy-Schwarz inequality.
                largest = np.abs(weights) @ np.linalg.norm(q, axis=1) * norms[:seen]
                tolerance[row, :seen] = roundoff * largest + single.smallest
    return expected, tolerance


def _keys(w: Workload, arrays: Arrays, b: int, length: int) -> tuple[Array, Array]:
    """One sequence's keys, oldest first, and whether each one's page exists."""
    position = np.arange(length)
    page, slot = np.full(length, b), position
    if w.page_size:
        page, slot = arrays["block_tables"][b, position // w.page_size], position % w.page_size
    at = np.where(page < 0, 0, page), slot
    keys = arrays["kv_cache"][at][:, 0].astype(np.float64)
    return keys * arrays["kv_scales"][at][:, None] if "kv_scales" in arrays else keys, page >= 0
