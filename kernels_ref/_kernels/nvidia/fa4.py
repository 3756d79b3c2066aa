"""FlashAttention-4: two query tiles take turns on the tensor cores, while the other's softmax runs."""

from typing import Any, NamedTuple

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernel import Choices, Kernel, Switch
from kernels_ref._kernels.nvidia.arguments import for_fa4
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    StackConfig,
    check_types,
    fit,
    most_stages,
    resolved,
    tile_choices,
    variable_length,
)
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits, no_effect
from kernels_ref._kernels.nvidia.splits import MOST_SPLITS
from kernels_ref._kernels.nvidia.tensor_memory import BLACKWELL, TILE, tensor_style
from kernels_ref._library.clusters import in_cluster, member_of
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.tiling import Tiling, cdiv, cut, round_up
from kernels_ref._marks import EACH, PREFILL, Generation, Mark
from kernels_ref._stacks.serving import STACKS
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention, Lengths, WideOutput

_WIDTH_MULTIPLE, _WIDEST = 16, 256
_PAIRED_WIDTHS = ((128, 128), (192, 128))
_RING_BYTES = 224 * 2**10
_LINE_BYTES = 128
_LAG = 8.0
_MOST_BLOCKS_UNSPLIT = 4
_SECTION_BYTES = 50 * 2**20
# From this rate of exp, the hardware keeps up with the tensor cores.
_FAST_EXP = 32
_SOFTMAX_KEYS = ("software_exp", "rescale_threshold")
_NO_PAIRS = "pairs need an unmasked, unsplit call of one length, at width 128 or more, with over 256 rows"


class Fa4Config(StackConfig):
    two_cta: Switch | None = Field(
        default=None, description="Pairs of thread blocks share K, V and their products; by default the vendor's rule"
    )
    software_exp: int | None = Field(
        default=None,
        ge=0,
        le=TILE,
        description="Of each 128 scores, those whose exp is a polynomial; by default as shipped",
    )
    rescale_threshold: float | None = Field(
        default=None,
        ge=0,
        le=15,
        description="How far a row's maximum may lag, in log2 units; by default 8, or 0 in fp8",
    )


class _Dispatch(NamedTuple):
    """What the host decides before it launches."""

    widths: tuple[int, int]
    varlen: bool
    pack_gqa: bool
    splits: int
    may_pair: bool
    two_cta: bool
    shipped: dict[str, Any]
    """The real kernel's values of the config's keys."""


def plan(problem: Attention, config: Fa4Config, chip: Chip) -> Plan:
    host = _dispatch(problem, config, chip)
    softmax = {key: host.shipped[key] if (own := getattr(config, key)) is None else own for key in _SOFTMAX_KEYS}
    if problem.workload.dtype == "fp8" and (lag := softmax["rescale_threshold"]):
        raise Refusal(f"rescale_threshold is {lag:g}, but weights would then overflow fp8. Use 0.")
    tiling = _tiling(problem, config, host, softmax, chip)
    items, persistent = _items(tiling, host.two_cta), _persistent(tiling, host.varlen)
    if persistent and not host.two_cta:
        items = items.on(np.arange(len(items)) % chip.cores)
    attention = Launch("attention", items, overlap=True, resident=1, cluster=1 + host.two_cta)
    launches = [*STACKS[config.stack].appends(problem, chip), attention]
    if host.splits > 1:
        launches.append(tiling.merge(lambda lengths, tile: len(cut(tiling.blocks(lengths, tile), host.splits)), chip))

    chosen = resolved(tiling, host.splits, host.pack_gqa) | softmax | {"varlen": host.varlen, "two_cta": host.two_cta}
    notes = departures("fa4", config, tiling, chip, chosen, host.shipped, settable=["pack_gqa"])
    facts = {"padded_head_dim": host.widths[0], "kv_slots": _ring_slots(tiling, host.two_cta)}
    facts |= {"persistent": persistent, "tma": not tiling.style.gather}
    return Plan(launches, chosen, facts, notes=[*notes, *_key_notes(problem, config, host)])


def _dispatch(problem: Attention, config: Fa4Config, chip: Chip) -> _Dispatch:
    w, widths = problem.workload, _widths(problem)
    varlen = variable_length("fa4", config, seq_q=w.queries, seq_kv=w.keys_each)
    packs = w.group > 1 and widths[1] < _WIDEST
    pack_gqa = packs if config.pack_gqa is None else config.pack_gqa
    pack = w.group if pack_gqa else 1
    rows = problem.q.shape[2] * pack
    height = TILE if rows <= TILE or widths[1] == _WIDEST else 2 * TILE
    splits = _splits(Tiling(problem, config.tile_q or height, config.tile_kv or TILE, pack), config, chip)
    plain = widths in _PAIRED_WIDTHS and rows > 2 * TILE and not (varlen or _masked(problem))
    may_pair = (plain or widths[1] == _WIDEST) and splits == 1 and min(chip.cluster, chip.cores) > 1
    two_cta = may_pair and config.two_cta is not False
    shipped: dict[str, Any] = {"tile_q": height, "tile_kv": TILE, "pack_gqa": packs}
    shipped["software_exp"] = _software_exp(problem, widths, pack > 1, varlen, two_cta, chip)
    shipped["rescale_threshold"] = 0.0 if w.dtype == "fp8" else _LAG
    return _Dispatch(widths, varlen, pack_gqa, splits, may_pair, two_cta, shipped)


def _tiling(
    problem: Attention, config: Fa4Config, host: _Dispatch, softmax: dict[str, Any], chip: Chip
) -> PaddedTiling:
    w, (width, width_v) = problem.workload, host.widths

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        style = tensor_style(
            problem,
            chip,
            width_v=width_v,
            stages=config.stages or 1,
            rereads=cdiv(tile_q, TILE),
            gather=w.page_size not in (None, tile_kv),
            lag=softmax["rescale_threshold"],
            software_exp=softmax["software_exp"],
            narrow_boxes=FORMATS[w.kv_dtype].bytes(1, width) % _LINE_BYTES != 0,
        )
        return PaddedTiling(
            problem, tile_q, tile_kv, w.group if host.pack_gqa else 1, style, max_parts=host.splits, width=width
        )

    task = member_of(1 + host.two_cta)
    tiling = fit(build, (host.shipped["tile_q"], TILE), config, chip, task)
    return tiling if config.stages else most_stages(tiling, cdiv(_ring_slots(tiling, host.two_cta), 2), chip, task)


def _key_notes(problem: Attention, config: Fa4Config, host: _Dispatch) -> list[str]:
    stack, notes = STACKS[config.stack], fewer_splits(config, host.splits, "a split needs a block of keys")
    if not host.may_pair:
        notes += no_effect(config, ["two_cta"], _NO_PAIRS)
    if not (stack.has_own_append(problem) or (stack.splits_automatically and not config.splits and host.splits > 1)):
        notes += no_effect(config, ["stack"], "it has the same launches for this call")
    return notes


def _widths(problem: Attention) -> tuple[int, int]:
    w = problem.workload
    if w.latent:
        raise Refusal("latent is true, but fa4 needs separate K and V. Use trtllm-gen.")
    check_types("fa4", problem, (*HALVES, "fp8"))
    keys, values = (round_up(size, _WIDTH_MULTIPLE) for size in (w.head_dim, w.head_dim_v))
    compiled = max(keys, values) <= TILE or (keys, values) in (*_PAIRED_WIDTHS, (_WIDEST, _WIDEST))
    if w.head_dim % 8 or w.head_dim_v % 8 or not compiled:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but fa4 takes multiples of 8 up to 128, or "
            "192 and 128, or 256 for both. Use those, or flash."
        )
    return keys, values


def _masked(problem: Attention) -> bool:
    w = problem.workload
    return bool(w.causal or w.window or w.attention_chunk)


def _software_exp(
    problem: Attention, widths: tuple[int, int], packed: bool, varlen: bool, two_cta: bool, chip: Chip
) -> int:
    w, width = problem.workload, widths[0]
    if chip.rate("exp").per_cycle >= _FAST_EXP:
        return 0
    if w.causal and width == 192:
        return 8
    if w.causal and width == TILE and w.dtype == "fp8":
        return 32
    if packed and width > 64 and not w.causal:
        return 8 if varlen else 24
    return 24 if two_cta else 16 if width <= TILE else 0


def _splits(tiling: Tiling, config: Fa4Config, chip: Chip) -> int:
    """None, unless the caller asks for some, or for as many as fill one wave."""
    problem, blocks = tiling.problem, cdiv(tiling.longest, tiling.tile_kv)
    if config.splits:
        return max(1, min(config.splits, blocks))
    if not STACKS[config.stack].splits_automatically or blocks <= _MOST_BLOCKS_UNSPLIT:
        return 1
    items = problem.workload.batch * tiling.heads * cdiv(problem.q.shape[2] * tiling.pack, tiling.tile_q)
    return max(1, min(chip.cores // items, MOST_SPLITS, blocks))


def _ring_slots(tiling: PaddedTiling, two_cta: bool) -> int:
    """Tiles of K and V share one ring, in what Q and the output leave. Where K is wider, those two share their room."""
    w, widths = tiling.problem.workload, (tiling.width or 0, tiling.style.width_v)
    held = FORMATS[w.dtype].bytes(tiling.tile_q, sum(widths) if widths[0] <= TILE else widths[0])
    slot = FORMATS[w.kv_dtype].bytes(tiling.tile_kv, sum(widths)) // (4 if two_cta else 2)
    return max(2, (_RING_BYTES - held) // slot)


def _persistent(tiling: Tiling, varlen: bool) -> bool:
    single = all(tiling.tiles(lengths) == 1 for lengths in tiling.problem.sequences)
    return tiling.max_parts == 1 and (single or not (varlen or _masked(tiling.problem)))


def _items(tiling: Tiling, two_cta: bool) -> Items:
    """Tiles run fastest. Under a mask they run from the last, across a section of heads whose K and V fit the L2."""
    problem, masked, size = tiling.problem, _masked(tiling.problem), 1 + two_cta

    def together(lengths: Lengths, first: int) -> list[Task]:
        """A pair goes through every key that either needs. One with no rows of its own still does its half."""
        tiles = [min(first + rank, tiling.tiles(lengths) - 1) for rank in range(size)]
        blocks = range(tiling.blocks(lengths, tiles[0]).start, tiling.blocks(lengths, tiles[-1]).stop)
        if not two_cta:
            return tiling.split(lengths, first, cut(blocks, tiling.max_parts), "flat")
        tasks = [tiling.task(lengths, tile, blocks) for tile in tiles]
        if tiles[0] == tiles[1]:
            empty = {name: tasks[1].arguments[name].rows(0, 0, tile=tiling.tile_q) for name in ("q", "to")}
            tasks[1] = tiling.task(lengths, first, blocks, **empty)
        return [in_cluster(task, rank, size, spread=True) for rank, task in enumerate(tasks)]

    def tasks(lengths: Lengths) -> list[Task]:
        firsts = range(0, tiling.tiles(lengths), size)[:: -1 if masked else 1]
        return [task for first in firsts for task in together(lengths, first)]

    items = tiling.items(tasks)
    if not (masked and len(items)):
        return items
    head = sum(tensor.bytes(tiling.longest, tensor.shape[3]) for tensor in problem.cache)
    section = (1 << max(1, _SECTION_BYTES // head).bit_length() - 1) * problem.workload.group // tiling.pack
    return items.take(np.lexsort((items.task // size, (items.sequence * tiling.heads + items.head) // section)))


def space(problem: Attention, chip: Chip) -> Choices:
    packing = [True, False] if problem.workload.group > 1 else [False]
    return {**tile_choices(problem, chip, (TILE, 2 * TILE), (64, TILE)), "pack_gqa": packing, "two_cta": [None, False]}


KERNEL = Kernel(
    "fa4",
    plan,
    Fa4Config,
    home="b200",
    runs_on=BLACKWELL,
    summary="FlashAttention-4 for Blackwell: two query tiles in ping-pong, a software exp and a conditional rescale",
    problem=WideOutput,
    takes=("sinks", "attention_chunk"),
    space=space,
    optional_space={"stages": [1, 2, 3], "software_exp": [0, 8, 16, 24, 32]},
    vendor_names={"tile_kv": "n_block_size", "splits": "num_splits", "two_cta": "use_2cta_instrs"},
    marks={"boxes": Mark("Fetching rows of K and V in boxes under 128 bytes wide", f"{EACH} elements", 500, 20)},
    emit=for_fa4,
    generations={
        "fa4": Generation(("exposed", "item", "setup", "boxes", "tile", "merge"), ("trtllm-prefill", *PREFILL))
    },
)
