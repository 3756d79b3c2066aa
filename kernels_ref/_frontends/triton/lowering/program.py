"""A trace as one IR launch. TTIR's loops and branches become the program's loops, and its programs the work items."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import groupby

import numpy as np

from hwspecs.interface import Chip
from kernels_ref import ir
from kernels_ref._frontends.triton.compiled.binary import Binary, target_of
from kernels_ref._frontends.triton.evaluator.run import Grid
from kernels_ref._frontends.triton.evaluator.trace import Trace
from kernels_ref._frontends.triton.lowering.order import in_rounds
from kernels_ref._frontends.triton.lowering.traffic import Transfer
from kernels_ref._frontends.triton.lowering.work import Costs
from kernels_ref._frontends.triton.ragged import edges_of, factorize, select, sums
from kernels_ref._frontends.triton.ttir.tree import CONTROL, DOT, LOADS, STORES, Block, Op
from kernels_ref.ir import Affine, Array, coordinate, parameter

GENERATION = "triton"
# Coordinates have 32 bits, so the rest of a base is a parameter.
_COORDINATE = 2**31

Body = list[ir.Op | ir.Loop]


def lower(binary: Binary, grid: Grid, trace: Trace, transfers: Mapping[Op, list[Transfer]], chip: Chip) -> ir.Launch:
    writer = _Writer(binary, trace, transfers, chip)
    body = writer.block(binary.kernel, 0, 0)
    # The profile's overheads are those of filling and draining a pipeline of matrix instructions.
    program = ir.Program(*[ir.Mark("item")] * writer.loops_over_dots, *body)
    task, samples = factorize(*writer.parameters)
    return ir.Launch(
        name=binary.name,
        groups=[ir.Tasks(program, np.column_stack([own[samples] for own in writer.parameters]))],
        task=task,
        coordinates=np.column_stack(writer.coordinates),
        cores=chip.cores,
        resident=binary.occupancy(chip)[0],
        overlap=True,
        strands=binary.warps / target_of(chip).schedulers,
        generation=GENERATION,
        edges=np.concatenate(writer.edges),
        label=partial(_label, grid),
    )


class _Writer:
    def __init__(self, binary: Binary, trace: Trace, transfers: Mapping[Op, list[Transfer]], chip: Chip) -> None:
        self._binary, self._trace, self._transfers = binary, trace, transfers
        self._costs = Costs(binary, chip, trace.runs)
        self.parameters = [np.zeros(trace.programs, np.int64)]
        """For each, its value in every program."""
        self.coordinates = [np.zeros(trace.programs, np.int32)]
        # A program that has no list of its own reads these zeros, at any index that it can reach.
        longest = max(int(sums(trace.visits.columns[0], trace.visits.edges).max()), 1)
        self.edges = [np.zeros(longest + 1, np.int64)]
        self.loops_over_dots = False

    def block(self, block: Block, depth: int, stages: int) -> Body:
        """`depth` is the number of loops around it."""
        body: Body = []
        for control, ops in groupby(block.ops, lambda op: op.name in CONTROL):
            if control:
                body += [
                    self._loop(op, own, depth) for op in ops for own in op.blocks if self._trace.runs[own] and own.ops
                ]
            else:
                body += [part for own in in_rounds(list(ops), stages > 0) for part in self._round(own, depth)]
        return body

    def _loop(self, op: Op, block: Block, depth: int) -> ir.Loop:
        visits, chosen = self._trace.visits, self._trace.visited[block].of(self._trace.programs)
        trips = self._parameter(sums(visits.columns[0], visits.edges)[chosen])
        edges = self._listed(edges_of(visits.columns[0]), visits.edges, chosen) if depth else None
        buffers = (self._binary.layouts.buffers.get(own.location, 0) for own in block.ops if own.name in LOADS)
        body = self.block(block, depth + 1, stages := max(buffers, default=0))
        if op.name != "scf.if" and any(
            own.name == DOT and self._binary.dot(own).instruction != "fma" for own in block.walk()
        ):
            self.loops_over_dots = True
            # Exponentials among dots are those of a softmax, whose mark is priced for each 1,024 scores.
            scores = sum(own.amount for own in body if isinstance(own, ir.Vector) and own.kind == "exp")
            body[:0] = [ir.Mark("step"), *([ir.Mark("scores", scores / 1024)] if scores else [])]
        return ir.Loop(trips, tuple(body), stages, edges)

    def _round(self, ops: list[Op], depth: int) -> Iterator[ir.Op]:
        accesses = [(op.name, self._access(own, depth)) for op in ops for own in self._transfers.get(op, ())]
        yield from (ir.Load(access) for name, access in accesses if name not in STORES)
        yield from self._costs.work(ops)
        yield from (ir.Store(access) for name, access in accesses if name not in LOADS)

    def _access(self, transfer: Transfer, depth: int) -> ir.Access:
        buffer, route, table = transfer
        entries, largest = route.positions[route.tiles], int(np.diff(route.positions).max())
        edges = self._listed(route.positions, route.tiles, route.path) if depth else None
        rows = ir.Span(
            Affine(), self._parameter(np.diff(entries)[route.path]), largest, depth - 1 if depth else None, edges
        )
        high = (route.base / _COORDINATE).astype(np.int64) * _COORDINATE
        base = self._parameter(high) + coordinate(_number(self.coordinates, (route.base - high).astype(np.int32)))
        columns = ir.Span(Affine(), Affine(buffer.width), buffer.width)
        return ir.Access(buffer, rows, columns, base, table=table, entry=self._parameter(entries[route.path]))

    def _listed(self, steps: Array, lists: Array, chosen: Array) -> Affine:
        """List the `steps` of the lists that programs have chosen, each from 0 on. Returns where a program's begin."""
        alike, samples = factorize(chosen)
        first, stop = lists[chosen[samples]], lists[chosen[samples] + 1]
        owner, at = select(np.column_stack([first, stop + 1]).ravel(), 2 * np.arange(len(samples)))
        places = sum(map(len, self.edges)) + edges_of(stop + 1 - first)[:-1]
        self.edges.append(steps[at] - steps[first][owner])
        return self._parameter(np.where(stop > first, places, 0)[alike])

    def _parameter(self, values: Array) -> Affine:
        return Affine(int(values[0])) if (values == values[0]).all() else parameter(_number(self.parameters, values))


def _number(columns: list[Array], values: Array) -> int:
    """Of the column that has these values, which is added if there is none."""
    if (found := next((n for n, own in enumerate(columns) if np.array_equal(own, values)), None)) is None:
        columns.append(values)
    return len(columns) - 1 if found is None else found


def _label(grid: Grid, item: int) -> str:
    return f"program ({item % grid[0]}, {item // grid[0] % grid[1]}, {item // (grid[0] * grid[1])})"
