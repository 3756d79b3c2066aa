"""What a launch is given, with no word of the library that holds it."""

from dataclasses import dataclass
from typing import NamedTuple

from kernels_ref.ir import Array


@dataclass(eq=False)
class Storage:
    """One allocation. Tensors that are views of each other share it."""

    size: int
    data: Array | None
    """Its very bytes, as uint8, so that a store changes the tensors. None if their values are not known."""


class Pointer(NamedTuple):
    """A tensor, as a kernel sees it: `offset` bytes into a storage."""

    name: str
    storage: Storage
    offset: int


class Descriptor(NamedTuple):
    """A tensor descriptor that the host has made. Strides are in elements."""

    base: Pointer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    pads_with_nan: bool = False


Argument = Pointer | Descriptor | int | float
