"""From TTGIR: how each dot is shared among warps, and how many buffers each load has."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from kernels_ref._frontends.triton.ttir.text import Line, functions
from kernels_ref._frontends.triton.ttir.tree import Location
from kernels_ref._frontends.triton.ttir.types import Number, types_in

_DOT = re.compile(r"= (?:tt\.dot|ttng\.warp_group_dot) %.* : (\S+)<(?:\d+x)+(\w+).* \* .* -> tensor<[^,]*, (#\w+)>")
_TENSOR_DOT = re.compile(r"ttng\.tc_gen5_mma\w* %.* : !ttg\.memdesc<(\d+)x\d+x(\w+), #\w+, (#\w+)")
_TENSOR_ROWS = 128
_BUFFERS = re.compile(r"ttg\.local_alloc\s+: \(\) -> !ttg\.memdesc<(\d+)x")


class Dot(NamedTuple):
    instruction: str
    """tcgen05, wgmma, mma, mfma, or fma for a dot that the vector unit does."""
    warps: tuple[int, int] = (1, 1)
    """Down the result, and across it."""
    least: tuple[int, int] = (1, 1)
    """The rows and columns of one warp's instruction."""
    left_in_scratchpad: bool = False
    operand: Number | None = None
    """The type that is multiplied. The compiler widens one that the chip has no instruction for."""


class Layouts:
    """By the location of the operation in TTIR that each comes from."""

    def __init__(self, ttgir: str) -> None:
        aliases = dict(re.findall(r"^(#\w+) = (#ttg\..*)$", ttgir, re.MULTILINE))
        self.dots: dict[Location, Dot] = {}
        self.buffers: dict[Location, int] = {}
        # With no copies straight to the scratchpad, a tile waits in registers, which are one more buffer.
        in_registers = not re.search(r"async_\w*copy|load_to_local", ttgir)
        for line in _walk(functions(ttgir)):
            if dot := _DOT.search(line.text):
                found = _dot(aliases.get(dot[3], ""), "memdesc" in dot[1])
                self.dots.setdefault(line.location, found._replace(operand=types_in(dot[2])[0].number))
            elif dot := _TENSOR_DOT.search(line.text):
                # One thread issues it, so its rows are cut only where tensor memory has no more.
                parts, number = (-(-int(dot[1]) // _TENSOR_ROWS), 1), types_in(dot[2])[0].number
                self.dots.setdefault(line.location, Dot("tcgen05", parts, (1, 1), dot[3] == "#smem", number))
            elif buffers := _BUFFERS.search(line.text):
                self.buffers[line.location] = int(buffers[1]) + in_registers


def _dot(layout: str, left_in_scratchpad: bool) -> Dot:
    def sides(name: str) -> list[int]:
        return [int(side) for side in re.findall(rf"{name} = \[([^\]]*)\]", layout)[0].split(",")]

    if "instrShape" not in layout:
        return Dot("fma")
    instruction = "mfma" if "amd" in layout else "wgmma" if "versionMajor = 3" in layout else "mma"
    (*batch, down, across), shape = sides("warpsPerCTA"), sides("instrShape")
    rows, columns = shape[-2:] if instruction == "mma" else shape[:2]
    return Dot(instruction, (down * (batch[0] if batch else 1), across), (rows, columns), left_in_scratchpad)


def _walk(lines: list[Line]) -> Iterator[Line]:
    for line in lines:
        yield line
        for region in line.regions:
            yield from _walk(region)
