"""trtllm-gen's MLA decode: few heads with swapped operands, or 64 heads a thread block, alone or in pairs."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Tensor, View
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernels.nvidia.common import MLA_WIDTHS, check_mla, fit, most_stages, resolved
from kernels_ref._kernels.nvidia.tensor_memory import tensor_style
from kernels_ref._kernels.nvidia.trtllm_common import (
    MOST_SWAPPED_ROWS,
    Merged,
    TrtllmConfig,
    chosen_splits,
    key_notes,
    one_wave,
    runs,
)
from kernels_ref._library.clusters import by_heads, member_of, side_by_side
from kernels_ref._library.gathering import Gathering, heads_that_fit
from kernels_ref._library.softmax import Output, Sweep
from kernels_ref._library.tiling import Tiling, cdiv
from kernels_ref._stacks.serving import STACKS
from kernels_ref.problems.attention import Attention, Lengths

_FEW_HEADS, _SOME_HEADS, _MANY_HEADS = 8, 16, 64
_SWAPPED_STEP, _STEP = 256, 128
_LONGEST_SWAPPED_SPLIT = 1024
# The real kernels take 128 keys through a ring, in strips of columns. Half as many whole keys hold the same bytes.
_KEYS = 64


@dataclass(frozen=True, eq=False)
class _Piece(Merged):
    """A tiling that computes only some columns of the output. It fetches them from the cache after the whole keys."""

    first: int = 0
    step: int = _STEP
    """The keys that the real kernel goes through at a time, whether or not the sequence has them."""

    def sweeps(self, lengths: Lengths, tile: int, blocks: range) -> tuple[Sweep, ...]:
        sweeps = super().sweeps(lengths, tile, blocks)
        if not (idle := -len(blocks) % max(1, self.step // self.tile_kv)):
            return sweeps
        return *sweeps, Sweep(Blocks(0, 0, self.tile_kv, at_least=idle), Mask(0))

    @cached_property
    def partial(self) -> Tensor:
        return replace(super().partial, name=f"partial_{self.first}", label="partial")

    @cached_property
    def _views(self) -> tuple[View, View, View | None, Output]:
        problem, columns = self.problem, (self.first, self.style.width_v)
        keys, out = self._cached(problem.k), problem.out.at(pack=self.pack).columns(*columns)
        return (self.source or problem.q).at(pack=self.pack), keys, keys.columns(*columns), self._output(out)


@dataclass(frozen=True, eq=False)
class _SelectedPiece(Gathering, _Piece):
    """Servers pass a query's selected keys as its pages, of one key each."""


def mla_plan(problem: Attention, config: TrtllmConfig, chip: Chip) -> Plan:
    check_mla("trtllm-gen", problem, lacks=("window",))
    w, stack = problem.workload, STACKS[config.stack]
    group, rows = 1 if config.pack_gqa is False else w.group, _rows(problem, chip)
    joining, source = stack.latent_queries(problem, chip)

    def build(tile_q: int, tile_kv: int) -> _Piece:
        swapped = tile_q <= MOST_SWAPPED_ROWS
        style = tensor_style(problem, chip, stages=config.stages or 1, swapped=swapped, gather=bool(w.top_k))
        kind = _SelectedPiece if w.top_k else _Piece
        pack = heads_that_fit(group, tile_q) if w.top_k or group % tile_q == 0 else group
        return kind(problem, tile_q, tile_kv, pack, style, source=source)

    tiling = fit(build, (rows, _KEYS), config, chip)
    swapped = tiling.tile_q <= MOST_SWAPPED_ROWS
    paired = not swapped and group == 2 * tiling.pack == 2 * tiling.tile_q and min(chip.cluster, chip.cores) > 1
    step = _SWAPPED_STEP if swapped else _STEP
    pieces = 1 if paired else _pieces(tiling, one_wave(tiling, step, config, chip), chip)
    own = one_wave(tiling, step, config, chip, pieces)
    splits, width = chosen_splits(tiling, config, own), MLA_WIDTHS[1] // pieces
    style = replace(tiling.style, width_v=width, mode="pair" * paired)
    tiling = replace(tiling, max_parts=splits, step=0 if w.top_k else step, style=style)
    if paired and not config.stages:  # each of a pair holds half of a block, so the same room takes two
        tiling = most_stages(tiling, 2, chip, member_of(2))
    each = [replace(tiling, first=piece * width) for piece in range(pieces)]

    items = side_by_side([by_heads(piece, partial(_tasks, piece), 1 + paired, spread=True) for piece in each])
    attention = Launch("attention", items, overlap=True, resident=1, cluster=1 + paired)
    launches = [*stack.appends(problem, chip), *joining, attention]
    if merges := [launch for piece in each for launch in piece.merging(chip, chained=swapped)]:
        launches.append(replace(merges[0], items=Items.join(launch.items for launch in merges)))
    chosen = resolved(tiling, splits, config.pack_gqa is not False)
    notes = key_notes(tiling, config, chip, chosen, {"tile_q": rows, "tile_kv": _KEYS, "splits": own, "pack_gqa": True})
    facts = {"phase": "mla", "swapped": swapped, "two_cta": paired, "v_pieces": pieces}
    return Plan(launches, chosen, facts, "trtllm-mla-pair" if paired else "trtllm-mla", notes=notes)


def _rows(problem: Attention, chip: Chip) -> int:
    """The heads of a thread block. Many heads still take the swapped kernel if its one wave has short splits."""
    w, longest = problem.workload, max(1, problem.k.shape[2])
    if w.group <= MOST_SWAPPED_ROWS:
        return _FEW_HEADS if w.group <= _FEW_HEADS else _SOME_HEADS
    ctas, keys = max(1, problem.tokens) * cdiv(w.heads_q, _SOME_HEADS), min(longest, w.top_k or longest)
    splits = min(cdiv(keys, _SWAPPED_STEP), chip.cores // ctas)
    return _SOME_HEADS if keys <= splits * _LONGEST_SWAPPED_SPLIT else _MANY_HEADS


def _pieces(tiling: Tiling, splits: int, chip: Chip) -> int:
    """V's columns are cut in 2 or 4 where that many times the thread blocks still fit. One sequence has more leeway."""
    batch = tiling.problem.workload.batch
    ctas = batch * tiling.heads * max(map(tiling.tiles, tiling.problem.sequences), default=1) * splits
    return next((pieces for pieces in (4, 2) if pieces * ctas <= chip.cores * (2 if batch == 1 else 1)), 1)


def _tasks(tiling: Merged, lengths: Lengths, tile: int) -> list[Task]:
    return tiling.split(lengths, tile, runs(tiling, lengths, tile), "flat")
