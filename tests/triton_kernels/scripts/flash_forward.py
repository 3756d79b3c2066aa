"""The causal prefill of flash-attention-triton, which has no grouped heads."""

from flash_attention_triton import flash_attention_v2
from reference import check_attention, randn

q, k, v = (randn(1, 2, 300, 32) for _ in range(3))
out = flash_attention_v2(q, k, v)
check_attention(*(x.transpose(1, 2) for x in (out, q, k, v)))
