"""The gradients of flash-attention-triton: an autotuned kernel with a pre-hook, which sums dQ with atomics."""

import torch
from flash_attention_triton import flash_attention_v2
from reference import attention, check, randn

inputs = [randn(1, 2, 150, 32).requires_grad_() for _ in range(3)]
slope = randn(1, 2, 150, 32)
got = torch.autograd.grad(flash_attention_v2(*inputs), inputs, slope)
expected = attention(*(x[0].transpose(0, 1) for x in inputs)).transpose(0, 1)
for pair in zip(got, torch.autograd.grad(expected, inputs, slope[0].float()), strict=True):
    check(*pair, tolerance=0.02)
