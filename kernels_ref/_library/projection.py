"""A tiled matrix product, for projecting rows by a head's weights."""

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.tensors import Blocks, View
from kernels_ref._frontends.tiles.work import Task, check_item_count
from kernels_ref._library.tiling import MAX_TASKS, cdiv, round_up

_TILES = (128, 64, 32, 16, 8, 4, 2, 1)
_DEPTH = 64
_STAGES = 3


def project(core: Core, *, x: View, w: View, out: View, depth: Blocks, transposed: bool) -> None:
    """One tile of `x @ w`, or of `x @ w.T`, summed over blocks of the inner axis."""
    total = core.full(*out.shape, format="fp64" if out.format == "fp64" else "fp32")
    for block in core.loop(depth, stages=_STAGES):
        left = core.load(x[:, block])
        right = core.load(w[:, block]).T if transposed else core.load(w[block])
        total = core.matmul(left, right, into=total)
    core.store(out, core.convert(total, out.format))


def projection_tasks(x: View, w: View, out: View, chip: Chip, *, transposed: bool = False) -> list[Task]:
    """Tasks that write all of `out = x @ w` (or `x @ w.T`), in the largest square tiles that fit the chip."""
    (rows, inner), columns = x.shape, out.shape[1]

    def task(row: int, column: int, size: int) -> Task:
        height, width, depth = (min(size, round_up(side, 16)) for side in (rows, columns, min(inner, _DEPTH)))
        down, across = (row, min(height, rows - row)), (column, min(width, columns - column))
        return Task(
            project,
            x=x.rows(*down, tile=height),
            w=w.rows(*across, tile=width) if transposed else w.columns(*across, tile=width),
            out=out.rows(*down, tile=height).columns(*across, tile=width),
            depth=Blocks(0, inner, depth),
            transposed=transposed,
        )

    size = next((size for size in _TILES if occupancy(task(0, 0, size), chip)), _TILES[-1])
    check_item_count(cdiv(rows, size) * cdiv(columns, size), MAX_TASKS, "tiles in a projection")
    return [task(row, column, size) for row in range(0, rows, size) for column in range(0, columns, size)]
