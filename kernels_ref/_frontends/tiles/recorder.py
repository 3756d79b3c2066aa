"""The operations that a body leaves behind, and the folding of its loops."""

import math
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kernels_ref._frontends.tiles.tensors import Block, Blocks, Unfoldable
from kernels_ref._frontends.tiles.variables import plain_locals
from kernels_ref.ir import Work

# Two would show that iterations repeat; the third shows that the state carried between them does too.
FOLDED_ITERATIONS = 3


class Index(NamedTuple):
    """A block of the `Blocks` in a slot: the current one of the loop at `depth`, or else the one at `iteration`."""

    slot: int
    depth: int | None = None
    iteration: int = 0


@dataclass(frozen=True, slots=True)
class Transfer:
    """A load or store of the view in a slot. It gets its address when it is lowered."""

    loads: bool
    slot: int
    indices: tuple[Index | None, ...]
    """For its rows and for its columns."""
    by_columns: bool = False
    max_open: int = 0
    line: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Message:
    """A send to the peers in some slots, or a receive from one."""

    sends: bool
    slots: tuple[int, ...]
    bytes: int
    line: str = field(default="", compare=False)
    room: int = 0
    shapes: tuple[tuple[int, int], ...] = field(default=(), compare=False)


@dataclass(frozen=True, slots=True)
class Repeat:
    """A folded loop over the `Blocks` in a slot, or, with an `iteration`, just that one."""

    slot: int
    stages: int
    parts: tuple["Part", ...]
    iteration: int | None = None


Action = Work | Transfer | Message
Part = Action | Repeat


class Storage(NamedTuple):
    """The room that a tile takes. One that is loaded in a loop has a copy for each stage."""

    name: str
    space: str
    bytes: int
    copies: int


class Flow(NamedTuple):
    """The tiles that an operation read and made, by number."""

    op: Action
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    in_place: bool


class Pass(NamedTuple):
    """One run of a loop: the flows that it spans, and the tiles that each iteration loads."""

    start: int
    stop: int
    staged: list[list[int]]


class _Level(NamedTuple):
    """One iteration that is being recorded."""

    block: Block | None
    stages: int
    parts: list[Part]
    staged: list[int]


class Enough(BaseException):
    """A recorder has all the operations that it was asked for."""


class Recorder:
    """Collects a body's operations, or the first `most`. If `folding`, each loop is run three times and kept once."""

    def __init__(self, folding: bool, spaces: Collection[str], most: float = math.inf) -> None:
        self.folding, self.spaces, self._most = folding, spaces, most
        self.parts: list[Part] = []
        self.flows: list[Flow] = []
        self.tiles: list[Storage] = []
        self.passes: list[Pass] = []
        self.fault = ""
        self._levels = [_Level(None, 0, self.parts, [])]

    @property
    def looping(self) -> bool:
        return len(self._levels) > 1

    def add(self, flow: Flow) -> None:
        if len(self.flows) >= self._most:
            raise Enough
        self.flows.append(flow)
        self._levels[-1].parts.append(flow.op)

    def hold(self, name: str, space: str, size: int, staged: bool) -> int:
        """Give a new tile its number."""
        level, number = self._levels[-1], len(self.tiles)
        self.tiles.append(Storage(name, space, size, level.stages if staged else 0))
        if staged:
            level.staged.append(number)
        return number

    def index(self, block: Block) -> Index:
        """How an operation names a block."""
        for depth, level in enumerate(self._levels[1:]):
            if level.block is block:
                return Index(block._blocks._slot, depth)
        if self.folding:
            raise Unfoldable("a block is used outside its own iteration")
        return Index(block._blocks._slot, None, block.index)

    def loop(self, blocks: Blocks, stages: int) -> Iterator[Block]:
        start, finished = len(self.flows), False
        rounds: list[_Level] = []
        states = []
        try:
            for index in range(FOLDED_ITERATIONS if self.folding and blocks else blocks._count):
                block = Block(blocks, None if self.folding else index)
                rounds.append(_Level(block, stages, [], []))
                self._levels.append(rounds[-1])
                yield block
                if self.folding:
                    states.append(plain_locals(sys._getframe(1)))
                    if self._levels[-1] is not rounds[-1]:
                        raise Unfoldable("two loops run side by side")
                self._end(rounds[-1])
            finished = True
        finally:  # also reached by a break
            if rounds:
                self._end(rounds[-1])
            self.passes.append(Pass(start, len(self.flows), [level.staged for level in rounds]))
            if self.folding:
                self.fault = self.fault or (
                    _difference(rounds, states) if finished else "the body breaks out of a loop"
                )
                self._levels[-1].parts.extend(Repeat(blocks._slot, stages, tuple(own.parts)) for own in rounds[:1])

    def finish(self) -> None:
        """The body has returned."""
        if self.looping:
            self.fault = "the body leaves a loop unfinished"
            self._end(self._levels[1])

    def _end(self, level: _Level) -> None:
        """End an iteration, and any that began inside it and are still open, as those of a loop beside it are."""
        while any(own is level for own in self._levels):
            block, stages, parts, _ = self._levels.pop()
            if block and not self.folding:
                self._levels[-1].parts.append(Repeat(block._blocks._slot, stages, tuple(parts), block.index))


def expanded(parts: Sequence[Part], slots: Sequence[Any]) -> list[Part]:
    """Some parts with every loop written out, as an unrolled recording has them."""
    found: list[Part] = []
    for part in parts:
        if isinstance(part, Repeat) and part.iteration is None:
            inner = tuple(expanded(part.parts, slots))
            found += [replace(part, parts=inner, iteration=n) for n in range(slots[part.slot]._count)]
        else:
            found.append(part)
    return found


def actions(parts: Sequence[Part], slots: Sequence[Any]) -> Iterator[Action]:
    """The operations of some parts, in the order that they run."""
    for part in parts:
        if not isinstance(part, Repeat):
            yield part
            continue
        for _ in range(slots[part.slot]._count if part.iteration is None else 1):
            yield from actions(part.parts, slots)


def iterations(parts: Sequence[Part], slots: Sequence[Any]) -> int:
    """The iterations of all folded loops."""
    loops = [part for part in parts if isinstance(part, Repeat) and part.iteration is None]
    return sum(slots[loop.slot]._count * (1 + iterations(loop.parts, slots)) for loop in loops)


def _difference(rounds: list[_Level], states: list[dict[str, object]]) -> str:
    if any(level.parts != rounds[0].parts for level in rounds):
        return "a loop's iterations do different things"
    changed = [name for state in states for name in state | states[0] if state.get(name) != states[0].get(name)]
    return f"the variable '{changed[0]}' changes from one iteration to the next" if changed else ""
