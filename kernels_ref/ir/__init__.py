"""The intermediate representation: all that the executor and the engine see of a kernel.

A front end writes it. It has launches, programs, loops, operations and accesses, and no word of what they compute.
"""

from kernels_ref.ir.affine import Affine, coordinate, for_tasks, parameter, slopes
from kernels_ref.ir.counts import Counts, Lowered, count, native_products
from kernels_ref.ir.errors import Deadlock, KernelError
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.ir.launch import Launch, Tasks, Teams
from kernels_ref.ir.memory import BASE, BOTTOM, ENTRY, LEFT, RIGHT, TOP, Access, Buffer, Span, Table, row_bytes
from kernels_ref.ir.program import (
    MERGE,
    PARTIAL,
    Load,
    Loop,
    Mark,
    Matmul,
    Op,
    Program,
    Receive,
    Send,
    Spill,
    Store,
    Vector,
    Work,
)

__all__ = [
    "BASE", "BOTTOM", "ENTRY", "FORMATS", "LEFT", "MERGE", "PARTIAL", "RIGHT", "TOP", "Access", "Affine", "Array",
    "Buffer", "Counts", "Deadlock", "KernelError", "Launch", "Load", "Loop", "Lowered", "Mark", "Matmul", "Op",
    "Program", "Receive", "Send", "Span", "Spill", "Store", "Table", "Tasks", "Teams", "Vector", "Work",
    "coordinate", "count", "for_tasks", "native_products", "parameter", "row_bytes", "slopes",
]  # fmt: skip
