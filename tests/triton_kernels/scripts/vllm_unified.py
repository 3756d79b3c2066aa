"""Conch's copy of vLLM's unified attention, with a sliding window and without."""

import torch
from conch.third_party.vllm.unified_attention import unified_attention
from reference import check_attention, ints, paged_cache, randn, starts, unpaged

new, lengths = [21, 1, 9], [21, 70, 50]
q = randn(sum(new), 8, 32)
k, v, table = paged_cache(lengths, page=16, heads=2, dim=32)
batch = starts(new), max(new), ints(lengths), max(lengths)
keys, values = unpaged(k, table, lengths), unpaged(v, table, lengths)
for window, reach in ((None, (-1, -1)), (24, (23, 0))):
    out = torch.empty_like(q)
    unified_attention(q, k, v, out, *batch, 32**-0.5, True, reach, table, 0, None, None, None)
    check_attention(out.split(new), q.split(new), keys, values, window=window)
