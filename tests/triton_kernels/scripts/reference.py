"""What the scripts share: inputs on the GPU, and PyTorch's attention to hold their outputs against.

Given `--unchecked`, a script only launches its kernels.
"""

import itertools
import random
import sys

import torch

torch.manual_seed(0)


def randn(*shape, dtype=torch.float16):
    return torch.randn(shape, dtype=dtype, device="cuda")


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device="cuda")


def starts(lengths):
    return ints([0, *itertools.accumulate(lengths)])


def shuffled(count):
    return random.Random(count).sample(range(count), count)


def paged_cache(lengths, page, heads, dim):
    """K and V as [pages, page, heads, dim], and a block table that deals their pages out at random."""
    most = max(lengths) // page + 1
    table = ints(shuffled(len(lengths) * most)).view(-1, most)
    return randn(table.numel(), page, heads, dim), randn(table.numel(), page, heads, dim), table


def unpaged(cache, table, lengths):
    return [cache[pages.long()].flatten(0, 1)[:length] for pages, length in zip(table, lengths, strict=True)]


def attention(q, k, v, causal=True, window=None):
    """Of one sequence, as [tokens, heads, dim]. The queries are its last tokens."""
    age = torch.arange(len(k) - len(q), len(k), device="cuda")[:, None] - torch.arange(len(k), device="cuda")
    seen = (age >= 0) & (age < (window or len(k))) if causal else None
    q, k, v = (x.float().transpose(0, 1) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True).transpose(0, 1)


def check(got, want, tolerance=5e-3):
    if "--unchecked" not in sys.argv:
        torch.testing.assert_close(got.float(), want.float(), atol=tolerance, rtol=tolerance)


def check_attention(outs, queries, keys, values, tolerance=5e-3, **mask):
    """Each argument has one [tokens, heads, dim] tensor for each sequence."""
    for out, q, k, v in zip(outs, queries, keys, values, strict=True):
        check(out, attention(q, k, v, **mask), tolerance)
