"""The operations that a body leaves behind, and the folding of its loops."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import NamedTuple

from hwspecs.interface import Space
from kernels_ref._frontends.tiles.tensors import Block, Blocks, Unfoldable

# Two would show that iterations repeat; the third shows that the state carried between them does too.
FOLDED_ITERATIONS = 3


class Op(NamedTuple):
    """One tile operation, with no trace of which tiles it touched or where they point.

    load, store   `slots` is the view; `block` is (blocks' slot, iteration or None for the current, axis)
    matmul        `shape` is (m, n, k); `amount` is the bytes read from the scratchpad
    alu, exp      `amount` is operations
    send, receive `slots` are the peers; `amount` is bytes
    mark          `name` and `amount` are for a profile to price
    """

    kind: str
    stage: str
    amount: float = 0.0
    shape: tuple[int, ...] = ()
    format: str = ""
    name: str = ""
    """A mode, a mark's name, or a load's page order."""
    slots: tuple[int, ...] = ()
    block: tuple[int, int | None, int] | None = None
    limit: int = 0
    """The page requests that a load may have open, or 0 for any number."""
    reader: bool = False
    """A mark that holds up loads rather than arithmetic."""
    handed: int = 0
    """The bytes that a matmul takes from the vector unit and gives to it."""


class Loop(NamedTuple):
    """A folded loop over the blocks in `slot`, or, with an `iteration`, just that one."""

    slot: int
    stages: int
    ops: tuple[Op, ...]
    iteration: int | None = None


class Storage(NamedTuple):
    """The room that a tile takes."""

    name: str
    space: Space
    bytes: int
    copies: int


class Flow(NamedTuple):
    """The tiles that an operation read and made, by number."""

    op: Op
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    in_place: bool
    line: str


class Recorder:
    """Collects a body's operations. If `folding`, each loop is run three times and kept once."""

    def __init__(self, folding: bool) -> None:
        self.folding = folding
        self.parts: list[Op | Loop] = []
        self.flows: list[Flow] = []
        self.tiles: list[Storage] = []
        self.spans: list[tuple[int, int, int]] = []
        """Where each loop starts, ends its first iteration, and ends, among the flows."""
        self.block: Block | None = None
        self.stages = 0
        self.fault = ""
        self._ops: list[Op] | None = None

    def add(self, flow: Flow) -> None:
        self.flows.append(flow)
        if self._ops is None:
            self.parts.append(flow.op)
        else:
            self._ops.append(flow.op)

    def reference(self, block: Block, axis: int) -> tuple[int, int | None, int]:
        """How an operation names a block."""
        if block is not self.block and self.folding:
            raise Unfoldable("a block is used outside its own iteration")
        return block._blocks._slot, None if block is self.block else block._index, axis

    def loop(self, blocks: Blocks, stages: int) -> Iterator[Block]:
        if self.block is not None:
            if self.folding:
                raise Unfoldable("one core.loop runs inside another")
            yield from (Block(blocks, index) for index in range(blocks._count))
            return
        start, rounds, states = len(self.flows), [], []
        finished = False
        try:
            for index in range(FOLDED_ITERATIONS if self.folding and blocks else blocks._count):
                self.block, self.stages = Block(blocks, None if self.folding else index), stages
                self._ops = []
                rounds.append(self._ops)
                yield self.block
                if self.folding:
                    states.append(_plain_locals())
            finished = True
        finally:  # also reached by a break
            self.block, self._ops, self.stages = None, None, 0
            self.spans.append((start, start + len(rounds[0] if rounds else ()), len(self.flows)))
            if not self.folding:
                self.parts += [Loop(blocks._slot, stages, tuple(ops), i) for i, ops in enumerate(rounds)]
            elif not finished:
                self.fault = "the body breaks out of a loop"
            elif any(ops != rounds[0] for ops in rounds):
                self.fault = "a loop's iterations do different things"
            elif any(state != states[0] for state in states):
                changed = next(name for name in states[-1] if states[0].get(name) != states[-1][name])
                self.fault = f"the variable '{changed}' changes from one iteration to the next"
            elif rounds:
                self.parts.append(Loop(blocks._slot, stages, tuple(rounds[0])))


def _plain_locals() -> dict[str, object]:
    """The looping function's counters and list lengths, which would make later iterations differ."""
    frame: FrameType | None = sys._getframe(2)
    return {
        name: len(value) if isinstance(value, list | dict | set) else repr(value)
        for name, value in (frame.f_locals if frame else {}).items()
        if isinstance(value, int | float | str | list | dict | set)
    }
