"""Attention whose scores pass through memory, and so are rounded to a storage format before the softmax."""

from collections.abc import Callable

import numpy as np

from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems import attention_oracle
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Arrays, Check


class StoredScores(Attention):
    """The same exact answer. Its tolerance also has the rounding of the scores, which a fused kernel never does."""

    def check(self, arrays: Arrays, output: Array) -> Check:
        return attention_oracle.check(self.workload, arrays, output, self.score, _attend)


def score_format(dtype: str) -> str:
    """Scores have the type of Q, unless that is narrower than 16 bits."""
    return dtype if FORMATS[dtype].bits >= 16 else "bf16"


def _attend(
    q: Array,
    k: Array,
    v: Array,
    seen: Array,
    scale: float,
    softcap: float | None,
    format: str,
    adjust: Callable[[Array], Array],
) -> tuple[Array, Array]:
    """Rounded scores leave each weight within an interval. The errors add up like a random walk."""
    expected, tolerance = attention_oracle.attend(q, k, v, seen, scale, softcap, format, adjust)
    stored = FORMATS[score_format(format)]
    with np.errstate(all="ignore"):
        scores = q @ k.T * scale
        scores = softcap * np.tanh(scores / softcap) if softcap else scores
        error = stored.roundoff * np.abs(scores)
        low, high = (np.where(seen, scores + sign * error, -np.inf) for sign in (-1, 1))
        most = np.exp(np.minimum(0, high - np.logaddexp.reduce(low, axis=-1, keepdims=True)))
        least = np.exp(low - np.logaddexp.reduce(high, axis=-1, keepdims=True))
        slack = np.where(seen, np.nan_to_num(most - least) + stored.smallest, 0)  # a tiny weight may be subnormal
        return expected, tolerance + np.sqrt(slack**2 @ v**2)
