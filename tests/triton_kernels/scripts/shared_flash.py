"""`flash_triton.py`, from the folder given: a causal prefill, then a decode with packed heads and splits."""

import sys

from reference import check_attention, randn

sys.path.append(sys.argv[1])
from flash_triton import attention

k, v = randn(2, 2, 107, 32), randn(2, 2, 107, 32)
for queries, plan in ((45, {"causal": True, "grid_order": "ths"}), (1, {"splits": 3, "pack_gqa": True})):
    q = randn(2, 4, queries, 32)
    out = attention(q, k, v, tile_q=16, tile_kv=32, warps=4, **plan)
    check_attention(*(x.transpose(1, 2) for x in (out, q, k, v)))
