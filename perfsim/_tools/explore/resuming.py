"""The file that a sweep writes to: what it takes from an earlier run, and what it keeps for its user."""

import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable, write_text, writing
from hwspecs.support.ledger import unused_name
from perfsim._tools.explore.caveats import COLUMNS
from perfsim._tools.explore.saved import Entry, Row, Saved, check_suffix, file_text, is_lines, read_saved

# These follow from the baseline, so those of an earlier one are out of date.
BASELINE_COLUMNS = ("speedup", *(f"baseline_{name}" for name in ("error", "error_kind", *COLUMNS)))


class SweepFile:
    """For a sweep with some `columns`, of the points `wanted`, whose names all end in `stamp`."""

    def __init__(
        self,
        path: FilePath,
        columns: Sequence[str],
        wanted: Collection[str],
        stamp: str,
        kernels: Collection[str],
        overwrite: bool,
    ) -> None:
        check_suffix(path)
        check_writable(path)
        self._path, self._ours, self._wanted = path, columns, wanted
        self.remarks: list[str] = []
        file = Path(path).expanduser()
        try:
            self._take(read_saved(path, to_update=True) if file.is_file() and file.stat().st_size else Saved(), kernels)
            self._refuse_others(stamp)
            self._refuse_namesakes()
        except InputError as error:
            if not overwrite:
                raise InputError(
                    f"{error} The file is left as it is. Give --out {unused_name(path)} to sweep into a new one, or "
                    f"--overwrite to start afresh and keep the old one as {self._backup_name()}."
                ) from None
            self._back_up()
        else:
            if overwrite and (self._theirs or self._saved.others or self._saved.preamble):
                self._back_up()
        if overwrite:
            self._take(Saved(), kernels)

    @property
    def done(self) -> dict[str, Row]:
        """The rows that need not be run again, by point. A kernel's slip may have been mended, or have passed."""
        if not self._saved.titles.keys() >= set(COLUMNS):  # a row without its notes would seem to have none
            return {}
        return {entry.row["point"]: entry.row for entry in self._saved.points if not _slipped(entry)}

    @contextmanager
    def appending(self, kept: Iterable[Row]) -> Iterator[Callable[[Row], None]]:
        """Start the file again with the `kept` rows, and yield a function that adds one more at once."""
        self.write(kept)
        descriptor = os.open(Path(self._path).expanduser(), os.O_WRONLY | os.O_APPEND)

        def append(row: Row) -> None:
            try:
                os.write(descriptor, file_text(self._path, list(self._titles), [row], header=False).encode())
            except OSError as error:
                raise InputError(
                    f"Cannot write {self._path}: {error.strerror}. Run the sweep again to resume it."
                ) from None

        try:
            yield append
        finally:
            os.close(descriptor)

    def write(self, rows: Iterable[Row]) -> None:
        """The whole file: each row with its user's cells, and then the user's own rows."""
        marked: dict[str, list[Entry]] = defaultdict(list)
        for entry in filter(self._marked, self._saved.points):
            marked[entry.row["point"]].append(entry)
        lines = [
            row | self._own_cells(marked[row["point"]].pop(0)) if marked.get(row["point"]) else row for row in rows
        ]
        # What is left are copies of a row that its user made, and slips that have yet to be run again.
        lines += [entry.row | self._own_cells(entry) for entries in marked.values() for entry in entries]
        columns, preamble = list(self._titles), "" if is_lines(self._path) else self._saved.preamble
        text = file_text(self._path, columns, lines, list(self._titles.values()), self._theirs)
        others = file_text(self._path, columns, [entry.cells for entry in self._saved.others], False, columns)
        write_text(self._path, preamble + text + others)
        if self._saved.others and not self.remarks:
            self.remarks.append(
                f"{self._path}: the rows that you added are kept at its end. A total there is not updated."
            )

    def _take(self, saved: Saved, kernels: Collection[str]) -> None:
        def ours(entry: Entry) -> bool:
            first = str(entry.row.get("kernel") or "")
            return entry.cut and bool(first) and any(name.startswith(first) for name in kernels)

        saved.others = [entry for entry in saved.others if not ours(entry)]
        self._saved = saved
        # Without the columns that come with it, a "speedup" is the user's own.
        stale = BASELINE_COLUMNS if "baseline_error" in saved.titles else ()
        self._theirs = [name for name in saved.titles if name not in (*self._ours, *stale)]
        # A file that its user has added to keeps its order, and any new columns of ours come last.
        order = [name for name in saved.titles if name in (*self._theirs, *self._ours)] if self._theirs else []
        self._titles = {name: saved.titles[name] if name in self._theirs else name for name in (*order, *self._ours)}

    def _refuse_others(self, stamp: str) -> None:
        names = [
            entry.row["point"]
            for entry in self._saved.points
            if entry.row["point"] not in self._wanted and (not _slipped(entry) or self._marked(entry))
        ]
        if not names:
            return
        why = (
            "they are of other points, or an input has changed since: a flag, a chip, a model's file, the kernel's "
            "file or a module that it imports"
            if names[0].endswith(stamp)
            else "they were made by another version of perfsim, with other fitted constants, or with --exact changed"
        )
        raise InputError(f"{self._path} holds {len(names):,} rows that this sweep would not give: {why}.")

    def _refuse_namesakes(self) -> None:
        titles = self._saved.titles
        for name in BASELINE_COLUMNS if "baseline_error" not in titles else ():
            if name in titles and name in self._ours:
                raise InputError(f"{self._path} has your '{titles[name]}', a baseline's column. Rename it.")

    def _own_cells(self, entry: Entry) -> Row:
        return {name: entry.cells.get(name) for name in self._theirs}

    def _marked(self, entry: Entry) -> bool:
        return any(cell not in (None, "") for cell in self._own_cells(entry).values())

    def _backup_name(self) -> Path:
        first = Path(f"{self._path}.bak")
        return unused_name(self._path, "{stem}{suffix}.bak{n}") if os.path.lexists(first.expanduser()) else first

    def _back_up(self) -> None:
        with writing(name := self._backup_name()) as draft:
            shutil.copyfile(Path(self._path).expanduser(), draft)
        self.remarks.append(f"What {self._path} held is kept as {name}.")


def _slipped(entry: Entry) -> bool:
    return entry.row.get("error_kind") == "kernel"
