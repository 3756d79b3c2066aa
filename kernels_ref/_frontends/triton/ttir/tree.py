"""A kernel as blocks of operations. Its only control flow is `scf.if`, `scf.for` and `scf.while`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kernels_ref._frontends.triton.ttir.types import Type
from kernels_ref.ir import KernelError

LOOPS = ("scf.for", "scf.while")
CONTROL = ("scf.if", *LOOPS)
LOADS = ("tt.load", "tt.descriptor_load")
STORES = ("tt.store", "tt.descriptor_store")
ATOMICS = ("tt.atomic_rmw", "tt.atomic_cas", "tt.descriptor_reduce")
ACCESSES = (*LOADS, *STORES, *ATOMICS)
DOT = "tt.dot"


class Place(NamedTuple):
    file: str
    line: int
    column: int


# Where an operation was written, and then each call that led there.
Location = tuple[Place, ...]


@dataclass(eq=False)
class Var:
    type: Type


@dataclass(eq=False)
class Block:
    """A `for` loop's arguments are its index and then what it carries. A `while` yields its condition first."""

    arguments: list[Var]
    ops: "list[Op]" = field(default_factory=list)
    yields: list[Var] = field(default_factory=list)

    def walk(self) -> "Iterator[Op]":
        """Its operations and those in its branches and loops, but not those that combine a reduction."""
        for op in self.ops:
            yield op
            for block in op.blocks if op.name in CONTROL else ():
                yield from block.walk()


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Var]
    results: list[Var]
    text: str
    """All that follows its name, for its attributes."""
    location: Location
    blocks: list[Block] = field(default_factory=list)

    @property
    def type(self) -> Type:
        return self.results[0].type

    @property
    def word(self) -> str:
        """The first word of its text: a comparison's predicate, an atomic's kind, or a grid's axis."""
        return self.text.split()[0].rstrip(",")

    @property
    def where(self) -> str:
        """Its line in the kernel, and not in Triton's own library."""
        own = [place for place in self.location if "/triton/language/" not in place.file] or self.location
        return f"{own[0].file}:{own[0].line}" if own else "the kernel"

    def attribute(self, name: str) -> str:
        match = re.search(rf'\b{name} = "?([\w.-]*)', self.text)
        return match[1] if match else ""

    def slip(self, message: str) -> KernelError:
        return KernelError(f"{self.where}: {message}")

    @property
    def address(self) -> list[Var]:
        """Of an access: the operands that say where it goes. Those are a pointer and any mask, or a descriptor's."""
        first = self.operands[0]
        if first.type.kind == "descriptor":
            return self.operands[: 1 + len(first.type.shape)]
        mask = {"tt.load": self.operands[1:2], "tt.atomic_cas": []}.get(self.name, self.operands[2:])
        return [first, *mask]

    @property
    def payload(self) -> list[Var]:
        """Of an access: what it writes or compares with, or what a load gives where it is masked."""
        rest = self.operands[1:]
        if self.name in ("tt.store", "tt.atomic_rmw"):
            return rest[:1]
        return rest[len(self.address) - 1 :]

    @property
    def tile(self) -> Type:
        """Of an access: the shape and the numbers that it moves."""
        return self.operands[0].type._replace(kind="number")

    @property
    def product(self) -> tuple[int, int, int]:
        """Of a dot: M, N and K. A batch counts as more rows."""
        columns = self.type.shape[-1]
        return self.type.elements // columns, columns, self.operands[0].type.shape[-1]
