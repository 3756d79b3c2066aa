"""AITER v3, AMD's assembly forward attention for CDNA3: K and V in the scratchpad, and causal tiles in pairs."""

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernel import Config, Kernel, Switch, TileSize
from kernels_ref._kernels.amd.workgroups import PACK_INSTRUCTIONS, Turn, attend_in_turn, swizzled
from kernels_ref._library.tiling import Tiling, cdiv, shrinking, style_for
from kernels_ref._marks import Generation
from kernels_ref.ir.formats import Rounding
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.problem import refuse_fields

# The shipped kernels: (type, key width, value width) -> (query rows, keys a step).
_TILES = {("bf16", 128, 128): (256, 32), ("bf16", 192, 128): (128, 32), ("fp8", 128, 128): (256, 64)}
_WAVE_ROWS = 32
_LONGEST_SWIZZLED = 16_384
# Instructions that round one value to bf16. Two of them test for NaN.
_ROUNDING_INSTRUCTIONS = {"rtz": 0, "rtna": 3, "rtne": 4.5}


class AiterConfig(Config):
    rounding: Rounding = Field("rtna", description="How weights and outputs are rounded to bf16")
    swizzle: Switch | None = Field(
        None, description="Keep each head on one die; by default if causal, up to 16k queries, with heads in eights"
    )
    tile_q: TileSize | None = Field(None, description="Query rows a tile; by default the shipped kernel's, as fit")
    tile_kv: TileSize | None = Field(None, description="Keys a step; by default the shipped kernel's, as fit")


def plan(problem: Attention, config: AiterConfig, chip: Chip) -> Plan:
    w, dies = problem.workload, chip.dispatch_domains
    tiling = _fitting(problem, config, chip)
    swizzle = config.swizzle
    if swizzle is None:
        swizzle = w.causal and w.heads_q % dies == 0 and max(w.queries) <= _LONGEST_SWIZZLED

    def tasks(lengths: Lengths) -> list[Task]:
        tiles = tiling.tiles(lengths)
        if not w.causal:
            return [tiling.task(lengths, tile) for tile in range(tiles)]
        # A tile from each end makes every workgroup about as long.
        return [_in_turn(tiling, lengths, sorted({tile, tiles - 1 - tile})) for tile in range(cdiv(tiles, 2))]

    items = tiling.items(tasks)
    if swizzle and len(items):
        items = _by_die(items, w.heads_q, dies)
    chosen = {"swizzle": swizzle, "tile_q": tiling.tile_q, "tile_kv": tiling.tile_kv}
    return Plan([Launch("attention", items, overlap=True, resident=1)], chosen, {"workgroups": len(items)})


def _in_turn(tiling: Tiling, lengths: Lengths, tiles: list[int]) -> Task:
    each = [tiling.arguments(lengths, tile) for tile in tiles]
    turns = tuple(Turn(one["q"], one["sweeps"], one["to"]) for one in each)
    return Task(attend_in_turn, turns=turns, k=each[0]["k"], v=each[0]["v"], style=tiling.style)


def _by_die(items: Items, heads: int, dies: int) -> Items:
    """Each sequence's workgroups, reordered so that head h runs on die h mod `dies`."""
    _, starts, counts = np.unique(items.sequence, return_index=True, return_counts=True)
    orders = {count: swizzled(heads, count // heads, dies) for count in set(counts.tolist())}
    return items.take(np.concatenate([start + orders[count] for start, count in zip(starts, counts, strict=True)]))


def _fitting(problem: Attention, config: AiterConfig, chip: Chip) -> Tiling:
    """The shipped tiles, or smaller ones on a chip that they do not fit."""
    rounding = _ROUNDING_INSTRUCTIONS[config.rounding] if problem.workload.dtype == "bf16" else 0
    for tile_q, tile_kv in shrinking(_shipped_tiles(problem), (config.tile_q, config.tile_kv)):
        style = style_for(
            problem,
            mode="wide",
            rereads=cdiv(tile_q, _WAVE_ROWS),
            rounding=config.rounding,
            convert_instructions=PACK_INSTRUCTIONS + rounding,
            q_space="registers",
        )
        tiling = Tiling(problem, tile_q, tile_kv, style=style)
        lengths = max(problem.sequences, key=lambda lengths: lengths.keys, default=None)
        if lengths is None or occupancy(tiling.task(lengths, tiling.tiles(lengths) - 1), chip):
            break
    return tiling


def _shipped_tiles(problem: Attention) -> tuple[int, int]:
    """The tiles of the assembly kernel for a workload. AITER hands all others to another library."""
    w = problem.workload
    refuse_fields(w, ("window", "softcap", "page_size", "latent", "shared_prefix", "kv_append"), "aiter-v3")
    if w.kv_dtype != w.dtype:
        raise Refusal(f"aiter-v3 needs kv_dtype {w.kv_dtype} to equal dtype {w.dtype}. Make them agree, or use flash.")
    if (w.dtype, w.head_dim, w.head_dim_v) not in _TILES:
        shipped = ", ".join(f"{format} at {key}/{value}" for format, key, value in _TILES)
        raise Refusal(
            f"aiter-v3 has no kernel for dtype {w.dtype} at head_dim {w.head_dim} and head_dim_v {w.head_dim_v}; "
            f"it has {shipped}. Choose one of those, or use flash."
        )
    return _TILES[w.dtype, w.head_dim, w.head_dim_v]


KERNEL = Kernel(
    "aiter-v3",
    plan,
    AiterConfig,
    home="mi300x",
    runs_on=("gfx942",),
    summary="AMD's assembly forward attention for MI300X, and the baseline of moonmath",
    defaults={"dtype": "bf16"},
    space={"swizzle": [True, False]},
    optional_space={"rounding": ["rtne", "rtna", "rtz"], "tile_q": [64, 128, 256], "tile_kv": [32, 64]},
    generations={"aiter-v3": Generation(("exposed", "item", "step"))},
)
