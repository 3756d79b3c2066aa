"""Looking into a prepared call."""

import numpy as np

from kernels_ref import ir
from kernels_ref.interface import compute, with_inputs


def checked_output(call):
    """The output, once it has matched the oracle and a run in batches, and has come as the folded loops say."""
    call = with_inputs(call)
    outputs, watched = compute(call, watch=True)
    check = call.problem.check_outputs(call.arrays, outputs)
    assert check.passed, check
    assert not watched.unrolled_because
    np.testing.assert_equal(compute(call)[0], outputs)
    return outputs["out"]


def operations(launch, kind):
    return [op for tasks in launch.groups for op, _ in tasks.program.ops if isinstance(op, kind)]


def in_a_step(launch, kind, loop=1):
    """In one iteration of a loop: the alu or exp instructions, or the scratchpad bytes that matmuls read."""
    body = launch.groups[0].program.loops[loop].body
    if kind == "matmul":
        return sum(op.read for op in body if isinstance(op, ir.Matmul))
    return sum(op.amount for op in body if isinstance(op, ir.Vector) and op.kind == kind)
