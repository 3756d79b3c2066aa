"""Measurements of the compiled MoA kernel, for `perfsim`'s claims. Users are promised `kernels_ref.moa`."""

from kernels_ref._kernels.moa.evidence import exactness, lane_strides, sequential_reference

__all__ = ["exactness", "lane_strides", "sequential_reference"]
