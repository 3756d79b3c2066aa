"""The config keys that Tenstorrent's kernels share, under our names and under those of ttnn."""

import operator
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from hwspecs.support.errors import InputError, shown
from kernels_ref._kernel import Count, Switch, VendorConfig, VendorKey

FIDELITIES = ["lofi", "hifi2", "hifi3", "hifi4"]
VENDOR_NAMES = {"tile_kv": "k_chunk_size", "fidelity": "math_fidelity", "fp32_acc": "fp32_dest_acc_en"}

_SIDE = r"\s*([1-9]\d{0,3})\s*"
_GRID = re.compile(rf"(?:(?:ttnn\.)?core(?:coord|grid))?[(\[]?\s*(?:x\s*=)?{_SIDE}[x,|*]\s*(?:y\s*=)?{_SIDE}[)\]]?")


def _fidelity(value: object) -> object:
    """ttnn's enum, or its text."""
    text = str(getattr(value, "name", value)).strip("\"' ").lower()
    return text.removeprefix("ttnn.").removeprefix("mathfidelity.")


def _grid(value: Any) -> str:
    """A pair, an object with `x` and `y`, or the text of either, as "8x8"."""
    parts = (value.x, value.y) if hasattr(value, "x") and hasattr(value, "y") else value
    text = ",".join(map(str, parts)) if isinstance(parts, Iterable) and not isinstance(parts, str) else str(parts)
    if match := _GRID.fullmatch(text.strip("\"' ").lower()):
        return f"{match[1]}x{match[2]}"
    raise InputError(f"{shown(value)} is no grid. Write its columns and rows, each from 1 up, as in 8x4.")


def grid_sides(grid: str) -> tuple[int, int]:
    """A grid's columns and rows."""
    columns, rows = grid.split("x")
    return int(columns), int(rows)


def _no_sub_grids(value: object) -> None:
    if value is not None and str(value).lower() != "none":
        raise InputError(
            f"{shown(value)} cannot be simulated, as cores always fill one rectangle from the grid's corner. "
            "Leave it out, and set cores to the number of cores in it."
        )


Fidelity = Annotated[Literal["lofi", "hifi2", "hifi3", "hifi4"], BeforeValidator(_fidelity)]
_Grid = Annotated[str, BeforeValidator(_grid)]


class TensixConfig(VendorConfig):
    cores: Count | None = Field(None, description="Cores offered; by default all")
    fidelity: Fidelity = Field("hifi2", description="Passes of the matrix engine: lofi takes 1, hifi4 takes 4")
    fp32_acc: Switch = Field(False, description="Accumulate in FP32, which halves the destination register")
    exact_exp: Switch = Field(False, description="Use the exact exponential, not the approximate one")
    compute_with_storage_grid_size: Annotated[
        _Grid | None, VendorKey("cores", lambda grid: operator.mul(*grid_sides(grid)))
    ] = Field(None, description="The cores offered, as columns x rows: 8x4")
    exp_approx_mode: Annotated[Switch | None, VendorKey("exact_exp", operator.not_)] = Field(
        None, description="The opposite of exact_exp"
    )
    math_approx_mode: Annotated[Switch | None, VendorKey()] = Field(None, description="Accepted, but not modelled")
    packer_l1_acc: Annotated[Switch | None, VendorKey()] = Field(None, description="Accepted, but not modelled")
    sub_core_grids: Annotated[None, BeforeValidator(_no_sub_grids), VendorKey()] = Field(
        None, description="Refused unless it is none; set cores instead"
    )
