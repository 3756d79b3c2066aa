"""The paper's threshold: the batch from which it is quicker to read the prefix expanded than to compute on latents.

It picks the form where only the output is wanted. A simulation plays the forms instead.
"""

from hwspecs.interface import Chip
from kernels_ref.problems.mla import Mla


def expanded_bytes(problem: Mla, tokens: int) -> int:
    """What the K and V of all heads take for some tokens."""
    return sum(t.bytes(tokens * t.shape[1], t.shape[3]) for t in problem.expanded.cache)


def roofline_tokens(problem: Mla, chip: Chip) -> float:
    """The threshold in query tokens: both forms run at the data sheet's peaks, and nothing else costs."""
    w = problem.workload
    reading = expanded_bytes(problem, 1) / chip.dram.bandwidth
    return reading * chip.peak_flops(w.dtype) / (2 * w.heads_q * (2 * problem.rank + problem.rope))
