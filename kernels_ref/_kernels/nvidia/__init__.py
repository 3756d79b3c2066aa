"""FlashAttention-2 and -3, FlashInfer and FlashMLA."""
