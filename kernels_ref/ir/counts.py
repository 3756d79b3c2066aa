"""What a schedule's recordings add up to: bytes, FLOPs, messages and reduction rounds. None of it is modelled."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._calls.prepare import Schedule, Scheduled
from kernels_ref._frontends.tiles.recorder import Loop, Op
from kernels_ref._frontends.tiles.skeleton import Recorded, Skeleton
from kernels_ref._frontends.tiles.tensors import Blocks, Peer, Tensor, View


@dataclass
class Counts:
    """Totals over work items. Bytes are what cores requested of global memory, by tensor."""

    read: Counter[str] = field(default_factory=Counter)
    written: Counter[str] = field(default_factory=Counter)
    tensors: dict[str, Tensor] = field(default_factory=dict)
    flops: int = 0
    instructions: Counter[str] = field(default_factory=Counter)
    """Native matrix instructions, under the vendor's name for them."""
    marks: Counter[str] = field(default_factory=Counter)
    sent: int = 0
    received: int = 0
    handed: int = 0
    """Bytes between matrix and vector units, which are traffic only where they share no memory."""

    def by_label(self, sizes: Counter[str]) -> Counter[str]:
        labelled: Counter[str] = Counter()
        for name, size in sizes.items():
            labelled[self.tensors[name].label or name] += size
        return labelled


def count(*launches: Scheduled, chip: Chip) -> Counts:
    """Add up the operations of all work items of some launches."""
    counts = Counts()
    for scheduled in launches:
        repeats = np.bincount(scheduled.launch.items.task, minlength=len(scheduled.tasks)).tolist()
        runs: dict[Skeleton, list[int]] = {}
        outlines: dict[Skeleton, tuple[list[Loop], list[tuple[int, Op]]]] = {}
        for (_, skeleton, slots), repeat in zip(scheduled.tasks, repeats, strict=True):
            if skeleton not in runs:
                outlines[skeleton] = _outline(skeleton)
                runs[skeleton] = [0] * (len(outlines[skeleton][0]) + 1)
            loops, accesses = outlines[skeleton]
            spans = [iterations(loop, slots) for loop in loops] + [range(1)]
            runs[skeleton] = [total + repeat * len(span) for total, span in zip(runs[skeleton], spans, strict=True)]
            for section, op in accesses if repeat else ():
                tensor = slots[op.slots[0]]._place.tensor
                if not tensor.on_chip:
                    counts.tensors[tensor.name] = tensor
                    sizes = counts.read if op.kind == "load" else counts.written
                    sizes[tensor.name] += repeat * moved(op, slots, spans[section])
        for skeleton, totals in runs.items():
            straight = tuple(part for part in skeleton.parts if isinstance(part, Op))
            for ops, times in zip([*(loop.ops for loop in outlines[skeleton][0]), straight], totals, strict=True):
                _add(counts, ops, times, chip)
    return counts


def iterations(loop: Loop, slots: list[Any]) -> range:
    return range(slots[loop.slot]._count) if loop.iteration is None else range(loop.iteration, loop.iteration + 1)


def moved(op: Op, slots: list[Any], span: range) -> int:
    """The bytes that a load or store moves over some iterations of its loop."""
    view: View = slots[op.slots[0]]
    place = view._place
    rows, width = (view._down.tile, view._across.tile) if place.whole else (view._down.real, view._across.real)
    if op.block is None:
        return place.tensor.bytes(rows, width) * len(span)
    slot, fixed, axis = op.block
    blocks: Blocks = slots[slot]
    first, stop, times = (span.start, span.stop, 1) if fixed is None else (fixed, fixed + 1, len(span))
    reach = stop * blocks.size if place.whole else min(stop * blocks.size, blocks._stop - blocks._start)
    reach = max(0, reach - first * blocks.size)
    return times * (place.tensor.bytes(rows, reach) if axis else place.tensor.bytes(reach, width))


def native_products(op: Op, chip: Chip) -> tuple[int, int]:
    """The native products that a matmul is padded to, and the FLOPs of one."""
    m, n, k = chip.rate("matmul", op.format, op.name).shape
    return -(-op.shape[0] // m) * -(-op.shape[1] // n) * -(-op.shape[2] // k), 2 * m * n * k


def _outline(skeleton: Skeleton) -> tuple[list[Loop], list[tuple[int, Op]]]:
    """A skeleton's loops, and each access with the number of its loop: -1 outside any."""
    loops = [part for part in skeleton.parts if isinstance(part, Loop)]
    ops = [(-1, part) for part in skeleton.parts if isinstance(part, Op)]
    ops += [(number, op) for number, loop in enumerate(loops) for op in loop.ops]
    return loops, [(number, op) for number, op in ops if op.kind in ("load", "store")]


def _add(counts: Counts, ops: tuple[Op, ...], times: int, chip: Chip) -> None:
    for op in ops:
        if op.kind == "matmul":
            products, flops = native_products(op, chip)
            counts.flops += times * products * flops
            counts.handed += times * op.handed
            if (unit := chip.units[chip.rate("matmul", op.format, op.name).unit]).kind == "matrix":
                counts.instructions[unit.instruction] += times * products
        elif op.kind == "mark":
            counts.marks[op.name] += times
        elif op.kind == "send":
            counts.sent += times * int(op.amount)
        elif op.kind == "receive":
            counts.received += times * int(op.amount)


def reduction_rounds(schedule: Schedule) -> int:
    """Merges in series, following values through messages and through global memory."""
    skeletons = {task.skeleton for launch in schedule.launches for task in launch.tasks}
    if not any(flow.op.name == "merge" for skeleton in skeletons for flow in skeleton.recorder.flows):
        return 0
    stored: Counter[str] = Counter()
    return max(_Depths(launch, stored).deepest() for launch in schedule.launches)


class _Depths:
    """How many merges lie behind each value of one launch. `stored` carries that between launches."""

    def __init__(self, scheduled: Scheduled, stored: Counter[str]) -> None:
        self._tasks, self._stored, self._before = scheduled.tasks, stored, stored.copy()
        self._sent: dict[int, int] = {}
        self._known: dict[tuple[Skeleton, tuple[int, ...]], int] = {}
        self._deepest = 0
        items = scheduled.launch.items
        talks = np.array([any(type(slot) is Peer for slot in task.slots) for task in self._tasks])
        talking = items.take(np.flatnonzero(talks[items.task]))
        self._members: dict[tuple[int, int, int, int], int] = {}
        self._teams: dict[int, tuple[int, int, int]] = {}
        for index, *place in zip(talking.task.tolist(), talking.sequence.tolist(), talking.head.tolist(), strict=True):
            task = self._tasks[index].task
            self._members[place[0], place[1], task.team, task.rank] = index
            self._teams[index] = place[0], place[1], task.team

    def deepest(self) -> int:
        for index in range(len(self._tasks)):
            self._sends(index)
        return self._deepest

    def _sends(self, index: int) -> int:
        if index not in self._sent:
            self._sent[index] = 0  # ends the walk where peers send both ways
            recorded = self._tasks[index]
            receives = [part for part in recorded.skeleton.parts if isinstance(part, Op) and part.kind == "receive"]
            team = self._teams.get(index, (-1, -1, -1))
            senders = [self._members.get((*team, recorded.slots[op.slots[0]]._rank)) for op in receives]
            arriving = tuple(0 if sender is None else self._sends(sender) for sender in senders)
            if (key := (recorded.skeleton, arriving)) not in self._known:
                self._known[key] = self._follow(recorded, dict(zip(receives, arriving, strict=True)))
            self._sent[index] = self._known[key]
        return self._sent[index]

    def _follow(self, recorded: Recorded, arriving: dict[Op, int]) -> int:
        depths: dict[int, int] = {}
        sent = 0
        for op, reads, makes, *_ in recorded.skeleton.recorder.flows:
            depth = max([depths[number] for number in reads], default=0)
            if op.kind == "load":
                depth = self._before[recorded.slots[op.slots[0]].name]
            elif op.kind == "receive":
                depth = arriving.get(op, 0)
            elif op.kind == "send":
                sent = max(sent, depth)
            elif op.kind == "store":
                name = recorded.slots[op.slots[0]].name
                self._stored[name] = max(self._stored[name], depth)
            elif op.kind == "mark" and op.name == "merge":
                depth, makes = depth + 1, reads
                self._deepest = max(self._deepest, depth)
            depths |= dict.fromkeys(makes, depth)
        return sent
