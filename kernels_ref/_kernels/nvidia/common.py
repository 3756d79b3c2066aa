"""What the plans of NVIDIA's kernels share: config keys, limits, and tiles that shrink to fit other chips."""

import heapq
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import needs, occupancy
from kernels_ref._frontends.tiles.work import Items, Launch, Task
from kernels_ref._kernel import MOST_STAGES, Choices, Config, Count, Stages, Switch, TileSize
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.softmax import Style
from kernels_ref._library.tiling import Tiling, query_space, style_for
from kernels_ref._stacks.serving import StackName
from kernels_ref.problems.attention import Attention, Lengths

HALVES = ("fp16", "bf16")
SINCE_AMPERE = ("sm80", "sm89", "sm90", "sm100", "sm103", "sm120")
MLA_WIDTHS = (576, 512)
WARPGROUP_ROWS = 64
WARP_ROWS = 16

Tiled = TypeVar("Tiled", bound=PaddedTiling)
# Makes the task of a tile, to see how much room it takes.
Maker = Callable[[Tiling, Lengths, int], Task]


class GpuConfig(Config):
    tile_q: TileSize | None = Field(default=None, description="Query rows a tile; by default the vendor's choice")
    tile_kv: TileSize | None = Field(default=None, description="Keys a block; by default the vendor's choice")
    stages: Stages | None = Field(
        default=None, description="Buffers for each of K and V; by default the vendor's choice"
    )
    splits: Count | None = Field(
        default=None, description="Parts that the longest sequence's keys are cut into; by default the vendor's rule"
    )
    pack_gqa: Switch | None = Field(
        default=None, description="A group's query heads share a tile; by default the vendor's rule"
    )


class StackConfig(GpuConfig):
    varlen: Switch | None = Field(
        default=None, description="Use the variable-length entry point; by default, if the batch needs it"
    )
    stack: StackName = Field(default="none", description="The serving framework whose fork and extra launches are used")


def variable_length(kernel: str, config: StackConfig, **lengths: Sequence[int]) -> bool:
    """Whether the call needs the variable-length entry point for these `lengths`, or is told to use it."""
    for name, each in lengths.items():
        if min(each) != max(each):
            if config.varlen is False:
                raise Refusal(
                    f"{name} runs from {min(each)} to {max(each)}, but without varlen {kernel} takes one length "
                    "for all sequences. Set varlen=true."
                )
            return True
    return bool(config.varlen)


def gpu_style(problem: Attention, chip: Chip, **choices: Any) -> Style:
    """On NVIDIA's chips Q lies in shared memory, as in the real kernels. Elsewhere it goes where there is room."""
    nvidia = re.match(r"sm\d", chip.architecture or "")
    return style_for(problem, q_space="scratch" if nvidia else query_space(chip), **choices)


def fit(
    build: Callable[[int, int], Tiled], tiles: tuple[int, int], config: GpuConfig, chip: Chip, task: Maker = Tiling.task
) -> Tiled:
    """The vendor's `tiles`, halved until they fit. Sizes in the config stay, for the refusal to explain."""
    heights = [config.tile_q] if config.tile_q else _halvings(tiles[0])
    widths = [config.tile_kv] if config.tile_kv else _halvings(tiles[1])
    pairs = [(height, width) for height in heights for width in widths]
    for pair in sorted(pairs, key=lambda pair: (-pair[0] * pair[1], -min(pair), -pair[0])):
        tiling = build(*pair)
        if not tiling.problem.sequences:
            break
        lengths = max(tiling.problem.sequences, key=lambda lengths: lengths.keys)
        if occupancy(task(tiling, lengths, tiling.tiles(lengths) - 1), chip):
            break
    return tiling


def most_stages(tiling: Tiled, most: int, chip: Chip, task: Maker = Tiling.task, spare: int = 0) -> Tiled:
    """A tiling with as many stages as fit, up to `most`, if a `task` is to leave `spare` bytes of the scratchpad."""
    lengths = max(tiling.problem.sequences, key=lambda lengths: lengths.keys, default=None)
    if lengths is None:
        return tiling
    for stages in range(min(most, MOST_STAGES), 1, -1):
        deeper = replace(tiling, style=replace(tiling.style, stages=stages))
        footprint = needs(task(deeper, lengths, deeper.tiles(lengths) - 1), chip)
        if footprint["scratch"].bytes + spare <= chip.capacity("scratch"):
            return deeper
    return tiling


def _halvings(size: int) -> list[int]:
    return [size, *(1 << n for n in reversed(range((size - 1).bit_length())))]


def resolved(tiling: Tiling, splits: int, pack_gqa: bool) -> dict[str, Any]:
    """The values of the keys of `GpuConfig`."""
    sizes = {"tile_q": tiling.tile_q, "tile_kv": tiling.tile_kv, "stages": tiling.style.stages}
    return sizes | {"splits": splits, "pack_gqa": pack_gqa}


def tile_choices(problem: Attention, chip: Chip, heights: Sequence[int], widths: Sequence[int]) -> Choices:
    """What the tuner tries: tiles that the query rows can fill, and splits where whole tiles leave SMs idle."""
    w = problem.workload
    rows = max(w.queries) * w.group
    few_tiles = problem.tokens * w.heads_q < 8 * heights[-1] * chip.cores
    return {
        "tile_q": [n for n in heights if n == heights[0] or n < 2 * rows],
        "tile_kv": widths,
        "splits": [1, 2, 4, 8, 16, 32, 64, 128] if few_tiles else [1],
    }


def merge_launch(tiling: Tiling, parts: Mapping[tuple[int, int], int], chip: Chip, *, chained: bool = False) -> Launch:
    """The launch that merges the partial results of each (sequence, query tile) in `parts`."""
    queries = tiling.problem.workload.queries
    groups: dict[tuple[int, int, int], list[int]] = {}
    for (sequence, tile), count in parts.items():
        groups.setdefault((queries[sequence], tile, count), []).append(sequence)
    items = Items.join(
        Items.grid(tiling.merge_tasks(Lengths(tokens, 0), tile, count, chip), sequences, tiling.heads)
        for (tokens, tile, count), sequences in groups.items()
    )
    return Launch("merge", items, chained=chained)


def in_order(problem: Attention) -> list[tuple[int, Lengths]]:
    """The sequences that are not idle, with their lengths."""
    return sorted((sequence, lengths) for lengths, group in problem.sequences.items() for sequence in group)


def least_loaded(costs: Iterable[int], workers: int) -> list[int]:
    """For each cost in turn, the worker that has the least so far."""
    loads, chosen = [(0, worker) for worker in range(workers)], []
    for cost in costs:
        load, worker = loads[0]
        heapq.heapreplace(loads, (load + cost, worker))
        chosen.append(worker)
    return chosen


def fixed_items(work: Sequence[tuple[Task, int, int, int]]) -> Items:
    """Items from a list of (task, sequence, head, core)."""
    return Items.of(entry[:3] for entry in work).on([entry[3] for entry in work])


def check_types(kernel: str, problem: Attention, types: Collection[str], *, fp8_cache: bool = False) -> None:
    """Refuse a type of Q outside `types`, and a cache of another type than Q's or, if allowed, fp8."""
    w = problem.workload
    if w.dtype not in types:
        raise Refusal(f"dtype is {w.dtype}, but {kernel} takes {' or '.join(types)}. Change it, or use flash.")
    caches = dict.fromkeys([w.dtype, "fp8"] if fp8_cache else [w.dtype])
    if w.kv_dtype not in caches:
        raise Refusal(
            f"kv_dtype is {w.kv_dtype}, but with dtype {w.dtype} {kernel} takes a cache of {' or '.join(caches)}. "
            "Change it, or use flash."
        )


def check_mla(kernel: str, problem: Attention, lacks: Iterable[str] = ()) -> None:
    """Refuse other widths than DeepSeek's, and the workload fields that an MLA kernel `lacks`."""
    w = problem.workload
    if (w.head_dim, w.head_dim_v) != MLA_WIDTHS:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but with a latent cache {kernel} takes "
            f"{MLA_WIDTHS[0]} and {MLA_WIDTHS[1]}. Use those, or flash."
        )
    for name in lacks:
        if (value := getattr(w, name)) is not None:
            raise Refusal(f"{name} is {value}, but {kernel} has no {name} for a latent cache. Drop it, or use flash.")
