"""A sweep's rows, and how they are shown."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from hwspecs.support.files import FilePath, write_text
from perfsim._results.display import Table, format_value, printable
from perfsim._tools.explore.caveats import Caveats, Footnotes
from perfsim._tools.explore.saved import Row, file_text, read_saved
from perfsim._tools.tables import cell_text

_SHOWN = ("time_us", "speedup", "tuned", "over_default", "rebuild_keys", "tflops", "dram_bytes", "bound")
_ERRORS = ("error", "baseline_error")
_ROWS_SHOWN = 40
_MORE_REASONS = 5
# With traffic, all that a row has of what its run did.
_EFFECTS = ("time_us", "error", "flops_issued", "work_items", "cores_active", "reduction_messages", "model_total_us")


class Reasons:
    """Why points have no time. A reason is too long for a cell or a mark, so those get its tag, such as E1."""

    def __init__(self, errors: Iterable[str | None]) -> None:
        self.tags = {error: f"E{number}" for number, error in enumerate(dict.fromkeys(filter(None, errors)), 1)}

    def lines(self, most: int) -> list[str]:
        """The first reasons, each whole, and a count of the rest."""
        lines = [f"[{tag}] {error}" for error, tag in self.tags.items()]
        rest = len(lines) - most
        return lines[:most] + [f"The sweep's error columns have {rest:,} more reasons."] * (rest > 0)


class Sweep(list[Row]):
    """A list of rows, each a dict with the same keys. `pandas.DataFrame(sweep)` takes it as it is."""

    file_remarks: Sequence[str] = ()
    """What there is to say of the file that it came from or went to."""

    @property
    def columns(self) -> list[str]:
        return list(self[0]) if self else []

    @property
    def varied(self) -> list[str]:
        """The columns that the sweep varied."""
        named = dict.fromkeys(key for row in self for key in (row.get("varied") or "").split())
        return [key for key in named if key in self.columns]

    @property
    def no_effect(self) -> list[str]:
        """The varied keys whose values all give the same time, traffic and plan, whatever the other keys are."""
        varied, idle = self.varied, []
        effects = [name for name in self.columns if name in _EFFECTS or name.endswith("_bytes")]
        for key in varied:
            others = [name for name in varied if name != key]
            first: dict[tuple[str, ...], Row] = {}
            compared = False
            for row in self:
                like = first.setdefault(tuple(str(row.get(name)) for name in others), row)
                if any(row.get(name) != like.get(name) for name in effects):
                    break
                compared |= row.get(key) != like.get(key) and not row.get("error")
            else:
                idle += [key] * compared
        return idle

    @property
    def reasons(self) -> Reasons:
        """Tagged in the order of the rows, so that a table and a chart agree."""
        return Reasons(row.get(name) for row in self for name in _ERRORS)

    def column(self, name: str) -> list[Any]:
        return [row[name] for row in self]

    def save(self, path: FilePath) -> None:
        write_text(path, file_text(path, self.columns, self))

    @classmethod
    def load(cls, path: FilePath) -> "Sweep":
        """The rows of a sweep's file, finished or not. A row that is no point, such as a total, is left out."""
        saved = read_saved(path)
        rows = cls(entry.row for entry in saved.points)
        if others := [entry.where for entry in saved.others if not entry.cut]:
            rows.file_remarks = [
                f"{path}: rows that the sweep did not write are left out ({len(others):,}, from {others[0]})."
            ]
        return rows

    def table(self) -> Table:
        """The first rows. `summary` has the notes and reasons that its basis and error columns refer to."""
        shown, footnotes = self[:_ROWS_SHOWN], self._footnotes()
        keys = self.varied or ["kernel", "hardware"]
        cells = {name: [_brief(row.get(name)) for row in shown] for name in (*keys, *self._filled(_SHOWN))}
        if "tuned" in cells:
            cells["tuned"] = [(row.get("tuned") or "").replace(";", " ") for row in shown]
        for name, prefix in (("basis", ""), ("baseline's basis", "baseline_")):
            if self._filled([f"{prefix}basis"]):
                cells[name] = [footnotes.cell(Caveats.of_row(row, prefix)) for row in shown]
        tags = self.reasons.tags
        for name in self._filled(_ERRORS):
            cells[name] = [f"[{tags[row[name]]}]" if row.get(name) else "" for row in shown]
        rows = [list(row) for row in zip(*cells.values(), strict=True)]
        if len(self) > _ROWS_SHOWN:
            rows.append([f"{len(self) - _ROWS_SHOWN:,} more", *[""] * (len(cells) - 1)])
        return Table(rows, list(cells), len(keys))

    def summary(self) -> str:
        """All that goes with the table: notes, errors, the keys that had no effect, and any remark on its file."""
        errors = self.reasons.lines(len(Sweep(self[:_ROWS_SHOWN]).reasons.tags) + _MORE_REASONS)
        return "\n".join([*self._footnotes().lines, *errors, *self.idle_remarks(), *self.file_remarks])

    def idle_remarks(self) -> list[str]:
        return [
            f"{key} has no effect here: all its values give the same time, traffic and plan." for key in self.no_effect
        ]

    def __repr__(self) -> str:
        return f"{self.table().text()}\n{printable(self.summary())}".rstrip()

    def _repr_html_(self) -> str:
        return self.table().html() + paragraphs(self.summary())

    def _filled(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if any(row.get(name) for row in self)]

    def _footnotes(self) -> Footnotes:
        parts = self[:_ROWS_SHOWN], self[_ROWS_SHOWN:]
        return Footnotes(*([Caveats.of_row(row, p) for row in rows for p in ("", "baseline_")] for rows in parts))


def paragraphs(text: str) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in text.splitlines())


def plain(value: Any) -> Any:
    """A value as a row holds it: ragged lengths are text, so that both formats read the same."""
    return cell_text(value) if isinstance(value, list | tuple) else value


def _brief(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.2f}"
    text = format_value(value)
    return text if len(text) < 60 else text[:57] + "..."
