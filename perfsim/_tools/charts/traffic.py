"""Bytes by level and tensor across runs, with the compulsory minimum marked."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hwspecs.support.errors import InputError
from hwspecs.support.units import format_bytes
from perfsim._tools.charts import canvas, runs
from perfsim._tools.charts.runs import Sources

MOST_RUNS = 48


def traffic(results: Sources, *, ax: Axes | None = None, labels: Sequence[str] | None = None) -> Axes:
    """A bar for each run and level: reads and writes together, stacked by tensor."""
    found = runs.runs(results)
    if len(found) > MOST_RUNS:
        raise InputError(
            f"{len(found)} runs are too many bars; the limit is {MOST_RUNS}. Use the sweep chart for them."
        )
    rows = sum(len(run.bytes) + 1 for run in found)
    ax = canvas.axes(ax, height=1.4 + 0.24 * rows)
    longest = max(max(run.compulsory, *(sum(own.values()) for own in run.bytes.values())) for run in found)
    power = min(4, int(math.log2(max(1, longest))) // 10)
    unit = 1024**power
    tensors = list(dict.fromkeys(name for run in found for own in run.bytes.values() for name in own if own[name]))
    ticks, names, y = [], [], 0.0
    named = list(zip(found, runs.labels(found, labels), strict=True))
    for run, label in named:
        ax.annotate(
            canvas.named(label, [run.caveats]),
            (0, y + 0.1),
            (3, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            weight="bold",
        )
        top = y + 0.55
        for level, own in run.bytes.items():
            y, left = y + 1, 0.0
            for name, size in own.items():
                if size:
                    ax.barh(y, size / unit, 0.8, left=left, color=canvas.colour(tensors.index(name)))
                    left += size / unit
            at = (max(left, run.compulsory / unit), y)
            ax.annotate(
                format_bytes(sum(own.values())), at, (4, 0), textcoords="offset points", va="center", fontsize=8
            )
            ticks.append(y)
            names.append(canvas.text(level))
        ax.vlines(run.compulsory / unit, top, y + 0.45, color="black", linestyle="--", linewidth=1.2)
        y += 1.3
    ax.set_yticks(ticks, names, fontsize=8)
    ax.set(ylim=(y - 0.5, -0.6), xlim=(0, 1.15 * longest / unit), title="Traffic by level and tensor", ylabel="Level")
    ax.set_xlabel(f"Bytes read and written ({('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]})")
    keys = [Patch(color=canvas.colour(number), label=canvas.text(name)) for number, name in enumerate(tensors)]
    canvas.legend(ax, [*keys, Line2D([], [], color="black", linestyle="--", label="compulsory minimum")])
    canvas.caption(ax, ((label, run.caveats) for run, label in named))
    return ax
