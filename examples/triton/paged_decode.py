"""Decode from a paged KV cache in Triton. A program takes one KV head of one sequence, with its query heads."""

import sys

import torch
import triton
import triton.language as tl

PAGE, WIDTH = 16, 128


@triton.jit
def paged_decode(
    Q, K, V, Out, Table, Lengths, most_pages, scale, GROUP: tl.constexpr, PAGE: tl.constexpr, WIDTH: tl.constexpr
):
    head, sequence, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    members, across = tl.arange(0, 16)[:, None], tl.arange(0, WIDTH)[None, :]  # a dot needs 16 rows
    own = ((sequence * heads + head) * GROUP + members) * WIDTH + across
    q, length = tl.load(Q + own, mask=members < GROUP, other=0.0), tl.load(Lengths + sequence)

    peak, mass = tl.full([16], -float("inf"), tl.float32), tl.zeros([16], tl.float32)
    mixed = tl.zeros([16, WIDTH], tl.float32)
    for first in range(0, length, 64):
        keys = first + tl.arange(0, 64)
        pages = tl.load(Table + sequence * most_pages + keys // PAGE, mask=keys < length, other=0)
        at = ((pages.to(tl.int64) * PAGE + keys % PAGE) * heads + head)[:, None] * WIDTH + across
        k = tl.load(K + at, mask=keys[:, None] < length, other=0.0)
        v = tl.load(V + at, mask=keys[:, None] < length, other=0.0)
        scores = tl.where(keys[None, :] < length, tl.dot(q, k.T) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None])
        peak, mass = higher, mass * fade + tl.sum(weights, 1)
    tl.store(Out + own, mixed / mass[:, None], mask=members < GROUP)


def attention(q, k, v, table, lengths):
    """`q` is [sequences, heads, width], and `k` and `v` are [pages, PAGE, KV heads, width]."""
    out, heads = torch.empty_like(q), k.shape[2]
    sizes = table.shape[1], WIDTH**-0.5, q.shape[1] // heads, PAGE, WIDTH
    paged_decode[heads, len(q)](q, k, v, out, table, lengths, *sizes)
    return out


def inputs(lengths, heads_q=32, heads_kv=8):
    pages = len(lengths) * triton.cdiv(max(lengths), PAGE)
    table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(len(lengths), -1)
    q = torch.randn(len(lengths), heads_q, WIDTH, dtype=torch.float16, device="cuda")
    k, v = (torch.randn(pages, PAGE, heads_kv, WIDTH, dtype=torch.float16, device="cuda") for _ in "kv")
    return q, k, v, table, torch.tensor(lengths, dtype=torch.int32, device="cuda")


if __name__ == "__main__":
    torch.manual_seed(0)
    large = "--large" in sys.argv
    q, k, v, table, lengths = inputs([8192] * 64 if large else [150, 7, 64])
    out = attention(q, k, v, table, lengths)
    for n in range(0 if large else len(q)):
        keys, values = (x[table[n].long()].flatten(0, 1)[: lengths[n]].transpose(0, 1) for x in (k, v))
        expected = torch.nn.functional.scaled_dot_product_attention(q[n, :, None], keys, values, enable_gqa=True)
        torch.testing.assert_close(out[n], expected[:, 0], atol=2e-3, rtol=2e-3)
