"""What `perfsim` may know of kernels, beside `ir` and `problems`. Users are promised `kernels_ref` itself."""

from kernels_ref._api.execute import execute
from kernels_ref._calls.arrays import Inputs, write_arrays
from kernels_ref._calls.compute import compute, with_inputs
from kernels_ref._calls.prepare import Call, prepare
from kernels_ref._calls.registry import (
    KernelLike,
    declared_generation,
    declared_mark,
    is_built_in,
    kernel_names,
    load_kernel,
    portable,
    source_text,
)
from kernels_ref._kernel import Choices, Config, ConfigLike, Kernel
from kernels_ref._marks import SHARED_MARKS

__all__ = [
    "SHARED_MARKS", "Call", "Choices", "Config", "ConfigLike", "Inputs", "Kernel", "KernelLike", "compute",
    "declared_generation", "declared_mark", "execute", "is_built_in", "kernel_names", "load_kernel", "portable",
    "prepare", "source_text", "with_inputs", "write_arrays",
]  # fmt: skip
