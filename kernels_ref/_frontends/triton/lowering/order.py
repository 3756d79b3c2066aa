"""When a block's loads are issued. TTIR has them where they were written, and the compiler moves them."""

from collections import defaultdict
from collections.abc import Sequence

from kernels_ref._frontends.triton.ttir.tree import ATOMICS, DOT, LOADS, Op, Var


def in_rounds(ops: Sequence[Op], pipelined: bool) -> list[list[Op]]:
    """Straight-line code as rounds. Each has some loads together, the work that waited for them, and its stores.

    A load goes in the first round that knows its address. In a pipelined loop it is issued once its own buffer is free,
    so there each dot has a round, with the loads that it is the first to need.
    """
    level: dict[Op, int] = {}
    makers: dict[Var, Op] = {}
    for op in ops:
        before = max((level[makers[var]] for var in op.operands if var in makers), default=0)
        level[op] = before + (op.name == DOT if pipelined else op.name in (*LOADS, *ATOMICS))
        makers |= dict.fromkeys(op.results, op)
    if pipelined:
        needed: dict[Op, int] = {}
        for op in reversed(ops):
            level[op] = max(1, level[op] or needed.get(op, 0))
            for source in (makers[var] for var in op.operands if var in makers):
                needed[source] = min(needed.get(source, level[op]), level[op])
    rounds = defaultdict(list)
    for op in ops:
        rounds[level[op]].append(op)
    return [rounds[number] for number in sorted(rounds)]
