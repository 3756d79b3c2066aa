"""A sweep's rows, and its file: CSV or JSON Lines, a row a point."""

import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath, check_version, read_text, write_text
from kernels_ref.problems.workload import Workload
from perfsim._results.display import Table, format_value
from perfsim._tools.tables import cell_text, csv_text, parse_sheet, plain_number

MAX_SWEEP_BYTES = 2**28

Row = dict[str, Any]

_TEXT = ("point", "varied", "kernel", "hardware", "config", "error", "baseline_error", "model")
_SHOWN = ("time_us", "speedup", "tflops", "dram_bytes", "bound", "error", "baseline_error")
_ROWS_SHOWN = 40


class Sweep(list[Row]):
    """A list of rows, each a dict with the same keys. `pandas.DataFrame(sweep)` takes it as it is."""

    @property
    def columns(self) -> list[str]:
        return list(self[0]) if self else []

    @property
    def varied(self) -> list[str]:
        """The columns that the sweep varied."""
        named = dict.fromkeys(key for row in self for key in (row.get("varied") or "").split())
        return [key for key in named if key in self.columns]

    def column(self, name: str) -> list[Any]:
        return [row[name] for row in self]

    def save(self, path: FilePath) -> None:
        write_text(path, _text(path, self.columns, self, header=True))

    @classmethod
    def load(cls, path: FilePath) -> "Sweep":
        """The rows of a sweep's file, whether it finished or not."""
        return cls(_parse(path, read_text(path, MAX_SWEEP_BYTES)))

    def table(self) -> Table:
        columns = [*(self.varied or ["kernel", "hardware"]), *(c for c in _SHOWN if any(row.get(c) for row in self))]
        rows = [[_brief(row[column]) for column in columns] for row in self[:_ROWS_SHOWN]]
        if len(self) > _ROWS_SHOWN:
            rows.append([f"{len(self) - _ROWS_SHOWN:,} more", *[""] * (len(columns) - 1)])
        return Table(rows, columns, len(self.varied) or 2)

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()


def is_lines(path: FilePath) -> bool:
    return Path(path).suffix.lower() in (".jsonl", ".ndjson")


def check_suffix(path: FilePath) -> None:
    if not is_lines(path) and Path(path).suffix.lower() != ".csv":
        raise InputError(f"A sweep is saved as CSV or JSON Lines, so {path} should end in .csv or .jsonl.")


def saved_rows(path: FilePath) -> list[Row]:
    """What an earlier run left. A line that it was killed in the middle of is dropped."""
    file = Path(path).expanduser()
    if not file.is_file() or not file.stat().st_size:
        return []
    text = read_text(path, MAX_SWEEP_BYTES)
    whole = text[: text.rfind("\n") + 1]
    return _parse(path, whole or text) if whole or not text.lstrip('{"').startswith("kernel") else []


@contextmanager
def appending(path: FilePath | None, columns: Sequence[str], kept: Iterable[Row]) -> Iterator[Callable[[Row], None]]:
    """Start a file with the `kept` rows, and yield a function that adds one more at once."""
    if path is None:
        yield lambda row: None
        return
    write_text(path, _text(path, columns, kept, header=True))
    descriptor = os.open(Path(path).expanduser(), os.O_WRONLY | os.O_APPEND)

    def append(row: Row) -> None:
        try:
            os.write(descriptor, _text(path, columns, [row], header=False).encode())
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Run the sweep again to resume it.") from None

    try:
        yield append
    finally:
        os.close(descriptor)


def plain(value: Any) -> Any:
    """A value as a row holds it: ragged lengths are text, so that both formats read the same."""
    return cell_text(value) if isinstance(value, list | tuple) else value


def _text(path: FilePath, columns: Sequence[str], rows: Iterable[Row], header: bool) -> str:
    check_suffix(path)
    if is_lines(path):
        return "".join(json.dumps({column: row.get(column) for column in columns}) + "\n" for row in rows)
    return csv_text(columns, rows, header)


def _parse(path: FilePath, text: str) -> list[Row]:
    rows = _lines(path, text) if text.lstrip().startswith("{") else _cells(path, text)
    for number, row in enumerate(rows, 1):
        if not {"point", "kernel", "time_us", "error"} <= row.keys():
            raise InputError(f"{path} is not a sweep: it lacks the columns point, kernel, time_us and error.")
        check_version(row, 1, f"{path}, point {number},")
        time = row["time_us"]
        if not (row["error"] if time is None else type(time) in (int, float) and 0 <= time < math.inf):
            raise InputError(f"{path}, point {number}: time_us is {shown(time)}, not a time. Remove the row.")
    return rows


def _lines(path: FilePath, text: str) -> list[Row]:
    rows, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            rows += [dict(json.loads(line))] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            if number < len(lines):
                raise InputError(f"{path}, line {number}, is not a row of JSON. Remove or mend it.") from None
    return rows


def _cells(path: FilePath, text: str) -> list[Row]:
    sheet = parse_sheet(path, text, (*_TEXT, "schema", "time_us", "floor_us", "tflops", *Workload.model_fields))
    if "point" not in sheet.columns:
        raise InputError(f"{path} is not a sweep: it has no 'point' column.")
    mark = sheet.decimal_mark(["time_us", "floor_us", "tflops"])
    rows = []
    for row in sheet.rows:
        if row.fault:
            raise InputError(f"{path}, row {row.number}: {row.fault}")
        if row.cells.get("schema") or row is not sheet.rows[-1]:  # the last column is missing if a kill cut the row
            rows.append(
                {
                    k: cell or None if k in _TEXT else _typed(cell, mark, sheet.delimiter)
                    for k, cell in row.cells.items()
                }
            )
    return rows


def _typed(cell: str, mark: str, delimiter: str) -> Any:
    if cell.lower() in ("", "true", "false"):
        return cell.lower() == "true" if cell else None
    for kind in (int, float):
        try:
            return kind(plain_number(cell, mark, delimiter, whole=False) if kind is float else cell)
        except ValueError:
            continue
    return cell


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    text = format_value(value)
    return text if len(text) < 60 else text[:57] + "..."
