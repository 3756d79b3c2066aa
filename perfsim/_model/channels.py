"""The channels between a launch's items, and the errors of a run that ends with some still in use."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernels_ref.ir import Array, Deadlock, KernelError, Launch, Receive, Send, for_tasks
from perfsim._model.assembler import Peers
from perfsim._model.rules.records import column, rows
from perfsim._model.rules.state import NONE, Channel, Letter, Mail, Member, Office

_MOST_NAMED = 6


class Channels:
    """One for each team, sending rank and receiving rank that a program names."""

    def __init__(self, launch: Launch, peers: Sequence[dict[Peers, int]]) -> None:
        self._launch = launch
        self.letters_a_turn = 0
        self._members, self._channels, self._listed = rows(Member, 0), rows(Channel, 0), np.zeros(0, np.int64)
        self._ranks = np.zeros((2, 0), np.int64)
        if launch.teams is not None:
            self._connect(*launch.teams, peers)

    def mail(self) -> Mail:
        """With nothing sent yet."""
        listed: Any = self._listed
        return Mail(rows(Office), self._members.copy(), listed, self._channels.copy(), rows(Letter))

    def check(self, mail: Mail) -> None:
        """Refuse a run that ended with items still waiting, or with messages unread."""
        if not len(self._channels):
            return
        label, (senders, receivers), cores = self._launch.label, self._ranks, column(mail.members, "core")
        sender, receiver = self._channels["sender"], self._channels["receiver"]
        unread = column(mail.channels, "unread")
        starved = (column(mail.channels, "waiter") != NONE) & (unread == 0)
        if waiting := sorted(np.flatnonzero(starved), key=receiver.__getitem__):
            waits = [
                f"rank {receivers[n]} of {label(receiver[n])} (core {cores[receiver[n]]}) waits for rank {senders[n]}, "
                + (
                    "which does not exist or never gets a core"
                    if NONE in (sender[n], cores[sender[n]])
                    else "which never sends"
                )
                for n in waiting[:_MOST_NAMED]
            ]
            more = f"; and {len(waiting) - _MOST_NAMED} more" if len(waiting) > _MOST_NAMED else ""
            raise Deadlock(
                f"{self._line(receiver[waiting[0]], Receive)}: deadlock: {'; '.join(waits)}{more}. "
                "Give each receive a send, and dispatch senders first."
            )
        for n in np.flatnonzero(unread)[:1]:
            raise KernelError(
                f"{self._line(sender[n], Send)}: rank {receivers[n]} of {label(sender[n])} never receives this "
                f"message from rank {senders[n]}. Give each send a receive."
            )

    def _connect(self, team: Array, rank: Array, peers: Sequence[dict[Peers, int]]) -> None:
        launch, ends = self._launch, []
        counts = np.zeros(len(launch), np.int64)
        for (tasks, numbers), known in zip(launch.each_group(), peers, strict=True):
            items = np.flatnonzero((launch.task >= numbers.start) & (launch.task < numbers.stop))
            sends = np.array([way for way, ranks in known for _ in ranks], bool)
            theirs = for_tasks([own for _, ranks in known for own in ranks], tasks.parameters)
            theirs, mine = theirs[launch.task[items] - numbers.start], rank[items, None]
            pairs = np.broadcast_arrays(items[:, None], np.where(sends, mine, theirs), np.where(sends, theirs, mine))
            ends.append(np.reshape(pairs, (3, -1)))
            counts[items] = len(sends)
            each = (len(op.ranks) for op, _ in tasks.program.ops if isinstance(op, Send))
            self.letters_a_turn = max(self.letters_a_turn, sum(each))
        item, *pair = (every := np.hstack(ends))[:, np.argsort(every[0], kind="stable")]
        names = np.union1d(rank, pair)
        addresses = team[item] * len(names) + np.searchsorted(names, pair)
        keys = addresses[0] * len(names) + addresses[1] % len(names)
        _, first, self._listed = np.unique(keys, return_index=True, return_inverse=True)

        own = team * len(names) + np.searchsorted(names, rank)
        order = np.lexsort((counts == 0, own))  # of items with one rank, the one that talks
        holder = order[np.minimum(np.searchsorted(own[order], addresses[:, first]), len(order) - 1)]
        sender, receiver = np.where(own[holder] == addresses[:, first], holder, NONE)
        self._ranks = np.array(pair)[:, first]
        self._channels = rows(Channel, len(first), sender=sender, receiver=receiver, waiter=NONE)
        stops, core = np.cumsum(counts), NONE if launch.core is None else launch.core
        self._members = rows(Member, len(launch), channels=stops - counts, end_channels=stops, core=core)

    def _line(self, item: int, kind: type[Send] | type[Receive]) -> str:
        task = self._launch.task[item]
        program = next(tasks.program for tasks, numbers in self._launch.each_group() if task < numbers.stop)
        return next(op.line for op, _ in program.ops if isinstance(op, kind))
