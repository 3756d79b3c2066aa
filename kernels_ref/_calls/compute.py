"""Computing a call's outputs."""

from dataclasses import replace
from functools import partial

import numpy as np

from hwspecs.support.errors import Refusal, shown
from kernels_ref._calls.arrays import generate
from kernels_ref._calls.prepare import Call
from kernels_ref._calls.vetting import guarding
from kernels_ref._executor.memory import Contents, Memory
from kernels_ref._frontends.tiles.contents import as_tensor, fill
from kernels_ref._frontends.tiles.running import run
from kernels_ref._frontends.tiles.skeleton import source_of
from kernels_ref.ir import Array, Buffer, KernelError
from kernels_ref.problems.problem import Arrays, Check, real_rows

MAX_COMPUTED_OPS = 50_000_000
MAX_COMPUTED_FLOPS = 4 * 10**12


def with_inputs(call: Call, seed: int = 0) -> Call:
    """A call that is ready to compute: one with no inputs gets random ones. It refuses what would take many minutes."""
    for amount, limit, what in (
        (call.operations, MAX_COMPUTED_OPS, "tile operations"),
        (call.problem.flops, MAX_COMPUTED_FLOPS, "FLOPs"),
    ):
        if amount > limit:
            raise Refusal(
                f"Computing this output takes {amount:,} {what}; the limit is {limit:,}. Check a smaller batch, "
                "head count or length with the same config, and time the full shape without the check."
            )
    with guarding(call.kernel):
        return call if call.arrays is not None else replace(call, arrays=generate(call.problem, seed))


def compute(call: Call, *, watch: bool = False, lse: bool = False) -> tuple[Arrays, Call]:
    """The outputs, in the user's layout.

    With `watch`, the run is recorded, and the call that comes back holds just what this run did. With `lse`, the
    outputs include "lse": the log-sum-exp that the bodies noted beside each row of "out".
    """
    with guarding(call.kernel):
        return _compute(call, watch, lse)


def judge(call: Call, outputs: Arrays) -> Check:
    """How a call's outputs compare with its problem's oracle."""
    with guarding(call.kernel):
        verdict = call.problem.check_outputs(call.arrays or {}, outputs)
        if not isinstance(verdict, Check):
            where = source_of(call.problem.check)
            raise KernelError(f"{where}: the check returned {shown(verdict)}. Return Check(passed, max_abs_error).")
    return verdict


def _compute(call: Call, watch: bool, lse: bool) -> tuple[Arrays, Call]:
    assert call.arrays is not None
    problem, layouts = call.problem, call.layouts
    wanted = {name: real_rows(tensor) for name, tensor in problem.outputs.items()} | {"out": problem.must_write()}
    tensors: Arrays = {}
    for name, tensor in problem.outputs.items():
        call.memory[name] = tensors[name] = np.zeros(tensor.shape, "f8" if tensor.format == "fp64" else "f4")
        tensors[name][np.broadcast_to(wanted[name], tensor.shape)] = np.nan
    memory = Memory(partial(fill, layouts, call.memory), Memory(_blank) if lse else None)
    stored = {name: memory[layouts[name].buffer(t)] for name, t in problem.outputs.items() if name in layouts}
    for contents in stored.values():
        contents.written = np.zeros(contents.values.shape, bool)

    placed = [run(*launch, layouts, memory, watch) for launch in zip(call.placed, call.launches, strict=True)]
    for name, tensor in problem.outputs.items():
        written = np.zeros(tensor.shape, bool)
        if name in stored:
            arrays = stored[name].values, stored[name].written
            tensors[name], written = (as_tensor(np.asarray(rows), layouts[name], tensor.shape) for rows in arrays)
        _check_written(call, name, wanted[name] & ~written)
    tensors["out"] = problem.output(problem.complete(tensors["out"], call.arrays))
    tensors |= {name: own.as_array(tensors[name]) for name, own in problem.declared("output").items()}
    if memory.notes:
        tensors["lse"] = _noted(call, memory.notes)
    return tensors, replace(call, placed=placed)


def _blank(buffer: Buffer) -> Contents:
    shape = (buffer.rows, buffer.width)
    return Contents(np.zeros(shape, "f8" if buffer.format == "fp64" else "f4"), True, np.zeros(shape, bool))


def _noted(call: Call, notes: Memory) -> Array:
    """[batch, heads, tokens], with -inf for the rows that no sequence has."""
    out = call.problem.out
    if not (layout := call.layouts.get("out")):
        return np.full(out.shape[:3], -np.inf, "f8" if out.format == "fp64" else "f4")
    contents, real = notes[layout.buffer(out)], real_rows(out)
    values, written = (as_tensor(np.asarray(rows), layout, out.shape) for rows in (contents.values, contents.written))
    if (real & ~written).any():
        raise Refusal(
            f"{call.kernel.name} has no log-sum-exp to return: it does not write its output from a softmax's "
            "statistics. Leave return_lse out, or have the body end with deliver."
        )
    return np.where(real, values, -np.inf)[..., 0]


def _check_written(call: Call, name: str, missing: Array) -> None:
    if missing.any():
        first = ", ".join(map(str, np.unravel_index(missing.argmax(), missing.shape)))
        writer = call.placed[-1].tasks[0].task.body if call.placed else call.kernel.plan
        raise KernelError(
            f"{source_of(writer)}: {missing.sum():,} elements of the output were never written; the first is "
            f"{name}[{first}]. Check that the body stores its result, and that the items cover every row."
        )
