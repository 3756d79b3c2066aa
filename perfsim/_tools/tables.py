"""Tables as spreadsheets save them, and as they may safely open them."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import FilePath, read_text
from kernels_ref.problems.workload import field_name

MAX_TABLE_BYTES = 2**26
MAX_ROWS = 200_000
MAX_COLUMNS = 1_000

_TITLE_ROWS = 50
_NAMES = {"hw": "hardware", "chip": "hardware", "measured_us": "time_us"}
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", re.ASCII)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(\{mark}\d{{3}})+", re.ASCII) for mark in ",."}


class _Bare(str):
    """A cell that looks like a formula, and had no apostrophe before it in its file."""


class Row(NamedTuple):
    """`number` is the row's in a spreadsheet. `fault` says why its cells cannot be trusted."""

    number: int
    cells: dict[str, str]
    fault: str = ""


@dataclass(frozen=True)
class Sheet:
    """Known columns go under their one spelling, and the rest under their own."""

    columns: list[str]
    rows: list[Row]
    delimiter: str
    titles: dict[str, str]
    """Each column's title as it was written."""
    preamble: str
    """The lines above the header."""

    def decimal_mark(self, columns: Iterable[str]) -> str:
        """The mark that some numeric columns use for decimals, or nothing if they do not show it."""
        marks = set()
        for cell in (row.cells.get(column, "") for column in columns for row in self.rows):
            last = max(",.", key=cell.rfind)
            if last in cell and cell[-1].isdigit() and not _GROUPED[last].fullmatch(cell):
                marks.add(last)
        if len(marks) == 1:
            return marks.pop()
        return "." if self.delimiter == "," else ""


def plain_number(cell: str, mark: str, delimiter: str, whole: bool) -> str:
    """A number written with a point and no grouping. Text that is no number comes back as it is."""
    text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}\b)", "", cell)
    last = max(",.", key=text.rfind)
    if last not in text or not re.fullmatch(r"[-+\d.,eE]+", text):
        return text
    if _GROUPED[last].fullmatch(text):  # 1,234 or 1.234
        if text.count(last) > 1 or (mark and last != mark and not whole):
            return text.replace(last, "")
        usual = mark or ("," if delimiter == ";" else ".")
        if whole or last != usual:
            raise InputError(
                f"{shown(cell)} is ambiguous: '{last}' may group thousands, mark decimals or separate a list. "
                "Write it with no grouping, and a list with |."
            )
    other = "." if last == "," else ","
    if whole and last == "," and not re.fullmatch(r"\d+,0+", text):
        return text  # a list
    return text.replace(other, "").replace(last, ".") if text.count(last) == 1 else text


def read_sheet(path: FilePath, known: Collection[str]) -> Sheet:
    """The table in a file. Its header is the early row that names the most `known` columns."""
    return parse_sheet(path, read_text(path, MAX_TABLE_BYTES), known)


def parse_sheet(path: FilePath, text: str, known: Collection[str], ours: bool = False) -> Sheet:
    """In a table that is `ours`, what only resembles a known column is its user's own, and comments stay as rows."""
    if not text.strip():
        raise InputError(f"{path} is empty.")
    scores = [
        (len({_column(cell, known) for cell in cells} & set(known)), -number, delimiter)
        for delimiter in "\t;,"
        for number, line in enumerate(text.split("\n", _TITLE_ROWS)[:_TITLE_ROWS])
        for cells in [line[:100_000].split(delimiter)[:MAX_COLUMNS]]
    ]
    found, skipped, delimiter = max(scores, key=lambda score: (*score[:2], "\t;,".index(score[2])))
    if not found:
        names = ", ".join(list(known)[:8])
        raise InputError(f"{path} has no header in its first {_TITLE_ROWS} rows. Name the columns: {names}, ...")
    *above, rest = text.split("\n", -skipped)
    records = _records(path, rest, delimiter, -skipped)
    header = next(iter(records))[1]
    columns = _columns(path, header, known, ours)
    rows = []
    for number, cells in records[1:]:
        if not any(cells) or cells == header or (cells[0].startswith("#") and not any(cells[1:]) and not ours):
            continue
        fault = ""
        if any(cells[len(columns) :]):
            fault = (
                f"it has {len(cells)} cells under {len(columns)} columns. Quote any cell that holds {shown(delimiter)}."
            )
        named = zip(columns, [*cells, *[""] * (len(columns) - len(cells))], strict=False)
        rows.append(Row(number, {name: _unguarded(cell) for name, cell in named}, fault))
    used = [n for n, title in zip(columns, header, strict=True) if title or any(row.cells[n] for row in rows)]
    if used != columns:
        rows = [row._replace(cells={name: row.cells[name] for name in used}) for row in rows]
    titles = {name: _unguarded(title) for name, title in zip(columns, header, strict=True) if name in used}
    preamble = "".join(f"{line}\n" for line in above if not line.lower().startswith("sep="))
    return Sheet(used, rows, delimiter, titles, preamble)


def _records(path: FilePath, text: str, delimiter: str, skipped: int) -> list[tuple[int, list[str]]]:
    csv.field_size_limit(MAX_TABLE_BYTES)
    records: list[tuple[int, list[str]]] = []
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    for number, cells in enumerate(reader, skipped + 1):
        if len(cells) > MAX_COLUMNS or len(records) > MAX_ROWS:
            raise InputError(f"{path} is larger than {MAX_ROWS:,} rows or {MAX_COLUMNS:,} columns. Split it.")
        width = len(records[0][1]) if records else 0
        if any(line.count(delimiter) >= max(2, width - 1) for cell in cells for line in cell.split("\n")[1:]):
            raise InputError(f"{path}, row {number}: a quote is never closed, so it swallows later rows. Close it.")
        if not records or any(cell.strip() for cell in cells):
            records.append((number, [cell.strip() for cell in cells]))
    return records


def _column(title: str, known: Collection[str]) -> str:
    if title.strip() in known:
        return title.strip()
    name = field_name(re.sub(r"[^a-z0-9]+", " ", re.sub("[\u00b5\u03bc]", "u", title.lower())))
    name = _NAMES.get(name, name)
    return name if name in known else title.strip()


def _columns(path: FilePath, header: list[str], known: Collection[str], ours: bool) -> list[str]:
    columns: list[str] = []
    # If time_us has been respelt, as "Time Us", then so have the columns that may have any name.
    respelt = ours and "time_us" not in header
    for place, title in enumerate(header, 1):
        name = _column(title, known)
        if ours and name in header:
            name = title
        if respelt and name not in known:
            name = re.sub(r"[\s-]+", "_", title.lower())
        if name in columns and name in known and not ours:
            raise InputError(f"{path} has two columns for '{name}'. Keep one.")
        columns.append(f"{name} (column {place})".strip() if not name or name in columns else _unguarded(name))
    return columns


def _unguarded(cell: str) -> str:
    if cell.startswith("'") and _FORMULA.match(cell[1:]):
        return cell[1:]
    return _Bare(cell) if _FORMULA.match(cell) else cell


def cell_text(value: Any) -> str:
    """A value as a CSV cell. Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, list | tuple):
        value = "|".join(map(str, value))
    if value is None or isinstance(value, bool):
        return "" if value is None else str(value).lower()
    text = str(value)
    return f"'{text}" if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def csv_text(
    columns: Sequence[str],
    rows: Iterable[Mapping[str, Any]],
    header: bool | Sequence[str] = True,
    theirs: Collection[str] = (),
) -> str:
    """`header` may give the columns other titles. Cells in `theirs` go back to their file as they were read from it."""
    buffer, theirs = io.StringIO(), set(theirs)
    writer = csv.writer(buffer, lineterminator="\n")
    if header:
        writer.writerow(map(cell_text, columns if header is True else header))
    for row in rows:
        cells = ((column, row.get(column)) for column in columns)
        writer.writerow([cell if type(cell) is _Bare and name in theirs else cell_text(cell) for name, cell in cells])
    return buffer.getvalue()


def parse_settings(texts: Iterable[str], what: str = "--set") -> dict[str, str]:
    """Keys and values from texts like "tile_q=64", each of which may hold several with ";" between."""
    settings: dict[str, str] = {}
    for part in (part for text in texts for part in text.split(";") if part.strip()):
        key, equals, value = (piece.strip() for piece in part.partition("="))
        if not (key and equals and value):
            raise InputError(f"{what} has {shown(part.strip())}, but takes KEY=VALUE.")
        if settings.setdefault(key, value) != value:
            raise InputError(
                f"{what} gives {shown(key)} twice, as {shown(settings[key])} and {shown(value)}. Keep one."
            )
    return settings
