"""Moving rows from one tensor to another: cache appends, layout changes and pre-passes."""

from collections.abc import Sequence

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.notes import carry_notes
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._frontends.tiles.work import Items, Launch, Task
from kernels_ref.problems.attention import Attention

# From this many tokens, one head is enough to fill a work item.
_TOKENS_A_HEAD = 64


def copy(core: Core, *, pairs: tuple[tuple[View, View], ...]) -> None:
    """Copy each source to its target."""
    tiles = [core.load(source, space="registers") for source, _ in pairs]
    for tile, (source, target) in zip(tiles, pairs, strict=True):
        core.store(target, tile)
        carry_notes(core, source, target)


def copy_tasks(pairs: Sequence[tuple[View, View]], chip: Chip) -> list[Task]:
    """Tasks that copy views of equal height, in pieces small enough to share a core."""
    height = pairs[0][0].shape[0]
    row = sum(source._place.tensor.bytes(1, source.shape[1]) for source, _ in pairs)
    most = max(1, int(chip.capacity("registers") / (2 * chip.resident * row)))
    pieces = [(start, min(most, height - start)) for start in range(0, height, most)]
    tile = min(most, 1 << (height - 1).bit_length())
    return [
        Task(copy, pairs=tuple((a.rows(*piece, tile=tile), b.rows(*piece, tile=tile)) for a, b in pairs))
        for piece in pieces
    ]


def heads_together(tokens: int, heads: int) -> int:
    """How many heads of a sequence's tokens one work item copies."""
    return heads if tokens < _TOKENS_A_HEAD else 1


def copy_tokens(name: str, problem: Attention, pairs: Sequence[tuple[Tensor, Tensor]], chip: Chip) -> Launch:
    """The launch that copies each sequence's query tokens from sources to targets. In a cache, they go last."""
    heads, items = pairs[0][0].shape[1], []
    for (queries, keys), sequences in problem.sequences.items():
        pack = heads_together(queries, heads)
        rows, past = queries * pack, (keys - queries) * pack
        views = [
            (source.at(pack=pack).rows(0, rows), target.at(pack=pack).rows(past * (target in problem.cache), rows))
            for source, target in pairs
        ]
        items.append(Items.grid(copy_tasks(views, chip), sequences, heads // pack))
    return Launch(name, Items.join(items))


def append_launches(problem: Attention, chip: Chip) -> list[Launch]:
    """The launch that writes the new tokens' K and V into the cache, if the workload asks for one."""
    if not problem.new:
        return []
    return [copy_tokens("append", problem, list(zip(problem.new, problem.cache, strict=True)), chip)]
