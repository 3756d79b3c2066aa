"""Portable FlashAttention for decode and prefill. It picks tiles that fit the chip, and splits keys to fill it."""

import math
from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.work import Launch, Plan, Task
from kernels_ref._kernel import Choices, Config, Count, Kernel, Reduce, Stages, Switch, TileSize
from kernels_ref._library.copy import append_launches
from kernels_ref._library.gathering import Gathering, heads_that_fit
from kernels_ref._library.tiling import Tiling, cdiv, cut, query_facts, query_space, round_up, style_for
from kernels_ref._marks import DECODE, Generation
from kernels_ref.ir.formats import FORMATS, Rounding
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.workload import FEATURES

_TILE = 128
_LARGEST_TILE = 4_096
_CPU_TILE = 512
_LEAST_KEYS_A_SPLIT = 256
_MOST_SPLITS = 128
# A GPU's core has a scheduler for each warp of a warpgroup.
_WARPGROUP, _MOST_WARPS = 4, 32


class FlashConfig(Config):
    tile_q: TileSize | None = Field(None, description="Query rows a tile; by default, as suits the chip")
    tile_kv: TileSize | None = Field(None, description="Keys a block; by default, as suits the chip")
    stages: Stages = Field(2, description="Buffers for each of K and V")
    cores: Count | None = Field(None, description="Cores to use; by default all")
    splits: Count | None = Field(
        None, description="Parts that a tile's keys are cut into; by default, to fill the chip"
    )
    reduce: Reduce | None = Field(None, description="How parts merge; by default tree with a NoC, else flat")
    pack_gqa: Switch = Field(True, description="A group's query heads share a tile, so K and V are read once")
    rounding: Rounding = Field("rtne", description="How weights and outputs are rounded to bf16")
    warps: Count | None = Field(None, le=_MOST_WARPS, description="Warps that share a tile; by default, as suits it")
    grid_order: Literal["sht", "sth", "hst", "hts", "tsh", "ths"] = Field(
        "sht", description="The order of work: sequence, head and tile, the slowest first"
    )


def plan(problem: Attention, config: FlashConfig, chip: Chip) -> Plan:
    tiling = _fitting_tiles(problem, config, chip)
    cores = config.cores or chip.cores
    reduce = config.reduce or ("tree" if chip.noc else "flat")
    splits = config.splits or _splits(tiling, cores)
    longest = max(1, cdiv(tiling.longest, tiling.tile_kv))
    tiling = tiling.with_parts(min(splits, longest))

    def runs(lengths: Lengths, tile: int) -> list[range]:
        blocks = tiling.blocks(lengths, tile)
        # Left to itself, it gives a short sequence fewer parts, so that all parts are about as long.
        return cut(blocks, config.splits or cdiv(splits * cdiv(tiling.extent(lengths), tiling.tile_kv), longest))

    def tasks(lengths: Lengths) -> list[Task]:
        return tiling.each_tile(lengths, lambda tile: tiling.split(lengths, tile, runs(lengths, tile), reduce))

    warps = _warps(tiling.tile_q, config, chip)
    # In well-written code, a warp has a product and a softmax under way at once.
    strands = 2 * warps / _WARPGROUP if warps else math.inf
    launches = [
        *append_launches(problem, chip),
        Launch("attention", tiling.items(tasks, config.grid_order), overlap=True, cores=cores, strands=strands),
    ]
    if reduce == "flat" and splits > 1:
        launches.append(tiling.merge(lambda lengths, tile: len(runs(lengths, tile)), chip))
    chosen = {
        "tile_q": tiling.tile_q,
        "tile_kv": tiling.tile_kv,
        "cores": cores,
        "splits": splits,
        "reduce": reduce,
        "warps": warps,
    }
    decode = problem.q.shape[2] == 1
    larger = _larger_tiles(tiling, config, chip)
    facts = query_facts(tiling.style, chip)
    return Plan(launches, chosen, facts, "flash-decode" if decode else "flash", alternatives=larger)


def _warps(tile_q: int, config: FlashConfig, chip: Chip) -> int | None:
    """By default, whole warpgroups of 64 rows each where they multiply as one, and else of 32 rows a warp."""
    if not chip.has("warps"):
        if config.warps:
            raise Refusal(f"warps is {config.warps}, but {chip.name} has no warps. Leave it out.")
        return None
    return config.warps or min(_MOST_WARPS, _WARPGROUP * cdiv(tile_q, 64 if chip.has("warpgroups") else 128))


def _rereads(tile_q: int, problem: Attention, config: FlashConfig, chip: Chip) -> int:
    """Each warp or warpgroup with rows of its own reads all of K and V. Any others share out the keys."""
    groups = cdiv(_warps(tile_q, config, chip) or 1, _WARPGROUP if chip.has("warpgroups") else 1)
    return min(groups, cdiv(tile_q, chip.rate("matmul", problem.workload.dtype).shape[0]))


def _larger_tiles(tiling: Tiling, config: FlashConfig, chip: Chip) -> list[dict[str, int]]:
    """Taller tiles where the scratchpad has room to spare, and longer blocks where a core would wait for short ones.

    They also make fewer work items, and waste more at a mask's edge, so only playing them tells which is best.
    """
    w, key = tiling.problem.workload, _key_bytes(tiling.problem)
    rows = chip.capacity("scratch") / (2 * key * config.stages)
    supply = min(chip.port.bandwidth * chip.clock, chip.dram.bandwidth / chip.cores)
    keys = max(*chip.rate("matmul", w.dtype).shape[1:], supply * chip.dram.latency / key)
    heights = _doubled(tiling.tile_q, 0 if config.tile_q else min(rows, _rows(tiling.problem, config.pack_gqa)))
    widths = _doubled(tiling.tile_kv, 0 if config.tile_kv else min(keys, tiling.longest))
    return [{"tile_q": height, "tile_kv": width} for height in heights for width in widths][1:]


def _doubled(size: int, wanted: float) -> list[int]:
    """A size that was not cut down to fit, and its doubles up to the first that is enough."""
    sizes = [size]
    while _TILE <= sizes[-1] < min(wanted, _LARGEST_TILE):
        sizes.append(2 * sizes[-1])
    return sizes


def _rows(problem: Attention, pack_gqa: bool) -> int:
    """The most that could share a tile. Tokens that each select their own keys cannot."""
    w = problem.workload
    return (1 if w.top_k else max(1, problem.q.shape[2])) * (w.group if pack_gqa else 1)


def _key_bytes(problem: Attention) -> int:
    """Of one key, with its value."""
    return sum(FORMATS[tensor.format].bytes(1, tensor.shape[3]) for tensor in problem.cache)


def _fitting_tiles(problem: Attention, config: FlashConfig, chip: Chip) -> Tiling:
    """The largest tiles that fit; or else the smallest, for the refusal to explain."""
    w = problem.workload
    pack = w.group if config.pack_gqa else 1
    native_rows = chip.rate("matmul", w.dtype).shape[0]
    rows = min(_TILE, round_up(_rows(problem, config.pack_gqa), min(16, native_rows)))
    for tile_q, tile_kv in _candidates(config, rows, problem, chip):
        gather = bool(w.top_k or (w.page_size or 0) % tile_kv)
        style = style_for(
            problem,
            stages=config.stages,
            rounding=config.rounding,
            q_space=query_space(chip),
            gather=gather,
            rereads=_rereads(tile_q, problem, config, chip),
        )
        kind, heads = (Gathering, heads_that_fit(pack, tile_q)) if w.top_k else (Tiling, pack)
        tiling = kind(problem, tile_q, tile_kv, heads, style)
        if not problem.sequences:
            break
        lengths = max(problem.sequences, key=lambda lengths: lengths.keys)
        last = tiling.tiles(lengths) - 1
        sample = tiling.split(lengths, last, [tiling.blocks(lengths, last)[-1:]] * 2, "tree")[-1]
        if occupancy(sample if chip.noc or config.reduce in ("tree", "serial") else tiling.task(lengths, last), chip):
            break
    return tiling


def _candidates(config: FlashConfig, rows: int, problem: Attention, chip: Chip) -> Iterator[tuple[int, int]]:
    heights = [config.tile_q] if config.tile_q else sorted({min(rows, 1 << n) for n in range(8)}, reverse=True)
    widths = [config.tile_kv] if config.tile_kv else [_TILE >> n for n in range(8)]
    key = _key_bytes(problem)
    widths = [n for n in widths if n * key * config.stages <= chip.capacity("scratch")] or widths[-1:]
    pairs = [(height, width) for height in heights for width in widths]
    yield from sorted(pairs, key=lambda pair: (-min(pair), -pair[0] * pair[1], -pair[0]))


def _splits(tiling: Tiling, cores: int) -> int:
    """The parts of the longest tile, such that there is about one for each core."""
    sequences = tiling.problem.sequences
    spans = {n: len(tiling.blocks(n, tiling.tiles(n) - 1)) for n in sequences}
    total = sum(spans[n] * tiling.tiles(n) * len(group) for n, group in sequences.items()) * tiling.heads
    longest = max(spans.values(), default=0)
    useful = longest * tiling.tile_kv // _LEAST_KEYS_A_SPLIT
    return max(1, min(cores * longest // max(1, total), useful, _MOST_SPLITS))


def space(problem: Attention, chip: Chip) -> Choices:
    w = problem.workload
    rows, waves = _rows(problem, True), problem.tokens * w.heads_q / (_TILE * chip.cores)
    # With many rows, a low tile only reads K and V more often.
    heights = (64, 128, 256, 512) if waves > 2 and rows > _TILE else (16, 32, 64, 128, 256, 512)
    key = _key_bytes(problem)
    return {
        "tile_q": [n for n in heights if n < rows] + [None] * (rows <= 512),
        "tile_kv": [n for n in (16, 32, 64, 128, 256, 512, 1024) if n == 16 or n * key <= chip.capacity("scratch")],
        "stages": [1, 2, 3],
        "splits": [None, 1, 2, 4, 8, 16, 32, 64] if waves < 4 else [1],
        "reduce": ["tree", "flat"] if chip.noc and waves < 4 else ["tree" if chip.noc else "flat"],
        "pack_gqa": [True, False],
    }


def cpu_config(problem: Attention) -> dict[str, int]:
    """NumPy's cost for each call swamps a chip's small tiles, so long prefill takes large ones."""
    height = {} if problem.workload.top_k else {"tile_q": _CPU_TILE}
    return height | {"tile_kv": _CPU_TILE, "splits": 1} if problem.q.shape[2] >= 2 * _CPU_TILE else {}


KERNEL = Kernel(
    "flash",
    plan,
    FlashConfig,
    home="h100",
    summary="Portable online-softmax attention; picks tiles that fit any chip",
    takes=FEATURES,
    space=space,
    cpu_config=cpu_config,
    optional_space={"rounding": ["rtne", "rtna", "rtz"]},
    generations={"flash": Generation(("exposed", "item")), "flash-decode": Generation(("exposed", "item"), DECODE)},
)
