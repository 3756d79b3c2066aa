"""From recorded tasks to the IR: slots become parameters, and views become accesses."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from kernels_ref import ir
from kernels_ref._frontends.tiles.bounds import check_bounds, check_ranks
from kernels_ref._frontends.tiles.layout import Layout
from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Index, Message, Part, Repeat, Transfer
from kernels_ref._frontends.tiles.skeleton import Skeleton
from kernels_ref._frontends.tiles.slots import (
    ACROSS,
    COUNT,
    DOWN,
    HEADS,
    SEQUENCES,
    START,
    STOP,
    first_parameters,
    parameters,
)
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._frontends.tiles.work import Items
from kernels_ref.ir import Affine, coordinate, parameter


class Addresses:
    """Lowers the operations of one skeleton. `slots` are those of any of its tasks.

    An item's coordinates are its sequence, and then its head divided by each of `shares`.
    """

    def __init__(self, slots: Sequence[Any], layouts: Mapping[str, Layout], shares: list[int]) -> None:
        self._slots, self._layouts, self._shares = slots, layouts, shares
        self._firsts = first_parameters(slots)
        self._known: dict[tuple[int, tuple[Index | None, ...]], ir.Access] = {}

    def lower(self, parts: Sequence[Part], unrolled: tuple[int | None, ...] = ()) -> tuple[ir.Op | ir.Loop, ...]:
        """`unrolled` has the iteration of each loop around `parts`, or None for one that is folded."""
        return tuple([self._lower(part, unrolled) for part in parts])

    def access(self, slot: int, indices: tuple[Index | None, ...]) -> ir.Access:
        if (slot, indices) not in self._known:
            self._known[slot, indices] = self._access(self._slots[slot], self._firsts[slot], *indices)
        return self._known[slot, indices]

    def _lower(self, part: Part, unrolled: tuple[int | None, ...]) -> ir.Op | ir.Loop:
        match part:
            case Repeat():
                trips = parameter(self._firsts[part.slot] + COUNT) if part.iteration is None else Affine(1)
                return ir.Loop(trips, self.lower(part.parts, (*unrolled, part.iteration)), part.stages)
            case Transfer():
                access = self.access(part.slot, tuple([_fixed(index, unrolled) for index in part.indices]))
                return ir.Load(access, part.by_columns, part.max_open) if part.loads else ir.Store(access)
            case Message():
                ranks = tuple([parameter(self._firsts[slot]) for slot in part.slots])
                if part.sends:
                    return ir.Send(ranks, part.bytes, part.line, part.room)
                return ir.Receive(ranks[0], part.bytes, part.line)
        return part

    def _access(self, view: View, first: int, down: Index | None, across: Index | None) -> ir.Access:
        tensor, pack, share, stride, joined, whole, _, picks, _ = view._place
        layout = self._layouts[tensor.name]
        table = layout.picked(tensor, picks) if picks else layout.table(tensor, joined)
        base, entry = Affine(), Affine()
        if tensor.shape[1] > 1:
            step = layout.head_stride
            base = coordinate(1 + self._shares.index(share), stride * step) + parameter(first + HEADS, step)
        if tensor.shape[0] > 1 and not joined:
            step = layout.sequence_stride if table is None else picks.length if picks else tensor.shape[2]
            own = coordinate(0, step) + parameter(first + SEQUENCES, step)
            base, entry = (base + own, entry) if table is None else (base, own)
        rows = self._span(first + DOWN, view._down.tile, down)
        columns = self._span(first + ACROSS, view._across.tile, across)
        ways = pack // layout.woven
        return ir.Access(layout.buffer(tensor), rows, columns, base, ways, layout.head_stride, table, entry, whole)

    def _span(self, extent: int, tile: int, index: Index | None) -> ir.Span:
        start = parameter(extent)
        if index is None:
            return ir.Span(start, start + parameter(extent + 1), tile)
        blocks, size = self._firsts[index.slot], self._slots[index.slot].size
        first = start + parameter(blocks + START) + Affine(index.iteration * size)
        return ir.Span(first, start + parameter(blocks + STOP), size, index.depth)


def head_shares(placed: Placed) -> list[int]:
    """Each number by which some view of a launch divides an item's head."""
    return sorted({view._place.share for view in placed.views})


def lower(placed: Placed, layouts: Mapping[str, Layout]) -> ir.Launch:
    launch, items, shares = placed.launch, placed.launch.items, head_shares(placed)
    members: dict[Skeleton, list[int]] = {}
    for number, recorded in enumerate(placed.tasks):
        members.setdefault(recorded.skeleton, []).append(number)
    groups, sizes = [], np.array([task.count for task in items.tasks])
    for skeleton, numbers in members.items():
        rows = np.array([parameters(placed.tasks[number].slots) for number in numbers], np.int64)
        slots = placed.tasks[numbers[0]].slots
        if sizes[numbers].max() > 1:
            rows = np.concatenate([placed.tasks[number].parameter_rows() for number in numbers])
        check_bounds(skeleton, slots, rows, placed.reach[:, np.repeat(numbers, sizes[numbers])])
        groups.append(ir.Tasks(ir.Program(*Addresses(slots, layouts, shares).lower(skeleton.recorder.parts)), rows))
    order = np.concatenate(list(members.values()))
    firsts = (np.cumsum(sizes[order]) - sizes[order])[np.argsort(order)]
    coordinates = np.empty((len(items), 1 + len(shares)), np.int32)
    for column, values in enumerate([items.sequence, *(items.head // share for share in shares)]):
        coordinates[:, column] = values
    return ir.Launch(
        name=launch.name,
        groups=groups,
        task=firsts[items.task] + items.members,
        coordinates=coordinates,
        cores=placed.cores,
        resident=placed.resident,
        core=items.core,
        cluster=launch.cluster,
        teams=_teams(placed) if any(tasks.program.talks for tasks in groups) else None,
        overlap=launch.overlap,
        strands=launch.strands,
        chained=launch.chained,
        columns=launch.columns,
        generation=placed.generation,
        label=partial(_label, items),
    )


def _fixed(index: Index | None, unrolled: tuple[int | None, ...]) -> Index | None:
    if index is None or index.depth is None or (iteration := unrolled[index.depth]) is None:
        return index
    return Index(index.slot, None, iteration)


def _teams(placed: Placed) -> ir.Teams:
    items = placed.launch.items
    teams, ranks = np.array([(task.team, task.rank) for task in items.tasks], np.int64).T
    names, team = np.unique(teams, return_inverse=True)
    place = items.sequence.astype(np.int64) * (items.head.max() + 1) + items.head
    found = ir.Teams(np.unique(place * len(names) + team[items.task], return_inverse=True)[1], ranks[items.task])
    check_ranks(placed, found)
    return found


def _label(items: Items, item: int) -> str:
    team = items.tasks[items.task[item]].team
    return f"sequence {items.sequence[item]}, head {items.head[item]}" + (f", team {team}" if team else "")
