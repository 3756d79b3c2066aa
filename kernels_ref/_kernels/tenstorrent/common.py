"""What Tenstorrent's plans share: config keys, types, the grid of cores, and tensors made of whole tiles."""

from typing import Any, Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._kernel import Config, Count, Switch
from kernels_ref._kernels.tenstorrent.bodies import TILE, TensixStyle
from kernels_ref._library.tiling import round_up
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention

Fidelity = Literal["lofi", "hifi2", "hifi3", "hifi4"]
FIDELITIES = ["lofi", "hifi2", "hifi3", "hifi4"]
VENDOR_NAMES = {
    "tile_kv": "k_chunk_size",
    "fidelity": "math_fidelity",
    "fp32_acc": "fp32_dest_acc_en",
}
_TYPES = ("bf16", "bfp8", "bfp4")


class TensixConfig(Config):
    cores: Count | None = Field(None, description="Cores offered; by default all")
    fidelity: Fidelity = Field("hifi2", description="Passes of the matrix engine: lofi takes 1, hifi4 takes 4")
    fp32_acc: Switch = Field(False, description="Accumulate in FP32, which halves the destination register")
    exact_exp: Switch = Field(False, description="Use the exact exponential, not the approximate one")


def check_types(kernel: str, problem: Attention) -> None:
    for name in ("dtype", "kv_dtype"):
        if (format := getattr(problem.workload, name)) not in _TYPES:
            raise Refusal(f"{name} is {format}, but {kernel} takes only {', '.join(_TYPES)}. Use one of those.")


def offered_cores(config: TensixConfig, chip: Chip) -> int:
    if config.cores and config.cores > chip.cores:
        raise Refusal(f"cores is {config.cores}, but {chip.name} has {chip.cores}. Lower it.")
    return config.cores or chip.cores


def grid_columns(cores: int, chip: Chip) -> int | None:
    """The width of a grid of cores: whole rows of the chip if they come out even, else the squarest rectangle."""
    if not chip.noc:
        return None
    widest = len(chip.noc.columns)
    even = [n for n in range(1, widest + 1) if cores % n == 0 and cores // n <= min(n, len(chip.noc.rows))]
    return even[0] if even and cores % widest else widest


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
