"""A number beside each row of global memory, such as its log-sum-exp. It is never recorded, so it costs nothing."""

from collections.abc import Callable

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref.ir import Array


def note_rows(core: Core, view: View, function: Callable[..., Array], *columns: Tile) -> None:
    """Leave a function of some columns beside the rows of a view, if this run keeps notes."""
    if notes := core._values and core._values.notes():
        notes.store(view, _across(function(*[column._value for column in columns]), view))


def carry_notes(core: Core, source: View, target: View) -> None:
    """Rows that were made from those of `source` take their notes along."""
    if notes := core._values and core._values.notes():
        notes.store(target, _across(notes.load(source)[..., :1], target))


def _across(column: Array, view: View) -> Array:
    return np.broadcast_to(column, (*column.shape[:-1], view.shape[1]))
