"""What `perfsim` may know of the Triton front end. It is not in `interface`, which every run loads."""

from kernels_ref._frontends.triton.call import TritonCall
from kernels_ref._frontends.triton.listener import Trial, catch_launches, triton_version

__all__ = ["Trial", "TritonCall", "catch_launches", "triton_version"]
