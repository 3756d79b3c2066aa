"""Giving an output the form of the queries that it came from."""

import numpy as np
from numpy.typing import ArrayLike

from kernels_ref._calls.tensors import as_array
from kernels_ref.ir.formats import Array


def like_queries(output: Array, q: ArrayLike, *, widened: bool = False) -> Array:
    """The output in q's type. Where q has spare rows beyond the longest length, so does the output.

    An output that the kernel `widened` is never narrowed again.
    """
    given = as_array("q", q)
    if not (given.dtype.kind in "iu" or (widened and given.itemsize < output.itemsize)):
        output = output.astype(given.dtype)
    spare = [(0, theirs - ours) for theirs, ours in zip(given.shape[:3], output.shape, strict=False)]
    return np.pad(output, [*spare, (0, 0)])
