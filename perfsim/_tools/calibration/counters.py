"""The hardware counters that a case may carry: how their cells are read, and what a result predicts for them."""

import math
import re

from hwspecs.support.errors import InputError, shown
from hwspecs.support.units import SIZE
from perfsim._results.result import Result
from perfsim._tools.tables import plain_number

HIT_RATE = "l2_hit_pct"
COUNTERS = ("dram_read_bytes", "dram_write_bytes", HIT_RATE)

_MOST_BYTES = 1e18
_NUMBER_AND_UNIT = re.compile(r"(.*[\d.])\s*([a-z]+|%)", re.IGNORECASE)
_THREE_DECIMALS = re.compile(r"\+?[1-9]\d{0,2}\.\d{3}")


def predicted_counters(result: Result) -> dict[str, float | None]:
    """The hit rate is None on a chip with no cache named l2, and where nothing is read from it."""
    values = result.read_bytes("dram"), result.write_bytes("dram"), result.hit_pct.get("l2")
    return dict(zip(COUNTERS, values, strict=True))


def read_counter(name: str, cell: str, mark: str, delimiter: str) -> float:
    """The bytes or the percentage in a cell, which may name its unit. `mark` is the table's decimal mark."""
    number, unit = match.groups() if (match := _NUMBER_AND_UNIT.fullmatch(cell[:100])) else (cell, "")
    try:
        number = plain_number(number, mark, delimiter, whole=False)
    except InputError:
        raise _ambiguous(name, cell) from None
    if name == HIT_RATE:
        if unit not in ("", "%") or not 0 <= (rate := _float(number)) <= 100:
            raise InputError(f"{name} is {shown(cell)}, but should be a percentage from 0 to 100, or empty.")
        return rate
    unit = re.sub("(?i)bytes?$", "B", unit) or "B"  # Nsight Compute writes Mbyte
    if unit == "B" and _THREE_DECIMALS.fullmatch(number):
        raise _ambiguous(name, cell)
    try:
        size = SIZE.parse(f"{number} {unit}")
    except InputError:
        size = math.nan
    if not 0 <= size <= _MOST_BYTES:
        raise InputError(
            f"{name} is {shown(cell)}, but should be from 0 to {_MOST_BYTES:.0e} bytes, or empty. "
            "Write it as 1048576, 1 MiB or 1.05 MB."
        )
    return size


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _ambiguous(name: str, cell: str) -> InputError:
    return InputError(
        f"{name}: {shown(cell)} is ambiguous: its mark may group thousands or begin decimals. "
        "Write it with no grouping, or with more or fewer than three decimals."
    )
