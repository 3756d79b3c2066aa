"""Cores and units over time, with stalls and the messages of a reduction."""

from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hwspecs.support.errors import InputError
from perfsim._pipeline import timeline_of
from perfsim._results.result import Trace
from perfsim._results.trace import choose_cores
from perfsim._tools.charts import canvas
from perfsim._tools.charts.runs import Sources, one_result
from perfsim._tools.explore.caveats import Caveats

# Stalls fill a core's row, and its units lie over them, each in a lane.
_STALLS = {"wait": ("#E2E2E2", "waiting for data"), "stall": ("#E8C4D8", "stalled: fixed costs")}
_UNITS = {
    "matrix": (canvas.COLOURS[0], "matrix unit", 3),
    "vector": (canvas.COLOURS[1], "vector unit", 3),
    "scratchpad": (canvas.COLOURS[4], "scratchpad reads", 1),
    "handover": (canvas.COLOURS[2], "hand-over", 1),
}
_ROW = 0.8
# More than the rounding of a span's ends.
_LEAST_GAP_US = 0.001
_MOST_ARROWS = 200
_MOST_SPANS = 40_000


def timeline(result: Sources, *, ax: Axes | None = None, cores: int = 16) -> Axes:
    """Up to `cores` cores of a result, those that end last among them. One that kept no timeline is played again."""
    found = one_result(result, "timeline")
    trace = timeline_of(found, most_spans=_MOST_SPANS, most_cores=cores)
    if not trace.spans:
        raise InputError("The timeline is empty: every sequence is idle.")
    whole = "stops" not in trace.note
    # One that stops early may have no finished item, so it counts as one launch.
    launches = _launches(trace) if whole else [{span[0]: span[4] for span in sorted(trace.spans, key=itemgetter(4))}]
    shown = choose_cores(launches, cores)
    rows = {core: row for row, core in enumerate(shown)}
    ax = canvas.axes(ax, 10.5, 2 + 0.3 * len(rows))
    keys: list[Patch | Line2D] = [*_draw_spans(ax, trace, rows)]
    messages = [hop for hop in trace.messages if hop[0] in rows and hop[1] in rows][:_MOST_ARROWS]
    for source, target, start, end in messages:
        arrow = {
            "arrowstyle": "-|>",
            "color": "black",
            "linewidth": 0.7,
            "shrinkA": 0,
            "shrinkB": 0,
            "mutation_scale": 7,
        }
        ax.annotate("", (end, rows[target]), (start, rows[source]), arrowprops=arrow)
    keys += (
        [Line2D([], [], color="black", linewidth=0.7, marker=">", markersize=4, label="message")] if messages else []
    )

    last = max(span[4] for span in trace.spans if span[0] in rows)
    hatched: dict[str, Any] = {"facecolor": "none", "edgecolor": "#DDDDDD", "hatch": "//", "linewidth": 0}
    for start, end in _gaps(trace):
        ax.axvspan(start, end, **hatched)
    keys.append(Patch(**hatched, label="before a launch"))
    if whole:
        keys.append(ax.axvline(found.time_us, color="black", linestyle=":", label=f"end: {found.time_us:,.1f} us"))
    longest = max(launches, key=lambda ends: max(ends.values()))
    late = max(longest, key=longest.__getitem__) if whole else None
    ax.set_yticks(range(len(rows)), [f"{'* ' * (core == late)}{core}" for core in shown], fontsize=8)
    ax.set(xlim=(0, 1.01 * max(last, found.time_us * whole)), ylim=(len(rows) - 0.4, -0.6))
    ax.set(xlabel="Time (us)", ylabel="Core")
    part = f", {len(rows)} of {found.cores_active} cores" if len(rows) < found.cores_active else ""
    part += "" if whole else f", first {last:,.0f} of {found.time_us:,.0f} us"
    ax.set_title(canvas.text(f"{found.kernel} on {found.hardware}", 90) + part)
    canvas.legend(ax, keys)
    more = ["* Of these cores, the last to end the longest launch. A launch ends once its stores land."] * whole
    more.append("A unit's bars add up to its busy time. Their order within a step is not modelled.")
    canvas.caption(ax, [("", Caveats.of_result(found))], more)
    return ax


def _launches(trace: Trace) -> list[dict[int, float]]:
    """For each launch, the time from its start to the end of each core."""
    starts: dict[str, float] = {}
    ends: dict[str, dict[int, float]] = defaultdict(dict)
    for core, _, kind, start, end, label in sorted(trace.spans, key=itemgetter(3)):
        if kind == "item":
            launch = label.partition(": ")[0]
            ends[launch][core] = max(ends[launch].get(core, 0), end - starts.setdefault(launch, start))
    return list(ends.values())


def _gaps(trace: Trace) -> Iterator[tuple[float, float]]:
    """The times at which no core holds an item."""
    reached = 0.0
    for _, _, _, start, end, _ in sorted(trace.spans, key=itemgetter(3)):
        if start > reached + _LEAST_GAP_US:
            yield reached, start
        reached = max(reached, end)


def _draw_spans(ax: Axes, trace: Trace, rows: dict[int, int]) -> list[Patch]:
    """Returns the keys for the legend."""
    # While an item waits for another one, the row shows that one's work.
    spans = [span for span in trace.spans if span[0] in rows and (span[2], span[5]) != ("wait", "another item")]
    kinds, slots = {span[2] for span in spans}, 1 + max(span[1] for span in spans)
    heights = {kind: height for kind, (_, _, height) in _UNITS.items() if kind in kinds}
    lanes, top = {}, 0.0
    for kind, height in heights.items():
        lanes[kind] = top, (top := top + height / sum(heights.values()))
    boxes: dict[str, list[list[tuple[float, float]]]] = defaultdict(list)
    for core, slot, kind, start, end, _ in spans:
        low, high = (rows[core] + _ROW * (edge - 0.5) for edge in lanes.get(kind, (slot / slots, (slot + 1) / slots)))
        boxes[kind].append([(start, low), (end, low), (end, high), (start, high)])
    keys = []
    for kind, (shade, name) in ({kind: unit[:2] for kind, unit in _UNITS.items()} | _STALLS).items():
        if own := boxes[kind]:
            style: dict[str, Any] = {"zorder": 1 + (kind in lanes), "rasterized": len(own) > 2000, "label": name}
            # Snapping to pixels would drop the bars that are narrower than one.
            ax.add_collection(PolyCollection(own, facecolors=shade, linewidths=0, snap=False, **style))
            keys.append(Patch(color=shade, label=name))
    return keys
