"""The answer to `tune`, and how it is shown."""

from perfsim._results.display import Table, format_settings, format_time, printable
from perfsim._results.result import NEAR_TIE, Result
from perfsim._tools.explore.caveats import Caveats, Footnotes
from perfsim._tools.explore.rows import paragraphs


class Tuning(list[Result]):
    """The best results, best first. Each one's `tuning` has its gain, and its keys under the vendor's names."""

    @property
    def best(self) -> Result:
        return self[0]

    def table(self) -> Table:
        rows, footnotes = [], self._footnotes()
        for result in self:
            about = result.tuning or {}
            gain = "" if about["speedup"] is None else f"{about['speedup']:.2f}x"
            vendor = about["vendor_config"] if about["vendor_config"] != about["config"] else {}
            rebuilt = f"needs a rebuild for {', '.join(about['rebuild_keys'])}" * bool(about["rebuild_keys"])
            names = "\n".join(filter(None, (format_settings(about["config"]), format_settings(vendor), rebuilt)))
            basis, time = footnotes.cell(*_rests_on(result)), format_time(about["time_us"])
            rows.append(
                [
                    f"{about['rank']}{' tie' * about['near_tie']}",
                    names or "the default",
                    result.bound,
                    basis,
                    time,
                    gain,
                ]
            )
        return Table(rows, ["", "config", "bound by", "basis", "time", "over the default"], 4)

    def summary(self) -> str:
        about = self.best.tuning or {}
        lines = [
            *self._footnotes().lines,
            f"Tried {about['tried']:,} configs: {about['refused']:,} do not fit or are refused, and "
            f"{about['merged']:,} have the same plan as another.",
            f"The default takes {format_time(about['default_time_us'])}."
            if about["default_time_us"] is not None
            else "The default is refused.",
        ]
        if untried := about["configs"] - about["tried"]:
            lines.append(f"Another {untried:,} are further from the fastest. --exhaustive tries those too.")
        if about["near_tie"]:
            lines.append(f"A tie is within {NEAR_TIE:.0%} of the best, which is closer than the model can tell apart.")
        if any((result.tuning or {})["rebuild_keys"] for result in self):
            lines.append("--no-rebuild tries only what the real kernel takes as arguments.")
        if len(about["times_us"]) > 1:
            lines.append(f"Times are geometric means over {len(about['times_us'])} shapes.")
        return "\n".join([*lines, *(f"{key} has no effect here." for key in about["no_effect"])])

    def __repr__(self) -> str:
        return f"{self.table().text()}\n{printable(self.summary())}"

    def _repr_html_(self) -> str:
        return self.table().html() + paragraphs(self.summary())

    def _footnotes(self) -> Footnotes:
        return Footnotes(run for result in self for run in _rests_on(result))


def _rests_on(result: Result) -> list[Caveats]:
    shapes = (result.tuning or {}).get("shapes")
    return [Caveats(**own) for own in shapes] if shapes else [Caveats.of_result(result)]
