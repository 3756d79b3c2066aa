"""Cores and units over time, with stalls and the messages of a reduction."""

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from hwspecs.support.errors import InputError
from perfsim._pipeline import timeline_of
from perfsim._tools.charts import canvas
from perfsim._tools.charts.runs import Sources, one_result
from perfsim._tools.explore.caveats import Caveats

_KINDS = {
    "matrix": (canvas.COLOURS[0], "matrix unit"),
    "vector": (canvas.COLOURS[1], "vector unit"),
    "scratchpad": (canvas.COLOURS[4], "scratchpad reads"),
    "handover": (canvas.COLOURS[2], "hand-over"),
    "stall": (canvas.COLOURS[3], "stall: fixed costs"),
    "wait": ("#DDDDDD", "stall: waiting for data"),
}
_MOST_ARROWS = 200
_MOST_SPANS = 40_000


def timeline(result: Sources, *, ax: Axes | None = None, cores: int = 16) -> Axes:
    """The first `cores` cores of a result's timeline. A result that kept none is played again."""
    found = one_result(result, "timeline")
    trace = timeline_of(found, most_spans=_MOST_SPANS)
    shown = sorted({span[0] for span in trace.spans})[:cores]
    if not shown:
        raise InputError("The timeline is empty: every sequence is idle.")
    rows = {core: row for row, core in enumerate(shown)}
    slots = 1 + max(span[1] for span in trace.spans)
    ax = canvas.axes(ax, 9.5, 1.8 + 0.24 * len(rows))
    boxes: dict[str, list[list[tuple[float, float]]]] = {kind: [] for kind in _KINDS}
    for core, slot, kind, start, end, _ in trace.spans:
        if core in rows and kind in boxes:
            low, high = (rows[core] - 0.4 + 0.8 * edge / slots for edge in (slot, slot + 1))
            boxes[kind].append([(start, low), (end, low), (end, high), (start, high)])
    keys: list[Patch | Line2D] = []
    for kind, (shade, name) in _KINDS.items():
        if boxes[kind]:
            ax.add_collection(
                PolyCollection(boxes[kind], facecolors=shade, linewidths=0, rasterized=len(boxes[kind]) > 2000)
            )
            keys.append(Patch(color=shade, label=name))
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
    ax.set_yticks(range(len(rows)), map(str, shown), fontsize=8)
    ax.set(xlim=(0, 1.01 * last), ylim=(len(rows) - 0.4, -0.6), xlabel="Time (us)", ylabel="Core")
    part = f", {len(rows)} of {found.cores_active} cores" if len(rows) < found.cores_active else ""
    part += f", first {last:,.0f} of {found.time_us:,.0f} us" if "stops" in trace.note else ""
    ax.set_title(canvas.text(f"{found.kernel} on {found.hardware}{part}", 90))
    canvas.legend(ax, keys)
    canvas.caption(ax, [("", Caveats.of_result(found))])
    return ax
