"""The answer to `compare`, and how it is shown."""

from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

from hwspecs.support.units import format_bytes
from perfsim._request.models.weights import Weights
from perfsim._results.display import Table, format_settings, format_time, format_value, printable
from perfsim._tools.explore.caveats import Caveats, Footnotes, label
from perfsim._tools.explore.rows import paragraphs

Entry = dict[str, Any]

ONLY_ATTENTION = "Only attention is timed. Projections, the MLP and communication are not, and they often take longer."


class Comparison(list[Entry]):
    """A dict for each chip, fastest first, for one load after another. `pandas.DataFrame` takes it as it is."""

    def __init__(self, weights: Weights | None, unknown_error_pct: float) -> None:
        super().__init__()
        self._weights, self._unknown_error_pct = weights, unknown_error_pct
        self.left_out: list[str] = []
        """A sentence for each chip on which no kernel runs."""

    @property
    def varied(self) -> list[str]:
        return list(self[0]["at"])

    def loads(self) -> list[list[Entry]]:
        """The entries of each load."""
        return [list(own) for _, own in groupby(self, key=lambda entry: entry["at"])]

    @staticmethod
    def winner(entries: list[Entry]) -> Entry | None:
        """The fastest of a load's chips that have room."""
        return next((entry for entry in entries if entry["fits"]), None)

    @classmethod
    def rivals(cls, entries: list[Entry]) -> list[str]:
        """The chips with room that are too close to a load's winner to call."""
        close = (cls.winner(entries) or {}).get("too_close_to", ())
        return [entry["hardware"] for entry in entries if entry["fits"] and entry["hardware"] in close]

    @staticmethod
    def where(load: Mapping[str, Any]) -> str:
        return f" at {format_settings(load)}" * bool(load)

    def table(self) -> Table:
        """Every chip or, if the load is varied, the winner at each."""
        footnotes = self._footnotes()
        if self.varied:
            rows = [self._winning_row(entries, footnotes) for entries in self.loads()]
        else:
            rows = [{"place": self._place(entry)} | _cells(entry, footnotes) for entry in self]
        columns = [name for name in rows[0] if any(row[name] for row in rows)]
        return Table([[row[name] for name in columns] for row in rows], columns, columns.index("basis") + 1)

    def verdict(self) -> str:
        """The answer, in a sentence or a few."""
        if not any(entry["fits"] for entry in self):
            return self._fits_nowhere()
        if self.varied:
            return "\n".join(self._changes())
        winner, rivals = self.winner(self), self.rivals(self)
        assert winner is not None
        text = f"Fastest with room for {winner['model']}: {winner['hardware']}, with {winner['kernel']}."
        text += f" Too close to call: {', '.join(rivals)}." * bool(rivals)
        if priced := [entry for entry in self if entry["fits"] and entry["dollars_per_million_tokens"]]:
            text += f" Cheapest: {min(priced, key=lambda entry: entry['dollars_per_million_tokens'])['hardware']}."
        return text

    def summary(self) -> str:
        """All that goes with the table."""
        lines = [ONLY_ATTENTION]
        if self._weights:
            size = format_bytes(self._weights.bytes)
            lines.append(
                f"Fitting counts the cache, and {size} of weights ({self._weights}) shared evenly by the devices."
            )
        else:
            lines.append("Fitting counts the cache alone, as the weights are unknown. Give --params to count them.")
        if any(entry["too_close_to"] for entry in self):
            shared = " They share places." * (not self.varied)
            lines.append(f"Chips whose error bars overlap are too close to call.{shared}")
        if self._unknown_error_pct and any(entry["typical_error_pct"] is None for entry in self):
            lines.append(f"An error of ? is unknown. Its bar is the widest known, {self._unknown_error_pct:.0f}%.")
        return "\n".join([*lines, *self.left_out, *self._footnotes().lines])

    def __repr__(self) -> str:
        return f"{printable(self.verdict())}\n\n{self.table().text()}\n\n{printable(self.summary())}"

    def _repr_html_(self) -> str:
        return paragraphs(self.verdict()) + self.table().html() + paragraphs(self.summary())

    def _place(self, entry: Entry) -> str:
        """Such as "2-4", for a chip that could be anywhere from second to fourth."""
        alike = (entry["hardware"], *entry["too_close_to"])
        places = [place for place, own in enumerate(self, 1) if own["hardware"] in alike]
        return f"{places[0]}-{places[-1]}" if len(places) > 1 else str(places[0])

    def _winning_row(self, entries: list[Entry], footnotes: Footnotes) -> dict[str, str]:
        (entry,) = self._shown(entries)
        load = {key: format_value(value) for key, value in entry["at"].items()}
        cells = {name: cell for name, cell in _cells(entry, footnotes).items() if name not in ("bound", "max batch")}
        return load | cells | {"too close to": " ".join(self.rivals(entries))}

    def _shown(self, entries: list[Entry]) -> list[Entry]:
        return [self.winner(entries) or entries[0]] if self.varied else entries

    def _footnotes(self) -> Footnotes:
        return Footnotes(_noted(entry) for entries in self.loads() for entry in self._shown(entries))

    def _changes(self) -> Iterator[str]:
        winners = [(own[0]["at"], (self.winner(own) or {}).get("hardware", "no chip")) for own in self.loads()]
        if len({name for _, name in winners}) == 1:
            yield f"Fastest with room, at every load: {winners[0][1]}."
        elif len(self.varied) > 1:
            yield f"The fastest with room changes with the load: {', '.join(dict.fromkeys(n for _, n in winners))}."
        else:
            for (before, old), (after, new) in pairwise(winners):
                if old != new:
                    yield f"The fastest with room changes from {old}{self.where(before)} to {new}{self.where(after)}."

    def _fits_nowhere(self) -> str:
        def need(entry: Entry) -> int:
            return int(entry["kv_cache_bytes"] + (entry["weights_bytes"] or 0))

        nearest = min(self, key=lambda entry: need(entry) / entry["memory_bytes"])
        remedy = f"A batch of {nearest['max_batch']:,} fits there." if nearest["max_batch"] else "Raise --tp."
        return (
            f"{nearest['model']} fits on none of these chips. It comes nearest on {nearest['hardware']}, which has "
            f"{format_bytes(nearest['memory_bytes'])}: with tp {nearest['tp']}, each device would need "
            f"{format_bytes(need(nearest))}, of which the cache is {format_bytes(nearest['kv_cache_bytes'])}. {remedy}"
        )


def caveats(entry: Entry) -> Caveats:
    return Caveats(*(entry[name] for name in Caveats._fields))


def _noted(entry: Entry) -> Caveats:
    """Without the details of its basis, which would be a footnote for every chip."""
    return caveats(entry)._replace(basis_detail="", typical_error_pct=None)


def _cells(entry: Entry, footnotes: Footnotes) -> dict[str, str]:
    error, cost, most = entry["typical_error_pct"], entry["dollars_per_million_tokens"], entry["max_batch"]
    return {
        "chip": entry["hardware"],
        "kernel": entry["kernel"] + footnotes.cell(_noted(entry)).removeprefix(label([caveats(entry)])),
        "bound": entry["bound"],
        "basis": entry["basis"],
        "error": "?" if error is None else f"{error:.0f}%",
        "a layer": format_time(entry["time_us"]),
        "all layers": format_time(entry["total_us"]),
        "fits": "yes" if entry["fits"] else "no",
        "max batch": "" if most is None else f"{most:,}",
        "$/Mtok": "" if cost is None else f"{cost:,.3g}",
    }
