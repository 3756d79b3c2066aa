"""What trtllm-gen's kernels share: their keys, and splits that fill one wave at most."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from pydantic import Field

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref._frontends.tiles.work import Items, Launch, Task
from kernels_ref._kernels.nvidia.common import GpuConfig
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits, no_effect
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.tiling import Tiling, cdiv
from kernels_ref._stacks.serving import STACKS, StackName
from kernels_ref.problems.attention import Lengths

MOST_SWAPPED_ROWS = 32
# Assumed: the length that a server passes where it does not know the real ones.
_MODEL_LIMIT = 131_072


class TrtllmConfig(GpuConfig):
    stack: StackName = Field(default="none", description="The serving framework whose cache write is included")


@dataclass(frozen=True, eq=False)
class Merged(PaddedTiling):
    """A tiling whose splits may meet in the scratchpads of a cluster."""

    in_cluster: bool = False

    @cached_property
    def partial(self) -> Tensor:
        return replace(super().partial, on_chip=self.in_cluster)

    def room(self, chip: Chip) -> int:
        """The bytes of each scratchpad that partial results take."""
        return cdiv(self.partial.size, chip.cores) * self.in_cluster

    def merging(self, chip: Chip, *, chained: bool) -> list[Launch]:
        if self.max_parts == 1:
            return []
        return [replace(self.merge(lambda n, tile: len(runs(self, n, tile)), chip), chained=chained)]


def one_wave(tiling: Tiling, step: int, config: TrtllmConfig, chip: Chip, copies: int = 1) -> int:
    """The splits of a decode call: each has two steps, and all run at once. A tile may have several `copies`."""
    problem = tiling.problem
    tiles = max(map(tiling.tiles, problem.sequences), default=1)
    told = max(_MODEL_LIMIT, tiling.longest) if STACKS[config.stack].knows_no_lengths else tiling.longest
    wanted = min(cdiv(told, 2 * step), chip.cores // (problem.workload.batch * tiling.heads * tiles * copies))
    # Thread blocks beyond the last step of the longest sequence leave at once.
    return max(1, min(wanted, cdiv(tiling.longest, step)))


def chosen_splits(tiling: Tiling, config: TrtllmConfig, shipped: int) -> int:
    return max(1, min(config.splits, cdiv(tiling.longest, tiling.tile_kv))) if config.splits else shipped


def key_notes(
    tiling: Tiling, config: TrtllmConfig, chip: Chip, chosen: Mapping[str, Any], shipped: Mapping[str, Any]
) -> list[str]:
    stack, problem = STACKS[config.stack], tiling.problem
    notes = departures("trtllm-gen", config, tiling, chip, chosen, shipped)
    notes += fewer_splits(config, tiling.max_parts, "a split needs a block of keys")
    sways = stack.knows_no_lengths and (problem.workload.latent or (shipped["splits"] > 1 and not config.splits))
    if not (sways or stack.has_own_append(problem)):
        notes += no_effect(config, ["stack"], "it has the same launches for this call")
    return notes


def runs(tiling: Merged, lengths: Lengths, tile: int) -> list[range]:
    """A tile's blocks, for each split. In a cluster, every member has a run, if only an empty one."""
    blocks, parts = tiling.blocks(lengths, tile), tiling.max_parts
    share = cdiv(len(blocks), parts)
    each = [blocks[part * share : (part + 1) * share] for part in range(parts)]
    return each if tiling.in_cluster else list(filter(None, each)) or [blocks]


def split_items(tiling: Merged) -> Items:
    def tasks(lengths: Lengths) -> list[Task]:
        return tiling.each_tile(lengths, lambda tile: tiling.split(lengths, tile, runs(tiling, lengths, tile), "flat"))

    return tiling.items(tasks)
