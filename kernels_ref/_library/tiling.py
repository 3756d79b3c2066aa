"""Cutting attention into tiles of queries and blocks of keys: what the flash-style plans have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, TypeVar, cast

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Peer, Tensor, View
from kernels_ref._frontends.tiles.work import Body, Items, Launch, Task, check_item_count
from kernels_ref._kernel import Reduce
from kernels_ref._library.softmax import Output, Style, Sweep, WithSinks, attend, combine
from kernels_ref.problems.attention import Attention, Lengths

MAX_TASKS = 300_000
_MERGE_ROWS = 16

Rows = TypeVar("Rows", bound=Output)


def cdiv(a: int, b: int) -> int:
    """Division, rounded up."""
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return cdiv(a, multiple) * multiple


def cut(blocks: range, parts: int) -> list[range]:
    """`parts` runs of nearly equal length. There are fewer if blocks run out, but always one."""
    count = len(blocks)
    parts = max(1, min(parts, count))
    return [blocks[count * part // parts : count * (part + 1) // parts] for part in range(parts)]


def shrinking(shipped: tuple[int, int], given: tuple[int | None, int | None]) -> list[tuple[int, int]]:
    """A shipped tile's two sides and their halvings, largest first. A side that is `given` stays as it is."""
    heights, widths = (
        [fixed] if fixed else [side >> shift for shift in range(side.bit_length())]
        for side, fixed in zip(shipped, given, strict=True)
    )
    return sorted(product(heights, widths), key=lambda size: (-size[0] * size[1], -size[1]))


def style_for(problem: Attention, **choices: Any) -> Style:
    """A problem's scale, width and type, with a kernel's own choices."""
    w = problem.workload
    return replace(Style(problem.scale, w.head_dim_v, w.dtype, w.softcap), **choices)


def query_space(chip: Chip) -> str:
    """Queries stay in the scratchpad, except on chips that have far more room in their registers."""
    return "registers" if chip.capacity("registers") > 2 * chip.capacity("scratch") else "scratch"


def query_facts(style: Style, chip: Chip) -> dict[str, str]:
    """For a plan to show: the memory that holds the queries, if that is not the scratchpad."""
    return {} if style.q_space == "scratch" else {"q_in": chip.memory_name(style.q_space)}


@dataclass(frozen=True, eq=False)
class Tiling:
    """Tiles of `tile_q` query rows against blocks of `tile_kv` keys.

    With `pack` above 1, that many query heads of a group share a tile, and a work item's head counts such packs.
    """

    problem: Attention
    tile_q: int
    tile_kv: int
    pack: int = 1
    style: Style = None  # type: ignore[assignment]
    body: Body = attend
    max_parts: int = 1
    """The most partial results that a tile leaves in global memory."""
    _made: list[int] = field(default_factory=lambda: [0])

    def __post_init__(self) -> None:
        if min(self.tile_q, self.tile_kv, self.pack) < 1 or self.problem.workload.heads_q % self.pack:
            raise Refusal(
                f"Tiles of {self.tile_q} x {self.tile_kv} with {self.pack} heads packed make no sense. Each must be "
                f"1 or more, and the packed heads must divide the {self.problem.workload.heads_q} query heads."
            )
        if self.style is None:
            object.__setattr__(self, "style", style_for(self.problem))

    @property
    def heads(self) -> int:
        return self.problem.workload.heads_q // self.pack

    @property
    def height(self) -> int:
        """The rows that a query tile is padded to."""
        return self.tile_q

    def tiles(self, lengths: Lengths) -> int:
        """The query tiles of one sequence and head."""
        return cdiv(lengths.queries * self.pack, self.tile_q)

    def blocks(self, lengths: Lengths, tile: int) -> range:
        """The numbers of the key blocks that a query tile sees any of."""
        first, last = self._tokens(lengths, tile)
        low, high = self.problem.visible(lengths, first)[0], self.problem.visible(lengths, last)[1]
        return range(low // self.tile_kv, cdiv(high, self.tile_kv))

    def mask(self, lengths: Lengths, tile: int) -> Mask:
        """Which keys each row of a query tile sees."""
        return self.problem.mask(lengths, tile * self.tile_q, self.pack)

    def sweeps(self, lengths: Lengths, tile: int, blocks: range) -> tuple[Sweep, ...]:
        """`blocks` as runs: masked ones at the edges, and between them those that every row sees whole."""
        size, mask = self.tile_kv, self.mask(lengths, tile)
        first, last = self._tokens(lengths, tile)
        clear = min(max(blocks.start, cdiv(self.problem.visible(lengths, last)[0], size)), blocks.stop)
        edge = max(clear, min(blocks.stop, self.problem.visible(lengths, first)[1] // size))
        runs = [(blocks.start, clear, mask), (clear, edge, None), (edge, blocks.stop, mask)]
        return tuple([Sweep(Blocks(a * size, min(b * size, lengths.keys), size), m) for a, b, m in runs if a < b])

    def rows(self, view: Rows, lengths: Lengths, tile: int) -> Rows:
        """One query tile's rows of a view."""
        start, stop = self._rows(lengths, tile)
        return cast(Rows, view.rows(start, stop - start, tile=self.height))

    def extent(self, lengths: Lengths) -> int:
        """The keys that a sequence's splits are laid over."""
        return lengths.keys - self.problem.first_chunk(lengths) // self.tile_kv * self.tile_kv

    @cached_property
    def longest(self) -> int:
        """The largest `extent`."""
        return max(map(self.extent, self.problem.sequences), default=0)

    def each_tile(self, lengths: Lengths, tasks: Callable[[int], list[Task]]) -> list[Task]:
        """The `tasks` of each tile, the last and longest first."""
        return [task for tile in reversed(range(self.tiles(lengths))) for task in tasks(tile)]

    def arguments(self, lengths: Lengths, tile: int, blocks: range | None = None) -> dict[str, Any]:
        """What `attend` needs for a query tile, to write its output."""
        self._made[0] += 1
        check_item_count(self._made[0], MAX_TASKS, "different tasks or more")
        q, k, v, out = self._views
        return {
            "q": self.rows(q, lengths, tile),
            "k": k,
            "v": v,
            "sweeps": self.sweeps(lengths, tile, self.blocks(lengths, tile) if blocks is None else blocks),
            "children": (),
            "to": self.rows(out, lengths, tile),
            "style": self.style,
        }

    def task(
        self,
        lengths: Lengths,
        tile: int,
        blocks: range | None = None,
        *,
        part: int | None = None,
        **changes: Any,
    ) -> Task:
        """A query tile over `blocks` (default: all that it sees). With `part`, it leaves a partial result."""
        arguments = self.arguments(lengths, tile, blocks)
        if part is not None:
            arguments["to"] = self.rows(self.partial.at(stride=self.max_parts, offset=part), lengths, tile)
        return Task(self.body, **arguments | changes)

    def split(self, lengths: Lengths, tile: int, runs: Sequence[range], reduce: Reduce) -> list[Task]:
        """A task for each run of blocks. Senders come before their receivers, so a queue cannot deadlock."""
        if len(runs) == 1:
            return [self.task(lengths, tile, runs[0])]
        if reduce == "flat":
            return [self.task(lengths, tile, run, part=part) for part, run in enumerate(runs)]
        # In a binomial tree, a rank's parent is the rank without its lowest set bit.
        parents = {rank: rank & (rank - 1) if reduce == "tree" else 0 for rank in range(1, len(runs))}
        children: dict[int, list[Peer]] = {rank: [] for rank in range(len(runs))}
        for child, parent in parents.items():
            children[parent].append(Peer(child))
        tasks = []
        for rank in reversed(range(len(runs))):
            onward: dict[str, Any] = {"to": Peer(parents[rank])} if rank else {}
            tasks.append(
                self.task(lengths, tile, runs[rank], rank=rank, team=tile, children=tuple(children[rank]), **onward)
            )
        return tasks

    def items(self, tasks: Callable[[Lengths], Sequence[Task]] | None = None, order: str = "sht") -> Items:
        """Each sequence's `tasks` on each head; by default, its whole tiles, the last and longest first."""
        if tasks is None:
            return self.items(lambda n: self.each_tile(n, lambda tile: [self.task(n, tile)]), order)
        parts, total = [], 0
        check_item_count(self.heads * sum(map(len, self.problem.sequences.values())), what="work items or more")
        for lengths, sequences in self.problem.sequences.items():
            check_item_count(self.tiles(lengths), MAX_TASKS, "query tiles in a sequence")
            parts.append(Items.grid(tasks(lengths), sequences, self.heads, order))
            check_item_count(total := total + len(parts[-1]))
        items = Items.join(parts)
        if len(parts) > 1:
            keys = {"s": items.sequence, "h": items.head, "t": np.concatenate([part.task for part in parts])}
            items = items.take(np.lexsort([keys[axis] for axis in reversed(order)]))
        return items

    def with_parts(self, max_parts: int) -> "Tiling":
        """The same tiling, with room in global memory for that many partial results a tile."""
        return replace(self, max_parts=max_parts)

    def merge_tasks(self, lengths: Lengths, tile: int, parts: int, chip: Chip) -> list[Task]:
        """The tasks that merge a tile's first `parts` partial results into the output."""
        start, stop = self._rows(lengths, tile)
        room = chip.capacity("registers") / (4 * chip.resident)
        fitting = max(1, int(room // self.partial.bytes(1, self.partial.shape[3])))
        rows = min(max(1, fitting // parts), _MERGE_ROWS, self.tile_q, 1 << (stop - start - 1).bit_length())
        partials, out = self.partial.at(pack=parts, stride=self.max_parts), self._views[3]
        return [
            Task(
                combine,
                partials=partials,
                blocks=Blocks(row * parts, min(row + rows, stop) * parts, rows * min(parts, fitting)),
                out=out.rows(row, min(rows, stop - row), tile=rows),
                style=self.style,
                alone=parts == 1,
            )
            for row in range(start, stop, rows)
        ]

    def merge(self, parts: Callable[[Lengths, int], int], chip: Chip) -> Launch:
        """The launch that merges every tile for which `parts(lengths, tile)` is above 1."""

        def tasks(lengths: Lengths) -> list[Task]:
            counts = [(tile, parts(lengths, tile)) for tile in range(self.tiles(lengths))]
            return [task for tile, n in counts if n > 1 for task in self.merge_tasks(lengths, tile, n, chip)]

        return Launch("merge", self.items(tasks))

    @cached_property
    def partial(self) -> Tensor:
        """Partial results: the unnormalised output, then the running maximum and sum."""
        batch, _, tokens, _ = self.problem.out.shape
        shape = (batch, self.heads * self.max_parts, tokens * self.pack, self.style.width_v + 2)
        return Tensor("partial", shape, self.style.state_format)

    @cached_property
    def _views(self) -> tuple[View, View, View | None, Output]:
        problem = self.problem
        v = None if problem.v is None else self._cached(problem.v)
        return problem.q.at(pack=self.pack), self._cached(problem.k), v, self._output(problem.out.at(pack=self.pack))

    def _cached(self, tensor: Tensor) -> View:
        return tensor.at(share=self.problem.workload.group // self.pack)

    def _output(self, out: View) -> Output:
        return WithSinks(out, self.problem.sinks.at(pack=self.pack)) if self.problem.sinks else out

    def _rows(self, lengths: Lengths, tile: int) -> tuple[int, int]:
        """A tile's first row, and one past its last."""
        return tile * self.tile_q, min((tile + 1) * self.tile_q, lengths.queries * self.pack)

    def _tokens(self, lengths: Lengths, tile: int) -> tuple[int, int]:
        """The first and last token in a tile."""
        start = tile * self.tile_q
        return start // self.pack, min((start + self.tile_q - 1) // self.pack, lengths.queries - 1)
