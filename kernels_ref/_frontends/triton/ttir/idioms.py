"""What Triton spells as several operations, and has to be run as one if the values of floats are unknown."""

from itertools import pairwise

from kernels_ref._frontends.triton.ttir.tree import Block, Op, Var

_FLOAT_ATOMICS = {("max", "umin"): "fmax", ("min", "umax"): "fmin"}


def join_float_atomics(block: Block) -> None:
    """A float's atomic maximum is an integer one for each sign. As one, its mask does not depend on its values."""
    makers = {var: op for op in block.ops for var in op.results}

    def factors(op: Op) -> set[Var]:
        maker = makers.get(op.operands[-1])
        return set(maker.operands) if maker and maker.name == "arith.andi" else set()

    atomics = [op for op in block.ops if op.name == "tt.atomic_rmw"]
    for first, second in pairwise(atomics):
        if first.location == second.location and (kind := _FLOAT_ATOMICS.get((first.word, second.word))):
            first.operands[2:] = factors(first) & factors(second)
            first.text = first.text.replace(first.word, kind, 1)
            second.name, second.operands = "tt.broadcast", first.results
