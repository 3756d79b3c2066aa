"""How much memory a model's weights take."""

import re
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import read_table
from kernels_ref.ir.formats import FORMATS, format_name
from perfsim._request.models.catalog import built_in_name

_COUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d{1,2})?)\s*([mbt]?)")
_SCALES = {"": 1, "m": 1e6, "b": 1e9, "t": 1e12}
_LEAST, _MOST = 1e6, 1e15
_ROW = 4096


class Weights(NamedTuple):
    """`in_bf16` of the `parameters` stay in that type, whatever the others' is."""

    parameters: float
    dtype: str
    in_bf16: float = 0

    @property
    def bytes(self) -> int:
        return round(2 * self.in_bf16 + (self.parameters - self.in_bf16) * FORMATS[self.dtype].bytes(1, _ROW) / _ROW)

    def __str__(self) -> str:
        return f"{self.parameters / 1e9:,.4g} billion parameters{', most' * bool(self.in_bf16)} in {self.dtype}"


@cache
def _built_in() -> dict[str, Any]:
    return read_table(Path(__file__).with_name("weights.toml"))


def weights_of(model: object, params: str | float | None, dtype: str | None) -> Weights | None:
    """What the user gives, and for the rest what is known of a built-in model."""
    known = _built_in().get(built_in_name(model) or "", {})
    if params is None and not known:
        if dtype is not None:
            raise InputError(f"weight_dtype is {dtype}, but the number of weights is unknown. Give --params too.")
        return None
    count = 1e9 * known["billions"] if params is None else _count(params)
    in_bf16 = 1e9 * known.get("in_bf16", 0) if params is None and dtype is None else 0
    return Weights(count, format_name(dtype or known.get("dtype", "bf16")), in_bf16)


def _count(given: str | float) -> float:
    match = _COUNT.fullmatch(str(given).strip().lower())
    count = float(match[1].replace("_", "")) * _SCALES[match[2]] if match else 0
    if not _LEAST <= count <= _MOST:
        raise InputError(f"params is {shown(given)}, but should be a count from 1M to 1000T. Write one like 70B.")
    return count
