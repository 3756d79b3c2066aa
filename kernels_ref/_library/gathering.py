"""A tiling for attention with `top_k`, where each query gathers the keys of a list of its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Tensor, View
from kernels_ref._frontends.tiles.work import Body, Series, Task, even_runs
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.softmax import Sweep, attend
from kernels_ref._library.tiling import cdiv
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Lengths

_SLOTS_AT_ONCE = 2048


def heads_that_fit(group: int, rows: int) -> int:
    """The most heads of a group that can share a tile of this many rows, in equal parts."""
    return next(heads for heads in range(min(group, rows), 0, -1) if group % heads == 0)


def attend_listed(core: Core, *, indices: View, slots: Blocks, **arguments: Any) -> None:
    """Read some slots of a query's list. The views of K and V go through that list."""
    for block in core.loop(slots):
        core.load(indices[block], space="registers")
    attend(core, **arguments)


@dataclass(frozen=True, eq=False)
class Gathering(PaddedTiling):
    """A tile is `pack` heads of one token, and a block is some slots of that token's list."""

    body: Body = attend_listed
    every_slot: bool = False
    """Slots that name no key are computed too, though nothing is loaded for them."""

    @property
    def top_k(self) -> int:
        return self.problem.workload.top_k or 0

    def tiles(self, lengths: Lengths) -> int:
        return lengths.queries

    def blocks(self, lengths: Lengths, tile: int) -> range:
        return range(cdiv(self.top_k if self.every_slot else int(self._counts[lengths][tile]), self.tile_kv))

    def extent(self, lengths: Lengths) -> int:
        return self.top_k if self.every_slot else int(self._counts[lengths].max())

    def sweeps(self, lengths: Lengths, tile: int, blocks: range) -> tuple[Sweep, ...]:
        """Any block may have slots that name no key, so all are masked."""
        count, size = int(self._counts[lengths][tile]), self.tile_kv
        start, stop = (min(block * size, count) for block in (blocks.start, blocks.stop))
        return (Sweep(Blocks(start, stop, size, at_least=self.every_slot * len(blocks)), Mask(self.top_k)),)

    def arguments(self, lengths: Lengths, tile: int, blocks: range | None = None) -> dict[str, Any]:
        arguments: dict[str, Any] = super().arguments(lengths, tile, blocks) | {"indices": self._indices}
        run = arguments["sweeps"][0].blocks
        arguments["slots"] = Blocks(run._start, run._stop, min(self.top_k, _SLOTS_AT_ONCE))
        lists = [name for name in ("k", "v", "indices") if arguments[name] is not None]
        return arguments | {name: arguments[name].rows(tile * self.top_k, self.top_k) for name in lists}

    def each_tile(self, lengths: Lengths, tasks: Callable[[int], list[Task]]) -> list[Task]:
        """In the order of the tokens. Those that are not split make series."""
        if self.max_parts > 1:
            return [task for tile in range(lengths.queries) for task in tasks(tile)]
        return [Series(lambda tile: tasks(tile)[0], run) for run in even_runs(self._counts[lengths])]

    @cached_property
    def _counts(self) -> dict[Lengths, Array]:
        return {lengths: self.problem.picked(lengths) for lengths in self.problem.sequences}

    @cached_property
    def _indices(self) -> View:
        assert self.problem.indices is not None
        return self.problem.indices.at()

    def _cached(self, tensor: Tensor) -> View:
        return tensor.at(share=self.problem.workload.group // self.pack, picks=self.problem.picks)

    def _rows(self, lengths: Lengths, tile: int) -> tuple[int, int]:
        return tile * self.pack, (tile + 1) * self.pack
