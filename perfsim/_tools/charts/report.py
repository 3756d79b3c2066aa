"""One self-contained HTML page of results, sweeps and their charts."""

import base64
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from html import escape
from itertools import groupby
from typing import Any, cast

from matplotlib.axes import Axes

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable, write_text
from hwspecs.support.ledger import one_command
from perfsim._results.display import as_html
from perfsim._results.result import Result
from perfsim._tools.charts.canvas import picture
from perfsim._tools.charts.noc import noc
from perfsim._tools.charts.roofline import roofline
from perfsim._tools.charts.runs import Sources, gather, ran
from perfsim._tools.charts.sweep import sweep
from perfsim._tools.charts.timeline import timeline
from perfsim._tools.charts.traffic import traffic
from perfsim._tools.explore.rows import Sweep, paragraphs
from perfsim._tools.explore.saved import Row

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
    found = list(_sections(results))
    if not found:
        raise InputError("There is nothing to report. Give results or a sweep.")
    # Labels go to the runs in the order that they were given.
    left = iter(labels or ())
    names = [[next(left, "") if ran(entry) else "" for entry in gather(section)] for section in found]
    if unused := len(list(left)):
        raise InputError(f"There are more labels than runs, by {unused}. Give one for each.")
    single = [(own, name[0]) for own, name in zip(found, names, strict=True) if isinstance(own, Result)]
    sweeps = [(own, name) for own, name in zip(found, names, strict=True) if isinstance(own, Sweep)]
    parts = [f"<h1>{escape(title)}</h1>"]
    for number, (result, name) in enumerate(single):
        parts += [f"<h2>{escape(name)}</h2>"] * bool(name) + [as_html(result)]
        if number < _MOST_TIMELINES:
            parts.append(_chart("timeline", partial(timeline, result)))
            parts += [_chart("NoC load", partial(noc, result))] if result.noc else []
    if single:
        parts += ["<h2>Roofline and traffic</h2>", *_compared([own for own, _ in single], [name for _, name in single])]
    for rows, own_names in sweeps:
        parts += [f"<h2>{escape(_heading(rows))}</h2>", _chart("sweep", partial(sweep, rows))]
        parts += [rows.table().html(), paragraphs(rows.summary()), *_compared(rows, own_names)]
    head = (
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f'<link rel="icon" href="data:,"><title>{escape(title)}</title><style>{_STYLE}</style>'
    )
    body = "\n".join(parts)
    write_text(out, f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n')


def _sections(sources: Sources) -> Iterator[Result | Sweep]:
    """Each result and each sweep. Loose rows are one sweep for as long as they have the same varied keys."""
    several = isinstance(sources, Iterable) and not isinstance(sources, Result | dict | str)
    members = cast("Iterable[Any]", sources if several else gather(sources))
    for varied, group in groupby(members, lambda own: str(own.get("varied")) if isinstance(own, dict) else None):
        if varied is not None:
            yield Sweep(group)
        else:
            for member in group:
                yield from [member] if isinstance(member, Result) else _sections(member)


def _heading(rows: Sweep) -> str:
    kernels, chips = (", ".join(dict.fromkeys(str(row.get(key)) for row in rows)) for key in ("kernel", "hardware"))
    keys = ", ".join(key for key in rows.varied if key not in ("kernel", "hardware"))
    return f"Sweep of {kernels} on {chips}" + f" over {keys}" * bool(keys)


def _compared(entries: Sequence[Result | Row], names: list[str]) -> list[str]:
    labels = list(filter(None, names))
    return [_chart(draw.__name__, partial(draw, entries, labels=labels)) for draw in (roofline, traffic)]


def _chart(name: str, draw: Callable[[], Axes]) -> str:
    try:
        content = base64.b64encode(picture(draw(), "png")).decode()
    except InputError as error:
        return f'<p class="missing">No {name} chart. {escape(str(error))}</p>'
    return f'<img alt="The {name} chart" src="data:image/png;base64,{content}">'
