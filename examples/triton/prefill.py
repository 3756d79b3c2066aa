"""Causal attention in Triton. It runs on a GPU as it is, and anywhere under `perfsim triton`."""

import argparse

import torch
import triton
import triton.language as tl


@triton.jit
def prefill(Q, K, V, Out, tokens, scale, WIDTH: tl.constexpr, TILE: tl.constexpr, HEAD_AXIS: tl.constexpr):
    head, tile = tl.program_id(HEAD_AXIS), tl.program_id(1 - HEAD_AXIS)
    start = head.to(tl.int64) * tokens * WIDTH
    rows = tile * TILE + tl.arange(0, TILE)
    block = start + tl.arange(0, TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    q = tl.load(Q + block + tile * TILE * WIDTH, mask=rows[:, None] < tokens, other=0.0)

    peak, mass = tl.full([TILE], -float("inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, (tile + 1) * TILE, TILE):
        keys = first + tl.arange(0, TILE)
        k = tl.load(K + block + first * WIDTH, mask=keys[:, None] < tokens, other=0.0)
        v = tl.load(V + block + first * WIDTH, mask=keys[:, None] < tokens, other=0.0)
        scores = tl.where(keys[None, :] <= rows[:, None], tl.dot(q, k.T) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    tl.store(Out + block + tile * TILE * WIDTH, mixed / mass[:, None], mask=rows[:, None] < tokens)


def attention(q, k, v, head_axis=0, tile=64):
    """Of contiguous [batch, heads, tokens, width] tensors. `head_axis` is the grid's axis that counts the heads."""
    batch, heads, tokens, width = q.shape
    grid = [triton.cdiv(tokens, tile)]
    grid.insert(head_axis, batch * heads)
    out = torch.empty_like(q)
    prefill[tuple(grid)](q, k, v, out, tokens, width**-0.5, width, tile, head_axis, num_warps=4, num_stages=2)
    return out


def inputs(batch, heads, tokens):
    return [torch.randn(batch, heads, tokens, 128, dtype=torch.float16, device="cuda") for _ in "qkv"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--large", action="store_true", help="4 x 32 heads x 8,192 tokens, with no check")
    parser.add_argument("--head-axis", type=int, choices=(0, 1), default=0)
    args = parser.parse_args()
    q, k, v = inputs(4, 32, 8192) if args.large else inputs(1, 2, 200)
    out = attention(q, k, v, args.head_axis)
    if not args.large:
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(out, expected, atol=2e-3, rtol=2e-3)
        print("The output matches PyTorch's.")
