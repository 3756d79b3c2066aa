"""SageAttention, which quantises Q and K to int8 in launches of their own."""

from reference import check_attention, randn
from sageattention import sageattn

q, k, v = randn(2, 150, 4, 64), randn(2, 150, 2, 64), randn(2, 150, 2, 64)
out = sageattn(q, k.clone(), v, tensor_layout="NHD", is_causal=True)
check_attention(out, q, k, v, tolerance=0.07)
