"""DeepSeek's FlashMLA, and its dense decode kernel."""

from functools import cache

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.work import Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Kernel
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    MLA_WIDTHS,
    GpuConfig,
    check_mla,
    check_types,
    fit,
    fixed_items,
    gpu_style,
    in_order,
    merge_launch,
    resolved,
)
from kernels_ref._kernels.nvidia.flashmla_schedule import PAGE, busy, fill_parts, most_pieces, schedule
from kernels_ref._kernels.nvidia.flashmla_sparse import FlashMla, sparse_plan
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits
from kernels_ref._kernels.nvidia.tensor_memory import BLACKWELL
from kernels_ref._library.copy import append_launches
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.tiling import Tiling, cdiv
from kernels_ref._marks import DECODE, Generation
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.problem import refuse_fields

_ROWS = 64
_STAGES = 2


def plan(problem: Attention, config: GpuConfig, chip: Chip) -> Plan:
    if not problem.workload.latent:
        raise Refusal("latent is false, but flashmla reads V from inside K. Set latent, or use fa3.")
    if problem.workload.top_k:
        return sparse_plan(problem, config, chip)
    _check(problem)
    tiling = _tiling(problem, config, chip)
    scheduled = flashmla_plan(tiling, chip, splits=config.splits)
    chosen = resolved(tiling, scheduled.config["splits"], config.pack_gqa is not False)
    shipped = {"tile_q": _ROWS, "tile_kv": PAGE, "stages": _STAGES, "pack_gqa": True}
    if config.splits:
        shipped["splits"] = most_pieces(fill_parts(_pages(tiling), scheduled.facts["parts"]))
    notes = departures("flashmla", config, tiling, chip, chosen, shipped)
    notes += fewer_splits(config, chosen["splits"], "a piece needs at least one page")
    launches = [*append_launches(problem, chip), *scheduled.launches]
    return Plan(launches, chosen, scheduled.facts, notes=notes, runs_on=("sm90",))


def _tiling(problem: Attention, config: GpuConfig, chip: Chip) -> PaddedTiling:
    """64 (token, head) rows against one page, in two stages; less on a chip where that does not fit."""
    pack = 1 if config.pack_gqa is False else problem.workload.group
    style = gpu_style(problem, chip, stages=config.stages or _STAGES)
    return fit(lambda rows, keys: PaddedTiling(problem, rows, keys, pack, style), (_ROWS, PAGE), config, chip)


def flashmla_plan(tiling: Tiling, chip: Chip, *, splits: int | None = None) -> Plan:
    """Any tiling under FlashMLA's schedule: one launch, then the merge of the requests that were cut.

    A key block counts as a page.
    """
    requests, pages = dict(in_order(tiling.problem)), _pages(tiling)
    tiles = max((tiling.tiles(lengths) for lengths in tiling.problem.sequences), default=1)
    parts = max(1, chip.cores // tiling.heads // tiles)
    pieces, facts = schedule(pages, parts, splits)
    pieces = [piece for piece in pieces if piece.request in requests]
    check_item_count(len(pieces) * tiling.heads * tiles)
    tiling = tiling.with_parts(most_pieces(pieces))

    @cache
    def task(lengths: Lengths, tile: int, run: range, number: int | None) -> Task:
        return tiling.task(lengths, tile, run, part=number)

    work: list[tuple[Task, int, int, int]] = []
    merged: dict[tuple[int, int], int] = {}
    for sequence, run, part, number in pieces:
        lengths = requests[sequence]
        for tile in range(tiling.tiles(lengths)):
            if number is not None:
                merged[sequence, tile] = number + 1
            for head in range(tiling.heads):
                block = (part * tiling.heads + head) * tiles + tile
                work.append((task(lengths, tile, run, number), sequence, head, block % chip.cores))

    # The two warpgroups take alternate pages, so one's softmax runs under the other's matmuls.
    launches = [Launch("attention", fixed_items(work), overlap=True), merge_launch(tiling, merged, chip)]
    return Plan(launches, {"splits": tiling.max_parts}, facts | busy(pieces), "flashmla")


def _pages(tiling: Tiling) -> list[int]:
    """What the scheduler counts for each slot of the batch. An idle one computes nothing, yet counts as a page."""
    pages = [1] * tiling.problem.workload.batch
    for sequence, lengths in in_order(tiling.problem):
        pages[sequence] = cdiv(lengths.keys, tiling.tile_kv)
    return pages


def _check(problem: Attention) -> None:
    w = problem.workload
    refuse_fields(w, ["sinks"], "Without top_k, flashmla")
    check_mla("flashmla", problem, lacks=("window", "softcap"))
    check_types("flashmla", problem, HALVES)
    if w.page_size not in (None, PAGE):
        raise Refusal(f"page_size is {w.page_size}, but flashmla takes pages of {PAGE}. Use that, or flashinfer.")


def space(problem: Attention, chip: Chip) -> Choices:
    return {"tile_q": [16, 32, 64], "tile_kv": [16, 32, 64], "stages": [1, 2, 3], "splits": [1, 2, 4, 8, 16, 32, 64]}


KERNEL = Kernel(
    "flashmla",
    plan,
    GpuConfig,
    home="h100",
    runs_on=("sm90", *BLACKWELL),
    partners=("fa3", "trtllm-gen"),
    summary="DeepSeek's FlashMLA: absorbed MLA for dense decode, and with top_k for sparse prefill and decode",
    problem=FlashMla,
    takes=("top_k", "sinks"),
    defaults={"latent": True, "heads_kv": 1, "head_dim": MLA_WIDTHS[0], "head_dim_v": MLA_WIDTHS[1]},
    space=space,
    optional_space={"pack_gqa": [True, False]},
    vendor_names={"tile_q": "BLOCK_SIZE_M", "tile_kv": "PAGE_BLOCK_SIZE"},
    generations={
        "flashmla": Generation(borrows=("fa3-mla", "flashinfer-mla", *DECODE)),
        "flashmla-sparse": Generation(("exposed", "item", "step", "power"), ("fa3-mla", "trtllm-mla", *DECODE)),
        "flashmla-sparse-decode": Generation(("exposed",), ("flashmla-sparse", "fa3-mla", *DECODE)),
    },
)
