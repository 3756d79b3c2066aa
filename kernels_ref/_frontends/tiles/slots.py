"""A task's row of parameters: the numbers inside the views, blocks and peers that fill its slots."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from kernels_ref._frontends.tiles.tensors import Blocks, View
from kernels_ref.ir import Array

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


def unplaced(slots: Sequence[Any], row: Sequence[int]) -> tuple[int, ...]:
    """A row of parameters, without those that only say at which row of its buffer a view starts."""
    kept = list(row)
    for slot, at in zip(slots, first_parameters(slots), strict=False):
        if type(slot) is View:
            kept[at + DOWN] = kept[at + SEQUENCES] = kept[at + HEADS] = 0
    return tuple(kept)


def between(first: Sequence[Any], last: Sequence[Any], count: int) -> Array:
    """The rows of `count` tasks whose numbers go in even steps from those of one to those of another."""
    low, high = (np.array(parameters(slots), np.int64) for slots in (first, last))
    rows: Array = low + (high - low) * np.arange(count)[:, None] // max(1, count - 1)
    for slot, at in zip(first, first_parameters(first), strict=False):
        if type(slot) is Blocks:
            rows[:, at + COUNT] = np.maximum(slot._at_least, -((rows[:, at + START] - rows[:, at + STOP]) // slot.size))
    return rows


def first_parameters(slots: Sequence[Any]) -> list[int]:
    """Where each slot's numbers begin."""
    return list(accumulate((len(parameters([slot])) for slot in slots), initial=0))
