"""Slips that show only once a body's recording meets its items. Each is reported at the line that would make it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Transfer
from kernels_ref._frontends.tiles.skeleton import Skeleton, source_of
from kernels_ref._frontends.tiles.slots import ACROSS, DOWN, HEADS, SEQUENCES, STOP, first_parameters
from kernels_ref._frontends.tiles.tensors import Peer
from kernels_ref.ir import Array, KernelError, Teams


def check_bounds(skeleton: Skeleton, slots: Sequence[Any], rows: Array, reach: Array) -> None:
    """Refuse tasks that would reach outside a tensor. `rows` are their parameters, and `reach` is as in `Placed`."""
    firsts, used = first_parameters(slots), reach[1] >= 0
    rows, (sequences, heads) = rows[used].T, reach[:, used].reshape(2, 2, -1)
    for op in dict.fromkeys(flow.op for flow in skeleton.recorder.flows if isinstance(flow.op, Transfer)):
        (tensor, pack, share, stride, joined, _, line, *_), own = slots[op.slot]._place, rows[firsts[op.slot] :]
        for index, lengths, what in zip(op.indices, (own[DOWN + 1], own[ACROSS + 1]), ("rows", "columns"), strict=True):
            if index is not None and (over := (stops := rows[firsts[index.slot] + STOP]) > lengths).any():
                raise KernelError(
                    f"{op.line}: out of bounds: blocks run to {stops[over][0]}, but this view of "
                    f"'{tensor.name}' has {lengths[over][0]} {what}. End them there."
                )
        # An axis of 1 serves all items, however many there are.
        for what, reached, size, taken in (
            ("sequence", (sequences + own[SEQUENCES]) * (not joined), tensor.shape[0], 1),
            ("head", heads // share * stride + own[HEADS], tensor.shape[1], pack),
        ):
            low, high = reached.min(initial=0), reached.max(initial=0) * (size > 1) + taken - 1
            if low < 0 or high >= size:
                raise KernelError(
                    f"{line or op.line}: out of bounds: an item reaches {what} {low if low < 0 else high} of "
                    f"'{tensor.name}', whose shape is {tensor.shape}. Check the items, and the view's `at`."
                )


def check_ranks(placed: Placed, teams: Teams) -> None:
    """Refuse two items of one team that have peers, and the same rank."""
    task = placed.launch.items.task
    talking = np.flatnonzero(np.array([Peer in map(type, own.slots) for own in placed.tasks])[task])
    order = talking[np.lexsort((teams.rank[talking], teams.team[talking]))]
    for item in order[1:][(np.diff(teams.team[order]) == 0) & (np.diff(teams.rank[order]) == 0)][:1]:
        body = placed.tasks[task[item]].task.body
        raise KernelError(f"{source_of(body)}: two items of one team have rank {teams.rank[item]}. Number them apart.")
