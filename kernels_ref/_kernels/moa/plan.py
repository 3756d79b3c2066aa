"""Single-query attention as derived in the Mathematics of Arrays (Mullin and Hains, arXiv:2607.19456)."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import needs
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Tensor
from kernels_ref._frontends.tiles.work import Launch, Plan, Task
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.moa import openacc
from kernels_ref._kernels.moa.bodies import three_passes
from kernels_ref._library.copy import append_launches
from kernels_ref._library.idle_keys import fewer_parts, idle_keys
from kernels_ref._library.tiling import Tiling, cdiv, cut, style_for
from kernels_ref._marks import DECODE, Generation
from kernels_ref.problems.attention import Attention, Lengths

_TILES = (128, 64, 32, 16, 8, 4, 2, 1)
_SCORES_A_BLOCK = 4096  # the second pass holds no K or V, so its blocks can be longer


class MoaConfig(Config):
    tile_q: TileSize | None = Field(None, description="Query heads a tile; by default the whole group, as fits")
    tile_kv: TileSize | None = Field(None, description="Keys a block; by default up to 128, in half the scratchpad")
    stages: Stages = Field(2, description="Buffers for each of K and V")
    cores: Count | None = Field(None, description="Cores to use; by default all")
    splits: Count = Field(1, description="Parts that a head's keys are cut into; each part reads q again")
    pack_gqa: Switch = Field(True, description="A group's query heads share a tile, so K and V are read once")
    scores: Literal["l1", "dram"] | None = Field(
        None, description="Where scores stay between passes; by default in the scratchpad (l1) while they fit"
    )


@dataclass(frozen=True)
class _Passes:
    """The work items of a tiling. Each makes its three passes over one run of keys."""

    tiling: Tiling
    chip: Chip
    on_chip: bool = False

    def runs(self, lengths: Lengths) -> list[range]:
        """The keys of each split. They start at the first key in the window, so none is read in vain."""
        keys, size = range(*self.tiling.problem.visible(lengths, 0)), self.tiling.tile_kv
        parts = cut(range(cdiv(len(keys), size)), self.tiling.max_parts)
        return [keys[part.start * size : part.stop * size] for part in parts]

    @cached_property
    def longest(self) -> int:
        return max((len(run) for lengths in self.tiling.problem.sequences for run in self.runs(lengths)), default=0)

    @cached_property
    def scores(self) -> Tensor:
        tiling = self.tiling
        if self.on_chip:
            shape = (1, self.chip.cores, self.longest, min(tiling.tile_q, tiling.pack))
        else:
            slabs = tiling.heads * cdiv(tiling.pack, tiling.tile_q) * tiling.max_parts
            shape = (tiling.problem.workload.batch, slabs, self.longest, min(tiling.tile_q, tiling.pack))
        return Tensor("scores", shape, tiling.style.state_format, on_chip=self.on_chip)

    def tasks(self, lengths: Lengths) -> list[Task]:
        runs = self.runs(lengths)
        return [
            self._task(lengths, tile, run, part if len(runs) > 1 else None)
            for tile in range(self.tiling.tiles(lengths))
            for part, run in enumerate(runs)
        ]

    def room(self) -> tuple[float, bool]:
        """The scratchpad bytes that the tiles leave for scores, and whether they fit the registers."""
        sequences = self.tiling.problem.sequences
        if not sequences:
            return self.chip.capacity("scratch"), True
        lengths = max(sequences, key=lambda lengths: lengths.keys)
        sample = self._task(lengths, 0, self.runs(lengths)[0], 0 if self.tiling.max_parts > 1 else None)
        peaks = needs(sample, self.chip)
        fits = all(peak.bytes <= self.chip.capacity(space) for space, peak in peaks.items())
        return self.chip.capacity("scratch") - peaks["scratch"].bytes, fits

    def _task(self, lengths: Lengths, tile: int, run: range, part: int | None) -> Task:
        tiling = self.tiling
        views = tiling.task(lengths, tile, part=part).arguments
        k = views["k"].rows(run.start, len(run))
        v = k.columns(0, tiling.style.width_v) if views["v"] is None else views["v"].rows(run.start, len(run))
        if self.on_chip:  # every core has a slab, which an item holds only while it runs
            slab = self.scores.at(stride=0)
        else:
            parts = tiling.max_parts
            slab = self.scores.at(stride=tiling.tiles(lengths) * parts, offset=tile * parts + (part or 0))
        heads = min(tiling.tile_q, tiling.pack - tile * tiling.tile_q)
        return Task(
            three_passes,
            q=views["q"],
            k=k,
            v=v,
            scores=slab.columns(0, heads, tile=tiling.tile_q),
            blocks=Blocks(0, len(run), tiling.tile_kv),
            score_blocks=Blocks(0, len(run), min(cdiv(_SCORES_A_BLOCK, tiling.tile_q), self.longest)),
            keys=Mask(len(run)),
            to=views["to"],
            style=tiling.style,
        )


def plan(problem: Attention, config: MoaConfig, chip: Chip) -> Plan:
    if (tokens := max(problem.workload.queries)) > 1:
        raise Refusal(f"moa-decode takes one query token a sequence, but seq_q is {tokens}. Use flash for more.")
    passes = _fitting_tiles(problem, config, chip)
    tiling, (room, fits) = passes.tiling, passes.room()
    needed = passes.scores.bytes(*passes.scores.shape[2:])
    scores = config.scores or ("l1" if needed <= room else "dram")
    if scores == "l1" and fits and needed > room:
        raise Refusal(
            f"The scores of {passes.longest:,} keys take {needed:,} bytes, but the tiles leave {int(room):,} of "
            f"{chip.name}'s {chip.memory_name('scratch')}. Set scores=dram, or raise splits."
        )
    passes, cores = replace(passes, on_chip=scores == "l1"), config.cores or chip.cores
    launches = [
        *append_launches(problem, chip),
        Launch("attention", tiling.items(passes.tasks), cores=cores),
        tiling.merge(lambda lengths, _: len(passes.runs(lengths)), chip),
    ]
    chosen = {"tile_q": tiling.tile_q, "tile_kv": tiling.tile_kv, "cores": cores, "scores": scores}
    notes = [
        *idle_keys(config, pack_gqa=problem.workload.group == 1 and "each query head has a KV head of its own"),
        *fewer_parts("splits", config.splits, max((len(passes.runs(n)) for n in problem.sequences), default=1)),
    ]
    return Plan(launches, chosen, {"score_bytes_per_item": needed}, notes=notes)


def _fitting_tiles(problem: Attention, config: MoaConfig, chip: Chip) -> _Passes:
    """The largest tiles that fit; or else the smallest, for the refusal to explain."""
    w, keys = problem.workload, max(1, problem.k.shape[2])
    pack = w.group if config.pack_gqa else 1
    # The normal form is scalar loops on vector lanes: it has no use for a matrix unit.
    style = style_for(problem, stages=config.stages, mode="fma", q_space="registers", rounds_weights=False)
    buffers = config.stages * problem.k.bytes(1, max(w.head_dim, w.head_dim_v))
    widths = [n for n in _TILES if n < 2 * keys and 2 * n * buffers <= chip.capacity("scratch")] or [1]
    for tile_q in [config.tile_q] if config.tile_q else sorted({min(pack, n) for n in _TILES}, reverse=True):
        for tile_kv in [config.tile_kv] if config.tile_kv else widths[:3]:
            parts = min(config.splits, cdiv(keys, tile_kv))
            passes = _Passes(Tiling(problem, tile_q, tile_kv, pack, style, max_parts=parts), chip)
            if passes.room()[1]:
                return passes
    return passes


def space(problem: Attention, chip: Chip) -> Choices:
    few_heads = problem.tokens * problem.workload.heads_kv < 4 * chip.cores
    return {
        "tile_kv": [16, 32, 64, 128, 256],
        "stages": [1, 2, 3],
        "splits": [1, 2, 4, 8, 16, 32, 64, 128, 256] if few_heads else [1],
        "pack_gqa": [True, False] if problem.workload.group > 1 else [True],
    }


KERNEL = Kernel(
    "moa-decode",
    plan,
    MoaConfig,
    home="a100",
    summary="Three-pass single-query attention from the Mathematics of Arrays; also runs as C with OpenACC",
    defaults={"dtype": "fp32"},
    space=space,
    backends={"openacc": openacc.backend},
    generations={"moa-decode": Generation(borrows=DECODE)},
)
