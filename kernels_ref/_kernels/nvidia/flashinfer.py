"""FlashInfer: three attention kernels, each with a planner that builds its work list on the host."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Literal

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Blocks, Mask
from kernels_ref._frontends.tiles.work import Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Kernel
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    WARP_ROWS,
    WARPGROUP_ROWS,
    GpuConfig,
    check_mla,
    check_types,
    fit,
    fixed_items,
    gpu_style,
    in_order,
    least_loaded,
    merge_launch,
    resolved,
    tile_choices,
)
from kernels_ref._kernels.nvidia.splits import overlap
from kernels_ref._library.copy import append_launches
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.softmax import Sweep
from kernels_ref._library.tiling import Tiling, cdiv, round_up
from kernels_ref._marks import DECODE, Generation
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention, Lengths, WideOutput

_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))
_WARPS = 4
_BLOCKS_AN_SM = 2
_LEAST_CHUNK = 128
# MLA's keys a block and stages, by the shared memory that they need.
_MLA_TILES = ((221_696, 64, 2), (147_968, 32, 2), (0, 16, 1))
# MLA's chunk for a small share of keys. Larger shares are rounded up to a multiple of 256.
_MLA_CHUNKS = ((8, 32), (16, 64), (32, 128), (64, 192))


class FlashInferConfig(GpuConfig):
    backend: Literal["fa2", "fa3"] | None = Field(
        default=None, description="mma.sync or Hopper code; by default fa3 for prefill and MLA on a chip with wgmma"
    )


def plan(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    w = problem.workload
    hopper = chip.has("warpgroups") and (w.latent or w.dtype == "fp8" or (max(w.queries) > 1 and w.kv_dtype == w.dtype))
    backend = config.backend or ("fa3" if hopper else "fa2")
    _check(problem, backend)
    planner = _mla if w.latent else _hopper if backend == "fa3" else _ampere
    planned = planner(problem, config.model_copy(update={"backend": backend}), chip)
    launches = [*append_launches(problem, chip), *planned.launches]
    return replace(planned, launches=launches, config={**planned.config, "backend": backend})


def _ampere(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """The fa2 back end: packed tiles, and keys in the shortest chunks that keep the grid within one wave."""
    w = problem.workload
    pack = 1 if config.pack_gqa is False else w.group
    mean_rows = sum(w.queries) * pack // w.batch
    rows = 128 if mean_rows > 64 and w.head_dim_v < 256 else 64 if mean_rows > 16 else 16

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        warps = min(_WARPS, cdiv(tile_q, WARP_ROWS))
        choices = {"stages": config.stages or 1, "mode": "mma", "rereads": warps, "gather": w.page_size is not None}
        return PaddedTiling(problem, tile_q, tile_kv, pack, gpu_style(problem, chip, **choices))

    tiling = fit(build, (rows, _ampere_keys(problem, rows, chip)), config, chip)
    page = w.page_size or 1
    spans = {n: min(n.keys, w.window + tiling.tile_q) if w.window else n.keys for n in problem.sequences}
    longest = max(spans.values(), default=1)

    def within_a_wave(pages: int) -> bool:
        grid = sum(tiling.tiles(n) * cdiv(spans[n], pages * page) * len(each) for n, each in problem.sequences.items())
        return grid <= _BLOCKS_AN_SM * chip.cores // tiling.heads

    least = max(1, _LEAST_CHUNK // page)
    chunk = page * (least + bisect_left(range(least, cdiv(longest, page)), True, key=within_a_wave))
    chunk = _overridden(chunk, longest, config)
    splits = cdiv(longest, chunk)
    tiling = replace(tiling, max_parts=splits)

    def tasks(lengths: Lengths) -> list[Task]:
        return [
            _task(tiling, lengths, tile, keys, part if splits > 1 else None)
            for tile in range(tiling.tiles(lengths))
            for part, keys in enumerate(_chunks(_seen(tiling, lengths, tile), chunk, cdiv(spans[lengths], chunk)))
        ]

    # Tiles of 16 rows need few registers, so there shared memory alone limits an SM.
    resident = _BLOCKS_AN_SM if tiling.tile_q > WARP_ROWS else None
    launches = [Launch("attention", tiling.items(tasks, "hst"), overlap=True, resident=resident)]
    if splits > 1:
        parts = {(s, tile): cdiv(spans[n], chunk) for s, n in in_order(problem) for tile in range(tiling.tiles(n))}
        launches.append(merge_launch(tiling, parts, chip))
    return Plan(launches, resolved(tiling, splits, config.pack_gqa is not False), {"chunk_keys": chunk}, "flashinfer")


def _ampere_keys(problem: Attention, rows: int, chip: Chip) -> int:
    """The most keys a block that registers and shared memory allow, with two thread blocks an SM if they fit."""
    w, scratch = problem.workload, int(chip.capacity("scratch"))
    step = WARP_ROWS * (_WARPS if rows <= WARP_ROWS else 1)  # at 16 rows, the warps divide the keys
    q_bytes = FORMATS[w.dtype].bytes(rows, w.head_dim)
    step_bytes = FORMATS[w.kv_dtype].bytes(step, w.head_dim + w.head_dim_v)
    sharing = _BLOCKS_AN_SM if scratch >= _BLOCKS_AN_SM * (q_bytes + step_bytes) else 1
    steps = max(1, min((scratch // sharing - q_bytes) // step_bytes, 4 if rows > 64 else 8))
    return step << (steps.bit_length() - 1)


def _hopper(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """The fa3 back end: whole tiles of one head, each given to the SM with the least work so far."""
    w = problem.workload
    pack = w.group if config.pack_gqa else 1
    if w.page_size:
        keys = 32 if w.head_dim == 256 else 96
    else:
        keys = 64 if w.head_dim == 256 else 192 if w.head_dim == 128 and not w.causal else 128

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        groups = cdiv(tile_q, WARPGROUP_ROWS)
        style = gpu_style(problem, chip, stages=config.stages or 2, rereads=groups, gather=w.page_size is not None)
        return PaddedTiling(problem, tile_q, tile_kv, pack, style)

    tiling = fit(build, (192 if w.head_dim_v == 64 else 128, keys), config, chip)
    splits = max(1, min(config.splits or 1, cdiv(problem.k.shape[2], tiling.tile_kv)))
    tiling = replace(tiling, max_parts=splits)
    costs: dict[Task, int] = {}

    def tasks(lengths: Lengths) -> list[Task]:
        made = {}
        for tile in reversed(range(tiling.tiles(lengths))):
            seen = _seen(tiling, lengths, tile)
            for part, run in enumerate(_chunks(seen, round_up(cdiv(len(seen), splits), tiling.tile_kv), splits)):
                made[_task(tiling, lengths, tile, run, part if splits > 1 else None)] = _cost(tiling.tile_q, run)
        costs.update(made)
        return list(made)

    items = tiling.items(tasks, "hst")
    # In a uniform batch the planner's costs rank tiles as their times do, so its lists are those of a queue.
    if len(problem.sequences) > 1:
        items = items.take(np.lexsort((-np.array(w.keys_each)[items.sequence], items.head)))
        cost = np.array([costs[task] for task in items.tasks])[items.task]
        items = items.on(least_loaded(cost.tolist(), chip.cores))
    launches = [Launch("attention", items, overlap=True, resident=1)]
    if splits > 1:
        parts = {(s, tile): splits for s, n in in_order(problem) for tile in range(tiling.tiles(n))}
        launches.append(merge_launch(tiling, parts, chip))
    return Plan(launches, resolved(tiling, splits, bool(config.pack_gqa)), {}, "flashinfer-hopper")


def _mla(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """Chunks of about one cluster's share of all keys, each given to the cluster with the least work so far."""
    w, hopper = problem.workload, config.backend == "fa3"
    pack = 1 if config.pack_gqa is False else w.group
    keys, stages = next((keys, stages) for needs, keys, stages in _MLA_TILES if needs <= chip.capacity("scratch"))
    choices = {"mode": "" if hopper else "mma", "rereads": 1 if hopper else _WARPS, "gather": w.page_size is not None}
    style = gpu_style(problem, chip, stages=config.stages or stages, **choices)
    tiling = fit(lambda tile_q, tile_kv: PaddedTiling(problem, tile_q, tile_kv, pack, style), (64, keys), config, chip)
    size = min(chip.cores, 2 if sum(w.queries) * pack // w.batch > tiling.tile_q else 1)
    clusters = chip.cores // size

    # A cluster takes neighbouring tiles, through the keys that the last of them sees.
    rounds: list[tuple[int, Lengths, range, int]] = []
    for sequence, lengths in in_order(problem):
        for first in reversed(range(0, tiling.tiles(lengths), size)):
            tiles = range(first, min(first + size, tiling.tiles(lengths)))
            rounds.append((sequence, lengths, tiles, _seen(tiling, lengths, tiles[-1]).stop))
    share = cdiv(tiling.heads * sum(seen for *_, seen in rounds), clusters)
    longest = max([1, *(seen for *_, seen in rounds)])
    chunk = _overridden(next((n for most, n in _MLA_CHUNKS if share <= most), round_up(share, 256)), longest, config)
    tiling = replace(tiling, max_parts=cdiv(longest, chunk))
    check_item_count(tiling.heads * sum(len(tiles) * cdiv(seen, chunk) for *_, tiles, seen in rounds))

    task: Callable[..., Task] = cache(lambda *arguments: _task(tiling, *arguments))
    jobs: list[tuple[list[Task], int, int, range]] = []
    parts: dict[tuple[int, int], int] = {}
    for sequence, lengths, tiles, seen in rounds:
        runs = _chunks(range(seen), chunk, max(1, cdiv(seen, chunk)))
        if len(runs) > 1:
            parts |= {(sequence, tile): len(runs) for tile in tiles}
        for part, run in enumerate(runs):
            tasks = [task(lengths, tile, run, part if len(runs) > 1 else None) for tile in tiles]
            jobs += [(tasks, sequence, head, run) for head in range(tiling.heads)]
    owners = least_loaded((_cost(size * tiling.tile_q, run) for *_, run in jobs), clusters)
    work = [
        (task, sequence, head, cluster * size + member)
        for (tasks, sequence, head, _), cluster in zip(jobs, owners, strict=True)
        for member, task in enumerate(tasks)
    ]
    launches = [
        Launch("attention", fixed_items(work), overlap=True),  # operand reads run under the matmuls
        merge_launch(tiling, parts, chip, chained=True),  # the same launch, after a barrier across its grid
    ]
    chosen = resolved(tiling, tiling.max_parts, config.pack_gqa is not False)
    return Plan(launches, chosen, {"chunk_keys": chunk, "cluster_size": size}, "flashinfer-mla")


def _overridden(chunk: int, longest: int, config: GpuConfig) -> int:
    """The planner's chunk, unless the config asks for another number of splits than it gives."""
    asked = cdiv(longest, config.splits) if config.splits else chunk
    return chunk if cdiv(longest, asked) == cdiv(longest, chunk) else asked


def _cost(rows: int, keys: range) -> int:
    """The planners' estimate of a work item."""
    return 2 * rows + len(keys)


def _seen(tiling: Tiling, lengths: Lengths, tile: int) -> range:
    """The keys that any row of a tile sees."""
    first, last = tiling._tokens(lengths, tile)
    return range(tiling.problem.visible(lengths, first)[0], tiling.problem.visible(lengths, last)[1])


def _chunks(keys: range, chunk: int, count: int) -> list[range]:
    """`count` runs of keys, the last of which may be short or empty."""
    return [keys[n * chunk : (n + 1) * chunk] for n in range(count)]


def _task(tiling: Tiling, lengths: Lengths, tile: int, keys: range, part: int | None) -> Task:
    """A tile over a run of keys. Its blocks count from the start of the run, which may be any key."""
    problem, size = tiling.problem, tiling.tile_kv
    w, (first, last) = problem.workload, tiling._tokens(lengths, tile)
    mask = Mask(lengths.keys, tile * tiling.tile_q, tiling.pack, lengths.keys - lengths.queries, w.causal, w.window)
    by_all = overlap(keys, range(problem.visible(lengths, last)[0], problem.visible(lengths, first)[1]))
    clear = min(keys.stop, keys.start + round_up(by_all.start - keys.start, size))
    edge = clear + max(0, min(by_all.stop, keys.stop) - clear) // size * size
    runs = ((keys.start, clear, mask), (clear, edge, None), (edge, keys.stop, mask))
    sweeps = tuple(Sweep(Blocks(start, stop, size), masked) for start, stop, masked in runs if start < stop)
    return tiling.task(lengths, tile, range(0), part=part, sweeps=sweeps)


def _check(problem: Attention, backend: str) -> None:
    w = problem.workload
    if w.latent:
        check_mla("flashinfer", problem, lacks=("window", "softcap"))
        check_types("flashinfer's MLA kernel", problem, HALVES)
        return
    if (w.head_dim, w.head_dim_v) not in _WIDTHS:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but flashinfer takes "
            f"{', '.join(f'{keys}/{values}' for keys, values in _WIDTHS)}. Use one of those, or fa3 or flash."
        )
    types = (*HALVES, "fp8") if backend == "fa3" else HALVES
    check_types(f"flashinfer's {backend} back end", problem, types, fp8_cache=backend == "fa2")


def space(problem: Attention, chip: Chip) -> Choices:
    if problem.workload.latent:
        return tile_choices(problem, chip, (64,), (16, 32, 64))
    backends = ["fa2", "fa3"] if chip.has("warpgroups") else ["fa2"]
    return {**tile_choices(problem, chip, (16, 64, 128), (32, 64, 96, 128, 256)), "backend": backends}


KERNEL = Kernel(
    "flashinfer",
    plan,
    FlashInferConfig,
    home="h100",
    runs_on=("sm80", "sm89", "sm90"),
    summary="FlashInfer's fa2, fa3 and MLA kernels, with their host-side planners",
    problem=WideOutput,
    space=space,
    optional_space={"stages": [1, 2, 3], "pack_gqa": [True, False]},
    vendor_names={"tile_q": "cta_tile_q", "tile_kv": "cta_tile_kv"},
    generations={
        "flashinfer": Generation(("exposed", "item", "step", "scores", "tile", "parts")),
        "flashinfer-hopper": Generation(("exposed", "item")),
        "flashinfer-mla": Generation(("exposed", "item", "parts", "merge"), ("fa3-mla", *DECODE)),
    },
)
