"""What all charts share: colours, plain-text labels, and saving."""

import io
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable, writing
from perfsim._results.display import printable

# Okabe and Ito's palette, which stays distinct under the common kinds of colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#555555")
MARKERS = "osD^vPX*<>h"
GREY = "#BBBBBB"
SUFFIXES = (".png", ".svg", ".pdf")
PLAIN_NUMBERS = FuncFormatter(lambda value, _: f"{value:,.0f}" if value >= 1000 else f"{value:g}")


def axes(ax: Axes | None, width: float = 8.5, height: float = 4.8) -> Axes:
    """The given axes, or new ones that a notebook shows."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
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
    ax.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(1.01, 1),
        frameon=False,
        fontsize=8,
        title=title,
        title_fontsize=8,
        alignment="left",
    )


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
