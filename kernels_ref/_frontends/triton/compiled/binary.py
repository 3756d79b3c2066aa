"""A compiled kernel, and how many of its programs a core holds."""

from dataclasses import dataclass
from functools import cached_property

from hwspecs.interface import Chip, Triton, chip_names, load_chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.triton.compiled.assembly import Assembly, Mix
from kernels_ref._frontends.triton.compiled.layouts import Dot, Layouts
from kernels_ref._frontends.triton.ttir.parse import parse
from kernels_ref._frontends.triton.ttir.tree import Block, Op

_REGISTER, _REGISTERS_AT_A_TIME = 4, 8
_COLUMN_BYTES = 512


@dataclass(frozen=True, eq=False)
class Binary:
    name: str
    ttir: str
    ttgir: str
    assembly: str
    warps: int
    threads: int
    shared: int
    """The bytes of scratchpad that a program takes."""
    registers: int
    """Of a thread, as are the words that it spills."""
    spills: int
    floats: bool
    """Whether its launches know the values of floats."""
    tensor_columns: int = 0
    """Of tensor memory."""

    @cached_property
    def kernel(self) -> Block:
        return parse(self.ttir, self.floats)

    @cached_property
    def layouts(self) -> Layouts:
        return Layouts(self.ttgir)

    @cached_property
    def mixes(self) -> dict[Op | None, Mix]:
        return Assembly(self.assembly).mixes(self.kernel, self.threads)

    def dot(self, op: Op) -> Dot:
        return self.layouts.dots.get(op.location, Dot("fma"))

    def occupancy(self, chip: Chip) -> tuple[int, str]:
        """The programs on a core at once, and what there is no more of."""
        target, reserved = target_of(chip), sum(m.reserved for m in chip.memories.values() if m.holds == "scratch")
        limits = {
            "shared memory": int((chip.capacity("scratch") + reserved) // max(1, self.shared + reserved)),
            "registers": warps_that_fit(chip, self.registers) // self.warps,
            "warps": target.warps // self.warps,
            "programs": target.programs,
        }
        if self.tensor_columns and chip.accumulators:
            limits["tensor memory"] = int(chip.accumulators.capacity // (_COLUMN_BYTES * self.tensor_columns))
        return min(limits.values()), min(limits, key=limits.__getitem__)


def warps_that_fit(chip: Chip, registers: int) -> int:
    """Each scheduler has its own share of the register file."""
    target = target_of(chip)
    each = max(1, -(-registers // _REGISTERS_AT_A_TIME)) * _REGISTERS_AT_A_TIME * _REGISTER * target.warp_size
    return int(chip.capacity("registers") / target.schedulers // each) * target.schedulers


def target_of(chip: Chip) -> Triton:
    if chip.triton is None:
        others = ", ".join(name for name in chip_names() if load_chip(name).triton)
        raise Refusal(
            f"{chip.name} names no Triton target. These chips do: {others}. In a chip file of your own, set "
            'triton.target, as in "cuda:90" or "hip:gfx942".'
        )
    return chip.triton
