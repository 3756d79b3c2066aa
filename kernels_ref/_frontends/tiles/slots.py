"""A task's row of parameters: the numbers inside the views, blocks and peers that fill its slots."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from kernels_ref._frontends.tiles.tensors import Blocks, View

# Where each number lies among those of its slot. An extent is its start, and then its length. A peer has its rank.
DOWN, ACROSS, SEQUENCES, HEADS = 0, 2, 4, 5
START, STOP, COUNT = range(3)


def parameters(slots: Sequence[Any]) -> list[int]:
    row: list[int] = []
    for slot in slots:
        if type(slot) is View:
            row += (slot._down.start, slot._down.real, slot._across.start, slot._across.real, *slot._shift)
        elif type(slot) is Blocks:
            row += (slot._start, slot._stop, slot._count)
        else:
            row.append(slot._rank)
    return row


def first_parameters(slots: Sequence[Any]) -> list[int]:
    """Where each slot's numbers begin."""
    return list(accumulate((len(parameters([slot])) for slot in slots), initial=0))
