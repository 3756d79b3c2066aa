"""Running a kernel's numbers on the CPU."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwspecs.interface import ChipLike, load_chip
from hwspecs.support.errors import Refusal, unknown
from kernels_ref._calls.arrays import Inputs
from kernels_ref._calls.compute import compute, judge, with_inputs
from kernels_ref._calls.prepare import prepare
from kernels_ref._calls.registry import KernelLike, load_kernel
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir import Array
from kernels_ref.ir.errors import blaming
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Arrays, Check, native
from kernels_ref.problems.workload import Workload, WorkloadLike

# Any CPU: its tiles live in main memory.
_CPU = {"base": "apple-m4", "name": "cpu", "memories.buffers.capacity": "1 GiB"}


@dataclass(frozen=True)
class Execution:
    """A kernel's real output, and what it took to compute here."""

    kernel: str
    hardware: str
    backend: str
    workload: Workload
    config: dict[str, Any]
    inputs: Arrays
    output: Array
    seconds: float
    flops: int
    check: Check | None
    outputs: Arrays = field(default_factory=dict)
    """By name. `output` is the one called "out"."""
    notes: list[str] = field(default_factory=list)
    """What a reader of the output should know, such as that an input overflowed its type."""


@blaming()
def execute(
    kernel: KernelLike,
    workload: WorkloadLike = None,
    *,
    config: ConfigLike = None,
    hardware: ChipLike | None = None,
    inputs: Inputs = None,
    check: bool = False,
    backend: str = "numpy",
    seed: int = 0,
    return_lse: bool = False,
) -> Execution:
    """Compute a kernel's output, with the tiles that it would use on `hardware` (default: its home chip).

    `inputs` are arrays or PyTorch tensors by name, or an .npz or .safetensors file; without them, they are drawn at
    random from `seed`. For attention, `return_lse` adds each row's log-sum-exp to the outputs, as "lse".
    """
    found = load_kernel(kernel)
    if (backend := backend.strip().lower()) != "numpy" and backend not in found.backends:
        raise unknown(f"backend of {found.name}", backend, ["numpy", *found.backends])
    if return_lse and not (backend == "numpy" and issubclass(found.problem, Attention)):
        raise Refusal(
            f"return_lse takes an attention kernel on the numpy backend, not {found.name} on {backend}. Leave it out."
        )
    call = prepare(found, hardware, workload, config, inputs=inputs)
    if hardware is None and not config and found.cpu_config and (changes := found.cpu_config(call.problem)):
        call = call.changed(changes, load_chip(_CPU))
    for note in call.input_notes if isinstance(inputs, Mapping) else ():  # `attention` and its kin return only an array
        warnings.warn(note.removeprefix("Warning: "), RuntimeWarning, stacklevel=3)
    call = with_inputs(call, seed)
    problem, arrays = call.problem, call.arrays or {}
    native(np.zeros(1), problem.out.format)  # so that loading a number type is not timed
    start = time.perf_counter()
    exact = (
        compute(call, lse=return_lse)[0] if backend == "numpy" else {"out": found.backends[backend](problem, arrays)}
    )
    seconds = time.perf_counter() - start
    formats = {name: tensor.format for name, tensor in problem.outputs.items()}
    outputs = {name: native(values, formats[name]) if name in formats else values for name, values in exact.items()}
    unused = [f"The config does not change the {backend} backend's code."] if config and backend != "numpy" else []
    return Execution(
        kernel=found.name,
        hardware=call.chip.name,
        backend=backend,
        workload=problem.workload,
        config=call.config,
        inputs=arrays,
        output=outputs["out"],
        seconds=seconds,
        flops=problem.flops,
        check=judge(call, exact) if check else None,
        outputs=outputs,
        notes=[*call.plan.notes, *unused],
    )
