"""What Tenstorrent's plans share: types, the grid of cores, and tensors made of whole tiles."""

from typing import Any, NamedTuple

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._kernels.tenstorrent.bodies import TILE, TensixStyle
from kernels_ref._kernels.tenstorrent.config import TensixConfig, grid_sides
from kernels_ref._library.tiling import round_up
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention

_TYPES = ("bf16", "bfp8", "bfp4")


class Grid(NamedTuple):
    """The cores offered, which fill rows of `columns` in turn. A chip without a NoC has no rows."""

    cores: int
    columns: int | None


def check_types(kernel: str, problem: Attention) -> None:
    for name in ("dtype", "kv_dtype"):
        if (format := getattr(problem.workload, name)) not in _TYPES:
            raise Refusal(f"{name} is {format}, but {kernel} takes only {', '.join(_TYPES)}. Use one of those.")


def offered_grid(config: TensixConfig, chip: Chip) -> Grid:
    if given := config.compute_with_storage_grid_size:
        columns, rows = grid_sides(given)
        widest = len(chip.noc.columns) if chip.noc else chip.cores
        tallest = len(chip.noc.rows) if chip.noc else chip.cores
        if columns > widest or rows > tallest or columns * rows > chip.cores:
            shape = f", in {widest} columns and {tallest} rows" if chip.noc else ""
            columns = min(columns, widest, chip.cores)
            raise Refusal(
                f"compute_with_storage_grid_size is {given}, but {chip.name} has {chip.cores} cores{shape}. "
                f"Try {columns}x{min(rows, tallest, chip.cores // columns)}."
            )
        return Grid(columns * rows, columns if chip.noc else None)
    if (cores := config.cores or chip.cores) > chip.cores:
        raise Refusal(f"cores is {cores}, but {chip.name} has {chip.cores}. Lower it.")
    return Grid(cores, grid_columns(cores, chip))


def rectangles(cores: int, chip: Chip) -> list[int]:
    """The widths of the rectangles of just that many cores that a chip's grid has room for."""
    widest, tallest = (len(chip.noc.columns), len(chip.noc.rows)) if chip.noc else (cores, 1)
    return [n for n in range(1, widest + 1) if cores % n == 0 and cores // n <= tallest]


def grid_columns(cores: int, chip: Chip) -> int | None:
    """The width of a grid of cores: whole rows of the chip if they come out even, else the squarest rectangle."""
    if not chip.noc:
        return None
    widest, widths = len(chip.noc.columns), rectangles(cores, chip)
    return min(widths, key=lambda n: (abs(n - cores // n), -n)) if widths and cores % widest else widest


def open_reads(readers: int, q_rows: int, q_format: str) -> int:
    """The tile requests that a reader makes before it waits for them all. Many readers get few each."""
    return max(1, 512 // readers * 1152 // FORMATS[q_format].bytes(q_rows, TILE))


def tensix_style(problem: Attention, config: TensixConfig, **choices: Any) -> TensixStyle:
    w = problem.workload
    return TensixStyle(
        scale=problem.scale,
        width_v=round_up(w.head_dim_v, TILE),
        format=w.dtype,
        softcap=w.softcap,
        mode=config.fidelity,
        exp_mode="exact" if config.exact_exp else "",
        fp32_acc=config.fp32_acc,
        latent_width=w.head_dim_v,
        **choices,
    )


def tiled(tensor: Tensor, width: int | None = None, *, whole: bool = True, **place: Any) -> View:
    """A tensor's first `width` columns (default: all) in whole tiles, whose padding moves with them."""
    width = width or tensor.shape[3]
    return tensor.at(whole=whole, **place).columns(0, width, tile=round_up(width, TILE))
