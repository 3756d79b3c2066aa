"""Portable FlashAttention."""
