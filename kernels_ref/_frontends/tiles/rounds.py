"""Reduction rounds: merges in series, found by following tiles through messages and through global memory."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Action, Message, Transfer
from kernels_ref._frontends.tiles.skeleton import Recorded, Skeleton
from kernels_ref._frontends.tiles.tensors import Peer
from kernels_ref.ir import MERGE, Mark


def reduction_rounds(launches: Sequence[Placed]) -> int:
    flows = (flow for launch in launches for sample in launch.samples for flow in sample.skeleton.recorder.flows)
    if not any(_merges(flow.op) for flow in flows):
        return 0
    stored: Counter[str] = Counter()
    return max(_Depths(launch, stored).deepest() for launch in launches)


def _merges(op: Action) -> bool:
    return isinstance(op, Mark) and op.name == MERGE


class _Depths:
    """How many merges lie behind each value of one launch. `stored` carries that between launches."""

    def __init__(self, placed: Placed, stored: Counter[str]) -> None:
        self._tasks, self._stored, self._before = placed.tasks, stored, stored.copy()
        self._sent: dict[int, int] = {}
        self._known: dict[tuple[Skeleton, tuple[int, ...]], int] = {}
        self._deepest = 0
        items = placed.launch.items
        talks = np.array([Peer in map(type, task.slots) for task in self._tasks])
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
            recorded, team = self._tasks[index], self._teams.get(index)
            parts = recorded.skeleton.recorder.parts if team else ()
            receives = [part for part in parts if isinstance(part, Message) and not part.sends]
            senders = [team and self._members.get((*team, recorded.slots[op.slots[0]]._rank)) for op in receives]
            arriving = tuple(0 if sender is None else self._sends(sender) for sender in senders)
            if (key := (recorded.skeleton, arriving)) not in self._known:
                self._known[key] = self._follow(recorded, dict(zip(receives, arriving, strict=True)))
            self._sent[index] = self._known[key]
        return self._sent[index]

    def _follow(self, recorded: Recorded, arriving: dict[Message, int]) -> int:
        depths: dict[int, int] = {}
        sent = 0
        for op, reads, makes, _ in recorded.skeleton.recorder.flows:
            depth = max([depths[number] for number in reads], default=0)
            match op:
                case Transfer(loads=True):
                    depth = self._before[recorded.slots[op.slot].name]
                case Transfer():
                    name = recorded.slots[op.slot].name
                    self._stored[name] = max(self._stored[name], depth)
                case Message(sends=True):
                    sent = max(sent, depth)
                case Message():
                    depth = arriving.get(op, 0)
                case _ if _merges(op):
                    depth, makes = depth + 1, reads
                    self._deepest = max(self._deepest, depth)
            depths |= dict.fromkeys(makes, depth)
        return sent
