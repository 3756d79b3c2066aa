"""FlashMLA with `top_k`: a prefill kernel on a 16-bit cache, and a decode kernel that widens an fp8 one."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import product
from typing import Any

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.core import Core, Order
from kernels_ref._frontends.tiles.tensors import Block, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._frontends.tiles.work import Launch, Plan, Task, check_item_count
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    GpuConfig,
    check_types,
    fit,
    fixed_items,
    gpu_style,
    in_order,
    merge_launch,
    most_stages,
    resolved,
)
from kernels_ref._kernels.nvidia.flashmla_schedule import PAGE, busy, most_pieces, schedule
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits
from kernels_ref._kernels.nvidia.tensor_memory import TensorStyle, has_tensor_memory, tensor_style
from kernels_ref._library.clusters import by_heads, in_cluster, member_of
from kernels_ref._library.copy import append_launches
from kernels_ref._library.gathering import Gathering, heads_that_fit
from kernels_ref._library.softmax import Output, Shared, Source, Style
from kernels_ref._library.tiling import cdiv
from kernels_ref._vendor import Untaken
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.problem import refuse_fields
from kernels_ref.problems.workload import Workload

_WIDTHS = ((576, 512), (512, 512))
_HEADS = 64
_PAIR_KEYS = 128
_MOST_STAGES = 3
_LAG = 6.0
# The authors count about 50 cycles of an SM's 128 lanes for a key of 576 values.
_DEQUANTISE_INSTRUCTIONS = 11


class FlashMla(Attention):
    """A sparse call's fp8 cache has entries with scales. At width 512 every call is sparse, and lists what it sees."""

    def __init__(self, workload: Workload) -> None:
        if (workload.head_dim, workload.head_dim_v) == _WIDTHS[1] and not workload.top_k:
            longest = max(1, *workload.keys_each)
            workload = workload.replace(top_k=min(workload.window or longest, longest))
        self._entries = workload.top_k and workload.kv_dtype == "fp8" and (workload.head_dim, 512) in _WIDTHS
        super().__init__(workload)

    @property
    def cache_format(self) -> str:
        return f"fp8-mla-{self.workload.head_dim}" if self._entries else super().cache_format


@dataclass(frozen=True, eq=False)
class _Dequantising(Style):
    """Keys pass through registers, and reach the scratchpad in 16 bits. A cluster shares that work."""

    def operand(self, core: Core, source: Source, block: Block, space: str = "scratch", order: Order = "rows") -> Tile:
        among = 2 if isinstance(source, Shared) else 1
        with core.stage("dequantise"):
            narrow = super().operand(core, source, block, "registers")
            return core.convert(narrow, self.format, instructions=_DEQUANTISE_INSTRUCTIONS / among, space="scratch")


@dataclass(frozen=True, eq=False)
class _DequantisingTensors(_Dequantising, TensorStyle):
    pass


@dataclass(frozen=True, eq=False)
class _Paired(Gathering):
    """A pair's two products want a key's halves differently, so its values are fetched again."""

    @cached_property
    def _views(self) -> tuple[View, View, View | None, Output]:
        q, k, _, out = super()._views
        return q, k, k.columns(0, self.style.width_v), out


def sparse_plan(problem: Attention, config: GpuConfig, chip: Chip) -> Plan:
    _check(problem)
    w = problem.workload
    decodes, group = w.kv_dtype == "fp8", 1 if config.pack_gqa is False else w.group
    both = group == 2 * _HEADS and (config.tile_q or _HEADS) == _HEADS and min(chip.cluster, chip.cores) > 1
    # Hopper's decode kernel shares the dequantising, and Blackwell's prefill kernel the products.
    paired = both and has_tensor_memory(chip) and not (decodes and w.head_dim > w.head_dim_v)
    clustered = paired or (both and decodes and not has_tensor_memory(chip))
    style = _style(problem, chip, stages=config.stages or (2 if decodes else 1), mode="pair" * paired, gather=True)
    kind = _Paired if paired and not decodes else Gathering

    def build(tile_q: int, tile_kv: int) -> Gathering:
        return kind(problem, tile_q, tile_kv, heads_that_fit(group, tile_q), style, every_slot=True)

    tiles = _HEADS, _PAIR_KEYS if kind is _Paired else PAGE
    tiling = fit(build, tiles, config, chip, member_of(1 + clustered))
    among = 2 if clustered and tiling.heads % 2 == 0 else 1
    if decodes:
        tiling, launches, facts = _decode(tiling, config, chip, among)
    else:
        tiling = tiling if config.stages else most_stages(tiling, _MOST_STAGES, chip, member_of(among))
        launches, facts = [_by_token(tiling, among)], {}
    chosen = resolved(tiling, tiling.max_parts, config.pack_gqa is not False)
    shipped = {"tile_q": tiles[0], "tile_kv": tiles[1], "pack_gqa": True}
    why = "a piece needs a block of keys" if decodes else "the prefill kernel has none"
    notes = departures("flashmla", config, tiling, chip, chosen, shipped)
    notes += [*fewer_splits(config, tiling.max_parts, why), *_limit_notes(problem, chip)]
    facts |= {"sparse_kernel": "decode" if decodes else "prefill", "cluster_size": among}
    launches, generation = [*append_launches(problem, chip), *launches], "flashmla-sparse" + "-decode" * decodes
    return Plan(launches, chosen, facts, generation, notes=notes)


def _by_token(tiling: Gathering, among: int) -> Launch:
    items = by_heads(tiling, lambda lengths, token: [tiling.task(lengths, token)], among, spread=True)
    return Launch("attention", items, overlap=True, resident=1, cluster=among)


def _style(problem: Attention, chip: Chip, **choices: Any) -> Style:
    tensors = has_tensor_memory(chip)
    style = tensor_style(problem, chip, lag=_LAG, **choices) if tensors else gpu_style(problem, chip, **choices)
    if problem.workload.kv_dtype != "fp8":
        # Most of Q lies in tensor memory, which leaves the scratchpad to the keys.
        return replace(style, q_space=style.accumulators) if tensors else style
    return (_DequantisingTensors if tensors else _Dequantising)(**vars(style))


def _decode(
    tiling: Gathering, config: GpuConfig, chip: Chip, among: int
) -> tuple[Gathering, list[Launch], dict[str, Any]]:
    """The dense kernel's schedule, with every request `top_k` long."""
    problem = tiling.problem
    requests, tokens = dict(in_order(problem)), max(1, problem.q.shape[2])
    # Where no kernel takes all the heads, it runs once for each group of them.
    rounds = tiling.heads if has_tensor_memory(chip) and among == 1 else 1
    parts = max(1, chip.cores // tokens // (tiling.heads // rounds))
    pieces, facts = schedule([cdiv(tiling.top_k, tiling.tile_kv)] * problem.workload.batch, parts, config.splits)
    pieces = [piece for piece in pieces if piece.request in requests]
    tiling, facts = replace(tiling, max_parts=most_pieces(pieces)), facts | busy(pieces)
    if tiling.max_parts == 1 and tokens >= chip.cores:  # each token's thread blocks go through the whole batch
        return tiling, [_by_token(tiling, among)], facts

    @cache
    def task(lengths: Lengths, token: int, run: range, number: int | None, rank: int) -> Task:
        return in_cluster(tiling.task(lengths, token, run, part=number), rank, among, spread=True)

    check_item_count(len(pieces) * tokens * tiling.heads)
    work: list[list[tuple[Task, int, int, int]]] = [[] for _ in range(rounds)]
    merged: dict[tuple[int, int], int] = {}
    for sequence, run, part, number in pieces:
        lengths = requests[sequence]
        for token, head in product(range(lengths.queries), range(tiling.heads)):
            core = ((part * tokens + token) * tiling.heads + head) // rounds % (chip.cores // among * among)
            work[head % rounds].append((task(lengths, token, run, number, head % among), sequence, head, core))
            if number:
                merged[sequence, token] = number + 1
    launches = [Launch("attention", fixed_items(own), overlap=True) for own in work]
    return tiling, [*launches, merge_launch(tiling, merged, chip)], facts


def _limit_notes(problem: Attention, chip: Chip) -> list[str]:
    w = problem.workload
    prefills, uneven = w.kv_dtype != "fp8", (w.top_k or 0) % _PAIR_KEYS and not has_tensor_memory(chip)
    said = {
        Untaken(f"The real sparse kernels take only bf16 queries, not {w.dtype}."): w.dtype != "bf16",
        "A 16-bit cache takes the sparse prefill kernel, which never splits a token's keys. For the decode kernel, set "
        "kv_dtype to fp8.": prefills and max(w.queries) == 1,
        "The real sparse prefill kernel has no pages, so its caller turns them into indices.": prefills and w.page_size,
        f"On Hopper, the real prefill kernel needs top_k padded to a multiple of {_PAIR_KEYS}.": prefills and uneven,
    }
    return [note for note, applies in said.items() if applies]


def _check(problem: Attention) -> None:
    w = problem.workload
    if (w.head_dim, w.head_dim_v) not in _WIDTHS:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but with top_k flashmla takes 576 and 512, or "
            "512 for both. Use those, or flash."
        )
    check_types("sparse flashmla", problem, HALVES, fp8_cache=True)
    refuse_fields(w, ["softcap"], "flashmla")
