"""From the addresses and the mask of an access to the 32-byte sectors that it touches."""

from typing import NamedTuple

import numpy as np

from kernels_ref._frontends.triton.evaluator.values import Part, Value, shared, total
from kernels_ref._frontends.triton.ttir.types import Type
from kernels_ref.ir import Array

SECTOR = 32
_NOWHERE = 2**62


class Footprints(NamedTuple):
    """Lanes differ in where they begin, and have few different shapes. A shape is some runs of sectors."""

    origin: Array
    """Each lane's first sector."""
    shape: Array
    """Each lane's."""
    runs: Array
    """For each shape, how many it has. They lie end to end in the next two, and count from the origin."""
    starts: Array
    lengths: Array
    requested: int
    """The bytes of all unmasked elements."""
    reach: tuple[int, int]
    """The first of those bytes, and one past the last."""
    work: int
    """The size of the largest array that it took to find all this."""


def footprints(offsets: Value, mask: Value, tile: Type, lanes: int) -> Footprints:
    number, moving = offsets.split()
    rows, arrays = shared([Part(number % SECTOR), *moving, *mask.parts])
    shapes = max(map(len, arrays))
    shape = np.arange(lanes) % shapes if rows is None else rows
    addends, conditions = arrays[: 1 + len(moving)], arrays[1 + len(moving) :]
    first, on, length = _rows(addends, conditions, tile, shapes)
    first = np.sort(np.where(on, first, _NOWHERE), axis=1)
    on, counts = first < _NOWHERE, on.sum(axis=1)

    low, high = first // SECTOR, -(-(first + length[:, None]) // SECTOR)
    opens, closes = on.copy(), on.copy()
    opens[:, 1:] &= (gap := low[:, 1:] > high[:, :-1])
    closes[:, :-1] &= gap
    lowest = np.where(counts > 0, low[:, 0], 0)
    starts, ends = (low - lowest[:, None])[opens], (high - lowest[:, None])[closes]

    sector = np.broadcast_to(number.ravel() // SECTOR, lanes)
    last = first[np.arange(shapes), counts - 1] + length
    live = slice(None) if counts.all() else counts[shape] > 0
    base, own = sector[live] * SECTOR, shape[live]
    reach = int((base + first[:, 0][own]).min(initial=_NOWHERE)), int((base + last[own]).max(initial=0))
    requested = int(np.bincount(shape, minlength=shapes) @ (counts * length))
    return Footprints(
        sector + lowest[shape], shape, opens.sum(axis=1), starts, ends - starts, requested, reach, on.size
    )


def _rows(addends: list[Array], conditions: list[Array], tile: Type, shapes: int) -> tuple[Array, Array, Array]:
    """Each shape as rows of adjoining bytes: [shapes, rows] of their starts, the same of their masks, and their length.

    A row lies along an axis of unit stride, if the mask cuts all rows alike with no holes. Else it is one element.
    """
    size, sides = tile.number.size, list(tile.shape)
    skipped, length = np.zeros(shapes, np.int64), np.full(shapes, size)
    for axis in range(len(sides), 0, -1):
        steps, cuts = ([own for own in arrays if own.shape[axis] > 1] for arrays in (addends, conditions))
        if not steps or any(own[0].size != own.shape[axis] for own in (*steps, *cuts)):
            continue
        along = total(steps).reshape(-1, sides[axis - 1])
        on = total(cuts).reshape(-1, sides[axis - 1]) if cuts else np.ones((1, 1), bool).repeat(sides[axis - 1], 1)
        if (np.diff(along) == size).all() and ((on[:, 1:] > on[:, :-1]).sum(axis=1) + on[:, 0] <= 1).all():
            skipped, length = skipped + along[:, 0] + size * on.argmax(axis=1), length * on.sum(axis=1)
            addends, conditions = ([own for own in arrays if own.shape[axis] == 1] for arrays in (addends, conditions))
            sides[axis - 1] = 1
            break

    def flat(data: Array) -> Array:
        return np.broadcast_to(data, (shapes, *sides)).reshape(shapes, -1)

    on = flat(total(conditions) if conditions else np.array(True)) & (length > 0)[:, None]
    return flat(total(addends)) + skipped[:, None], on, length
