"""Tenstorrent's decode and prefill."""
