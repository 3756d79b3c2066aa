"""One self-contained HTML page of results, sweeps and their charts."""

import base64
from collections.abc import Callable, Sequence
from functools import partial
from html import escape

from matplotlib.axes import Axes

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable, write_text
from hwspecs.support.ledger import one_command
from perfsim._results.display import as_html
from perfsim._results.result import Result
from perfsim._tools.charts.canvas import picture
from perfsim._tools.charts.noc import noc
from perfsim._tools.charts.roofline import roofline
from perfsim._tools.charts.runs import Sources, gather
from perfsim._tools.charts.sweep import sweep
from perfsim._tools.charts.timeline import timeline
from perfsim._tools.charts.traffic import traffic
from perfsim._tools.explore.rows import Sweep, paragraphs

_MOST_TIMELINES = 3
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff;
       max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h2 { margin-top: 2.5rem; border-bottom: 1px solid #ccc }
table { border-collapse: collapse; margin: 1rem 0; display: block; overflow-x: auto;
        font-variant-numeric: tabular-nums }
td, th { padding: .2rem .8rem .2rem 0; border-bottom: 1px solid #eee; vertical-align: top; white-space: pre-wrap }
img { max-width: 100%; margin: .5rem 0 }
.missing { color: #666 }
"""


@one_command()
def report(
    results: Sources, out: FilePath, *, title: str = "perfsim report", labels: Sequence[str] | None = None
) -> None:
    """Write a page that needs no other file and runs no script."""
    check_writable(out)
    entries = gather(results)
    if not entries:
        raise InputError("There is nothing to report. Give results or a sweep.")
    parts = [f"<h1>{escape(title)}</h1>"]
    for number, result in enumerate(entry for entry in entries if isinstance(entry, Result)):
        parts += [f"<h2>{escape(labels[number])}</h2>"] if labels and number < len(labels) else []
        parts.append(as_html(result))
        if number < _MOST_TIMELINES:
            parts.append(_chart("timeline", partial(timeline, result)))
            parts += [_chart("NoC load", partial(noc, result))] if result.noc else []
    if rows := Sweep(entry for entry in entries if isinstance(entry, dict)):
        parts += [
            "<h2>Sweep</h2>",
            _chart("sweep", partial(sweep, rows)),
            rows.table().html(),
            paragraphs(rows.summary()),
        ]
    parts += ["<h2>Roofline</h2>", _chart("roofline", partial(roofline, entries, labels=labels))]
    parts += ["<h2>Traffic</h2>", _chart("traffic", partial(traffic, entries, labels=labels))]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    body = "\n".join(parts)
    write_text(out, f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n')


def _chart(name: str, draw: Callable[[], Axes]) -> str:
    try:
        content = base64.b64encode(picture(draw(), "png")).decode()
    except InputError as error:
        return f'<p class="missing">No {name} chart. {escape(str(error))}</p>'
    return f'<img alt="The {name} chart" src="data:image/png;base64,{content}">'
