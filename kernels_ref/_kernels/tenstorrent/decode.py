"""Tenstorrent's Flash-Decode: cores over batch, KV heads and keys, with partial results merged over the NoC."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.tensors import Mask, Peer, Tensor, View
from kernels_ref._frontends.tiles.work import Buffer, Items, Launch, Plan, Task
from kernels_ref._kernel import Choices, Count, Kernel, Switch, VendorKey
from kernels_ref._kernels.tenstorrent import common as tt
from kernels_ref._kernels.tenstorrent.bodies import MARKS, TILE, Feed, Head, Route, decode
from kernels_ref._kernels.tenstorrent.config import FIDELITIES, VENDOR_NAMES, TensixConfig
from kernels_ref._kernels.tenstorrent.notes import NOTHING_TO_DO, shared_notes, unreal_cores, unreal_facts
from kernels_ref._kernels.tenstorrent.pages import PaddedAttention, Padding, TiledPages
from kernels_ref._kernels.tenstorrent.ttnn import for_decode
from kernels_ref._library.copy import append_launches
from kernels_ref._library.softmax import Sweep
from kernels_ref._library.tiling import Tiling, cdiv, round_up
from kernels_ref._marks import DECODE, Generation
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.workload import Length, Whole

MAX_ROUNDS = 6
_LARGEST_DEFAULT_CHUNK = 512
_DEFAULT_CAP = 16
_DYNAMIC = 0
_HALF_TILE = TILE // 2

_Chunk = Annotated[Whole, Field(ge=0, le=65_536)]


class DecodeConfig(TensixConfig):
    tile_kv: _Chunk | None = Field(
        None,
        description="Keys a chunk; by default 32 if paged, else the most up to 512 that divides allocated_kv. "
        "With pages, 0 picks one for each sequence",
    )
    max_cores_per_head: Count = Field(_DEFAULT_CAP, description="The most cores that share one KV head of one sequence")
    allocated_kv: Length | None = Field(
        None, description="The cache's allocated length; by default the longest, rounded up to tile_kv or to 32"
    )
    reduce: Literal["tree", "serial"] = Field("tree", description="How parts merge; serial selects the 2024 kernel")
    head_slices: Count = Field(1, description="Slices of MLA's query heads; each counts as a batch entry")
    q_in_l1: Switch = Field(False, description="Q starts in the roots' L1, and the other cores fetch it from there")
    q_chunk_size: Annotated[_Chunk | None, VendorKey()] = Field(None, description="Ignored, as by the real kernel")


class Split(NamedTuple):
    """How the grid is shared. Batch entries are (sequence, slice of the query heads) pairs, idle ones included."""

    entries: int
    cores_per_head: int
    heads_per_core: int
    cores_per_entry: int

    @property
    def cores(self) -> int:
        return self.entries * self.cores_per_entry

    def position(self, entry: Array, member: Array, roots_first: bool) -> Array:
        """The grid position of an entry's `member`th core."""
        if not roots_first:
            return np.asarray(entry * self.cores_per_entry + member)
        return np.where(member == 0, entry, self.entries + entry * (self.cores_per_entry - 1) + member - 1)


def split_cores(cores: int, entries: int, heads_kv: int, cap: int) -> Split:
    offered = min(cores, cap * entries * heads_kv) // entries
    per_head = max(1, offered // heads_kv)
    per_core = next(n for n in range(cdiv(heads_kv, offered), heads_kv + 1) if heads_kv % n == 0)
    return Split(entries, per_head, per_core, per_head * heads_kv // per_core)


def deal_chunks(chunks: range, ranks: int) -> list[range]:
    """A run for each rank that gets any. The root has the newest keys, and the last ranks the odd chunks."""
    ranks = min(ranks, len(chunks))
    each, odd = divmod(len(chunks), ranks)
    starts = [n * each + min(n, odd) for n in range(ranks + 1)]
    return [chunks[starts[n] : starts[n + 1]] for n in reversed(range(ranks))]


def tree_step(rank: int, ranks: int) -> tuple[int, int]:
    """The round in which a rank sends, and to whom. The tree is counted from the last rank."""
    after = ranks - rank
    stride = after & -after
    return stride.bit_length() - 1, max(0, rank - stride)


def plan(problem: Attention, config: DecodeConfig, chip: Chip) -> Plan:
    w, (cores, columns) = problem.workload, tt.offered_grid(config, chip)
    _check_shapes(problem, config, cores)
    split = split_cores(cores, w.batch * config.head_slices, w.heads_kv, config.max_cores_per_head)
    if config.reduce == "tree" and (rounds := (split.cores_per_head - 1).bit_length()) > MAX_ROUNDS:
        raise Refusal(
            f"{split.cores_per_head} cores on one head need {rounds} reduction rounds; the limit is {MAX_ROUNDS}. "
            f"Set max_cores_per_head to {2**MAX_ROUNDS} or less."
        )
    allocated, chunk = _chunk(problem, config)
    half_tiles = config.reduce == "tree" and w.heads_q <= _HALF_TILE and w.dtype == "bf16"
    heads = _shard_height(w.heads_q, config.head_slices) or w.heads_q // config.head_slices
    rows = _HALF_TILE if half_tiles else round_up(heads, TILE)
    max_open = tt.open_reads(split.cores, min(rows, TILE), w.dtype)
    padding = Padding.of(w)
    style = tt.tensix_style(
        problem,
        config,
        max_open=max_open,
        k_order="rows" if w.page_size else "columns",
        message_format="bf16",
        message_statistics=16,
        holds_key=padding.holds_key if padding else None,
    )
    stored = PaddedAttention(problem, padding) if padding else problem
    work = _Work(Tiling(stored, rows, chunk, w.heads_q, style), split, config, heads)
    if not chip.has("circular-buffers") and config.tile_kv is None:  # the default was chosen for a Tensix core's L1
        work = work.shrunk_for(chip)
    buffers = work.buffers() if chip.has("circular-buffers") else None
    launch = Launch("attention", work.items(), columns=columns, buffers=buffers)
    unreal = unreal_cores(cores, chip) | _unreal_slices(problem, config)
    notes = [*unreal.values(), *shared_notes(problem, config, chip, len(launch.items)), *_notes(problem, work)]
    return Plan(
        [*append_launches(stored, chip), launch],
        {"cores": cores, "tile_kv": work.tiling.tile_kv if config.tile_kv is None else config.tile_kv}
        | {"allocated_kv": allocated},
        {
            "cores_per_head": split.cores_per_head,
            "heads_per_core": split.heads_per_core,
            "half_tiles": half_tiles,
            "max_open_reads": max_open,
            **unreal_facts(unreal),
        },
        "tt-decode" if config.reduce == "tree" else "tt-decode-2024",
        notes=notes if problem.sequences else [NOTHING_TO_DO],
        what_if=bool(unreal),
    )


def _unreal_slices(problem: Attention, config: DecodeConfig) -> dict[str, str]:
    """Why the real kernel cannot cut the query heads so, if that is so, under the key at fault."""
    w, slices = problem.workload, config.head_slices
    lacking = {
        "a latent cache": not w.latent,
        "q_in_l1=true": not config.q_in_l1,
        f"a whole tile of {TILE} heads for each slice": not _shard_height(w.heads_q, slices),
    }
    if slices == 1 or not (needs := " and ".join(need for need, lacks in lacking.items() if lacks)):
        return {}
    return {"head_slices": f"The real kernel cannot run head_slices={slices} here: that needs {needs}."}


def _notes(problem: Attention, work: "_Work") -> Iterator[str]:
    w, config = problem.workload, work.config
    if config.q_chunk_size is not None:
        yield "q_chunk_size has no effect: the real kernel's decode ignores it too."
    if config.fp32_acc:
        yield "No cost is known for fp32_acc=true in decode, so its arithmetic has no effect on the time" + (
            ", unless the basis lends it prefill's." if config.reduce == "serial" else "."
        )
    working = max((len(work.runs(lengths)) for lengths in work.tiling.problem.sequences), default=0)
    if working < config.max_cores_per_head != _DEFAULT_CAP:
        why = "there are no more chunks of keys" if working < work.split.cores_per_head else "no more cores are free"
        yield f"max_cores_per_head={config.max_cores_per_head} is not reached: a head gets {working}, as {why}."
    if config.reduce == "serial" and working == 1:
        yield "reduce=serial only selects the 2024 kernel here: with one core a head, there is nothing to merge."
    allocated, chunk = _chunk(problem, config.model_copy(update={"allocated_kv": None}))
    if config.allocated_kv not in (None, allocated) and work.tiling.tile_kv <= chunk <= _chunk(problem, config)[1]:
        yield f"allocated_kv={config.allocated_kv} has no effect: it only picks the default chunk, which is the same."
    if padding := Padding.of(w):
        yield (
            f"Each page of {padding.page} keys is padded to {padding.rows} rows, all of which are read. "
            f"page_size={padding.rows} wastes none."
        )


def _check_shapes(problem: Attention, config: DecodeConfig, cores: int) -> None:
    w, slices = problem.workload, config.head_slices
    tt.check_types("tt-decode", problem)
    if (tokens := max(w.queries)) > 1:
        raise Refusal(f"seq_q is {tokens}, but tt-decode takes 1 query token a sequence. Use tt-prefill or flash.")
    if w.heads_kv > 1 and w.dtype != "bf16":
        raise Refusal(f"dtype is {w.dtype}, but with {w.heads_kv} KV heads Q must be bf16. Set kv_dtype instead.")
    if w.heads_kv > 1 and slices > 1:
        raise Refusal(f"head_slices is {slices}, which needs 1 KV head, but there are {w.heads_kv}. Set it to 1.")
    if w.heads_q % slices and not _shard_height(w.heads_q, slices):
        raise Refusal(f"head_slices is {slices}, which does not divide {w.heads_q} query heads. Use a divisor.")
    if w.batch * slices > cores:
        entries = f"batch {w.batch}" + (f" x head_slices {slices}" if slices > 1 else "")
        raise Refusal(
            f"{entries} exceeds the {cores} cores offered, and tt-decode needs a core for each batch entry. "
            "Use a smaller batch, more cores, or flash."
        )


def _shard_height(heads: int, slices: int) -> int | None:
    """The rows of a shard of Q, in whole tiles, that cuts the heads into so many slices. There may be none."""
    height = round_up(cdiv(heads, slices), TILE)
    return height if cdiv(heads, height) == slices else None


def _chunk(problem: Attention, config: DecodeConfig) -> tuple[int, int]:
    """The cache's allocated length, and the most keys in a chunk."""
    longest, chunk, paged = problem.k.shape[2], config.tile_kv, problem.workload.page_size
    if chunk and (chunk < TILE or chunk & (chunk - 1)):
        nearest = max(TILE, 1 << chunk.bit_length() - 1)
        raise Refusal(f"tile_kv is {chunk}, but must be a power of two and a multiple of {TILE}. Try {nearest}.")
    if chunk == _DYNAMIC and not paged:
        raise Refusal("tile_kv is 0, which picks a chunk for each sequence, but only with pages. Leave it out.")
    unit = chunk or TILE
    allocated = config.allocated_kv or round_up(max(1, longest), unit)
    if allocated < longest:
        raise Refusal(f"seq_kv {longest} exceeds allocated_kv {allocated}. Raise allocated_kv, or leave it out.")
    if allocated % unit and not paged:
        raise Refusal(
            f"allocated_kv {allocated} is not a multiple of the chunk, {unit}. "
            f"Use {round_up(allocated, unit)}, or leave it out."
        )
    if chunk == _DYNAMIC:
        return allocated, TILE * (4 if config.fp32_acc else 8)
    return allocated, chunk or (TILE if paged else min(_LARGEST_DEFAULT_CHUNK, allocated & -allocated))


@dataclass(frozen=True)
class _Work:
    """A work item is all that one core does. Its team is the slice, and its rank the core's place in the entry."""

    tiling: Tiling
    split: Split
    config: DecodeConfig
    slice_heads: int

    def items(self) -> Items:
        slices = self.config.head_slices
        items = Items.join(
            Items.grid([task for part in range(slices) for task in self.tasks(lengths, part)], sequences, 1)
            for lengths, sequences in self.tiling.problem.sequences.items()
        )
        part, member = np.array([(task.team, task.rank) for task in items.tasks], np.int64).reshape(-1, 2)[items.task].T
        return items.on(self.split.position(items.sequence * slices + part, member, self.config.q_in_l1))

    def runs(self, lengths: Lengths) -> list[tuple[Sweep, ...]]:
        """The keys of each core of a head that gets any."""
        tiling = self.tiling
        if self.config.tile_kv == _DYNAMIC:
            tiling = replace(tiling, tile_kv=min(tiling.tile_kv, max(TILE, 1 << (lengths.keys - 1).bit_length())))
        low, high = tiling.problem.visible(lengths, 0)
        seen = Mask(high, window=high - low)
        return [
            tuple(Sweep(blocks, seen if masked else None) for blocks, masked in tiling.sweeps(lengths, 0, run))
            for run in deal_chunks(tiling.blocks(lengths, 0), self.split.cores_per_head)
        ]

    def tasks(self, lengths: Lengths, part: int = 0) -> list[Task]:
        """A task for each core of a batch entry that gets any keys. `part` is the number of its slice."""
        runs, per_head, per_core = self.runs(lengths), self.split.cores_per_head, self.split.heads_per_core
        steps = {r: tree_step(r, per_head) if self.config.reduce == "tree" else (r, 0) for r in range(1, len(runs))}
        senders = sorted(steps, key=steps.__getitem__)
        members = [root + rank for root in range(0, self.split.cores_per_entry, per_head) for rank in range(len(runs))]
        queries = self._slice(replace(self.tiling.problem.q, on_chip=self.config.q_in_l1), part)

        def task(member: int) -> Task:
            group, rank = divmod(member, per_head)
            root = member - rank
            parent = Peer(root + steps[rank][1]) if rank else None
            q_route = Route(source=Peer(0)) if member else Route(targets=tuple(map(Peer, members[1:])))
            return Task(
                decode,
                rank=member,
                team=part,
                q=queries,
                q_route=q_route if self.config.q_in_l1 else Route(),
                heads=tuple(self._head(group * per_core + n, parent, part) for n in range(per_core)),
                sweeps=runs[rank],
                children=tuple(Peer(root + child) for child in senders if steps[child][1] == rank),
                style=self.tiling.style,
            )

        return [task(member) for member in members]

    def _slice(self, tensor: Tensor, part: int) -> View:
        """One slice's heads of Q or the output, as the rows of a tile."""
        heads, first = tensor.shape[1], part * self.slice_heads
        return tt.tiled(tensor, pack=heads).rows(first, min(self.slice_heads, heads - first), tile=self.tiling.tile_q)

    def _head(self, head: int, parent: Peer | None, part: int) -> Head:
        problem = self.tiling.problem
        v = tt.tiled(problem.v, offset=head) if problem.v else None
        feed = Feed(tt.tiled(problem.k, offset=head), v)
        if parent:
            return Head(feed, parent)
        if problem.workload.heads_kv == 1:
            return Head(feed, self._slice(problem.out, part))
        group = problem.workload.group  # the groups share output tiles, so each writes just its own rows
        return Head(feed, tt.tiled(problem.out, pack=group, offset=head * group), head * group)

    def shrunk_for(self, chip: Chip) -> "_Work":
        """The same work with the largest chunk that fits; or else the smallest, for the refusal to explain."""
        tiling = self.tiling
        longest = max(tiling.problem.sequences, default=None)
        if not longest or tiling.tile_kv == TILE or all(occupancy(task, chip) for task in self.tasks(longest)[:2]):
            return self
        return replace(self, tiling=replace(tiling, tile_kv=tiling.tile_kv // 2)).shrunk_for(chip)

    def buffers(self) -> dict[str, Buffer]:
        """The circular buffers of the program factory."""
        w, rows, chunk = self.tiling.problem.workload, self.tiling.tile_q, self.tiling.tile_kv
        width, width_v = round_up(w.head_dim, TILE), self.tiling.style.width_v
        return {
            "q": Buffer(rows, width, w.dtype, 2),  # as it arrives, and tilized
            "k": Buffer(chunk, width, w.kv_dtype, 2),
            "v": Buffer(chunk, width_v, w.kv_dtype, 2),
            "scores and masks": Buffer(rows, chunk, "bf16", 3 if w.window else 2),
            "output intermediates": Buffer(rows, width_v, "bf16", 4),
            "statistics": Buffer(rows, TILE, "bf16", 11),
            "constants": Buffer(2 * min(rows, TILE) + TILE, TILE, "bf16"),
            "reduction inbox": Buffer(rows, width_v + 2 * TILE, "bf16", self.split.cores_per_head - 1),
            "out": Buffer(round_up(rows, TILE), width_v, w.dtype),
        }


def space(problem: Attention, chip: Chip) -> Choices:
    """Slices only as the real kernel has them: whole tiles of MLA's heads, with Q in L1."""
    w = problem.workload
    tiles = w.heads_q // TILE if w.latent and w.heads_kv == 1 and w.heads_q % TILE == 0 else 1
    slices = [n for n in range(2, min(tiles, chip.cores // w.batch) + 1) if tiles % n == 0]
    return {
        "tile_kv": [32, 64, 128, 256, 512, 1024],
        "max_cores_per_head": [1, 2, 3, 4, 6, 8, 12, 16, 32, 64],
        "head_slices": [1, *slices],
    } | ({"q_in_l1": [True]} if slices else {})


KERNEL = Kernel(
    "tt-decode",
    plan,
    DecodeConfig,
    home="wormhole-n150",
    runs_on=("wormhole", "blackhole"),
    summary="Tenstorrent's Flash-Decode: keys split over cores, and merged up a tree on the NoC",
    problem=TiledPages,
    space=space,
    optional_space={"fidelity": FIDELITIES},
    vendor_names=VENDOR_NAMES | {"max_cores_per_head": "max_cores_per_head_batch"},
    marks=MARKS,
    emit=for_decode,
    partners=("tt-prefill",),
    generations={
        "tt-decode": Generation(
            ("scores", "rescale", "merge", "merged", "step", "item", "copy"),
            DECODE,
            {"scores": 200, "rescale": 300, "merge": 1_500, "merged": 200},
        ),
        "tt-decode-2024": Generation(
            ("scores", "step", "merge", "merged", "rescale", "item"),
            starts={"scores": 400, "step": 5_000, "merge": 7_000, "merged": 400},
        ),
    },
)
