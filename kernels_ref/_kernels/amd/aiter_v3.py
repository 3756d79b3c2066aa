"""AITER v3, AMD's assembly forward attention for CDNA 3 and 4: K and V in the scratchpad, and causal tiles in pairs."""

from typing import NamedTuple

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernel import Config, Kernel, Switch, TileSize
from kernels_ref._kernels.amd.workgroups import PACK_INSTRUCTIONS, Turn, attend_in_turn, same_order, swizzled
from kernels_ref._library.idle_keys import idle_keys
from kernels_ref._library.tiling import Tiling, cdiv, shrinking, style_for
from kernels_ref._marks import Generation
from kernels_ref.ir.formats import Array, Rounding
from kernels_ref.problems.attention import Attention, Lengths, WideOutput
from kernels_ref.problems.problem import refuse_fields


class _Shipped(NamedTuple):
    rows: int
    keys: int
    balanced: bool
    """Causal tiles go in pairs, and heads may be swizzled. Otherwise each tile stands alone, heads fastest."""
    rounds_itself: bool = False
    """One instruction rounds two values to nearest, so there is no choice of rounding."""


# By type, key width and value width.
_SHIPPED = {
    ("bf16", 128, 128): _Shipped(256, 32, balanced=True),
    ("bf16", 192, 128): _Shipped(128, 32, balanced=False),
    ("fp8", 128, 128): _Shipped(256, 64, balanced=True),
}
_CDNA4 = "gfx950"
# Its fp8 kernel is assumed to be the older one.
_SHIPPED_CDNA4 = _SHIPPED | {
    ("bf16", 128, 128): _Shipped(256, 64, balanced=True, rounds_itself=True),
    ("bf16", 192, 128): _Shipped(128, 128, balanced=False, rounds_itself=True),
}
_WAVE_ROWS = 32
_LONGEST_SWIZZLED = 16_384
# Instructions that round one value to bf16. Two of them test for NaN.
_ROUNDING_INSTRUCTIONS = {"rtz": 0, "rtna": 3, "rtne": 4.5}


class AiterConfig(Config):
    rounding: Rounding = Field("rtna", description="How weights and outputs are rounded to bf16")
    swizzle: Switch | None = Field(
        None, description="Keep each head on one die; by default as AITER does, for some causal calls"
    )
    tile_q: TileSize | None = Field(None, description="Query rows a tile; by default the shipped kernel's, as fit")
    tile_kv: TileSize | None = Field(None, description="Keys a step; by default the shipped kernel's, as fit")


def plan(problem: Attention, config: AiterConfig, chip: Chip) -> Plan:
    w, dies, shipped = problem.workload, chip.dispatch_domains, _shipped(problem, chip)
    tiling = _fitting(problem, config, shipped, chip)
    ragged = len(set(zip(w.queries, w.keys_each, strict=True))) > 1
    # The grid's axes, slowest first: sequences, heads and tiles.
    grid = "tsh" if ragged else "sht" if shipped.balanced else "sth"
    swizzle = config.swizzle
    if swizzle is None:
        swizzle = grid == "sht" and w.causal and w.heads_q % dies == 0 and max(w.queries) <= _LONGEST_SWIZZLED

    def tasks(lengths: Lengths) -> list[Task]:
        tiles = tiling.tiles(lengths)
        if not (w.causal and shipped.balanced):
            return [tiling.task(lengths, tile) for tile in range(tiles)]
        # A tile from each end makes every workgroup about as long.
        return [_in_turn(tiling, lengths, sorted({tile, tiles - 1 - tile})) for tile in range(cdiv(tiles, 2))]

    items = tiling.items(tasks)
    plain = _grid_order(items, w.heads_q, grid)
    by_die = _die_order(items, w.heads_q, dies) if len(items) and 1 < dies <= w.heads_q else plain
    notes = idle_keys(
        config,
        rounding=(w.dtype == "fp8" or shipped.rounds_itself) and f"the {w.dtype} kernel has no choice of rounding",
        swizzle=np.array_equal(plain, by_die) and same_order(w.heads_q, chip),
    )
    launch = Launch("attention", items.take(by_die if swizzle else plain), overlap=True, resident=1)
    chosen = {"swizzle": swizzle, "tile_q": tiling.tile_q, "tile_kv": tiling.tile_kv}
    return Plan([launch], chosen, {"workgroups": len(items)}, notes=notes)


def _in_turn(tiling: Tiling, lengths: Lengths, tiles: list[int]) -> Task:
    each = [tiling.arguments(lengths, tile) for tile in tiles]
    turns = tuple(Turn(one["q"], one["sweeps"], one["to"]) for one in each)
    return Task(attend_in_turn, turns=turns, k=each[0]["k"], v=each[0]["v"], style=tiling.style)


def _grid_order(items: Items, heads: int, grid: str) -> Array:
    """The order in which a grid starts workgroups that are listed by sequence, then head, then tile."""
    _, starts, own, counts = np.unique(items.sequence, return_index=True, return_inverse=True, return_counts=True)
    axes = {"s": items.sequence, "h": items.head, "t": (np.arange(len(items)) - starts[own]) % (counts[own] // heads)}
    return np.lexsort([axes[letter] for letter in reversed(grid)])


def _die_order(items: Items, heads: int, dies: int) -> Array:
    """An order for the same list, sequence by sequence, in which head h runs on die h mod `dies`."""
    _, starts, counts = np.unique(items.sequence, return_index=True, return_counts=True)
    orders = {count: swizzled(heads, count // heads, dies) for count in set(counts.tolist())}
    return np.concatenate([start + orders[count] for start, count in zip(starts, counts, strict=True)])


def _fitting(problem: Attention, config: AiterConfig, shipped: _Shipped, chip: Chip) -> Tiling:
    """The shipped tiles, or smaller ones on a chip that they do not fit."""
    chooses = problem.workload.dtype == "bf16" and not shipped.rounds_itself
    for tile_q, tile_kv in shrinking((shipped.rows, shipped.keys), (config.tile_q, config.tile_kv)):
        style = style_for(
            problem,
            mode="wide",
            rereads=cdiv(tile_q, _WAVE_ROWS),
            rounding=config.rounding if chooses else "rtne",
            convert_instructions=PACK_INSTRUCTIONS + (_ROUNDING_INSTRUCTIONS[config.rounding] if chooses else 0),
            q_space="registers",
        )
        tiling = Tiling(problem, tile_q, tile_kv, style=style)
        lengths = max(problem.sequences, key=lambda lengths: lengths.keys, default=None)
        if lengths is None or occupancy(tiling.task(lengths, tiling.tiles(lengths) - 1), chip):
            break
    return tiling


def _shipped(problem: Attention, chip: Chip) -> _Shipped:
    """The assembly kernel for a workload. AITER hands all others to another library."""
    w = problem.workload
    refuse_fields(w, ("window", "softcap", "page_size", "latent", "shared_prefix", "kv_append"), "aiter-v3")
    if w.kv_dtype != w.dtype:
        raise Refusal(f"aiter-v3 needs kv_dtype {w.kv_dtype} to equal dtype {w.dtype}. Make them agree, or use flash.")
    if (w.dtype, w.head_dim, w.head_dim_v) not in _SHIPPED:
        shipped = ", ".join(f"{format} at {key}/{value}" for format, key, value in _SHIPPED)
        raise Refusal(
            f"aiter-v3 has no kernel for dtype {w.dtype} at head_dim {w.head_dim} and head_dim_v {w.head_dim_v}; "
            f"it has {shipped}. Choose one of those, or use flash."
        )
    return (_SHIPPED_CDNA4 if chip.architecture == _CDNA4 else _SHIPPED)[w.dtype, w.head_dim, w.head_dim_v]


KERNEL = Kernel(
    "aiter-v3",
    plan,
    AiterConfig,
    home="mi300x",
    runs_on=("gfx942", _CDNA4),
    summary="AMD's assembly forward attention for MI300X and MI355X, and the baseline of moonmath",
    problem=WideOutput,
    defaults={"dtype": "bf16"},
    space={"swizzle": [True, False]},
    optional_space={"rounding": ["rtne", "rtna", "rtz"], "tile_q": [64, 128, 256], "tile_kv": [32, 64]},
    compiled=("swizzle", "tile_q", "tile_kv"),
    generations={"aiter-v3": Generation(("exposed", "item", "step"))},
)
