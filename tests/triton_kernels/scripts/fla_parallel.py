"""The parallel attention of fla, on packed sequences. It chooses its tiles by the device's shared memory."""

import torch
from fla.ops.attn.parallel import parallel_attn
from reference import check_attention, randn, starts

lengths = [150, 21]
q, k, v = (randn(1, sum(lengths), heads, 32, dtype=torch.bfloat16) for heads in (4, 2, 2))
out = parallel_attn(q, k, v, cu_seqlens=starts(lengths).long())
check_attention(*(x[0].split(lengths) for x in (out, q, k, v)), tolerance=0.02)
