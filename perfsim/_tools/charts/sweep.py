"""A sweep as lines or as a heat map, with refused points shown."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.transforms import Transform, offset_copy

from hwspecs.support.errors import InputError, unknown
from perfsim._results.display import format_value
from perfsim._tools.charts import canvas
from perfsim._tools.charts.runs import Sources, describe, gather
from perfsim._tools.explore.caveats import Caveats
from perfsim._tools.explore.rows import Sweep
from perfsim._tools.explore.saved import Row

_MOST_LINES = 16
_MOST_TICKS = 12
_MOST_WRITTEN_CELLS = 150
_MOST_REASONS = 8
_STRIP_POINTS = 13
_STRIP = "#EEEEEE"
_RING: dict[str, Any] = {"linestyle": "", "marker": "o", "markersize": 13, "fillstyle": "none", "color": "black"}
_TITLES = {"time_us": "Time (us)", "tflops": "Rate (TFLOP/s)", "tokens_per_s": "Rate (tokens/s)"}
_TITLES |= {"speedup": "Speed-up over the baseline (x)", "floor_us": "Roofline floor (us)"}
_UNITS = dict.fromkeys(("seq_q", "seq_kv", "shared_prefix", "own_tokens", "window", "page_size"), "tokens")
_UNITS |= {"batch": "sequences", "tile_q": "rows", "tile_kv": "keys"}


def sweep(
    rows: Sources, *, ax: Axes | None = None, x: str | None = None, y: str = "time_us", heatmap: bool | str = False
) -> Axes:
    """Column `y` against `x`, with a line for each setting of the other varied keys.

    With `heatmap`, another varied key (or the one that it names) goes up the side, and `y` is the colour.
    """
    table = Sweep(entry for entry in gather(rows) if isinstance(entry, dict))
    if not table:
        raise InputError("The sweep chart needs a sweep, not single results. Save one with `perfsim sweep --out`.")
    candidates = dict.fromkeys(["kernel", "hardware", *table.varied])
    varied = [key for key in candidates if len(_levels(table, key)) > 1] or ["kernel"]
    x = x or max(reversed(varied), key=lambda key: (key not in ("kernel", "hardware"), len(_levels(table, key))))
    for name in (x, y, *([heatmap] if isinstance(heatmap, str) else [])):
        if name not in table.columns:
            raise unknown("column", name, table.columns)
    if any(isinstance(row.get(y), str) for row in table):
        raise InputError(f"The column '{y}' is not numeric, so it cannot be drawn. Try time_us.")
    places: dict[tuple[str, ...], Any] = {}
    for row in table:
        if places.setdefault(tuple(str(row.get(key)) for key in (x, *varied)), row.get("point")) != row.get("point"):
            raise InputError(
                f"Two different points have {describe(row, varied)}, so one would hide the other. "
                "Draw each sweep in turn, or give them to `perfsim report`."
            )
    others = [key for key in varied if key != x]
    lines = len({describe(row, others) for row in table})
    if heatmap or lines > _MOST_LINES:
        if not others:
            raise InputError("A heat map needs two varied keys, and this sweep has one. Draw it as lines.")
        side = heatmap if isinstance(heatmap, str) else max(others, key=lambda key: len(_levels(table, key)))
        ax = _heat_map(canvas.axes(ax), table, x, side, y, [key for key in others if key != side])
    else:
        ax = _lines(canvas.axes(ax), table, x, y, others)
    reasons = table.reasons.lines(_MOST_REASONS) if any(_error(row, y) for row in table) else []
    more = [*reasons, *table.idle_remarks()]
    canvas.caption(ax, ((describe(row, varied), run) for row in table for run in _rests_on(row, y)), more)
    return ax


def _error(row: Row, y: str) -> str | None:
    """Why a row has no `y`. It may also just lack one, as a chip with no cache lacks a hit rate."""
    if row.get(y) is not None:
        return None
    return row.get("error") or (row.get("baseline_error") if y == "speedup" else None)


def _rests_on(row: Row, y: str) -> list[Caveats]:
    """A speed-up rests on two runs."""
    return [Caveats.of_row(row, prefix) for prefix in ("", "baseline_")[: 1 + (y == "speedup")]]


def _lines(ax: Axes, table: Sweep, x: str, y: str, others: list[str]) -> Axes:
    levels = _levels(table, x)
    numeric = all(type(level) in (int, float) for level in levels)
    place = {level: level if numeric else number for number, level in enumerate(levels)}
    series: dict[str, dict[Any, Any]] = {}
    runs: dict[str, dict[Any, list[Caveats]]] = {}
    refused: dict[str, dict[Any, str]] = {}
    tags = table.reasons.tags
    for row in table:
        series.setdefault(name := describe(row, others), {})[row.get(x)] = row.get(y)
        runs.setdefault(name, {})[row.get(x)] = _rests_on(row, y)
        if error := _error(row, y):
            refused.setdefault(name, {})[place[row.get(x)]] = tags[error]
    what_ifs = False
    for number, (name, values) in enumerate(series.items()):
        own = [level for level in levels if level in values]
        heights = [math.nan if values[level] is None else values[level] for level in own]
        style = canvas.MARKERS[number % len(canvas.MARKERS)] + ("-" if number < len(canvas.COLOURS) else "--")
        ax.plot(
            [place[level] for level in own],
            heights,
            style,
            color=canvas.colour(number),
            label=canvas.named(name, (run for level in own for run in runs[name][level]), canvas.LONGEST_LABEL)
            if name
            else None,
        )
        if marked := [level for level in own if values[level] and any(run.what_if for run in runs[name][level])]:
            ax.plot([place[level] for level in marked], [values[level] for level in marked], **_RING)
            what_ifs = True
    if what_ifs:
        ax.plot([], [], **_RING, label="what-if")
    if refused:
        _strip(ax, [(canvas.colour(n), refused[name]) for n, name in enumerate(series) if name in refused])
        ax.plot([], [], "x", color="black", markeredgewidth=2, label="refused")
    if numeric and _wide(levels, 8):
        ax.set_xscale("log", base=2)
    ticks = levels[:: -(-len(levels) // _MOST_TICKS)]
    if not numeric or len(levels) <= _MOST_TICKS or _wide(levels, 8):
        _ticks(ax, [place[level] for level in ticks], ticks)
    if _wide(table.column(y), 30):
        ax.set_yscale("log")
        canvas.log_ticks(ax.yaxis)
    else:
        # The margin was for the values' own spread, which may be too little for a marker once the axis starts at 0.
        low, high = ax.get_ylim()
        ax.set_ylim(min(0, low), high + 0.05 * max(0, low))
        ax.yaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    ax.set(xlabel=_title(x), ylabel=_title(y), title=_heading(table))
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        canvas.legend(ax)
    return ax


def _strip(ax: Axes, series: list[tuple[str, dict[Any, str]]]) -> None:
    """Refused points, off the scale: a row under the plot for each series, with its colour and its tags by place."""
    figure = ax.figure.figure
    assert isinstance(figure, Figure)

    def lowered(base: Transform, row: float, right: float = 0) -> dict[str, Any]:
        down = _STRIP_POINTS * (row + 1)
        return {"transform": offset_copy(base, figure, right, -down, "points"), "clip_on": False}

    for row, (shade, tags) in enumerate(series):
        band = Line2D([0, 1], [0, 0], color=_STRIP, lw=_STRIP_POINTS, solid_capstyle="butt", zorder=0)
        ax.add_artist(band).set(**lowered(ax.transAxes, row))
        crosses = Line2D(list(tags), [0] * len(tags), color=shade, ls="", marker="x", markeredgewidth=2, gid="refused")
        ax.add_artist(crosses).set(**lowered(ax.get_xaxis_transform(), row))
        ax.update_datalim([(place, 1) for place in tags], updatey=False)
        for place, tag in tags.items() if len(tags) <= _MOST_TICKS else ():
            ax.text(place, 0, tag, fontsize=7, va="center", **lowered(ax.get_xaxis_transform(), row, 6))
    ax.text(0, 0, "refused", fontsize=8, ha="right", va="center", **lowered(ax.transAxes, (len(series) - 1) / 2, -4))
    ax.autoscale_view()
    ax.spines["bottom"].set_position(("outward", _STRIP_POINTS * (len(series) + 0.5)))
    ax.add_artist(Line2D([0, 1], [0, 0], color="black", lw=0.8, transform=ax.transAxes, clip_on=False))


def _heat_map(ax: Axes, table: Sweep, x: str, side: str, y: str, folded: list[str]) -> Axes:
    across, down = _levels(table, x), _levels(table, side)
    larger_is_better = y in ("tflops", "tokens_per_s", "speedup")
    cells = np.full((len(down), len(across)), np.nan)
    refused: dict[tuple[int, ...], str] = {}
    tags, what_if = table.reasons.tags, np.zeros(cells.shape, bool)
    for row in table:
        at = down.index(row.get(side)), across.index(row.get(x))
        if error := _error(row, y):
            refused.setdefault(at, tags[error])
        elif row.get(y) is not None and (np.fmax if larger_is_better else np.fmin)(cells[at], row[y]) == row[y]:
            cells[at], what_if[at] = row[y], any(run.what_if for run in _rests_on(row, y))
    scale = LogNorm() if _wide(table.column(y), 30) else Normalize()
    image = ax.imshow(cells, cmap="cividis", norm=scale, aspect="auto", origin="lower")
    refused = {at: tag for at, tag in refused.items() if np.isnan(cells[at])}
    written = cells.size <= _MOST_WRITTEN_CELLS and len(across) <= _MOST_TICKS
    for (i, j), value in np.ndenumerate(cells):
        if (i, j) in refused and written:
            ax.text(j, i, f"\N{MULTIPLICATION SIGN} {refused[i, j]}", ha="center", va="center", fontsize=8)
        elif (i, j) in refused:
            ax.plot(j, i, "x", color="black", markeredgewidth=1.5)
        elif written and not np.isnan(value):
            shade = "white" if scale(value) < 0.5 else "black"
            ax.text(
                j,
                i,
                f"{value:,.0f}" if 100 <= value < 1e6 else f"{value:.3g}",
                ha="center",
                va="center",
                color=shade,
                fontsize=8,
            )
    for i, j in np.argwhere(what_if).tolist():
        ax.add_patch(Rectangle((j - 0.5, i - 0.5), 1, 1, fill=False, hatch="//", color=canvas.COLOURS[5], linewidth=0))
    steps = [-(-len(own) // _MOST_TICKS) for own in (across, down)]
    _ticks(ax, list(range(0, len(across), steps[0])), across[:: steps[0]])
    ax.set_yticks(range(0, len(down), steps[1]), [canvas.text(_short(level), 24) for level in down[:: steps[1]]])
    notes = [f"best over {', '.join(folded)}"] * bool(folded) + ["\N{MULTIPLICATION SIGN}: refused"] * bool(refused)
    notes += ["hatched: what-if"] * bool(what_if.any())
    ax.set(xlabel=_title(x), ylabel=_title(side), title=_heading(table) + (f" ({'; '.join(notes)})" if notes else ""))
    bar = ax.figure.colorbar(image, ax=ax, label=_title(y))
    if isinstance(scale, LogNorm):
        canvas.log_ticks(bar.ax.yaxis)
    return ax


def _levels(table: Sweep, key: str) -> list[Any]:
    levels = list(dict.fromkeys(row.get(key) for row in table))
    return sorted(levels) if all(type(level) in (int, float) for level in levels) else levels


def _wide(values: list[Any], ratio: float) -> bool:
    known = [value for value in values if value is not None]
    return bool(known) and min(known) > 0 and max(known) >= ratio * min(known)


def _ticks(ax: Axes, places: list[Any], levels: list[Any]) -> None:
    names = [canvas.text(_short(level), 24) for level in levels]
    slanted = sum(len(name) + 2 for name in names) > 64
    ax.set_xticks(places, names, rotation=30 * slanted, ha="right" if slanted else "center")
    ax.set_xticks([], minor=True)


def _short(level: Any) -> str:
    return f"{level // 1024}k" if type(level) is int and level and level % 1024 == 0 else format_value(level)


def _title(column: str) -> str:
    unit = _UNITS.get(column) or ("bytes" if any(part in column for part in ("_read", "_write", "_bytes")) else "")
    return canvas.text(_TITLES.get(column) or (f"{column} ({unit})" if unit else column))


def _heading(table: Sweep) -> str:
    fixed = [str(table[0][key]) for key in ("kernel", "hardware") if len(_levels(table, key)) == 1]
    return canvas.text(" on ".join(fixed) or "Sweep")
