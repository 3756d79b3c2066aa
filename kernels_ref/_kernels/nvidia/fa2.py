"""FlashAttention-2: a grid with one thread block for each query tile, head and split, dealt out by the hardware."""

from typing import NamedTuple

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Blocks
from kernels_ref._frontends.tiles.work import Launch, Plan, Task
from kernels_ref._kernel import Choices, Count, Kernel, Switch
from kernels_ref._kernels.nvidia.arguments import for_fa2
from kernels_ref._kernels.nvidia.bodies import append_and_attend
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    SINCE_AMPERE,
    WARP_ROWS,
    StackConfig,
    check_types,
    fit,
    gpu_style,
    in_order,
    merge_launch,
    resolved,
    tile_choices,
    variable_length,
)
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits, no_effect
from kernels_ref._kernels.nvidia.splits import overlap, wave_splits
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.tiling import Tiling, cdiv
from kernels_ref._marks import EACH, Generation, Mark
from kernels_ref._stacks.serving import STACKS
from kernels_ref.problems.attention import Attention, Lengths

_WIDTHS = (32, 64, 96, 128, 192, 256)
_PAGE_MULTIPLE = 16
# Threads take all the registers that they may have, which leaves room for this many warps on an SM.
_WARPS_AN_SM = 8
_SPLIT_ROWS = 64
_SPLIT_SLOTS = 2
_KIB = 1024


class Fa2Config(StackConfig):
    split_slots: Count = Field(default=_SPLIT_SLOTS, description="Thread blocks an SM that the split rule assumes")
    narrow_blocks: Switch | None = Field(
        default=None, description="Fewer keys a block at one split; by default, unless other keys name an older build"
    )


class _Dispatch(NamedTuple):
    """What the host decides before it launches."""

    pack_gqa: bool
    splits: int
    appends: bool
    """New keys are copied to the cache inside the kernel."""
    split_kernel: bool
    tiles: tuple[int, int]


def plan(problem: Attention, config: Fa2Config, chip: Chip) -> Plan:
    _check(problem)
    w, width, swapped = problem.workload, _width(problem), _swapped(problem)
    varlen = variable_length("fa2", config, seq_q=w.queries)
    pack_gqa, splits, appends, split_kernel, tiles = _dispatch(problem, config, chip)
    pack = w.group if pack_gqa else 1

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        style = gpu_style(
            problem,
            chip,
            width_v=width,
            stages=config.stages or 1,
            mode="mma",
            rereads=min(_warps(tile_q, width), cdiv(tile_q, WARP_ROWS)),
            gather=w.page_size is not None and w.page_size % tile_kv != 0,
        )
        return PaddedTiling(problem, tile_q, tile_kv, pack, style, max_parts=splits, width=width)

    tiling = fit(build, tiles, config, chip)
    stack = STACKS[config.stack]
    copies, tiling, after = stack.around_packed_decode(tiling, chip) if swapped and pack_gqa else ([], tiling, [])
    before = copies if appends else [*stack.appends(problem, chip), *copies]

    def tasks(lengths: Lengths) -> list[Task]:
        every = range(tiling.tiles(lengths))
        return [_task(tiling, lengths, tile, split, appends) for split in range(splits) for tile in every]

    # The grid is (tiles, sequences, heads), or with splits (tiles, splits, sequences x heads); first axis fastest.
    items = tiling.items(tasks, "sht" if splits > 1 else "hst")
    resident = _WARPS_AN_SM // _warps(tiling.tile_q, width)
    launches = [*before, Launch("attention", items, overlap=True, resident=resident)]
    if splits > 1:
        parts = {(sequence, tile): splits for sequence, n in in_order(problem) for tile in range(tiling.tiles(n))}
        launches.append(merge_launch(tiling, parts, chip))
    facts = {"split_kernel": split_kernel, "padded_head_dim": width, "append_in_kernel": appends}
    chosen = resolved(tiling, splits, pack_gqa) | {"varlen": varlen}
    chosen |= {"narrow_blocks": _is_recent(config)} if config.narrow_blocks is None else {}
    shipped = {"tile_q": tiles[0], "tile_kv": tiles[1], "stages": 1, "pack_gqa": swapped}
    shipped |= {"splits": 1} if varlen and not swapped else {}
    notes = departures("fa2", config, tiling, chip, chosen, shipped)
    notes += _key_notes(problem, config, chip, wrapped=bool(after) or (not appends and stack.has_own_append(problem)))
    return Plan([*launches, *after], chosen, facts, notes=notes)


def _width(problem: Attention) -> int:
    return next(width for width in _WIDTHS if width >= problem.workload.head_dim)


def _swapped(problem: Attention) -> bool:
    """With one token a sequence, the host passes a group's heads off as tokens. A window would mask them wrongly."""
    w, keys = problem.workload, problem.k.shape[2]
    return max(w.queries) == 1 and w.group > 1 and (w.window or keys) >= keys


def _is_recent(config: Fa2Config) -> bool:
    """Whether the build has the narrow blocks of April 2026. One slot an SM is the rule of a much older one."""
    return config.split_slots > 1 and not STACKS[config.stack].lags


def _dispatch(problem: Attention, config: Fa2Config, chip: Chip) -> _Dispatch:
    w, width, swapped = problem.workload, _width(problem), _swapped(problem)
    varlen = variable_length("fa2", config, seq_q=w.queries)
    may_split = swapped or not varlen
    pack_gqa = swapped if config.pack_gqa is None else config.pack_gqa
    pack = w.group if pack_gqa else 1

    wide = 256 if width <= 64 else 128 if width <= 128 else 64
    blocks = cdiv(Tiling(problem, 1, config.tile_kv or wide).longest, config.tile_kv or wide)
    tiles = w.batch * (w.heads_q // pack) * cdiv(max(w.queries) * pack, config.tile_q or _SPLIT_ROWS)
    slots = config.split_slots * chip.cores
    splits = config.splits or (wave_splits(tiles, slots, blocks, distinct=True) if may_split else 1)
    splits = max(1, min(splits, blocks))
    appends = w.kv_append and not varlen
    if splits == 1 and not appends and w.page_size is None:
        return _Dispatch(pack_gqa, splits, appends, False, _tiles(problem, width, chip))
    narrow = _is_recent(config) if config.narrow_blocks is None else config.narrow_blocks
    keys = (128 if width <= 64 else 64) if narrow and splits == 1 and may_split else wide
    return _Dispatch(pack_gqa, splits, appends, True, (_SPLIT_ROWS, keys))


def _key_notes(problem: Attention, config: Fa2Config, chip: Chip, *, wrapped: bool) -> list[str]:
    """Notes for the keys that change no decision of the host's. A `wrapped` call has a stack's launches around it."""
    host, queries = _dispatch(problem, config, chip), problem.workload.queries
    defaults: dict[str, tuple[object, str]] = {
        "split_slots": (_SPLIT_SLOTS, f"the call has splits={host.splits} either way"),
        "narrow_blocks": (_is_recent(config), "the call has the same blocks of keys either way"),
        "varlen": (min(queries) < max(queries), "both entry points launch the same kernel for this call"),
    }
    if not wrapped:
        defaults["stack"] = ("none", "it has the same tiles and launches for this call")
    notes = fewer_splits(config, host.splits, "a split needs at least one block of keys")
    for key, (default, why) in defaults.items():
        changed = getattr(config, key) not in (None, default)
        if changed and _dispatch(problem, config.model_copy(update={key: default}), chip) == host:
            notes += no_effect(config, [key], why)
    return notes


def _tiles(problem: Attention, width: int, chip: Chip) -> tuple[int, int]:
    """The tiles of the kernel for unpaged, unsplit calls. Most are the largest of which two share an SM."""
    scratch = chip.capacity("scratch")
    causal = problem.workload.causal and max(problem.workload.queries) > 1
    if width <= 64:
        return 128, 128
    if width <= 128 and scratch < 128 * _KIB:
        return (64, 64) if causal else (128, 32 if width == 128 else 64)
    if width == 256 and not 128 * _KIB <= scratch < 192 * _KIB:
        return 64, 64
    return 128, 64


def _warps(tile_q: int, width: int) -> int:
    return 8 if tile_q >= 128 and width > 128 else 4


def _task(tiling: Tiling, lengths: Lengths, tile: int, split: int, appends: bool) -> Task:
    """Splits lie where the longest sequence has them, so some of a shorter one's are empty."""
    problem, splits = tiling.problem, tiling.max_parts
    share = cdiv(cdiv(tiling.longest, tiling.tile_kv), splits)
    first = problem.first_chunk(lengths) // tiling.tile_kv + split * share
    blocks = overlap(tiling.blocks(lengths, tile), range(first, first + share))
    task = tiling.task(lengths, tile, blocks, part=split if splits > 1 else None)
    past = lengths.keys - lengths.queries
    fresh = overlap(range(blocks.start * tiling.tile_kv, blocks.stop * tiling.tile_kv), range(past, lengths.keys))
    if not (appends and fresh):
        return task
    heads = problem.workload.group // tiling.pack
    new = tuple(
        (source.at(share=heads), cache.at(share=heads).rows(past, lengths.queries))
        for source, cache in zip(problem.new, problem.cache, strict=True)
    )
    copied = Blocks(fresh.start - past, fresh.stop - past, min(tiling.tile_kv, problem.q.shape[2]))
    return Task(append_and_attend, new=new, fresh=copied, **task.arguments)


def _check(problem: Attention) -> None:
    w = problem.workload
    if w.latent:
        raise Refusal("latent is true, but fa2 needs separate K and V. Use flashmla, fa3 or flashinfer.")
    if w.head_dim > _WIDTHS[-1]:
        raise Refusal(f"head_dim is {w.head_dim}, but fa2 takes at most {_WIDTHS[-1]}. Lower it, or use flash.")
    if w.head_dim_v != w.head_dim:
        raise Refusal(f"head_dim_v is {w.head_dim_v}, but fa2 needs it to equal head_dim, {w.head_dim}. Use fa3.")
    check_types("fa2", problem, HALVES)
    if w.page_size and w.page_size % _PAGE_MULTIPLE:
        raise Refusal(
            f"page_size is {w.page_size}, but fa2 takes multiples of {_PAGE_MULTIPLE}. Use one, or fa3 or flashinfer."
        )


def space(problem: Attention, chip: Chip) -> Choices:
    return tile_choices(problem, chip, (16, 32, 64, 128), (32, 64, 128, 256))


KERNEL = Kernel(
    "fa2",
    plan,
    Fa2Config,
    home="a100",
    runs_on=SINCE_AMPERE,
    summary="FlashAttention-2, with its split-KV kernel for decode and paged caches",
    takes=("attention_chunk",),
    space=space,
    optional_space={"stages": [1, 2], "pack_gqa": [True, False]},
    vendor_names={"tile_q": "kBlockM", "tile_kv": "kBlockN", "splits": "num_splits"},
    marks={"append": Mark("Copying new keys and values inside the kernel", f"{EACH} elements", 1_000, 100)},
    emit=for_fa2,
    generations={
        "fa2": Generation(
            ("exposed", "item", "step", "scores", "append", "parts", "merge", "token"), starts={"scores": 100}
        )
    },
)
