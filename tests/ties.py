"""Inputs whose outputs fall exactly between two bf16 numbers, whatever order a BLAS adds in."""

import ml_dtypes
import numpy as np

from kernels_ref import attention

ULP = 2.0**-7
# Where each mode takes 1 + ULP / 2 and 1 + 3 ULP / 2, in ULPs above 1.
BROKEN = {"rtne": [0, 2], "rtna": [1, 2], "rtz": [0, 1]}


def broken_ties(kernel, rounding):
    """Zero scores weigh two values equally, and every sum on the way is exact."""
    q, k, v = (np.zeros((1, 1, rows, 128), ml_dtypes.bfloat16) for rows in (1, 2, 2))
    v[0, 0, :, :2] = 1 + ULP * np.array([[0, 1], [1, 2]])
    output = attention(q, k, v, kernel=kernel, config={"rounding": rounding})
    return ((output[0, 0, 0, :2].astype("f8") - 1) / ULP).tolist()
