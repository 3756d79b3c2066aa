"""What NVIDIA's kernels do around `attend`: appending to the cache, and finding the next tile."""

from typing import Any

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, View
from kernels_ref._library.softmax import attend


def append_and_attend(core: Core, *, new: tuple[tuple[View, View], ...], fresh: Blocks, **arguments: Any) -> None:
    """Copy the `fresh` rows of each new tensor into its cache, then attend.

    Thread blocks cannot wait for each other, so each one copies every new row that it is about to read.
    """
    with core.stage("append"):
        for block in core.loop(fresh):
            tiles = [core.load(source[block], space="registers") for source, _ in new]
            core.mark("append", sum(tile.size for tile in tiles))
            for tile, (_, cache) in zip(tiles, new, strict=True):
                core.store(cache[block], tile)
    attend(core, **arguments)


def walk_and_attend(core: Core, *, passes: int, **arguments: Any) -> None:
    """Scan the batch for the next tile, in `passes` more than the one that any tile takes, then attend."""
    core.mark("walk", times=passes)
    attend(core, **arguments)


def reset_counter(core: Core, *, counter: View) -> None:
    """Zero the counter from which persistent thread blocks draw their tiles."""
    core.store(counter, core.full(*counter.shape))


def leave(core: Core, *, counter: View, thread_blocks: int) -> None:
    """Thread blocks that start, look at the schedule, and find nothing to do."""
    core.load(counter, space="registers")
    core.mark("vacant", times=thread_blocks)
