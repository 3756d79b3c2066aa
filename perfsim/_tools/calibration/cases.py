"""Tables of measured cases."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from hwspecs.interface import load_chip
from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath, beside
from kernels_ref.interface import load_kernel
from kernels_ref.problems.workload import RELATIVE_LENGTHS, Workload
from perfsim._request.case import WEIGHTS, Settings, read_case
from perfsim._tools.calibration.counters import COUNTERS, HIT_RATE, read_counter
from perfsim._tools.explore.caveats import COLUMNS
from perfsim._tools.tables import Row, Sheet, parse_settings, plain_number, read_sheet

EXAMPLE = Path(__file__).with_name("example.csv")
PREDICTED = ("predicted_us", "floor_us", "error_pct", "error", *(f"predicted_{name}" for name in COUNTERS))
RESTS_ON = tuple(f"predicted_{name}" for name in COLUMNS)

_FIELDS = (*Workload.model_fields, *RELATIVE_LENGTHS, *(key for key in Settings.model_fields if key not in WEIGHTS))
_KNOWN = ("kernel", "hardware", "time_us", *_FIELDS, "config", "suite", *COUNTERS, *PREDICTED, *RESTS_ON)
_DECIMAL = ("time_us", "scale", "softcap")
_TEXT = ("dtype", "kv_dtype", "layout", "cache", "timing", "model")
_TOTALS = re.compile(r"(grand |sub-?)?totals?:?|(sum|mean|average|median):?", re.IGNORECASE)


@dataclass(frozen=True)
class Measured:
    """One row. `fault` says why it cannot be used; `time_us` and each counter are None if not measured."""

    where: str
    cells: dict[str, str]
    suite: str
    kernel: str
    hardware: str | None
    workload: dict[str, Any]
    config: dict[str, str]
    time_us: float | None
    fault: str
    dram_read_bytes: float | None = None
    dram_write_bytes: float | None = None
    l2_hit_pct: float | None = None

    @property
    def counters(self) -> dict[str, float]:
        """Those that were measured."""
        return {name: value for name in COUNTERS if (value := getattr(self, name)) is not None}

    def former_defaults(self) -> dict[str, Any]:
        """The config keys that a measured row leaves out, and whose default has been corrected."""
        kernel = load_kernel(self.kernel)
        if (self.time_us is None and not self.counters) or kernel.former_defaults is None:
            return {}
        problem, chip = kernel.pose(read_case(kernel, self.workload).fields()), load_chip(self.hardware or kernel.home)
        former = kernel.former_defaults(problem, kernel.configure(self.config), chip)
        return {key: self.cells.get(key) or value for key, value in former.items()}  # a sweep has a column for it


@dataclass(frozen=True)
class Cases:
    columns: list[str]
    rows: list[Measured]

    @property
    def unread(self) -> list[str]:
        """Columns that are only carried along."""
        return [column for column in self.columns if column not in _KNOWN]


Tables = FilePath | Sequence[FilePath]


def read_cases(tables: Tables, kernel: str | None = None, hardware: str | None = None) -> Cases:
    """The rows of some tables. `kernel` and `hardware` stand in for empty cells; "example" is the shipped table."""
    columns: dict[str, None] = {}
    rows = []
    for path in [tables] if isinstance(tables, str) or not isinstance(tables, Sequence) else tables:
        sheet = read_sheet(EXAMPLE if str(path) == "example" and not Path(path).exists() else path, _KNOWN)
        if not sheet.rows:
            raise InputError(f"{path} has a header but no rows. Add a case.")
        if "kernel" not in sheet.columns and kernel is None:
            raise InputError(f"{path} has no 'kernel' column. Add one, or give --kernel.")
        columns |= dict.fromkeys(column for column in sheet.columns if column not in (*PREDICTED, *RESTS_ON))
        mark = sheet.decimal_mark((*_DECIMAL, HIT_RATE))
        rows += [_case(Path(path), row, sheet, mark, kernel, hardware) for row in sheet.rows]
    spellings: dict[str, str] = {}
    return Cases(list(columns), [replace(row, suite=spellings.setdefault(_suite_key(row), row.suite)) for row in rows])


def _suite_key(row: Measured) -> str:
    """The same for every spelling of a suite. The first spelling names it."""
    if row.cells.get("suite"):
        return " ".join(unicodedata.normalize("NFKC", row.suite).casefold().rstrip(".").split())
    kernel = row.kernel if ".py" in row.kernel else row.kernel.lower().replace("_", "-")
    return f"{kernel} on {_chip_key(row.hardware or 'its home chip')}"


@cache
def _chip_key(name: str) -> str:
    with suppress(InputError):
        return name if Path(name).suffix or "/" in name else load_chip(name).name
    return name.lower()


def _case(path: Path, row: Row, sheet: Sheet, mark: str, kernel: str | None, hardware: str | None) -> Measured:
    cells, faults = dict(row.cells), [row.fault] if row.fault else []
    for name in (*_FIELDS, "time_us"):
        if cells.get(name) and name not in _TEXT:
            try:
                cells[name] = plain_number(cells[name], mark, sheet.delimiter, whole=name not in _DECIMAL)
            except InputError as error:
                faults.append(f"{name}: {error}")
    counters = {}
    for name in filter(cells.get, COUNTERS):
        try:
            counters[name] = read_counter(name, cells[name], mark, sheet.delimiter)
            cells[name] = f"{counters[name]:.15g}"
        except InputError as error:
            faults.append(str(error))
    config, time = {}, None
    try:
        config = parse_settings([cells.get("config", "")], "config")
        time = _time(cells.get("time_us", ""))
    except InputError as error:
        faults.append(str(error))
    kernel, hardware = cells.get("kernel") or kernel or "", cells.get("hardware") or hardware
    if _TOTALS.fullmatch(first := cells.get("kernel") or next(filter(None, row.cells.values()), "")):
        faults.insert(
            0, f"it has {shown(first)} and no kernel, so it is taken for a total. Remove it, or name its kernel."
        )
    if not kernel:
        faults.append("its kernel is empty. Name one.")
    suite = cells.get("suite") or f"{_label(kernel)} on {_label(hardware or 'its home chip')}"
    workload = {name: cells[name] for name in _FIELDS if cells.get(name)}
    where, kernel, hardware = (
        f"{path.name}, row {row.number}",
        beside(path, kernel),
        hardware and beside(path, hardware),
    )
    fault = faults[0] if faults else ""
    return Measured(where, cells, suite, kernel, hardware, workload, config, time, fault, **counters)


def _label(name: str) -> str:
    """A built-in name is the same in any letter case, and a file's is not."""
    return name if Path(name).suffix else name.lower()


def _time(cell: str) -> float | None:
    if not cell:
        return None
    try:
        time = float(cell)
    except ValueError:
        time = math.nan
    if not 1e-6 < time < 1e15:
        raise InputError(f"time_us is {shown(cell)}, but should be a positive number of microseconds, or empty.")
    return time
