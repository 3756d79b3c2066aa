"""The tile language: what a kernel is written in, and what running it leaves behind."""
