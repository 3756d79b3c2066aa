"""`perfsim plot` and `perfsim report`."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from hwspecs.support.errors import InputError, unknown
from perfsim._cli.options import Json
from perfsim._cli.output import remark, show_json

Files = Annotated[list[str], Argument(metavar="FILE...", help="Saved results (.json) or sweeps (.csv, .jsonl)")]
Labels = Annotated[list[str] | None, Option("--label", metavar="TEXT", help="A name for each run, in order")]
_KINDS = ("roofline", "traffic", "timeline", "noc", "sweep")


def plot(
    kind: Annotated[str, Argument(metavar="KIND", help=", ".join(_KINDS))],
    files: Files,
    out: Annotated[str, Option(metavar="FILE.png", help="PNG, SVG or PDF")],
    title: Annotated[str | None, Option(metavar="TEXT")] = None,
    labels: Labels = None,
    x: Annotated[str | None, Option("--x", metavar="COLUMN", help="sweep: what goes across")] = None,
    y: Annotated[str, Option("--y", metavar="COLUMN", help="sweep: what goes up, or gives the colour")] = "time_us",
    heatmap: Annotated[bool, Option("--heatmap", help="sweep: a heat map of two varied keys")] = False,
    cores: Annotated[int, Option(metavar="N", min=1, help="timeline: the most cores to draw")] = 16,
    json: Json = False,
) -> None:
    """Draw a chart of saved results or sweeps."""
    if (kind := kind.lower()) not in _KINDS:
        raise unknown("chart", kind, _KINDS)
    if kind in ("timeline", "noc") and len(files) > 1:
        raise InputError(f"The {kind} chart shows one result, but {len(files)} files are given. Draw each in turn.")
    if kind != "sweep" and (x or heatmap or y != "time_us"):
        raise InputError(f"--x, --y and --heatmap are for the sweep chart, not for {kind}. Leave them out.")
    os.environ["MPLBACKEND"] = "agg"
    from perfsim import plot
    from perfsim._tools.charts import canvas

    canvas.check_chart_path(out)
    own: dict[str, Any] = {"sweep": {"x": x, "y": y, "heatmap": heatmap}, "timeline": {"cores": cores}, "noc": {}}
    ax = getattr(plot, kind)(_loaded(files), **own.get(kind, {"labels": labels}))
    if title is not None:
        ax.set_title(canvas.text(title, 200))
    canvas.save(ax, out)
    _done(out, json)


def report(
    files: Files,
    out: Annotated[str, Option(metavar="FILE.html")],
    title: Annotated[str, Option(metavar="TEXT")] = "perfsim report",
    labels: Labels = None,
    json: Json = False,
) -> None:
    """Write one self-contained HTML page of saved results or sweeps, with their charts."""
    os.environ["MPLBACKEND"] = "agg"
    from perfsim._tools.charts.report import report

    report(_loaded(files), out, title=title, labels=labels)
    _done(out, json)


def _loaded(files: list[str]) -> list[Any]:
    from perfsim._tools.charts.runs import load

    found = [load(file) for file in files]
    for text in (text for own in found for text in getattr(own, "file_remarks", ())):
        remark(text)
    return found


def _done(out: str, json: bool) -> None:
    if json:
        show_json({"schema": 1, "out": out})
    else:
        remark(f"Wrote {out}.")
