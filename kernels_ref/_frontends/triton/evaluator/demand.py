"""Which values a run needs. For counts, only those that steer it: addresses, masks, bounds and conditions."""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from kernels_ref._frontends.triton.ttir.tree import ACCESSES, CONTROL, LOADS, STORES, Block, Op, Var

# The values to compute, and the stores and atomics to carry out.
Wanted = set[Var | Op]


class Flow:
    """What each of a kernel's values is made from."""

    def __init__(self, kernel: Block) -> None:
        self.kernel, self.ops = kernel, list(kernel.walk())
        self.makers = {var: op for op in self.ops for var in op.results}
        self._sources = {var: sources for op in self.ops for var, sources in _sources(op)}
        self.accesses = [op for op in self.ops if op.name in ACCESSES]
        self.writes = [op for op in self.accesses if op.name not in LOADS]

    @cached_property
    def steering(self) -> set[Var]:
        roots = [var for op in self.accesses for var in op.address]
        return self.behind([*roots, *(var for op in self.ops if op.name in CONTROL for var in deciding(op))])

    def behind(self, values: Iterable[Var], through: Callable[[Var], bool] = lambda var: True) -> set[Var]:
        """Some values, and all that they are made from."""
        found, pending = set(), list(values)
        while pending:
            if (var := pending.pop()) not in found and through(var):
                found.add(var)
                pending += self._sources.get(var, ())
        return found

    def arguments_of(self, pointer: Var) -> list[Var]:
        """The kernel's arguments that a pointer may point into."""
        behind = self.behind([pointer], lambda var: var not in self.makers or self.makers[var].name not in ACCESSES)
        return [var for var in self.kernel.arguments if var in behind and var.type.kind != "number"]

    def wanted(self, writes: Collection[Op], overlap: Callable[[Op, Op], bool]) -> Wanted:
        """What it takes to count a run, and to carry out some of its writes. Those that it reads back come too."""
        chosen = set(writes)
        while True:
            values = self.steering | self.behind(var for op in chosen for var in op.operands)
            reads = [op for op in self.accesses if values.intersection(op.results)]
            seen = {op for op in self.writes if op in reads or any(overlap(op, read) for read in reads)}
            if seen <= chosen:
                return {*values, *chosen}
            chosen |= seen

    def steps(self, loop: Op, wanted: Wanted) -> dict[Var, list[tuple[Var, int]]] | None:
        """For each wanted value that a `for` loop carries: the invariants that an iteration adds, and their factors.

        None if it carries any other, or writes. Only without those can all its iterations be run at once.
        """
        (body,) = loop.blocks
        if any(op in wanted for op in body.walk()):
            return None
        inside = {*body.arguments, *(var for op in body.walk() for var in op.results)}
        found: dict[Var, list[tuple[Var, int]]] = {var: [] for var in body.arguments[1:] if var in wanted}
        for carried, var in zip(body.arguments[1:], body.yields, strict=True):
            while carried in found and var is not carried:  # back from what is yielded, one addition at a time
                op = self.makers.get(var)
                if op is None or var not in inside or op.name not in ("arith.addi", "arith.subi", "tt.addptr"):
                    return None
                var, step = op.operands
                if op.name == "arith.addi" and step in inside:
                    var, step = step, var
                if step in inside or step.type.own.bits == 1:
                    return None
                found[carried].append((step, {"arith.addi": 1, "arith.subi": -1}.get(op.name, op.type.number.size)))
        return found

    @cached_property
    def waits(self) -> bool:
        """Whether programs may wait for each other, by reading memory until it changes."""
        watched = self.behind(var for op in self.ops if op.name == "scf.while" for var in deciding(op))
        reads = (op for op in self.accesses if watched.intersection(op.results))
        return any(op.name not in LOADS or op.attribute("isVolatile") for op in reads)

    @cached_property
    def races(self) -> bool:
        """Whether what a program does depends on an atomic, and so on the programs that run beside it."""
        return self.waits or any(self.steering.intersection(op.results) for op in self.writes if op.name not in STORES)


def deciding(op: Op) -> list[Var]:
    """The condition or the bounds of a branch or a loop."""
    return op.blocks[0].yields[:1] if op.name == "scf.while" else op.operands[: 3 if op.name == "scf.for" else 1]


def _sources(op: Op) -> Iterator[tuple[Var, list[Var]]]:
    match op.name, op.blocks:
        case "scf.if", [then, otherwise]:
            yield from ((var, pair) for var, *pair in zip(op.results, then.yields, otherwise.yields, strict=True))
        case "scf.for", [body]:
            yield body.arguments[0], op.operands[:3]
            for result, var, *pair in zip(op.results, body.arguments[1:], op.operands[3:], body.yields, strict=True):
                yield from ((result, [var]), (var, pair))
        case "scf.while", [test, body]:
            yield from ((var, pair) for var, *pair in zip(test.arguments, op.operands, body.yields, strict=True))
            for result, var, own in zip(op.results, body.arguments, test.yields[1:], strict=True):
                yield from ((result, [own]), (var, [own]))
        case _:
            used = [var for block in op.blocks for own in block.walk() for var in own.operands]
            passed = [var for block in op.blocks for var in _yields(block)]
            yield from ((var, [*op.operands, *used, *passed]) for var in op.results)


def _yields(block: Block) -> list[Var]:
    return [*block.yields, *(var for op in block.walk() for own in op.blocks for var in own.yields)]
