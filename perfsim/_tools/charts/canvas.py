"""What all charts share: colours, plain-text labels, and saving."""

import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable, writing
from perfsim._results.display import printable
from perfsim._tools.explore.caveats import Caveats, label, remarks

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#555555")
MARKERS = "osD^vPX*<>h"
GREY = "#BBBBBB"
SUFFIXES = (".png", ".svg", ".pdf")
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")
LONGEST_LABEL = 300
_LEGEND_LINES = textwrap.TextWrapper(56, break_long_words=False, break_on_hyphens=False)
_MOST_REMARKS = 12
_MOST_OWNERS = 3
_CAPTION_POINTS = 7
_LETTERS_AN_INCH = 16
_OURS = "perfsim"


def axes(ax: Axes | None, width: float = 8.5, height: float = 4.8) -> Axes:
    """The given axes, or new ones that a notebook shows."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
        ax.figure.set_gid(_OURS)
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    return ax


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def text(label: object, most: int = 70) -> str:
    """A label that matplotlib shows as it is: never as mathematics, and never hidden from a legend."""
    plain = printable(str(label))
    plain = plain if len(plain) <= most else plain[: most - 3] + "..."
    return (" " * plain.startswith("_") + plain).replace("$", r"\$")


def legend(ax: Axes, handles: Sequence[Any] | None = None, title: str | None = None) -> None:
    """A legend beside the axes, where it covers nothing."""
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    drawn = ax.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=8,
        title=title,
        title_fontsize=8,
        alignment="left",
    )
    for entry in drawn.texts:
        entry.set_text("\n".join(map(_LEGEND_LINES.fill, entry.get_text().splitlines())))


def log_ticks(axis: Axis) -> None:
    """Plain numbers on a logarithmic axis whose limits are set, as many in a decade as there is room for."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps = (1, 1.5, 2, 3, 5, 7) if decades < 1.5 else (1, 2, 5) if decades < 3.5 else (1, 3) if decades < 6 else (1,)
    axis.set_major_locator(LogLocator(subs=steps, numticks=20))
    axis.set_major_formatter(PLAIN_NUMBERS)
    axis.set_minor_formatter(NullFormatter())


def named(name: object, runs: Iterable[Caveats], most: int = 70) -> str:
    """A label for some runs, with what they rest on."""
    basis = label(runs)
    return text(name, most) + (f" ({text(basis)})" if basis else "")


def caption(
    ax: Axes, runs: Iterable[tuple[str, Caveats]], more: Sequence[str] = (), under: Artist | None = None
) -> None:
    """The basis and notes of the runs, below the chart. Each comes with a name, for the notes that not all have."""
    found = [(name, run) for name, run in runs if run.basis]
    owners: dict[str, dict[str, None]] = {}
    for name, run in found:
        for remark in run.remarks:
            owners.setdefault(remark, {})[name] = None
    everyone, listed = {name for name, _ in found}, remarks(run for _, run in found)
    bases = "; ".join(dict.fromkeys(label([run]) for _, run in found))
    lines = [f"Basis: {bases}."] if found else []
    lines += [_whose(list(owners[remark]), everyone) + remark for remark in listed[:_MOST_REMARKS]]
    if len(listed) > _MOST_REMARKS:
        lines.append(f"{len(listed) - _MOST_REMARKS:,} more notes are in the saved results or the sweep's file.")
    figure = ax.figure
    width = max(40, int(_LETTERS_AN_INCH * ax.get_position().width * figure.bbox.width / figure.dpi))
    wrapped = [
        part
        for line in (*lines, *more)
        for part in textwrap.wrap(line, width, subsequent_indent="    ", break_on_hyphens=False)
    ]
    if isinstance(figure, Figure) and figure.get_gid() == _OURS:
        figure.set_figheight(figure.get_figheight() + 1.25 * _CAPTION_POINTS * len(wrapped) / 72)
    ax.annotate(
        "\n".join(text(line, 1000) for line in wrapped),
        (0, 0),
        (0, -8),
        xycoords=("axes fraction", under or ax.xaxis.label),
        textcoords="offset points",
        va="top",
        fontsize=_CAPTION_POINTS,
        color=COLOURS[-1],
        annotation_clip=False,
    )


def _whose(names: list[str], everyone: set[str]) -> str:
    """Some runs in few words: by the settings that they share, if no other run has those."""
    if len(names) == len(everyone):
        return ""
    shared = [part for part in names[0].split(", ") if all(part in name.split(", ") for name in names)]
    if sum(set(shared) <= set(name.split(", ")) for name in everyone) == len(names):
        return f"[{', '.join(shared)}] "
    more = len(names) - _MOST_OWNERS
    return "[" + "; ".join(names[:_MOST_OWNERS]) + f" and {more:,} more" * (more > 0) + "] "


def check_chart_path(path: FilePath) -> None:
    if Path(path).suffix.lower() not in SUFFIXES:
        raise InputError(f"Cannot tell a chart's format from the name {path}. End it in {', '.join(SUFFIXES)}.")
    check_writable(path)


def picture(ax: Axes, format: str) -> bytes:
    """The chart as a file's bytes. Its figure is closed."""
    from matplotlib import pyplot

    figure, buffer = ax.get_figure(), io.BytesIO()
    assert isinstance(figure, Figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=format, dpi=130, bbox_inches="tight")
    pyplot.close(figure)
    return buffer.getvalue()


def save(ax: Axes, path: FilePath) -> None:
    check_chart_path(path)
    content = picture(ax, Path(path).suffix.lower()[1:])
    with writing(path) as draft:
        draft.write_bytes(content)
