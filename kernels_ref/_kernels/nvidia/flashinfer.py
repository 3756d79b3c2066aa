"""FlashInfer: three attention kernels, each with a planner that builds its work list on the host."""

from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Blocks
from kernels_ref._frontends.tiles.work import Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Kernel
from kernels_ref._kernels.nvidia.arguments import for_flashinfer
from kernels_ref._kernels.nvidia.common import (
    SINCE_AMPERE,
    WARP_ROWS,
    WARPGROUP_ROWS,
    GpuConfig,
    fit,
    fixed_items,
    gpu_style,
    in_order,
    least_loaded,
    merge_launch,
    resolved,
    tile_choices,
)
from kernels_ref._kernels.nvidia.flashinfer_keys import FlashInferConfig, choose_backend, multiplies_by_warpgroup
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits, no_effect
from kernels_ref._kernels.nvidia.splits import overlap
from kernels_ref._library.copy import append_launches
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.softmax import Sweep
from kernels_ref._library.tiling import Tiling, cdiv, round_up
from kernels_ref._marks import DECODE, Generation
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention, Lengths, WideOutput

_WARPS = 4
_BLOCKS_AN_SM = 2
_LEAST_CHUNK = 128
# MLA's keys a block and stages, by the shared memory that they need.
_MLA_TILES = ((221_696, 64, 2), (147_968, 32, 2), (0, 16, 1))
# MLA's chunk for a small share of keys. Larger shares are rounded up to a multiple of 256.
_MLA_CHUNKS = ((8, 32), (16, 64), (32, 128), (64, 192))
_EQUAL_CHUNKS = "all chunks but the last are equally long"


def plan(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    if config.use_cuda_graph == problem.in_graph:  # its default, which needs no note
        config = config.model_copy(update={"use_cuda_graph": None})
    backend, notes = choose_backend(problem, config, chip)
    planner = flashinfer_mla if problem.workload.latent else _hopper if backend == "fa3" else _ampere
    planned = planner(problem, config.model_copy(update={"backend": backend}), chip)
    launches = [*append_launches(problem, chip), *planned.launches]
    chosen = {**planned.config, "backend": backend, "use_cuda_graph": _for_graph(problem, config)}
    runs_on = ("sm90",) if backend == "fa3" else ()
    return replace(planned, launches=launches, config=chosen, notes=[*notes, *planned.notes], runs_on=runs_on)


def _for_graph(problem: Attention, config: FlashInferConfig) -> bool:
    return problem.in_graph if config.use_cuda_graph is None else config.use_cuda_graph


def _ampere(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """The fa2 back end: packed tiles, and keys in chunks."""
    w = problem.workload
    pack = 1 if config.pack_gqa is False else w.group
    tensor_cores = config.use_tensor_cores or max(w.queries) > 1
    mean_rows = sum(w.queries) * pack // w.batch
    rows = 128 if mean_rows > 64 and w.head_dim_v < 256 else 64 if mean_rows > 16 else 16
    tiles = rows if tensor_cores else pack, _ampere_keys(problem, rows, chip)

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        style = gpu_style(problem, chip, stages=config.stages or 1, gather=w.page_size is not None)
        if tensor_cores:
            warps = min(_WARPS, cdiv(tile_q, WARP_ROWS))
            style = replace(style, mode="mma", rereads=warps, widen=_widens(problem, tile_q))
        else:
            style = replace(style, mode="fma", rereads=tile_q)
        return PaddedTiling(problem, tile_q, tile_kv, pack, style)

    tiling = fit(build, tiles, config, chip)
    spans = {n: min(n.keys - problem.first_chunk(n), (w.window or n.keys) + tiling.tile_q) for n in problem.sequences}
    chunk, notes = _ampere_chunk(tiling, spans, config, chip)
    splits = cdiv(max(spans.values(), default=1), chunk)
    tiling = replace(tiling, max_parts=splits)
    # A graph's launches are fixed before the lengths are known, so it has to allow for chunks.
    merges = splits > 1 or (_for_graph(problem, config) and not config.disable_split_kv)

    def tasks(lengths: Lengths) -> list[Task]:
        return [
            _task(tiling, lengths, tile, keys, part if merges else None)
            for tile in range(tiling.tiles(lengths))
            for part, keys in enumerate(_chunks(_seen(tiling, lengths, tile), chunk, cdiv(spans[lengths], chunk)))
        ]

    # Tiles of 16 rows need few registers, so there shared memory alone limits an SM.
    resident = _BLOCKS_AN_SM if tiling.tile_q > WARP_ROWS else None
    launches = [Launch("attention", tiling.items(tasks, "hst"), overlap=True, resident=resident)]
    if merges:
        parts = {(s, tile): cdiv(spans[n], chunk) for s, n in in_order(problem) for tile in range(tiling.tiles(n))}
        launches.append(merge_launch(tiling, parts, chip))

    chosen = resolved(tiling, splits, config.pack_gqa is not False)
    shipped = {"tile_q": tiles[0], "tile_kv": tiles[1], "stages": 1, "pack_gqa": True}
    notes += departures("flashinfer", config, tiling, chip, chosen, shipped)
    if tensor_cores:
        notes += no_effect(config, ["use_tensor_cores"], "only decode has a kernel without them")
    if splits > 1 or config.disable_split_kv:
        notes += no_effect(config, ["use_cuda_graph"], f"the merge {'runs' if merges else 'is left out'} either way")
    generation = "flashinfer" if tensor_cores else "flashinfer-cuda-cores"
    return Plan(launches, chosen, {"chunk_keys": chunk}, generation, notes=notes)


def _ampere_chunk(
    tiling: Tiling, spans: Mapping[Lengths, int], config: FlashInferConfig, chip: Chip
) -> tuple[int, list[str]]:
    """The keys of a chunk, and notes. The planner's is the shortest that keeps the grid within one wave."""
    sequences, page = tiling.problem.sequences, tiling.problem.workload.page_size or 1
    longest = max(spans.values(), default=1)

    def within_a_wave(pages: int) -> bool:
        grid = sum(tiling.tiles(n) * cdiv(spans[n], pages * page) * len(each) for n, each in sequences.items())
        return grid <= _BLOCKS_AN_SM * chip.cores // tiling.heads

    least = max(1, _LEAST_CHUNK // page)
    own = page * (least + bisect_left(range(least, cdiv(longest, page)), True, key=within_a_wave))
    counted = _overridden(own, longest, config)
    whole = counted if counted >= longest else round_up(longest, page)
    fixed = min(page * config.fixed_split_size, whole) or counted
    if config.disable_split_kv:
        notes = fewer_splits(config, 1, "disable_split_kv is set")
        notes += no_effect(config, ["fixed_split_size"], "disable_split_kv is set")
        if fixed >= longest and not _for_graph(tiling.problem, config):
            notes += no_effect(config, ["disable_split_kv"], "no sequence would be cut anyway")
        return whole, notes
    if min(fixed, longest) != min(counted, longest):
        return fixed, fewer_splits(config, cdiv(longest, fixed), "fixed_split_size is set")
    notes = fewer_splits(config, cdiv(longest, counted), _EQUAL_CHUNKS)
    notes += no_effect(config, ["fixed_split_size"], "the keys are cut in the same way without it")
    if counted != own:
        nearest = "disable_split_kv=true" if counted >= longest else f"fixed_split_size={cdiv(counted, page)}"
        notes.append(f"The real flashinfer has no argument for splits={config.splits}. Its nearest is {nearest}.")
    return counted, notes


def _widens(problem: Attention, rows: int) -> bool:
    """Whether the fa2 back end converts an fp8 cache once, into shared memory, for all of its warps to read."""
    w = problem.workload
    return w.kv_dtype == "fp8" and rows > WARP_ROWS and w.head_dim_v > 64


def _ampere_keys(problem: Attention, rows: int, chip: Chip) -> int:
    """The most keys a block that registers and shared memory allow, with two thread blocks an SM if they fit."""
    w, scratch = problem.workload, int(chip.capacity("scratch"))
    step = WARP_ROWS * (_WARPS if rows <= WARP_ROWS else 1)  # at 16 rows, the warps divide the keys
    q_bytes = FORMATS[w.dtype].bytes(rows, w.head_dim)
    step_bytes = FORMATS[w.kv_dtype].bytes(step, w.head_dim + w.head_dim_v)
    if _widens(problem, rows):
        step_bytes += FORMATS[w.dtype].bytes(step, max(w.head_dim, w.head_dim_v))
    sharing = _BLOCKS_AN_SM if scratch >= _BLOCKS_AN_SM * (q_bytes + step_bytes) else 1
    steps = max(1, min((scratch // sharing - q_bytes) // step_bytes, 4 if rows > 64 else 8))
    return step << (steps.bit_length() - 1)


def _hopper(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """The fa3 back end: whole tiles of one head, each given to the SM with the least work so far."""
    w = problem.workload
    pack = w.group if config.pack_gqa else 1
    rows, keys, stages = _hopper_tiles(problem)

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        choices = {"rereads": cdiv(tile_q, WARPGROUP_ROWS), "gather": w.page_size is not None}
        style = gpu_style(problem, chip, stages=config.stages or stages, **choices)
        return PaddedTiling(problem, tile_q, tile_kv, pack, style)

    tiling = fit(build, (rows, keys), config, chip)
    splits = max(1, min(config.splits or 1, cdiv(problem.k.shape[2], tiling.tile_kv)))
    tiling = replace(tiling, max_parts=splits)
    costs: dict[Task, int] = {}

    def tasks(lengths: Lengths) -> list[Task]:
        made = {}
        for tile in reversed(range(tiling.tiles(lengths))):
            seen = _seen(tiling, lengths, tile)
            # The planner ignores a window, so it charges for the keys before it too.
            runs, charged = (
                _chunks(own, round_up(cdiv(len(own), splits), tiling.tile_kv), splits)
                for own in (seen, range(seen.stop))
            )
            for part, run in enumerate(runs):
                task = _task(tiling, lengths, tile, run, part if splits > 1 else None)
                made[task] = _cost(tiling.tile_q, charged[part])
        costs.update(made)
        return list(made)

    items = tiling.items(tasks, "hst")
    items = items.take(np.lexsort((-np.array(w.keys_each)[items.sequence], items.head)))
    cost = np.array([costs[task] for task in items.tasks])[items.task]
    launches = [Launch("attention", items.on(least_loaded(cost.tolist(), chip.cores)), overlap=True)]
    if splits > 1:
        parts = {(s, tile): splits for s, n in in_order(problem) for tile in range(tiling.tiles(n))}
        launches.append(merge_launch(tiling, parts, chip))
    chosen = resolved(tiling, splits, bool(config.pack_gqa))
    shipped = {"tile_q": rows, "tile_kv": keys, "stages": stages, "splits": 1, "pack_gqa": False}
    notes = departures("flashinfer", config, tiling, chip, chosen, shipped)
    notes += fewer_splits(config, splits, "a split needs at least one block of keys")
    return Plan(launches, chosen, {}, "flashinfer-hopper", notes=notes)


def _hopper_tiles(problem: Attention) -> tuple[int, int, int]:
    """Query rows, keys and stages."""
    w = problem.workload
    if w.dtype == "fp8":
        keys = {64: 128, 128: 128, 256: 64} if w.page_size else {64: 128, 128: 192, 256: 128}
    elif w.page_size:
        keys = {64: 96, 128: 96, 256: 32}
    else:
        keys = {64: 128, 128: 128 if w.causal else 192, 192: 128, 256: 64}
    stages = 4 if w.dtype == "fp8" and w.head_dim == 64 and not w.page_size else 2
    return 192 if w.head_dim == 64 else 128, keys[w.head_dim], stages


def flashinfer_mla(problem: Attention, config: FlashInferConfig, chip: Chip) -> Plan:
    """Chunks of about one cluster's share of all keys, each given to the cluster with the least work so far."""
    w, hopper = problem.workload, config.backend == "fa3"
    pack = 1 if config.pack_gqa is False else w.group
    keys, stages = next((keys, stages) for needs, keys, stages in _MLA_TILES if needs <= chip.capacity("scratch"))
    choices = {"mode": "" if hopper else "mma", "rereads": 1 if hopper else _WARPS, "gather": w.page_size is not None}
    style = gpu_style(
        problem, chip, stages=config.stages or stages, widen=(w.kv_dtype, w.dtype) == ("fp8", "bf16"), **choices
    )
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
    own = next((n for most, n in _MLA_CHUNKS if share <= most), round_up(share, 256))
    chunk = _overridden(own, longest, config)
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
    shipped = {"tile_q": 64, "tile_kv": keys, "stages": stages, "splits": cdiv(longest, own), "pack_gqa": True}
    notes = departures("flashinfer", config, tiling, chip, chosen, shipped)
    notes += fewer_splits(config, tiling.max_parts, _EQUAL_CHUNKS)
    return Plan(launches, chosen, {"chunk_keys": chunk, "cluster_size": size}, "flashinfer-mla", notes=notes)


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
    mask, (first, last) = tiling.mask(lengths, tile), tiling._tokens(lengths, tile)
    by_all = overlap(keys, range(problem.visible(lengths, last)[0], problem.visible(lengths, first)[1]))
    clear = min(keys.stop, keys.start + round_up(by_all.start - keys.start, size))
    edge = clear + max(0, min(by_all.stop, keys.stop) - clear) // size * size
    runs = ((keys.start, clear, mask), (clear, edge, None), (edge, keys.stop, mask))
    sweeps = tuple(Sweep(Blocks(start, stop, size), masked) for start, stop, masked in runs if start < stop)
    return tiling.task(lengths, tile, range(0), part=part, sweeps=sweeps)


def space(problem: Attention, chip: Chip) -> Choices:
    if problem.workload.latent:
        return tile_choices(problem, chip, (64,), (16, 32, 64))
    backends = ["fa2", "fa3"] if multiplies_by_warpgroup(chip) else ["fa2"]
    return {**tile_choices(problem, chip, (16, 64, 128), (32, 64, 96, 128, 256)), "backend": backends}


KERNEL = Kernel(
    "flashinfer",
    plan,
    FlashInferConfig,
    home="h100",
    runs_on=SINCE_AMPERE,
    summary="FlashInfer's fa2, fa3 and MLA kernels, with their host-side planners",
    problem=WideOutput,
    takes=("attention_chunk",),
    takes_if_latent=(),
    space=space,
    optional_space={"stages": [1, 2, 3], "pack_gqa": [True, False]},
    vendor_names={"tile_q": "cta_tile_q", "tile_kv": "cta_tile_kv"},
    emit=for_flashinfer,
    generations={
        "flashinfer": Generation(("exposed", "item", "step", "parts", "merge")),
        "flashinfer-cuda-cores": Generation(borrows=("flashinfer", *DECODE)),
        "flashinfer-hopper": Generation(("exposed", "item")),
        "flashinfer-mla": Generation(("exposed", "item", "parts"), ("fa3-mla", *DECODE)),
    },
)
