"""Attention as separate launches."""
