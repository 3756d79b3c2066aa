"""The two attention stages, naive and absorb, each tiled and scheduled as the chip's usual library would."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._frontends.tiles.work import Buffer, Launch, Plan, Task
from kernels_ref._kernels.nvidia.common import WARP_ROWS, WARPGROUP_ROWS, GpuConfig, fit, gpu_style
from kernels_ref._kernels.nvidia.flashinfer import flashinfer_mla
from kernels_ref._kernels.nvidia.flashinfer_keys import FlashInferConfig
from kernels_ref._kernels.nvidia.flashmla import flashmla_plan
from kernels_ref._kernels.nvidia.flashmla_schedule import PAGE
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.softmax import Style, WithLse
from kernels_ref._library.tiling import Tiling, cdiv, round_up, style_for
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention, Lengths

STAGE_KEYS = ("tile_q", "tile_kv", "stages", "splits")
_MOST_ROWS = 128
_FLASHMLA_ROWS = 64
_HOPPER_KEYS = 128
_FA2_KEYS, _FA2_WARPS, _FA2_BLOCKS_AN_SM = 64, 4, 2
_CUBE_PAGE, _PAGES_A_STEP = 128, 4
# A split is worth making only for this many keys, and starting one costs about as much again.
_KEYS_A_SPLIT = 256
_MOST_SPLITS = 128


class Stage(NamedTuple):
    """An attention over part of the keys. `shapes` gives its lengths and mask, and the views its memory."""

    name: str
    shapes: Attention
    q: View
    k: View
    v: View | None
    to: View | WithLse


@dataclass(frozen=True, eq=False, kw_only=True)
class StageTiling(PaddedTiling):
    stage: Stage

    @cached_property
    def _views(self) -> Any:
        return self.stage.q, self.stage.k, self.stage.v, self.stage.to

    @cached_property
    def partial(self) -> Tensor:
        return replace(super().partial, name=f"{self.stage.name}_partial", label="partial")


class _Operand(NamedTuple):
    """Stands in for a tensor of a problem, and gives a stage's view wherever a plan asks for one."""

    shape: tuple[int, ...]
    view: Any

    def at(self, **_: int) -> Any:
        return self.view


class _UnpaddedLse(WithLse):
    def columns(self, start: int, count: int, *, tile: int) -> WithLse:
        return self


class _PagedStage(Attention):
    """A stage as a problem of its own, for FlashInfer's planner. The authors' code gives that pages of one key."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage.shapes.workload.model_copy(update={"page_size": 1}))
        to = _UnpaddedLse(*stage.to) if isinstance(stage.to, WithLse) else stage.to
        for name, view in (("q", stage.q), ("k", stage.k), ("out", to)):
            setattr(self, name, _Operand(getattr(self, name).shape, view))


def naive(stage: Stage, config: GpuConfig, chip: Chip, backend: str) -> Plan:
    """Attention over expanded keys, head by head. On GPUs it follows one of FlashInfer's back ends."""
    height = _even_rows(stage.shapes.q.shape[2])
    if backend == "fa3":

        def hopper(tile_q: int) -> Style:
            return gpu_style(stage.shapes, chip, stages=config.stages or 2, rereads=cdiv(tile_q, WARPGROUP_ROWS))

        tiling = fit(lambda m, n: _tiling(stage, m, n, hopper(m)), (height, _HOPPER_KEYS), config, chip)
        return _queued(tiling, stage.name, config, chip, resident=1, generation="flashinfer-hopper")
    if chip.has("warps"):

        def fa2(tile_q: int) -> Style:
            warps = min(_FA2_WARPS, cdiv(tile_q, WARP_ROWS))
            return gpu_style(stage.shapes, chip, stages=config.stages or 1, mode="mma", rereads=warps)

        tiling = fit(lambda m, n: _tiling(stage, m, n, fa2(m)), (height, _FA2_KEYS), config, chip)
        resident = _FA2_BLOCKS_AN_SM if tiling.tile_q > WARP_ROWS else None
        return _queued(tiling, stage.name, config, chip, resident=resident, generation="flashinfer")
    style = style_for(stage.shapes, stages=config.stages or 2)
    tiling = fit(lambda m, n: _tiling(stage, m, n, style), (height, _CUBE_PAGE), config, chip)
    return _queued(tiling, stage.name, config, chip, generation="flash")


def absorb(stage: Stage, config: GpuConfig, chip: Chip, kernel: str) -> Plan:
    """Attention over latents, with all heads as rows, as FlashInfer, FlashMLA or CATLASS runs it."""
    style = gpu_style(stage.shapes, chip, stages=config.stages or 2)
    if kernel == "catlass":
        tiling = _catlass_tiling(stage, style, config, chip)
        return _queued(tiling, stage.name, config, chip, buffers=_page_buffers(tiling), generation="flash-decode")
    if kernel == "flashmla":
        tiling = fit(lambda m, n: _tiling(stage, m, n, style), (_FLASHMLA_ROWS, PAGE), config, chip)
        planned = flashmla_plan(tiling, chip, splits=config.splits)
        sizes = _sizes(tiling, planned.config["splits"])
    else:
        backend = "fa3" if chip.has("warpgroups") else "fa2"
        settings = FlashInferConfig.parse(config.model_dump() | {"backend": backend})
        planned = flashinfer_mla(_PagedStage(stage), settings, chip)
        sizes = {key: planned.config[key] for key in STAGE_KEYS}
    attention, merge = (replace(launch, generation=planned.generation) for launch in planned.launches)
    return Plan([replace(attention, name=stage.name), replace(merge, name=f"{stage.name} merge")], sizes)


def _catlass_tiling(stage: Stage, style: Style, config: GpuConfig, chip: Chip) -> PaddedTiling:
    # Each step hands over a whole output tile. With more than 64 rows it pays to take up to four pages a step,
    # although K then leaves L1 before it can serve as V.
    w = stage.shapes.workload
    rows, pages = stage.shapes.q.shape[2] * w.heads_q, max(1, cdiv(max(w.keys_each), _CUBE_PAGE))
    step = config.tile_kv or _CUBE_PAGE * (cdiv(pages, cdiv(pages, _PAGES_A_STEP)) if rows > 64 else 1)
    several = _CUBE_PAGE < step <= _CUBE_PAGE * _PAGES_A_STEP
    one_page = config.model_copy(update={"tile_kv": None}) if several else config
    tiling = fit(lambda m, n: _tiling(stage, m, n, style), (_even_rows(rows), _CUBE_PAGE), one_page, chip)
    if several and (config.tile_kv or tiling.tile_kv == _CUBE_PAGE):
        return _tiling(stage._replace(v=stage.k.columns(0, w.head_dim_v)), tiling.tile_q, step, style)
    return tiling


def _sample(tiling: PaddedTiling) -> Task:
    """The last tile of the longest sequence."""
    lengths = max(tiling.problem.sequences, key=lambda lengths: lengths.keys)
    return tiling.task(lengths, tiling.tiles(lengths) - 1)


def _queue_lengths(tiling: PaddedTiling, slots: int) -> Array:
    """The keys that the busiest slot works through, for 1, 2, ... splits."""
    sequences, size = tiling.problem.sequences, tiling.tile_kv
    blocks = np.array([cdiv(lengths.keys, size) for lengths in sequences], int)
    tiles = np.array([tiling.heads * tiling.tiles(lengths) * len(each) for lengths, each in sequences.items()], int)
    longest = blocks.max(initial=1)
    chunks = -(-longest // np.arange(1, np.clip(longest * size // _KEYS_A_SPLIT, 1, _MOST_SPLITS) + 1))
    items = -(-blocks // chunks[:, None]) @ tiles
    return np.asarray(np.ceil(items / slots) * (chunks * size + _KEYS_A_SPLIT))


def _tiling(stage: Stage, tile_q: int, tile_kv: int, style: Style) -> StageTiling:
    return StageTiling(stage.shapes, tile_q, tile_kv, stage.shapes.workload.group, style, stage=stage)


def _even_rows(rows: int) -> int:
    """The height of the fewest tiles that hold the rows. They share them evenly, so that none is nearly empty."""
    return round_up(cdiv(rows, cdiv(rows, _MOST_ROWS)) if rows else 1, 16)


def _page_buffers(tiling: PaddedTiling) -> dict[str, Buffer] | None:
    """A step that loads V apart streams its pages through buffers of one page each."""
    w = tiling.problem.workload
    if tiling._views[2] is None:
        return None
    pages = Buffer(_CUBE_PAGE, w.head_dim, w.kv_dtype, tiling.style.stages)
    return {"q_latent": Buffer(tiling.tile_q, w.head_dim, w.dtype), "kv": pages}


def _queued(tiling: PaddedTiling, name: str, config: GpuConfig, chip: Chip, **launch: Any) -> Plan:
    """Tiles in a queue, their keys cut into equal chunks to fill the chip, and the merge of those chunks."""
    sequences = tiling.problem.sequences
    longest = max((cdiv(lengths.keys, tiling.tile_kv) for lengths in sequences), default=1)
    fitting = max(1, occupancy(_sample(tiling), chip)) if sequences else 1
    slots = chip.cores * min(fitting, launch.get("resident") or fitting)
    splits = config.splits or 1 + int(_queue_lengths(tiling, slots).argmin())
    chunk = cdiv(longest, splits)
    split = tiling.with_parts(cdiv(longest, chunk))

    def runs(lengths: Lengths, tile: int) -> list[range]:
        blocks = split.blocks(lengths, tile)
        return [blocks[start : start + chunk] for start in range(0, max(1, len(blocks)), chunk)]

    def tasks(lengths: Lengths) -> list[Task]:
        tiles = reversed(range(split.tiles(lengths)))
        return [task for tile in tiles for task in split.split(lengths, tile, runs(lengths, tile), "flat")]

    merge = split.merge(lambda lengths, tile: len(runs(lengths, tile)), chip)
    merge = replace(merge, name=f"{name} merge", generation=launch["generation"])
    return Plan([Launch(name, split.items(tasks), overlap=True, **launch), merge], _sizes(split, split.max_parts))


def _sizes(tiling: Tiling, splits: int) -> dict[str, int]:
    return {"tile_q": tiling.tile_q, "tile_kv": tiling.tile_kv, "stages": tiling.style.stages, "splits": splits}
