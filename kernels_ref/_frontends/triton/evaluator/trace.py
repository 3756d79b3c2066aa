"""What each program did: how often it ran each block, and the tiles that each of its accesses went through.

Programs that do the same at other addresses share their lists, so a trace is far smaller than its run.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from kernels_ref._frontends.triton.arguments import Pointer
from kernels_ref._frontends.triton.evaluator.catalog import Catalog
from kernels_ref._frontends.triton.evaluator.sectors import footprints
from kernels_ref._frontends.triton.evaluator.values import Value
from kernels_ref._frontends.triton.ragged import edges_of
from kernels_ref._frontends.triton.ttir.tree import CONTROL, Block, Op
from kernels_ref.ir import Array

_NOWHERE = 2**62


@dataclass(eq=False)
class Column:
    """A number for each program, which comes in pieces. Programs that none speaks of have 0."""

    pieces: dict[int, Array] = field(default_factory=dict)

    def of(self, programs: int) -> Array:
        whole = np.zeros(programs, np.int64)
        for first, piece in self.pieces.items():
            whole[first : first + len(piece)] = piece
        return whole


@dataclass(eq=False)
class Stream:
    """What one access does to one argument."""

    op: Op
    pointer: Pointer
    requested: int = 0
    strays: bool = False
    """It goes outside the argument's storage."""
    walk: Column = field(default_factory=Column)
    start: Column = field(default_factory=Column)
    """The lowest sector of a program's walk."""
    pending: list[tuple[range, Array, Array]] = field(default_factory=list)


class Trace:
    def __init__(self, kernel: Block) -> None:
        self.kernel, self.programs = kernel, 0
        self.shapes = Catalog(2)
        """Runs of sectors: a start and a length."""
        self.walks = Catalog(2)
        """Tiles in turn: an origin, counted from the walk's start, and a shape."""
        self.visits = Catalog(1)
        """A block's runs, for each run of the block around it."""
        self.streams: dict[tuple[Op, Pointer], Stream] = {}
        self.visited: dict[Block, Column] = defaultdict(Column)
        """Each program's list of visits."""
        self.runs: Counter[Block] = Counter()
        """Over all programs."""
        self._outer_runs: dict[Block, list[Array]] = defaultdict(list)
        self._begun: Counter[Block] = Counter()

    def enter(self, block: Block, outer_runs: Array) -> int:
        """Note some runs of a block, each within a run of the block around it. Returns the number of the first."""
        self._outer_runs[block].append(outer_runs)
        self._begun[block] += len(outer_runs)
        return self._begun[block] - len(outer_runs)

    def access(self, op: Op, pointer: Pointer, runs: range, offsets: Value, mask: Value) -> int:
        """Note an access in some runs of its block. Returns the size of the largest array that this took."""
        found = footprints(offsets, mask, op.tile, len(runs))
        stream = self.streams.setdefault((op, pointer), Stream(op, pointer))
        stream.requested += found.requested
        stream.strays |= found.reach[0] < 0 or found.reach[1] > pointer.storage.size
        numbers = self.shapes.add(found.runs, found.starts, found.lengths)
        stream.pending.append((runs, found.origin, numbers[found.shape]))
        return found.work

    def finish(self, programs: int) -> int:
        """Sort out what the next programs have done. Returns how much that was."""
        noted = self._begun.total()
        self._finish(self.kernel, np.arange(programs), np.arange(programs + 1))
        self.programs += programs
        self._begun.clear()
        return noted

    def _finish(self, block: Block, place: Array, edges: Array) -> None:
        """`place` is each run's in the order of the programs and then of time, and `edges` part those by program."""
        self.runs[block] += len(place)
        for stream in self.streams.values():
            if stream.pending and stream.op in block.ops:
                self._finish_stream(stream, place, edges)
        for inner in (own for op in block.ops if op.name in CONTROL for own in op.blocks if own in self._outer_runs):
            outer = place[np.concatenate(self._outer_runs.pop(inner))]
            counts = np.bincount(outer, minlength=len(place))
            self.visited[inner].pieces[self.programs] = self.visits.add(np.diff(edges), counts)
            own = np.empty(len(outer), np.int64)
            own[np.argsort(outer, kind="stable")] = np.arange(len(outer))
            self._finish(inner, own, edges_of(counts)[edges])

    def _finish_stream(self, stream: Stream, place: Array, edges: Array) -> None:
        origin, shape = np.zeros((2, len(place)), np.int64)
        while stream.pending:
            runs, *found = stream.pending.pop()
            origin[place[runs.start : runs.stop]], shape[place[runs.start : runs.stop]] = found
        lengths, empty = np.diff(edges), shape == 0
        lowest = np.minimum.reduceat(np.append(np.where(empty, _NOWHERE, origin), _NOWHERE), edges[:-1])
        start = np.where(touches := (lengths > 0) & (lowest < _NOWHERE), lowest, 0)
        walks = self.walks.add(lengths, np.where(empty, 0, origin - np.repeat(start, lengths)), shape)
        stream.walk.pieces[self.programs], stream.start.pieces[self.programs] = walks * touches, start
