"""A sweep as lines or as a heat map, with refused points shown."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Rectangle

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
    others = [key for key in varied if key != x]
    lines = len({describe(row, others) for row in table})
    if heatmap or lines > _MOST_LINES:
        if not others:
            raise InputError("A heat map needs two varied keys, and this sweep has one. Draw it as lines.")
        side = heatmap if isinstance(heatmap, str) else max(others, key=lambda key: len(_levels(table, key)))
        ax = _heat_map(canvas.axes(ax), table, x, side, y, [key for key in others if key != side])
    else:
        ax = _lines(canvas.axes(ax), table, x, y, others)
    canvas.caption(
        ax, ((describe(row, varied), run) for row in table for run in _rests_on(row, y)), table.idle_remarks()
    )
    return ax


def _rests_on(row: Row, y: str) -> list[Caveats]:
    """A speed-up rests on two runs."""
    return [Caveats.of_row(row, prefix) for prefix in ("", "baseline_")[: 1 + (y == "speedup")]]


def _lines(ax: Axes, table: Sweep, x: str, y: str, others: list[str]) -> Axes:
    levels = _levels(table, x)
    numeric = all(type(level) in (int, float) for level in levels)
    place = {level: level if numeric else number for number, level in enumerate(levels)}
    series: dict[str, dict[Any, Any]] = {}
    runs: dict[str, dict[Any, list[Caveats]]] = {}
    for row in table:
        series.setdefault(name := describe(row, others), {})[row.get(x)] = row.get(y)
        runs.setdefault(name, {})[row.get(x)] = _rests_on(row, y)
    refusals, what_ifs = 0, False
    for number, (name, values) in enumerate(series.items()):
        own = [level for level in levels if level in values]
        heights = [math.nan if values[level] is None else values[level] for level in own]
        style = canvas.MARKERS[number % len(canvas.MARKERS)] + ("-" if number < len(canvas.COLOURS) else "--")
        ax.plot(
            [place[level] for level in own],
            heights,
            style,
            color=canvas.colour(number),
            label=canvas.named(name, (run for level in own for run in runs[name][level])) if name else None,
        )
        if marked := [level for level in own if values[level] and any(run.what_if for run in runs[name][level])]:
            ax.plot([place[level] for level in marked], [values[level] for level in marked], **_RING)
            what_ifs = True
        if refused := [place[level] for level in own if values[level] is None]:
            top = [0.98 - 0.03 * refusals] * len(refused)
            ax.plot(
                refused, top, "x", color=canvas.colour(number), transform=ax.get_xaxis_transform(), markeredgewidth=2
            )
            refusals += 1
    if what_ifs:
        ax.plot([], [], **_RING, label="what-if")
    if refusals:
        ax.plot([], [], "x", color="black", markeredgewidth=2, label="refused")
    if numeric and _wide(levels, 8):
        ax.set_xscale("log", base=2)
    ticks = levels[:: -(-len(levels) // _MOST_TICKS)]
    if not numeric or len(levels) <= _MOST_TICKS or _wide(levels, 8):
        _ticks(ax, [place[level] for level in ticks], ticks)
    if _wide(table.column(y), 30):
        ax.set_yscale("log")
    else:
        ax.set_ylim(min(0, ax.get_ylim()[0]), ax.get_ylim()[1] * (1 + 0.04 * refusals))
    ax.yaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    ax.set(xlabel=_title(x), ylabel=_title(y), title=_heading(table))
    ax.grid(alpha=0.3)
    if ax.get_legend_handles_labels()[0]:
        canvas.legend(ax)
    return ax


def _heat_map(ax: Axes, table: Sweep, x: str, side: str, y: str, folded: list[str]) -> Axes:
    across, down = _levels(table, x), _levels(table, side)
    larger_is_better = y in ("tflops", "tokens_per_s", "speedup")
    cells = np.full((len(down), len(across)), np.nan)
    refused, what_if = set(), np.zeros(cells.shape, bool)
    for row in table:
        at = down.index(row.get(side)), across.index(row.get(x))
        if row.get(y) is None:
            refused.add(at)
        elif (np.fmax if larger_is_better else np.fmin)(cells[at], row[y]) == row[y]:
            cells[at], what_if[at] = row[y], any(run.what_if for run in _rests_on(row, y))
    scale = LogNorm() if _wide(table.column(y), 30) else Normalize()
    image = ax.imshow(cells, cmap="cividis", norm=scale, aspect="auto", origin="lower")
    for (i, j), value in np.ndenumerate(cells):
        if np.isnan(value) and (i, j) in refused:
            ax.plot(j, i, "x", color="black", markeredgewidth=1.5)
        elif not np.isnan(value) and cells.size <= _MOST_WRITTEN_CELLS and len(across) <= _MOST_TICKS:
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
    notes = [f"best over {', '.join(folded)}"] * bool(folded) + ["x: refused"] * bool(np.isnan(cells).any())
    notes += ["hatched: what-if"] * bool(what_if.any())
    ax.set(xlabel=_title(x), ylabel=_title(side), title=_heading(table) + (f" ({'; '.join(notes)})" if notes else ""))
    ax.figure.colorbar(image, ax=ax, label=_title(y))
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
