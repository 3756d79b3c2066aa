"""An autotuned matrix product in Triton."""

import sys

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in [
        (128, 256, 64, 8, 3),
        (128, 128, 64, 4, 2),
        (128, 256, 64, 4, 2),  # too few warps for so large a tile: it spills
        (32, 32, 32, 4, 2),
        (128, 128, 128, 8, 5),  # more buffers than shared memory holds
    ]
]


@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.jit
def matmul(A, B, C, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    # Programs go down eight tiles before they go across, so that those that run together share operands.
    band, place = tl.program_id(0) // (8 * tl.cdiv(n, TILE_N)), tl.program_id(0) % (8 * tl.cdiv(n, TILE_N))
    height = min(8, tl.cdiv(m, TILE_M) - 8 * band)
    rows = ((8 * band + place % height) * TILE_M + tl.arange(0, TILE_M))[:, None]
    columns = (place // height * TILE_N + tl.arange(0, TILE_N))[None, :]
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for first in range(0, k, TILE_K):
        depths = first + tl.arange(0, TILE_K)
        a = tl.load(A + rows * k + depths[None, :], mask=(rows < m) & (depths[None, :] < k), other=0.0)
        b = tl.load(B + depths[:, None] * n + columns, mask=(depths[:, None] < k) & (columns < n), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(C + rows * n + columns, total, mask=(rows < m) & (columns < n))


def multiply(a, b, config=None):
    """With a `triton.Config`, the autotuner is left out."""
    (m, k), n = a.shape, b.shape[1]
    c = a.new_empty(m, n)
    kernel, given = (matmul.fn, config.all_kwargs()) if config else (matmul, {})
    kernel[lambda own: (triton.cdiv(m, own["TILE_M"]) * triton.cdiv(n, own["TILE_N"]),)](a, b, c, m, n, k, **given)
    return c


def inputs(m, n, k):
    return [torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((m, k), (k, n))]


if __name__ == "__main__":
    large = "--large" in sys.argv
    a, b = inputs(8192, 8192, 8192) if large else inputs(304, 208, 160)
    c = multiply(a, b)
    if not large:
        torch.testing.assert_close(c.float(), a.float() @ b.float(), atol=2e-2, rtol=2e-3)
