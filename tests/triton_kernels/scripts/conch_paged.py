"""Conch's paged decode, which splits each sequence and merges the parts."""

from conch.ops.attention.paged_attention import paged_attention
from reference import check_attention, ints, paged_cache, randn, unpaged

lengths = [150, 7, 64]
q = randn(3, 4, 32)
k, v, table = paged_cache(lengths, page=16, heads=2, dim=32)
out = paged_attention(q, k, v, table, ints(lengths))
check_attention(out[:, None], q[:, None], unpaged(k, table, lengths), unpaged(v, table, lengths))
