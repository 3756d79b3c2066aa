"""Conch's paged attention on two prefills and a decode in one batch."""

from conch.ops.attention.varlen_attention import varlen_attention
from reference import check_attention, ints, paged_cache, randn, starts, unpaged

new, lengths = [37, 1, 9], [37, 70, 9]
q = randn(sum(new), 4, 32)
k, v, table = paged_cache(lengths, page=16, heads=2, dim=32)
out = varlen_attention(q, k, v, starts(new), max(new), ints(lengths), max(lengths), table, causal=True)
check_attention(out.split(new), q.split(new), unpaged(k, table, lengths), unpaged(v, table, lengths))
