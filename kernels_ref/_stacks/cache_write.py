"""vLLM's write to the KV cache: a thread block for each token, with a thread for each element of its key.

That shape is recalled from its source, and so is assumed. It explains why a token with four KV heads takes as long as
one with twelve: both have the largest block, and few of those fit on a core.
"""

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Blocks, View
from kernels_ref._frontends.tiles.work import Items, Launch, Task
from kernels_ref._library.copy import heads_together
from kernels_ref.problems.attention import Attention

_MOST_THREADS = 512
# A work item stands for many thread blocks, one after another. This many for each seat still keep the cores even.
_ITEMS_A_SEAT = 4


def write_tokens(core: Core, *, pairs: tuple[tuple[View, View], ...], rows: Blocks, blocks_a_row: float) -> None:
    for block in core.loop(rows, stages=1):
        tiles = [core.load(source[block], space="registers") for source, _ in pairs]
        core.mark("token", times=tiles[0].rows * blocks_a_row)
        core.mark("written", sum(tile.size for tile in tiles))
        for tile, (_, cache) in zip(tiles, pairs, strict=True):
            core.store(cache[block], tile)


def token_launch(problem: Attention, chip: Chip) -> Launch:
    """A row is one head of one token."""
    _, heads, _, width = problem.new[0].shape
    blocks_a_row = min(1, heads * width / _MOST_THREADS) / heads
    row = sum(tensor.bytes(1, tensor.shape[3]) for tensor in problem.new)
    room = max(1, int(chip.capacity("registers") / (2 * chip.resident * row)))
    share = heads * max(1, problem.tokens // (_ITEMS_A_SEAT * chip.resident * chip.cores))
    items = []
    for (queries, keys), sequences in problem.sequences.items():
        pack = heads_together(queries, heads)
        height, past = queries * pack, (keys - queries) * pack
        pairs = tuple(
            (new.at(pack=pack).rows(0, height), cache.at(pack=pack).rows(past, height))
            for new, cache in zip(problem.new, problem.cache, strict=True)
        )
        each = _even(height, share)
        runs = (Blocks(first, min(height, first + each), _even(each, room)) for first in range(0, height, each))
        tasks = [Task(write_tokens, pairs=pairs, rows=rows, blocks_a_row=blocks_a_row) for rows in runs]
        items.append(Items.grid(tasks, sequences, heads // pack))
    return Launch("append", Items.join(items))


def _even(total: int, most: int) -> int:
    """The size of the fewest equal parts, none larger than `most`."""
    return -(-total // -(-total // most))
