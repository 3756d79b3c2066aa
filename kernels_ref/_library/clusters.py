"""Work items that run as a cluster, and share their loads of K and V."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._frontends.tiles.work import Items, Task
from kernels_ref._library.softmax import Shared
from kernels_ref._library.tiling import Tiling
from kernels_ref.problems.attention import Lengths


def in_cluster(task: Task, rank: int, among: int, *, spread: bool = False) -> Task:
    """A task as one of `among` that go through the same keys, and each fetch their share of the columns."""

    def shared(view: View) -> Shared:
        real, tile = view._across.real, view.shape[1]
        first, stop = real * rank // among, real * (rank + 1) // among
        return Shared(view, view.columns(first, stop - first, tile=-(-tile // among)), spread)

    parts: dict[str, Any] = {name: shared(view) for name in ("k", "v") if among > 1 and (view := task.arguments[name])}
    return Task(task.body, **task.arguments | parts) if parts else task


def member_of(among: int) -> Callable[[Tiling, Lengths, int], Task]:
    """Makes a tile's task as one of a cluster over which K and V are spread, to see how much room it takes."""
    return lambda tiling, lengths, tile: in_cluster(tiling.task(lengths, tile), 0, among, spread=True)


def by_heads(tiling: Tiling, tasks: Callable[[Lengths, int], list[Task]], among: int, *, spread: bool = False) -> Items:
    """The `tasks` of each tile on each group of heads. Every `among` neighbouring groups form a cluster."""

    def of_rank(rank: int) -> Items:
        def members(lengths: Lengths, tile: int) -> list[Task]:
            return [in_cluster(task, rank, among, spread=spread) for task in tasks(lengths, tile)]

        items = tiling.items(lambda lengths: tiling.each_tile(lengths, lambda tile: members(lengths, tile)), "sth")
        return items.take(np.flatnonzero(items.head % among == rank))

    return side_by_side([of_rank(rank) for rank in range(among)])


def side_by_side(lists: Sequence[Items]) -> Items:
    """One item of each list in turn. They are equally long."""
    return Items.join(lists).take(np.arange(sum(map(len, lists))).reshape(len(lists), len(lists[0])).T.ravel())
