"""One launch through the evaluator: its arguments, what to compute of it, and the trace that comes of that."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Literal

import numpy as np

from hwspecs.support.errors import Refusal
from kernels_ref._frontends.triton.arguments import Argument, Descriptor, Pointer, Storage
from kernels_ref._frontends.triton.evaluator.demand import Flow, Wanted
from kernels_ref._frontends.triton.evaluator.memory import Memory
from kernels_ref._frontends.triton.evaluator.run import Evaluator, Grid, Stalled, check_supported
from kernels_ref._frontends.triton.evaluator.trace import Trace
from kernels_ref._frontends.triton.evaluator.values import Value
from kernels_ref._frontends.triton.ttir.tree import ACCESSES, DOT, Block, Op, Var

MOST_PROGRAMS = 2**24

# All stores; those of integer tables, which later launches may steer by; or only those that this one steers by.
Effects = Literal["all", "tables", "none"]


def evaluate(
    kernel: Block,
    grid: Grid,
    arguments: Mapping[str, Argument],
    memory: Memory,
    effects: Effects,
    progress: Callable[[int, int], None],
) -> tuple[Trace, set[Storage]]:
    """Run a launch. Returns its trace, and the storages that it stores to without working out what."""
    if (programs := math.prod(grid)) > MOST_PROGRAMS:
        raise Refusal(
            f"The grid {grid} has {programs:,} programs, and the limit is {MOST_PROGRAMS:,}. Use larger blocks or a "
            "smaller shape."
        )
    flow, trace = Flow(kernel), Trace(kernel)
    check_supported(flow.ops)
    pointers: dict[Var, Pointer] = {}
    values = list(_bound(kernel, arguments, memory, pointers))

    def storages(op: Op) -> set[Storage]:
        return {pointers[var].storage for var in flow.arguments_of(op.operands[0])}

    def wanted(*writes: Op) -> Wanted:
        return flow.wanted(writes, lambda a, b: bool(storages(a) & storages(b)))

    def fills_a_table(write: Op) -> bool:
        """Whether it stores integers that follow from known ones, with no matrix product on the way."""
        more = wanted(write) - wanted()
        ops = {write, *(op for op in flow.ops if op in more or more.intersection(op.results))}
        known = (memory.knows(own, op.tile.number) for op in ops if op.name in ACCESSES for own in storages(op))
        return all(known) and not write.tile.number.is_float and all(op.name != DOT for op in ops)

    chosen = wanted(*(op for op in flow.writes if effects == "all" or (effects == "tables" and fills_a_table(op))))
    names = {var: pointer.name for var, pointer in pointers.items()}

    def stall_side_by_side() -> bool:
        """As they do at a lock, whose holder would wait for all that want it. At a barrier they have to be so."""
        try:
            Evaluator(flow, wanted(), memory.for_a_trial(), names, grid, Trace(kernel)).run(values, progress, False)
        except Stalled:
            return True
        return False

    Evaluator(flow, chosen, memory, names, grid, trace).run(values, progress, flow.waits and stall_side_by_side())
    skipped = (
        own for own in trace.streams.values() if own.requested and own.op in flow.writes and own.op not in chosen
    )
    return trace, {stream.pointer.storage for stream in skipped}


def _bound(
    kernel: Block, arguments: Mapping[str, Argument], memory: Memory, pointers: dict[Var, Pointer]
) -> Iterator[Value]:
    """A value for each of TTIR's arguments. It also notes in `pointers` which of them are tensors."""
    waiting = list(kernel.arguments)
    for argument in arguments.values():
        fields: list[float] = []
        if isinstance(argument, Pointer | Descriptor):
            pointers[waiting[0]] = pointer = argument.base if isinstance(argument, Descriptor) else argument
            fields.append(memory.address(pointer))
        else:
            fields.append(argument)
        if isinstance(argument, Descriptor):
            sizes = [*argument.shape, *argument.strides]
            if waiting[0].type.kind == "descriptor":
                yield Value.of(np.array([[fields.pop(), argument.pads_with_nan, *sizes]], np.int64))
                waiting.pop(0)
            else:  # with no hardware for descriptors, the compiler spells one out, and some versions add flags
                flags = next(n for n, var in enumerate(waiting[1 + len(sizes) :]) if var.type.own.bits > 1)
                fields += [*sizes, *[argument.pads_with_nan, False][:flags]]
            fields += sizes
        for field in fields:
            number = waiting.pop(0).type.own
            exact = np.array([field]) if number.is_float else np.array([int(field) % 2**64], np.uint64)
            yield Value.of(number.cast(exact))
