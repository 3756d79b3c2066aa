"""What launches add up to: bytes, FLOPs and messages. None of it is modelled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Protocol

from hwspecs.interface import Chip
from kernels_ref.ir.launch import Launch
from kernels_ref.ir.memory import Buffer
from kernels_ref.ir.program import Load, Mark, Matmul, Op, Receive, Send


@dataclass
class Counts:
    """Totals over work items. Bytes are what cores requested of global memory, by buffer."""

    read: Counter[str] = field(default_factory=Counter)
    written: Counter[str] = field(default_factory=Counter)
    buffers: dict[str, Buffer] = field(default_factory=dict)
    operations: int = 0
    flops: int = 0
    products: set[tuple[str, str]] = field(default_factory=set)
    """The formats and modes of its matmuls."""
    instructions: Counter[str] = field(default_factory=Counter)
    """Native matrix instructions, under the vendor's name for them."""
    marks: Counter[str] = field(default_factory=Counter)
    sent: int = 0
    received: int = 0
    handed: int = 0
    """Bytes between matrix and vector units, which are traffic only where they share no memory."""

    @property
    def distinct(self) -> dict[str, int]:
        """At most how many different bytes of each buffer are touched."""
        return {name: min(own.size, self.read[name] + self.written[name]) for name, own in self.buffers.items()}


class Lowered(Protocol):
    """What any front end makes of a call."""

    @property
    def chip(self) -> Chip: ...
    @property
    def launches(self) -> list[Launch]: ...
    @property
    def counts(self) -> list[Counts]: ...


def count(*launches: Launch, chip: Chip) -> Counts:
    """Add up the operations of all work items of some launches."""
    counts = Counts()
    for launch in launches:
        for tasks, numbers in launch.each_group():
            repeats, program = launch.repeats[numbers], tasks.program
            runs = (repeats @ tasks.runs).tolist()
            for placed in program.ops:
                _add(counts, placed.op, runs[placed.scope], chip)
            for (op, _), size in zip(program.transfers, (repeats @ tasks.moved).tolist(), strict=True):
                if runs[0] and not (buffer := op.access.buffer).on_chip:
                    counts.buffers[buffer.name] = buffer
                    (counts.read if isinstance(op, Load) else counts.written)[buffer.name] += size
    return counts


def native_products(op: Matmul, chip: Chip) -> tuple[int, int]:
    """The native products that a matmul is padded to, and the FLOPs of one."""
    m, n, k = chip.rate("matmul", op.format, op.mode).shape
    return -(-op.shape[0] // m) * -(-op.shape[1] // n) * -(-op.shape[2] // k), 2 * m * n * k


def _add(counts: Counts, op: Op, times: int, chip: Chip) -> None:
    counts.operations += times
    match op:
        case Matmul():
            products, flops = native_products(op, chip)
            counts.flops += times * products * flops
            counts.handed += times * op.handed
            counts.products.add((op.format, op.mode))
            if (unit := chip.units[chip.rate("matmul", op.format, op.mode).unit]).kind == "matrix":
                counts.instructions[unit.mode_instructions.get(op.mode, unit.instruction)] += times * products
        case Mark():
            counts.marks[op.name] += times
        case Send():
            counts.sent += times * op.bytes
        case Receive():
            counts.received += times * op.bytes
