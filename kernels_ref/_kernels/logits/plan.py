"""MQA logits on two schedules: the PAC 2026 contest kernel's for Arm SME, and DeepGEMM's for GPUs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Tensor, View
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Series, Task, check_item_count, even_runs
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.logits.bodies import Walk, fill_tail, pack_queries, score_blocks, score_pages
from kernels_ref._kernels.logits.limits import ARCHITECTURES, limit_notes
from kernels_ref._library.idle_keys import idle_keys
from kernels_ref._library.tiling import MAX_TASKS, cdiv, round_up, shrinking
from kernels_ref._marks import EACH, Generation, Mark
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Lengths
from kernels_ref.problems.logits import Logits

_FILL_ELEMENTS = 2048
_WARPGROUP_KEYS = 64


class _Shipped(NamedTuple):
    rows: int
    keys: int
    stages: int


_SHIPPED = {"sme": _Shipped(512, 64, 2), "deepgemm": _Shipped(128, 256, 3)}
# DeepGEMM's, where products go to tensor memory.
_SHIPPED_BLACKWELL = _Shipped(128, 256, 5)


class LogitsConfig(Config):
    schedule: Literal["sme", "deepgemm"] | None = Field(
        None, description="Whose schedule; by default sme where the matrix unit does outer products, else deepgemm"
    )
    prefetch: Switch = Field(True, description="Fetch the next keys under this block's matrix work")
    stages: Stages | None = Field(
        None, description="Buffers for K while prefetching; by default 2 (sme), 3, or 5 on Blackwell"
    )
    tile_q: TileSize | None = Field(
        None, description="(Token, head) rows a tile; by default up to 512 (sme) or 128, as fit"
    )
    tile_kv: TileSize | None = Field(None, description="Keys a block; by default up to 64 (sme) or 256, as fit")
    cores: Count | None = Field(None, description="Cores to use; by default all")
    clean_logits: Switch | None = Field(
        None, description="Write -inf to the end of each row; by default, except in deepgemm's paged call"
    )


class _Tokens(NamedTuple):
    """Some query tokens of a sequence with these lengths."""

    lengths: Lengths
    first: int
    number: int

    @property
    def keys(self) -> int:
        """The keys that the last of them sees."""
        return max(0, self.lengths.keys - self.lengths.queries + self.first + self.number)


@dataclass(frozen=True, eq=False)
class _Tiles:
    """Tiles of up to `tokens` query tokens, with all their heads, against blocks of `keys` keys."""

    problem: Logits
    tokens: int
    keys: int
    stages: int
    chip: Chip

    @property
    def heads(self) -> int:
        return self.problem.workload.heads_q

    @cached_property
    def each(self) -> list[tuple[int, _Tokens]]:
        """Every sequence cut into tiles of its own."""
        live, size = self.problem.live, self.tokens
        check_item_count(sum(cdiv(n.queries, size) for n in live.values()), MAX_TASKS, "query tiles")
        return [
            (sequence, _Tokens(lengths, first, min(size, lengths.queries - first)))
            for sequence, lengths in live.items()
            for first in range(0, lengths.queries, size)
        ]

    def rows(self, view: View, first: int, number: int, *, padded: bool = False) -> View:
        """The (token, head) rows of some tokens."""
        return view.rows(first * self.heads, number * self.heads, tile=self.tokens * self.heads if padded else None)

    def walk(self, tokens: _Tokens, runs: Sequence[Blocks], *, row: int = 0, shift: int = 0) -> Walk:
        (queries, keys), first, number = tokens
        k, out = self._shifted(shift) if shift else self._own
        mask = Mask(keys, first, past=keys - queries, causal=True)
        return Walk(k, tuple(filter(None, runs)), row, mask, out.rows(first, number))

    def tail(self, tokens: _Tokens, start: int) -> list[Task]:
        """The task that writes -inf from `start` on, if the row goes on."""
        blocks = Blocks(start, self.problem.columns, max(1, _FILL_ELEMENTS // self.tokens))
        return [Task(fill_tail, out=self._own[1].rows(tokens.first, tokens.number), blocks=blocks)] if blocks else []

    def pages_task(self, tokens: _Tokens, runs: Sequence[Blocks]) -> Task:
        q, weights = (self.rows(view, tokens.first, tokens.number) for view in (self.packed, self.inputs[1]))
        return Task(
            score_pages, q=q, weights=weights, walk=self.walk(tokens, runs), heads=self.heads, stages=self.stages
        )

    def blocks_task(self, first: int, number: int, walks: Sequence[Walk], *, joined: bool = False) -> Task:
        q, weights = self._joined if joined else self.inputs
        return Task(
            score_blocks,
            q=self.rows(q, first, number, padded=True),
            weights=self.rows(weights, first, number, padded=True),
            walks=tuple(walks),
            heads=self.heads,
            tile_kv=self.keys,
            stages=self.stages,
            height=self.chip.rate("matmul", self.problem.q.format).shape[0]
            if self.chip.accumulators
            else _WARPGROUP_KEYS,
        )

    @cached_property
    def inputs(self) -> tuple[View, View]:
        return self.problem.q.at(pack=self.heads), self.problem.weights.at(pack=self.heads)

    @cached_property
    def packed(self) -> View:
        q = self.problem.q
        return Tensor("q_packed", q.shape, q.format, lengths=q.lengths).at(pack=self.heads)

    @cached_property
    def _joined(self) -> tuple[View, View]:
        return self.problem.q.at(pack=self.heads, joined=True), self.problem.weights.at(pack=self.heads, joined=True)

    @cached_property
    def _own(self) -> tuple[View, View]:
        return self._shifted(0)

    def _shifted(self, shift: int) -> tuple[View, View]:
        return self.problem.k.at(shift=shift), self.problem.out.at(shift=shift)


def plan(problem: Logits, config: LogitsConfig, chip: Chip) -> Plan:
    name = _schedule(config, chip)
    cores = config.cores or chip.cores
    if cores > chip.cores:
        raise Refusal(f"mqa-logits asks for {cores} cores, but {chip.name} has {chip.cores}. Lower 'cores'.")
    stages = config.stages or _shipped(name, chip).stages
    w, clean = problem.workload, config.clean_logits
    if clean is None:
        clean = name == "sme" or not w.page_size
    tiles = _Tiles(problem, *_fitting(problem, config, name, chip), stages if config.prefetch else 1, chip)

    if name == "sme":
        launches = _sme(tiles, cores, clean, chip)
    else:
        items = _paged(tiles, cores) if w.page_size else _unpaged(tiles)
        launches = [Launch("logits", items, overlap=True, cores=cores, resident=1)]
        if clean:
            tails = ((task, sequence, 0) for sequence, tokens in tiles.each for task in tiles.tail(tokens, tokens.keys))
            launches.append(Launch("clean", Items.of(tails), cores=cores))
    chosen = {
        "schedule": name,
        "stages": stages,
        "tile_q": tiles.tokens * tiles.heads,
        "tile_kv": tiles.keys,
        "cores": cores,
        "clean_logits": clean,
    }
    notes = [*limit_notes(name, w), *_idle_keys(tiles, config, name)]
    facts = {"tokens_per_tile": tiles.tokens}
    return Plan(launches, chosen, facts, f"logits-{name}", notes=notes, runs_on=ARCHITECTURES[name])


def _schedule(config: LogitsConfig, chip: Chip) -> str:
    return config.schedule or ("sme" if chip.has("outer-products") else "deepgemm")


def _shipped(name: str, chip: Chip) -> _Shipped:
    return _SHIPPED_BLACKWELL if name == "deepgemm" and chip.accumulators else _SHIPPED[name]


def former_defaults(problem: Logits, config: LogitsConfig, chip: Chip) -> dict[str, bool]:
    unpaged = _schedule(config, chip) == "deepgemm" and not problem.workload.page_size
    return {"clean_logits": False} if unpaged and config.clean_logits is None else {}


def _idle_keys(tiles: _Tiles, config: LogitsConfig, name: str) -> list[str]:
    live = tiles.problem.live.values()
    longest = max((lengths.queries for lengths in live), default=0)
    # The first tile of a sequence sees the fewest keys.
    firsts = (_Tokens(lengths, 0, min(tiles.tokens, lengths.queries)) for lengths in live)
    return idle_keys(
        config,
        stages=not config.prefetch and "without prefetch there is one buffer",
        prefetch=config.stages == 1 and "stages=1 leaves no buffer to fetch into",
        tile_q=name == "sme"
        and tiles.tokens > longest
        and f"an sme tile stays within one sequence, and the longest has {longest * tiles.heads} rows",
        clean_logits=all(tokens.keys >= tiles.problem.columns for tokens in firsts)
        and "no row goes on past the keys that its tile sees",
    )


def _sme(tiles: _Tiles, cores: int, clean: bool, chip: Chip) -> list[Launch]:
    """Cores take equal shares of the tokens to pack, then of the pages to score. Nothing is reduced across cores."""
    prepare: list[tuple[Task, int, int]] = []
    for core, sequence, tokens, share in _deal(tiles, [tokens.number for _, tokens in tiles.each], cores):
        mine = _Tokens(tokens.lengths, tokens.first + share.start, len(share))
        q, packed = (tiles.rows(view, mine.first, mine.number) for view in (tiles.inputs[0], tiles.packed))
        tasks = [Task(pack_queries, q=q, packed=packed), *(tiles.tail(mine, tokens.keys) if clean else ())]
        prepare += [(task, sequence, core) for task in tasks]

    size, lanes = tiles.keys, chip.rate("matmul", tiles.problem.q.format).shape[1]
    score = []
    for core, sequence, tokens, pages in _deal(tiles, [cdiv(tokens.keys, size) for _, tokens in tiles.each], cores):
        stop = min(pages.stop * size, tokens.keys)
        full = stop // size * size
        # A partial page takes only the accumulator tiles that its keys reach.
        runs = Blocks(pages.start * size, full, size), Blocks(full, stop, min(size, round_up(stop - full, lanes)) or 1)
        score.append((tiles.pages_task(tokens, runs), sequence, core))
    return [Launch("prepare", _fixed(prepare)), Launch("logits", _fixed(score), chained=True)]


def _paged(tiles: _Tiles, cores: int) -> Items:
    """DeepGEMM's decode kernel: each core takes an equal run of all sequences' blocks, and the first take the rest."""
    size, items = tiles.keys, []
    counts = [cdiv(tokens.keys, size) for _, tokens in tiles.each]
    for core, sequence, tokens, blocks in _deal(tiles, counts, cores, extras_first=True):
        walk = tiles.walk(tokens, [Blocks(blocks.start * size, min(blocks.stop * size, tokens.keys), size)])
        items.append((tiles.blocks_task(tokens.first, tokens.number, [walk]), sequence, core))
    return _fixed(items)


def _unpaged(tiles: _Tiles) -> Items:
    """DeepGEMM's prefill kernel: tiles cut the tokens of all sequences as one list, and keys are never split."""
    live, size = tiles.problem.live, tiles.tokens
    check_item_count(cdiv(tiles.problem.tokens, size))

    @cache
    def inside(lengths: Lengths, lead: int) -> list[Task]:
        """The tiles that lie wholly in a sequence, after `lead` tokens."""

        def task(first: int) -> Task:
            tokens = _Tokens(lengths, first, size)
            return tiles.blocks_task(first, size, [tiles.walk(tokens, [Blocks(0, tokens.keys, tiles.keys)])])

        firsts = range(lead, lengths.queries - size + 1, size)
        keys = np.array(firsts) + size + lengths.keys - lengths.queries
        return [Series(task, firsts[run.start : run.stop]) for run in even_runs(keys)]

    items: list[Items] = []
    seam: list[tuple[int, _Tokens]] = []  # the pieces of the tile that is being filled
    position = 0
    for sequence, lengths in live.items():
        lead = min(-position % size, lengths.queries)
        if lead:
            seam.append((sequence, _Tokens(lengths, 0, lead)))
            if (position + lead) % size == 0:
                items.append(Items.of([_spanning(tiles, seam, position + lead)]))
                seam = []
        items += [Items.grid(tasks, [sequence], 1)] if (tasks := inside(lengths, lead)) else []
        if rest := (lengths.queries - lead) % size:
            seam.append((sequence, _Tokens(lengths, lengths.queries - rest, rest)))
        position += lengths.queries
    return Items.join([*items, Items.of([_spanning(tiles, seam, position)] if seam else [])])


def _spanning(tiles: _Tiles, pieces: list[tuple[int, _Tokens]], end: int) -> tuple[Task, int, int]:
    """The tile that ends at token `end` of the batch. It walks the keys of all its sequences as one run of steps."""
    size, home = tiles.keys, pieces[0][0]
    walks, row, walked = [], 0, 0
    for sequence, tokens in pieces:
        last, keys, left = sequence == pieces[-1][0], tokens.keys, -walked % size
        head = min(keys, left)
        body = keys if last else keys - (keys - head) % size
        # The rest of a step that an earlier sequence began, whole steps, and the start of one that the next goes on in.
        runs = (
            Blocks(0, head, (left if last else head) or 1),
            Blocks(head, body, size),
            Blocks(body, keys, keys - body or 1),
        )
        walks.append(tiles.walk(tokens, runs, row=row, shift=sequence - home))
        row, walked = row + tokens.number, walked + keys
    return tiles.blocks_task(end - row, row, walks, joined=True), home, 0


def _deal(
    tiles: _Tiles, counts: list[int], cores: int, *, extras_first: bool = False
) -> Iterator[tuple[int, int, _Tokens, range]]:
    """Lay the `counts` units of each tile end to end, and cut them evenly: (core, sequence, tile, its units)."""
    starts: Array = np.cumsum([0, *counts])
    total, core = int(starts[-1]), np.arange(cores + 1)
    cuts = core * (total // cores) + np.minimum(core, total % cores) if extras_first else total * core // cores
    edges = np.union1d(starts, cuts)
    owners, indices = (np.searchsorted(bounds, edges[:-1], side="right") - 1 for bounds in (cuts, starts))
    firsts = edges[:-1] - starts[indices]
    for owner, index, first, number in np.transpose([owners, indices, firsts, np.diff(edges)]).tolist():
        sequence, tokens = tiles.each[index]
        yield owner, sequence, tokens, range(first, first + number)


def _fixed(placed: list[tuple[Task, int, int]]) -> Items:
    """Items from a list of (task, sequence, core)."""
    return Items.of((task, sequence, 0) for task, sequence, _ in placed).on([core for *_, core in placed])


def _fitting(problem: Logits, config: LogitsConfig, name: str, chip: Chip) -> tuple[int, int]:
    """The tokens a tile and the keys a block: the shipped ones, or the largest halvings that fit the chip."""
    w, shipped = problem.workload, _shipped(name, chip)
    if config.tile_q and config.tile_q % w.heads_q:
        raise Refusal(
            f"tile_q {config.tile_q} is not a multiple of heads_q {w.heads_q}: a tile holds whole tokens. "
            f"Use {round_up(config.tile_q, w.heads_q)}."
        )
    tokens = shipped.rows // w.heads_q
    if name == "sme" or w.page_size:  # a tile stays within one sequence
        tokens = min(tokens, max(w.queries))
    given = (config.tile_q and config.tile_q // w.heads_q, config.tile_kv)
    lengths = max(problem.live.values(), default=None)
    for size in shrinking((max(1, tokens), shipped.keys), given):
        if lengths is None:
            break
        tiles = _Tiles(problem, *size, config.stages or shipped.stages, chip)
        sample, runs = _Tokens(lengths, 0, min(tiles.tokens, lengths.queries)), [Blocks(0, 1, tiles.keys)]
        walks = [tiles.walk(sample, runs)]
        task = tiles.pages_task(sample, runs) if name == "sme" else tiles.blocks_task(0, sample.number, walks)
        if occupancy(task, chip):
            break
    return size


def space(problem: Logits, chip: Chip) -> Choices:
    heads = problem.workload.heads_q
    return {
        "tile_q": [tokens * heads for tokens in (1, 2, 4, 8) if tokens == 1 or tokens < 2 * problem.tokens],
        "tile_kv": [32, 64, 128, 256, 512],
        "stages": [2, 3, 4],
        "prefetch": [True, False],
    }


KERNEL = Kernel(
    "mqa-logits",
    plan,
    LogitsConfig,
    home="kunpeng-lx2",
    runs_on=sum(ARCHITECTURES.values(), ()),
    summary="DeepSeek's indexer logits over a paged cache, as the Arm SME contest kernel or DeepGEMM runs them",
    problem=Logits,
    space=space,
    former_defaults=former_defaults,
    optional_space={"schedule": ["sme", "deepgemm"]},
    vendor_names={"tile_kv": "block_kv", "stages": "num_kv_stages"},
    marks={
        "transpose": Mark("Packing keys for the matrix unit", f"{EACH} elements", 2_000, 100),
        "logits": Mark("Finishing and writing logits", f"{EACH} logits", 60_000, 800),
    },
    compiled=("tile_q", "tile_kv", "stages", "prefetch"),
    generations={
        "logits-deepgemm": Generation(("exposed", "item", "step", "logits", "power")),
        "logits-sme": Generation(("transpose", "scores")),
    },
)
