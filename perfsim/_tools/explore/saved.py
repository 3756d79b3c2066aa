"""The form of a sweep's file: CSV or JSON Lines, a row a point, and whatever its user has added."""

import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath, check_version, read_text
from kernels_ref.problems.workload import Workload
from perfsim._tools.explore.caveats import COLUMNS
from perfsim._tools.tables import csv_text, parse_sheet, plain_number

MAX_SWEEP_BYTES = 2**30

Row = dict[str, Any]

_TEXT = (
    *("point", "varied", "kernel", "hardware", "config", "error", "baseline_error", "model"),
    *("notes", "basis_detail", "baseline_notes", "baseline_basis_detail"),
)
_NUMBERS = ("time_us", "floor_us", "tflops")
_POINT = re.compile(r"p[0-9a-f]{22}")


class Entry(NamedTuple):
    """A row's values, and its cells as they were written."""

    where: str
    row: Row
    cells: Mapping[str, Any]
    cut: bool = False
    """It ends the file with no newline and is not whole, as when a sweep is killed."""


@dataclass
class Saved:
    """`titles` are the columns as written, by name; `preamble` is what stands above them."""

    titles: dict[str, str] = field(default_factory=dict)
    preamble: str = ""
    points: list[Entry] = field(default_factory=list)
    others: list[Entry] = field(default_factory=list)


def is_lines(path: FilePath) -> bool:
    return Path(path).suffix.lower() in (".jsonl", ".ndjson")


def check_suffix(path: FilePath) -> None:
    if not is_lines(path) and Path(path).suffix.lower() != ".csv":
        raise InputError(f"A sweep is saved as CSV or JSON Lines, so {path} should end in .csv or .jsonl.")


def file_text(
    path: FilePath,
    columns: Sequence[str],
    rows: Iterable[Mapping[str, Any]],
    header: bool | Sequence[str] = True,
    theirs: Collection[str] = (),
) -> str:
    """`header` and `theirs` are as for `csv_text`."""
    check_suffix(path)
    if is_lines(path):
        return "".join(json.dumps({column: row.get(column) for column in columns}) + "\n" for row in rows)
    return csv_text(columns, rows, header, theirs)


def read_saved(path: FilePath, to_update: bool = False) -> Saved:
    text = read_text(path, MAX_SWEEP_BYTES, to_update=to_update)
    saved, entries = _lines(path, text) if text.lstrip().startswith("{") else _cells(path, text)
    if not {"point", "kernel", "time_us", "error"} <= saved.titles.keys():
        raise InputError(f"{path} is not a sweep: it lacks the columns point, kernel, time_us and error.")
    for entry in entries:
        cut = entry is entries[-1] and not text.endswith("\n") and entry.row.get("schema") is None
        if cut or not _POINT.fullmatch(str(entry.row.get("point"))):
            saved.others.append(entry._replace(cut=cut))
            continue
        check_version(entry.row, 1, f"{path}, {entry.where},")
        time = entry.row.get("time_us")
        if not (entry.row.get("error") if time is None else type(time) in (int, float) and 0 <= time < math.inf):
            raise InputError(f"{path}, {entry.where}: time_us is {shown(time)}, not a time. Remove the row.")
        saved.points.append(entry)
    for entry in saved.others[:1] if not saved.points else ():  # a later version may name its points otherwise
        if entry.row.get("point") and not entry.cut:
            check_version(entry.row, 1, f"{path}, {entry.where},")
    return saved


def _lines(path: FilePath, text: str) -> tuple[Saved, list[Entry]]:
    entries, lines = [], text.split("\n")
    for number, line in enumerate(lines, 1):
        try:
            entries += [Entry(f"line {number}", row := dict(json.loads(line)), row)] if line.strip() else []
        except (ValueError, TypeError, RecursionError):
            if number < len(lines):
                raise InputError(f"{path}, line {number}, is not a row of JSON. Remove or mend it.") from None
    titles = {name: name for entry in entries for name in entry.row}
    if not entries and text.startswith('{"kernel"'[: len(text)]):  # killed in its first row
        titles = {name: name for name in ("point", "kernel", "time_us", "error")}
    whole = (entry._replace(row=dict.fromkeys(titles) | entry.row) for entry in entries)
    return Saved(titles), list(whole)


def _cells(path: FilePath, text: str) -> tuple[Saved, list[Entry]]:
    sheet = parse_sheet(path, text, (*_TEXT, "schema", *_NUMBERS, *COLUMNS, *Workload.model_fields), ours=True)
    if "point" not in sheet.columns:
        raise InputError(f"{path} is not a sweep: it has no 'point' column.")
    mark, entries = sheet.decimal_mark(_NUMBERS), []
    for row in sheet.rows:
        if row.fault:
            raise InputError(f"{path}, row {row.number}: {row.fault}")
        values = {
            k: cell or None if k in _TEXT else _typed(cell, mark, sheet.delimiter) for k, cell in row.cells.items()
        }
        entries.append(Entry(f"row {row.number}", values, row.cells))
    return Saved(sheet.titles, sheet.preamble), entries


def _typed(cell: str, mark: str, delimiter: str) -> Any:
    if cell.lower() in ("", "true", "false"):
        return cell.lower() == "true" if cell else None
    for kind in (int, float):
        try:
            return kind(plain_number(cell, mark, delimiter, whole=False) if kind is float else cell)
        except ValueError:
            continue
    return cell
