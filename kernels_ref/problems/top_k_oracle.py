"""Top-k by sorting. Ties may fall either way, so a selection is judged by the scores that it names."""

import numpy as np

from kernels_ref.ir.formats import Array
from kernels_ref.problems.problem import Check
from kernels_ref.problems.workload import Workload


def check(w: Workload, scores: Array, output: Array) -> Check:
    errors = [0.0]
    for b, (queries, keys) in enumerate(zip(w.queries, w.keys_each, strict=True)):
        for token in range(queries if keys else 0):
            visible = scores[b, token, : max(0, keys - queries + token + 1) if w.causal else keys].astype(np.float64)
            errors.append(_error(visible, output[b, token]))
    wrong = sum(error > 0 for error in errors)
    return Check(not wrong, max(errors), {"wrong_rows": wrong})


def _error(visible: Array, chosen: Array) -> float:
    """The largest gap between a chosen score and the true one of its rank; infinity if the list is malformed."""
    best, named = np.sort(visible)[::-1][: len(chosen)], chosen[chosen != -1]
    if len(set(named.tolist()) & set(range(len(visible)))) != len(best) or len(named) != len(best):
        return np.inf
    found = np.sort(visible[named])[::-1]
    return float(np.abs(best[best != found] - found[best != found]).max(initial=0))
