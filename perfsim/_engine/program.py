"""Lowering a recording to what the engine plays: steps of arithmetic, with the transfers around each.

Nothing here depends on a chip's rates or on fitted constants, so a program can be re-timed at will.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kernels_ref._frontends.tiles.recorder import Loop, Op
from kernels_ref._frontends.tiles.skeleton import Recorded, Skeleton
from kernels_ref._frontends.tiles.tensors import Place
from kernels_ref._frontends.tiles.work import Task
from kernels_ref.ir.counts import iterations


@dataclass(eq=False)
class Step:
    """Wait for `inputs`, do `work`, then issue `outputs`."""

    inputs: list[Op] = field(default_factory=list)
    work: Counter[Op] = field(default_factory=Counter)
    outputs: list[Op] = field(default_factory=list)


@dataclass(eq=False)
class Section:
    """The steps of one loop iteration, or one step outside any loop."""

    steps: list[Step]
    loop: Loop | None = None

    @property
    def depth(self) -> int:
        """How many steps may have their loads in flight."""
        return self.loop.stages * len(self.steps) if self.loop else 0


class Shape(NamedTuple):
    """One tile of a transfer, as far as the time to fetch it goes."""

    bytes: float
    rows: int
    width: int
    open_limit: int
    by_columns: bool


class Transfer(NamedTuple):
    """A load or store. Iteration i covers positions `start + i * step` on, each of `unit` bytes."""

    tensor: str
    stream: int
    """Transfers can hit on each other's data if they agree in this, and in their slab."""
    place: Place
    start: int
    step: int
    stop: int
    unit: float
    shared: int
    shape: Shape

    def span(self, first: int, stop: int) -> tuple[int, int]:
        """The positions that iterations `first` to `stop` cover."""
        if not self.step:
            return self.start, self.stop
        return self.start + first * self.step, min(self.start + stop * self.step, self.stop)

    def size(self, first: int, stop: int) -> float:
        low, high = self.span(first, stop)
        return max(0, high - low) * self.unit * (1 if self.step else stop - first)


class Message(NamedTuple):
    """A send to some ranks, or a receive from one."""

    ranks: tuple[int, ...]
    bytes: float


class Bound(NamedTuple):
    """A step with one task's addresses."""

    step: Step
    loads: list[Transfer]
    receives: list[Message]
    stores: list[Transfer]
    sends: list[Message]


class Run(NamedTuple):
    """A section with one task's addresses and iterations."""

    section: Section
    steps: list[Bound]
    iterations: range
    kind: int
    """Runs of one kind have the same steps on tiles of the same shapes."""


class Program:
    """What one task does, in order."""

    __slots__ = ("length", "runs", "skeleton", "steps", "talks", "task")

    def __init__(self, task: Task, skeleton: Skeleton, runs: list[Run]) -> None:
        self.task, self.skeleton, self.runs = task, skeleton, runs
        self.length = sum([len(run.iterations) for run in runs if run.section.loop])
        self.steps = sum([len(run.iterations) * len(run.steps) for run in runs])
        self.talks = any(bound.receives or bound.sends for run in runs for bound in run.steps)

    def walk(self, most: int | None = None) -> Iterator[tuple[Bound, int, int]]:
        """Each step with its iteration and depth. `most` keeps only that many last iterations of a loop."""
        for section, steps, span, _ in self.runs:
            depth = section.depth
            for iteration in span if most is None else span[-most:]:
                for bound in steps:
                    yield bound, iteration, depth


def lower(tasks: list[Recorded]) -> tuple[list[Program], dict[int, str]]:
    """The program of each task of a launch, and the tensor of each stream."""
    outlines: dict[Skeleton, list[Section]] = {}
    streams: dict[tuple[Any, ...], int] = {}
    kinds: dict[tuple[Any, ...], int] = {}
    programs = []
    for task, skeleton, slots in tasks:
        if skeleton not in outlines:
            outlines[skeleton] = _sections(skeleton)
        runs = []
        for section in outlines[skeleton]:
            steps = [_bind(step, slots, streams) for step in section.steps]
            kind = (section.steps[0], section.depth, *[load.shape for bound in steps for load in bound.loads])
            span = iterations(section.loop, slots) if section.loop else range(1)
            runs.append(Run(section, steps, span, kinds.setdefault(kind, len(kinds))))
        programs.append(Program(task, skeleton, runs))
    return programs, {stream: key[0] for key, stream in streams.items()}


def _sections(skeleton: Skeleton) -> list[Section]:
    sections: list[Section] = []
    straight: list[Op] = []
    known: dict[tuple[Op, ...], list[Step]] = {}  # the iterations of an unrolled loop are mostly alike
    for part in skeleton.parts:
        if isinstance(part, Op):
            straight.append(part)
            continue
        sections += [Section([step]) for step in _steps(straight, looped=False)]
        straight = []
        if part.ops:
            if part.ops not in known:
                known[part.ops] = _steps(list(part.ops), looped=True)
            sections.append(Section(known[part.ops], part))
    return sections + [Section([step]) for step in _steps(straight, looped=False)]


def _steps(ops: list[Op], looped: bool) -> list[Step]:
    """Cut wherever input follows work, or work follows output. In a loop, a mark alone holds no load back."""
    steps: list[Step] = []
    worked = False
    for op in ops:
        incoming, outgoing = op.kind in ("load", "receive"), op.kind in ("store", "send")
        if not steps or (incoming and worked) or (not outgoing and steps[-1].outputs):
            steps.append(Step())
            worked = False
        if incoming:
            steps[-1].inputs.append(op)
        elif outgoing:
            steps[-1].outputs.append(op)
        else:
            steps[-1].work[op] += 1
            worked |= op.kind != "mark" or not looped
    return steps


def _bind(step: Step, slots: list[Any], streams: dict[tuple[Any, ...], int]) -> Bound:
    bound = Bound(step, [], [], [], [])
    for ops, transfers, messages in (
        (step.inputs, bound.loads, bound.receives),
        (step.outputs, bound.stores, bound.sends),
    ):
        for op in ops:
            if op.kind in ("send", "receive"):
                messages.append(Message(tuple([slots[slot]._rank for slot in op.slots]), op.amount))
            elif transfer := _transfer(op, slots, streams):
                transfers.append(transfer)
    return bound


def _transfer(op: Op, slots: list[Any], streams: dict[tuple[Any, ...], int]) -> Transfer | None:
    view = slots[op.slots[0]]
    place = view._place
    tensor = place.tensor
    axis = op.block[2] if op.block else 0
    along, other = (view._across, view._down) if axis else (view._down, view._across)
    side = other.tile if place.whole else other.real
    start, step, reach = along.start, 0, along.tile if place.whole else along.real
    tile = reach
    if op.block:
        blocks = slots[op.block[0]]
        tile = step = blocks.size
        start, reach = start + blocks._start, blocks._count * step if place.whole else blocks._stop - blocks._start
        if (fixed := op.block[1]) is not None:
            start, step, reach = start + fixed * tile, 0, min(tile, reach - fixed * tile)
    if tensor.on_chip or not side or reach <= 0:
        return None
    rows, width = (side, tile) if axis else (tile, side)
    size = tensor.bytes(rows, width)
    stream = streams.setdefault((tensor.name, place.pack, place.joined, axis, other.start), len(streams))
    shared = 0 if axis or tensor.copied else tensor.shared * place.pack
    shape = Shape(size, rows, width, op.limit, op.name == "columns")
    return Transfer(tensor.name, stream, place, start, step, start + reach, size / tile, shared, shape)
