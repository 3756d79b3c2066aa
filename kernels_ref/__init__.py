"""What a kernel does: workloads, number formats, the tile language, the kernels and their NumPy executor."""

from hwspecs.support.errors import InputError, Refusal
from kernels_ref._api.attention import attention
from kernels_ref._api.execute import Execution, execute
from kernels_ref._api.logits import mqa_logits
from kernels_ref._api.mla import mla
from kernels_ref._api.sdpa import sdpa
from kernels_ref._calls.registry import kernel_names, load_kernel
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Peer, Tensor, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernel import Config, Kernel
from kernels_ref._library.softmax import Softmax, Style, Sweep, deliver
from kernels_ref._library.tiling import Tiling
from kernels_ref._marks import Generation, Mark
from kernels_ref.ir.errors import Deadlock, KernelError
from kernels_ref.ir.formats import quantize
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.logits import contest_workload
from kernels_ref.problems.problem import Check, Problem
from kernels_ref.problems.workload import Workload

__all__ = [
    "Attention",
    "Blocks",
    "Check",
    "Config",
    "Core",
    "Deadlock",
    "Execution",
    "Generation",
    "InputError",
    "Items",
    "Kernel",
    "KernelError",
    "Launch",
    "Mark",
    "Mask",
    "Peer",
    "Plan",
    "Problem",
    "Refusal",
    "Softmax",
    "Style",
    "Sweep",
    "Task",
    "Tensor",
    "Tile",
    "Tiling",
    "View",
    "Workload",
    "attention",
    "contest_workload",
    "deliver",
    "execute",
    "kernel_names",
    "load_kernel",
    "mla",
    "mqa_logits",
    "quantize",
    "sdpa",
]
