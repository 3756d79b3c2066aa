"""Running a kernel's numbers on the CPU."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwspecs.interface import ChipLike, load_chip
from hwspecs.support.errors import Refusal, unknown
from hwspecs.support.files import FilePath
from kernels_ref._calls.arrays import generate, pose
from kernels_ref._calls.compute import compute
from kernels_ref._calls.prepare import Schedule, schedule
from kernels_ref._calls.registry import KernelLike, load_kernel
from kernels_ref._frontends.tiles.recorder import Loop
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.formats import Array
from kernels_ref.problems.problem import Arrays, Check, native
from kernels_ref.problems.workload import Workload, WorkloadLike

MAX_COMPUTED_OPS = 50_000_000
MAX_COMPUTED_FLOPS = 4 * 10**12

# Any CPU: its tiles live in main memory.
_CPU = {"base": "apple-m4", "name": "cpu", "memories.buffers.capacity": "1 GiB"}

Inputs = Mapping[str, Any] | FilePath | None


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
) -> Execution:
    """Compute a kernel's output, with the tiles that it would use on `hardware` (default: its home chip).

    `inputs` are arrays by name, or an .npz file; without them, they are drawn at random from `seed`.
    """
    found = load_kernel(kernel)
    if (backend := backend.strip().lower()) != "numpy" and backend not in found.backends:
        raise unknown(f"backend of {found.name}", backend, ["numpy", *found.backends])
    problem, arrays = (found.pose(workload), None) if inputs is None else pose(found, workload, inputs)
    if hardware is None and not config and found.cpu_config and (config := found.cpu_config(problem)):
        hardware = _CPU
    planned = schedule(found, problem, config, load_chip(hardware or found.home))
    check_work(planned)
    arrays = generate(problem, seed) if arrays is None else arrays
    native(np.zeros(1), problem.output_format)  # so that loading a number type is not timed
    start = time.perf_counter()
    output = compute(planned, arrays)[0] if backend == "numpy" else found.backends[backend](problem, arrays)
    seconds = time.perf_counter() - start
    return Execution(
        kernel=found.name,
        hardware=planned.chip.name,
        backend=backend,
        workload=problem.workload,
        config=planned.config,
        inputs=arrays,
        output=native(output, problem.output_format),
        seconds=seconds,
        flops=problem.flops,
        check=problem.check(arrays, output) if check else None,
    )


def count_ops(planned: Schedule) -> int:
    """The tile operations of all work items, with every loop written out."""
    total = 0
    for scheduled in planned.launches:
        repeats = np.bincount(scheduled.launch.items.task, minlength=len(scheduled.tasks)).tolist()
        for (_, skeleton, slots), repeat in zip(scheduled.tasks, repeats, strict=True):
            for part in skeleton.parts:
                if isinstance(part, Loop):
                    total += repeat * len(part.ops) * (slots[part.slot]._count if part.iteration is None else 1)
                else:
                    total += repeat
    return total


def check_work(planned: Schedule) -> None:
    """Refuse to compute values where that would take many minutes."""
    for amount, limit, what in (
        (count_ops(planned), MAX_COMPUTED_OPS, "tile operations"),
        (planned.problem.flops, MAX_COMPUTED_FLOPS, "FLOPs"),
    ):
        if amount > limit:
            raise Refusal(
                f"Computing this output takes {amount:,} {what}; the limit is {limit:,}. Check a smaller batch, "
                "head count or length with the same config, and time the full shape without the check."
            )
