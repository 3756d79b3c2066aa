"""What a core does for one work item: typed operations, in loops that stay one node however long they run."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from kernels_ref.ir.affine import Affine
from kernels_ref.ir.memory import Access

# Marks that are also counted: a reduction round, and a partial result that leaves its core.
MERGE, PARTIAL = "merge", "partial"


@dataclass(frozen=True, slots=True)
class Load:
    access: Access
    by_columns: bool = False
    """It asks for DRAM pages down each column in turn."""
    max_open: int = 0
    """The page requests that it may have open, or 0 for any number."""


@dataclass(frozen=True, slots=True)
class Store:
    access: Access


@dataclass(frozen=True, slots=True)
class Matmul:
    shape: tuple[int, int, int]
    """M, N and K."""
    format: str
    mode: str = ""
    read: int = 0
    """The operand bytes that it reads from the scratchpad."""
    handed: int = 0
    """The bytes that it takes from the vector unit and gives to it."""
    stage: str = ""
    operands: tuple[str, str] | None = None
    """The types that they are stored in, where one may have to be converted."""


@dataclass(frozen=True, slots=True)
class Vector:
    """`amount` elementwise instructions of one kind."""

    kind: Literal["alu", "exp"]
    amount: float
    mode: str = ""
    stage: str = ""


@dataclass(frozen=True, slots=True)
class Spill:
    """Registers that are saved to memory or fetched back. The item waits while they cross its core's port."""

    bytes: float
    stage: str = ""


@dataclass(frozen=True, slots=True)
class Mark:
    """An overhead that a profile prices, `amount` times over."""

    name: str
    amount: float = 1
    reader: bool = False
    """It holds up the core's later loads, and not the item's arithmetic."""
    stage: str = ""
    busy: bool = False
    """It takes the vector unit, so that other items on the core wait too."""


@dataclass(frozen=True, slots=True)
class Send:
    """One message to some ranks of the item's team. To several, it is a multicast."""

    ranks: tuple[Affine, ...]
    bytes: int
    line: str = field(default="", compare=False)
    room: int = 0
    """It waits while a receiver has this many of the sender's messages unread; with 0, never."""


@dataclass(frozen=True, slots=True)
class Receive:
    rank: Affine
    bytes: int
    line: str = field(default="", compare=False)


@dataclass(frozen=True, slots=True)
class Loop:
    trips: Affine
    """It depends on parameters alone."""
    body: tuple["Op | Loop", ...]
    stages: int = 1
    """The buffers of each load that lies directly in it. With 0, a load waits for all that comes before it."""
    edges: Affine | None = None
    """If its length varies with the loop around it: where its lengths are listed in the launch's `edges`.

    Its index then counts on from one visit to the next, and `trips` is the sum of them all.
    """


Work = Matmul | Vector | Spill | Mark
Op = Load | Store | Send | Receive | Work
# The numbers of the loops around an operation, outermost first.
Nest = tuple[int, ...]


class Placed(NamedTuple):
    op: Op
    nest: Nest

    @property
    def scope(self) -> int:
        """The number of its innermost loop, or 0 outside any."""
        return self.nest[-1] if self.nest else 0


class Program:
    """A body, and flat lists of what is in it. Loops are numbered from 1, in the order that they begin."""

    def __init__(self, *body: Op | Loop) -> None:
        self.body = body
        self.loops = [Loop(Affine(1), body)]
        """By number. Loop 0 is the whole body, once."""
        self.parents = [0]
        self.ops: list[Placed] = []
        self._list(body, ())
        self.transfers = [(op, nest) for op, nest in self.ops if isinstance(op, Load | Store)]
        self.talks = any(isinstance(op, Send | Receive) for op, _ in self.ops)

    def _list(self, body: tuple[Op | Loop, ...], nest: Nest) -> None:
        for part in body:
            if isinstance(part, Loop):
                self.loops.append(part)
                self.parents.append(nest[-1] if nest else 0)
                self._list(part.body, (*nest, len(self.loops) - 1))
            else:
                self.ops.append(Placed(part, nest))
