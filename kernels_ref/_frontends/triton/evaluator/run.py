"""The evaluator: it takes many programs through a kernel side by side, and tells a trace what they do."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import count

import numpy as np

from kernels_ref._frontends.triton.evaluator import descriptors, tiles
from kernels_ref._frontends.triton.evaluator.demand import Flow, Wanted
from kernels_ref._frontends.triton.evaluator.elementwise import function_of
from kernels_ref._frontends.triton.evaluator.frames import ELEMENTS, LANE, Frame, Pace
from kernels_ref._frontends.triton.evaluator.integers import add, in_parts, multiply, times, wrapped
from kernels_ref._frontends.triton.evaluator.memory import Memory
from kernels_ref._frontends.triton.evaluator.trace import Trace
from kernels_ref._frontends.triton.evaluator.values import Value, align, apply, gather
from kernels_ref._frontends.triton.ragged import edges_of
from kernels_ref._frontends.triton.ttir.tree import ACCESSES, CONTROL, LOADS, Block, Op, Var
from kernels_ref._frontends.triton.ttir.types import INT64, Type
from kernels_ref.ir import Array, KernelError

MOST_ITERATIONS = 2**24
# Programs that share out work through atomics have to run side by side. No chip holds more at once.
_RACING = 2**13
# A `while` loop that carries and reads the same after this many rounds will never end.
_PATIENCE = 16
_OWN_RULES = ("tt.get_program_id", "tt.get_num_programs", "tt.int_to_ptr", "tt.make_tensor_descriptor")
_PROGRAM = Var(Type((), INT64))

Grid = tuple[int, int, int]
Values = list[Value | None]


class Stalled(KernelError):
    """A loop waits for what will not happen."""


def check_supported(ops: Iterable[Op]) -> None:
    known = {*CONTROL, *ACCESSES, *_OWN_RULES, *tiles.RULES, *tiles.FOLDS, "tt.addptr", "tt.ptr_to_int"}
    for op in ops:
        if op.name not in known and function_of(op) is None:
            symbol = f" ({op.attribute('symbol')})" if op.attribute("symbol") else ""
            raise op.slip(
                f"perfsim cannot run the operation {op.name}{symbol}. Write this line with others; docs/triton.md "
                "lists those that it runs."
            )


class Evaluator:
    """It computes only what is `wanted`. `names` are those of the kernel's arguments."""

    def __init__(
        self, flow: Flow, wanted: Wanted, memory: Memory, names: Mapping[Var, str], grid: Grid, trace: Trace
    ) -> None:
        self._flow, self._wanted, self._memory, self._names = flow, wanted, memory, names
        self._grid, self._trace = grid, trace
        self._read: dict[Op, Value] = {}
        """What each access has last given, if programs may wait for that to change."""
        self._steps = {op: flow.steps(op, wanted) for op in flow.ops if op.name == "scf.for"}
        self._functions = {op: function_of(op) for op in flow.ops}
        largest = max((var.type.elements for var in wanted if isinstance(var, Var)), default=1)
        self._pace = Pace(_RACING if flow.races else max(1, ELEMENTS // max(LANE, largest)))

    def run(self, arguments: Sequence[Value], progress: Callable[[int, int], None], one_by_one: bool) -> None:
        kernel, total = self._flow.kernel, math.prod(self._grid)
        pieces = (range(n, n + 1) for n in range(total)) if one_by_one else self._pace.pieces(kernel, total)
        with np.errstate(all="ignore"):
            for programs in pieces:
                frame = Frame(len(programs), 0)
                frame[_PROGRAM] = Value.of(np.array(programs))
                self._block(kernel, frame, list(arguments))
                self._pace.need(self._trace.finish(len(programs)))
                progress(programs.stop, total)

    def _block(self, block: Block, frame: Frame, arguments: Values) -> Values:
        _assign(frame, block.arguments, arguments)
        for op in block.ops:
            if op.name in CONTROL:
                run = {"scf.if": self._branch, "scf.for": self._for, "scf.while": self._while}[op.name]
                _assign(frame, op.results, run(op, frame))
            elif op.name in ACCESSES:
                _assign(frame, op.results, [self._access(op, frame)])
            elif self._wanted.intersection(op.results):
                found = self._compute(op, frame, *(frame[var] for var in op.operands))
                _assign(frame, op.results, found if isinstance(found, list) else [found])
            self._pace.need(max((frame[var].size for var in op.results if var in frame), default=0))
        return self._passed(frame, block.yields)

    def _compute(self, op: Op, frame: Frame, *operands: Value) -> Value | list[Value]:
        match op.name:
            case "tt.get_num_programs":
                return Value.of(np.array([self._grid["xyz".index(op.word)]]))
            case "tt.get_program_id":
                axis = "xyz".index(op.word)
                return apply(lambda n: n // math.prod(self._grid[:axis]) % self._grid[axis], frame[_PROGRAM])
            case "tt.int_to_ptr":
                tables = self._flow.behind(op.operands)
                name = next(
                    (name for var, name in self._names.items() if var in tables and var.type.kind != "number"), ""
                )
                return apply(partial(self._memory.from_host, f"*{name}"), *operands)
            case "tt.make_tensor_descriptor":
                return descriptors.describe(op, *operands)
            case name if name in tiles.FOLDS:
                return tiles.fold(op, frame, *operands)
            case name if name in tiles.RULES:
                return tiles.RULES[name](op, *operands)
        if op.name == "arith.select":  # its condition may be a scalar
            rank = operands[1].parts[0].data.ndim
            condition = operands[0].rearranged(lambda data: data.reshape(data.shape + (1,) * (rank - data.ndim)))
            operands = condition, *operands[1:]
        return in_parts(op, *operands) or apply(self._functions[op] or np.asarray, *operands)

    def _access(self, op: Op, frame: Frame) -> Value | None:
        shape, answer = op.tile.shape, bool(self._wanted.intersection(op.results))
        given = [frame[var] for var in op.address]
        if op.operands[0].type.kind == "descriptor":
            address, mask, found = descriptors.block(op, *given)
        else:
            address, mask = given[0], given[1] if given[1:] else Value.of(np.ones((1,) * (1 + len(shape)), bool))
            found = Value.of(np.zeros((1,) * (1 + len(shape)), op.tile.number.held))
        operands = [frame[var] for var in op.payload] if answer or op in self._wanted else []
        found = operands[0] if op.name in LOADS and operands else found
        for pointer, offsets, own in self._memory.by_argument(op, address, mask):
            self._pace.need(self._trace.access(op, pointer, range(frame.first, frame.first + frame.size), offsets, own))
            if op.name in LOADS and answer:
                found = self._memory.load(op, pointer, offsets, own, found)
            elif op in self._wanted:
                on, at, old, *new = _written_out((frame.size, *shape), own, offsets, found, *operands)
                before = self._memory.write(op, pointer, at[on], [tile[on] for tile in new], answer)
                if answer:
                    (old := old.copy())[on] = before
                    found = Value.of(old)
        if answer and self._flow.waits:
            self._read[op] = found
        return found if answer else None

    def _branch(self, op: Op, frame: Frame) -> Values:
        taken, sides = frame[op.operands[0]].each(frame.size), []
        for block, lanes in zip(op.blocks, (np.flatnonzero(taken), np.flatnonzero(~taken)), strict=True):
            if len(lanes):
                sides.append((lanes, self._block(block, self._enter(block, frame, lanes), [])))
        return self._gathered(op, sides, frame)

    def _for(self, op: Op, frame: Frame) -> Values:
        (body,) = op.blocks
        low, high, step = (frame[var].each(frame.size) for var in op.operands[:3])
        trips = np.maximum(0, -((low - high) // np.where(step == 0, 1, step)))
        if (most := int(trips.max())) > MOST_ITERATIONS or (step == 0)[high > low].any():
            length = f"{most:,} iterations" if step.all() else "a step of 0"
            raise op.slip(f"this loop has {length}, and the limit is {MOST_ITERATIONS:,} iterations. Check its bounds.")
        if (steps := self._steps[op]) is None:
            return self._in_turn(op, frame, trips, low, step)

        def carried(scope: Frame, done: Array) -> Values:
            """What the loop carries after so many iterations."""
            values: Values = [None] * len(op.results)
            for place, (var, first) in enumerate(zip(body.arguments[1:], op.operands[3:], strict=True)):
                if var in steps:
                    counts = Value.of(done.reshape(-1, *(1,) * (scope[first].parts[0].data.ndim - 1)))
                    gains = [multiply(times(scope[own], factor), counts) for own, factor in steps[var]]
                    values[place] = wrapped(add(scope[first], *gains), var.type.own) if gains else scope[first]
            return values

        edges = edges_of(trips)
        for piece in self._pace.pieces(op, int(edges[-1])):
            lanes = np.repeat(np.arange(frame.size), np.diff(np.clip(edges, piece.start, piece.stop)))
            done, inner = np.arange(piece.start, piece.stop) - edges[lanes], self._enter(body, frame, lanes)
            self._block(body, inner, [Value.of(low[lanes] + done * step[lanes]), *carried(inner, done)])
        return carried(frame, trips)

    def _in_turn(self, op: Op, frame: Frame, trips: Array, low: Array, step: Array) -> Values:
        """A `for` loop whose iterations depend on each other."""
        (body,) = op.blocks
        lanes, carried, ended = np.arange(frame.size), self._passed(frame, op.operands[3:]), []
        for done in count():
            lanes, carried, left = _parted(trips[lanes] > done, lanes, carried)
            ended += left
            if not len(lanes):
                break
            index = Value.of(low[lanes] + done * step[lanes])
            carried = self._block(body, self._enter(body, frame, lanes), [index, *carried])
        return self._gathered(op, ended, frame)

    def _while(self, op: Op, frame: Frame) -> Values:
        test, body = op.blocks
        lanes, carried, ended, seen = np.arange(frame.size), self._passed(frame, op.operands), [], None
        for done in count(1):
            condition, *passed = self._block(test, self._enter(test, frame, lanes), carried)
            assert condition is not None
            lanes, passed, left = _parted(condition.each(len(lanes)), lanes, passed)
            ended += left
            if not len(lanes):
                break
            carried = self._block(body, self._enter(body, frame, lanes), passed)
            if done % _PATIENCE == 0:
                values = filter(None, (*carried, *self._read.values()))
                state = [part.written_out().tobytes() for value in values for part in value.parts]
                if seen == (seen := (len(lanes), state)) or done > MOST_ITERATIONS:
                    raise Stalled(
                        f"{op.where}: this loop does not end. Programs may wait for earlier ones, or all for each "
                        "other at one place, but not both in one kernel."
                    )
        return self._gathered(op, ended, frame)

    def _enter(self, block: Block, frame: Frame, lanes: Array) -> Frame:
        return Frame(len(lanes), self._trace.enter(block, frame.first + lanes), frame, lanes)

    def _passed(self, frame: Frame, variables: Sequence[Var]) -> Values:
        return [frame[var] if var in self._wanted else None for var in variables]

    def _gathered(self, op: Op, pieces: list[tuple[Array, Values]], frame: Frame) -> Values:
        return [
            gather([(lanes, value) for lanes, values in pieces if (value := values[place])], frame.size)
            if var in self._wanted
            else None
            for place, var in enumerate(op.results)
        ]


def _assign(frame: Frame, variables: Sequence[Var], values: Sequence[Value | None]) -> None:
    frame.update((var, value) for var, value in zip(variables, values, strict=False) if value)


def _parted(stay: Array, lanes: Array, values: Values) -> tuple[Array, Values, list[tuple[Array, Values]]]:
    """The lanes that stay in a loop and their values; and the same of those that leave, if any do."""
    if stay.all():
        return lanes, values, []
    if not stay.any():
        return lanes[:0], [], [(lanes, values)]
    staying, leaving = (
        (lanes[own], [value and value.take(own) for value in values]) for own in map(np.flatnonzero, (stay, ~stay))
    )
    return *staying, [leaving]


def _written_out(shape: tuple[int, ...], *values: Value) -> list[Array]:
    arrays = []
    for value in values:
        rows, (data,) = align(value)
        # A descriptor's block may have leading axes of 1 that the tile lacks.
        data = data.reshape(len(data), *(1,) * (len(shape) - data.ndim), *data.shape[1:])
        arrays.append(np.broadcast_to(data if rows is None else data[rows], shape))
    return arrays
