"""What `perfsim` may know of kernels, beside `ir` and `problems`. Users are promised `kernels_ref` itself."""

from kernels_ref._api.execute import execute
from kernels_ref._calls.array_files import write_arrays
from kernels_ref._calls.arrays import Inputs, write_inputs
from kernels_ref._calls.compute import compute, judge, with_inputs
from kernels_ref._calls.prepare import Call, prepare
from kernels_ref._calls.registry import (
    KernelLike,
    declared_generation,
    declared_mark,
    fingerprint,
    imports_of,
    is_built_in,
    kernel_names,
    load_kernel,
    portable,
)
from kernels_ref._calls.vetting import guarding
from kernels_ref._frontends.tiles.work import Plan
from kernels_ref._kernel import Choices, Config, ConfigLike, Kernel
from kernels_ref._marks import SHARED_MARKS
from kernels_ref._vendor import Choice, Unragged, Untaken, assignment, rebuild_keys

__all__ = [
    "SHARED_MARKS", "Call", "Choice", "Choices", "Config", "ConfigLike", "Inputs", "Kernel", "KernelLike", "Plan",
    "Unragged", "Untaken", "assignment", "compute", "declared_generation", "declared_mark", "execute", "fingerprint",
    "guarding", "imports_of", "is_built_in", "judge", "kernel_names", "load_kernel", "portable", "prepare",
    "rebuild_keys", "with_inputs", "write_arrays", "write_inputs",
]  # fmt: skip
