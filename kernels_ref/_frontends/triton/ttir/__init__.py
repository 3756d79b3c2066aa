"""TTIR, the first form that Triton's compiler gives a kernel, as a tree of typed operations."""
