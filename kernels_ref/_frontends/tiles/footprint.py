"""How much of a core's memory a body needs: a tile lives from the operation that makes it to its last use."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.recorder import Recorder
from kernels_ref._frontends.tiles.work import Buffer
from kernels_ref.ir.formats import FORMATS


class Peak(NamedTuple):
    """The most bytes in use at once, and the buffers that make them up."""

    bytes: int
    buffers: Mapping[str, int]


Footprint = dict[str, Peak]


def footprint(recorder: Recorder, chip: Chip) -> Footprint:
    """The high-water mark of each of the chip's memory spaces."""
    tiles, flows = recorder.tiles, recorder.flows
    last = {number: at for at, flow in enumerate(flows) for number in (*flow.makes, *flow.reads)}
    # Times are doubled: an operation frees at the even moment if it works in place, else at the odd one.
    changes: list[tuple[int, int, int]] = []
    for at, flow in enumerate(flows):
        for number in flow.makes:
            if not tiles[number].copies:
                end = last[number]
                changes += [
                    (2 * at, 1, number),
                    (2 * end + (end == at or not flows[end].in_place), -1, number),
                ]
    for start, stop, staged in recorder.passes:  # a loop's buffers are held for as long as it runs
        for number in max(staged, key=lambda own: sum(tiles[n].bytes for n in own), default=[]):
            changes += [(2 * start, tiles[number].copies, number), (2 * stop - 1, -tiles[number].copies, number)]
        for number in (number for own in staged for number in own if last[number] >= stop):  # and some outlive it
            changes += [(2 * stop - 1, 1, number), (2 * last[number] + (not flows[last[number]].in_place), -1, number)]
    changes.sort()

    homes = {space: chip.home(space) for space in chip.spaces}
    used = dict.fromkeys(homes.values(), 0)
    highest = dict.fromkeys(used, (0, 0))
    for at, (_, copies, number) in enumerate(changes):
        home = homes[tiles[number].space]
        used[home] += copies * tiles[number].bytes
        if used[home] > highest[home][0]:
            highest[home] = used[home], at + 1

    def buffers(home: str, until: int) -> dict[str, int]:
        live: Counter[str] = Counter()
        for _, copies, number in changes[:until]:
            if homes[tiles[number].space] == home:
                live[tiles[number].name] += copies * tiles[number].bytes
        return dict(+live)

    return {home: Peak(most, buffers(home, until)) for home, (most, until) in highest.items()}


def declared(buffers: Mapping[str, Buffer]) -> Footprint:
    """The footprint of buffers that a launch fixes ahead."""
    sizes = {name: FORMATS[b.format].bytes(b.rows, b.width) * b.copies for name, b in buffers.items()}
    return {"scratch": Peak(sum(sizes.values()), sizes)}


def copies_that_fit(needs: Footprint, chip: Chip) -> int:
    """How many work items with this footprint a core holds at once. 0 means that even one overflows."""
    return min(chip.resident, *(int(chip.capacity(space) // max(1, peak.bytes)) for space, peak in needs.items()))
