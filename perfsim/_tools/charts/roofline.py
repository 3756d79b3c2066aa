"""The chip's ceilings, and each run at its counted intensity and predicted rate."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from hwspecs.support.errors import InputError
from perfsim._tools.charts import canvas, runs
from perfsim._tools.charts.roofs import Roof, data_sheet, roof
from perfsim._tools.charts.runs import Run, Sources

_MOST_NAMED = 14
_CLOCK = "A flat roof is the matrix units' rate at the chip's highest clock, which a data sheet may not use."


def roofline(results: Sources, *, ax: Axes | None = None, labels: Sequence[str] | None = None) -> Axes:
    """Useful FLOPs for each DRAM byte, against the predicted rate."""
    found = runs.runs(results)
    named = [(run, name) for run, name in zip(found, runs.labels(found, labels), strict=True) if _intensity(run)]
    if not named:
        raise InputError("No run moves any DRAM bytes or does any FLOPs, so none has an intensity to draw.")
    ax = canvas.axes(ax, 10, 5)
    owned = [roof(run) for run, _ in named]
    roofs = list(dict.fromkeys(owned))
    spread = [_intensity(run) for run, _ in named] + [own.tflops / own.tb_per_s for own in roofs]
    low, high = min(spread) / 3, max(spread) * 3
    for number, own in enumerate(roofs):
        x = np.array([low, own.tflops / own.tb_per_s, high])
        shade = canvas.colour(number) if len(roofs) > 1 else "black"
        label = _name(own) if number < _MOST_NAMED else None
        ax.plot(x, np.minimum(own.tflops, x * own.tb_per_s), color=shade, linewidth=1.5, label=label)
    if len(roofs) == 1:
        ridge = roofs[0].tflops / roofs[0].tb_per_s
        at = (ridge, roofs[0].tflops)
        ax.annotate(f"{_figure(ridge)} FLOPs/byte", at, (0, 4), textcoords="offset points", ha="center", fontsize=8)
        for level, rate in named[0][0].bandwidth.items():
            if level != "dram":
                x = np.array([low, max(low, named[0][0].peak_tflops / rate)])
                ax.plot(x, x * rate, "--", color=canvas.GREY, label=f"{canvas.text(level)}: {rate:.3g} TB/s")

    # A series has the colour of its roof, so it may not span two.
    series: dict[tuple[str, Roof], list[Run]] = {}
    for (run, name), over in zip(named, owned, strict=True):
        key = name if len(named) <= _MOST_NAMED else runs.describe(run.settings, ("kernel", "hardware"))
        series.setdefault((key, over), []).append(run)
    for number, ((name, over), members) in enumerate(series.items()):
        shade = canvas.colour(roofs.index(over) if len(roofs) > 1 else number)
        marker = canvas.MARKERS[number % len(canvas.MARKERS)]
        label = canvas.named(name, (run.caveats for run in members), canvas.LONGEST_LABEL)
        label = label if number < 2 * _MOST_NAMED else None
        x_values, y_values = [_intensity(run) for run in members], [run.tflops for run in members]
        ax.plot(x_values, y_values, marker, color=shade, markersize=8, markeredgecolor="white", label=label)
    ax.set(xscale="log", yscale="log", xlim=(low, high), title="Roofline")
    ax.set(xlabel="Intensity (useful FLOPs per counted DRAM byte)", ylabel="Predicted rate (TFLOP/s)")
    ax.set_ylim(top=1.6 * max(own.tflops for own in roofs))
    canvas.log_ticks(ax.xaxis)
    canvas.log_ticks(ax.yaxis)
    ax.grid(alpha=0.3)
    canvas.legend(ax)
    more = [_CLOCK, *dict.fromkeys(filter(None, map(_quoted, roofs)))]
    canvas.caption(ax, ((name, run.caveats) for (name, _), members in series.items() for run in members), more)
    return ax


def _name(own: Roof) -> str:
    kind, clock = f" for {own.type}" * bool(own.type), "" if own.mhz is None else f" at {own.mhz:,.0f} MHz"
    name = f"{own.chip}: {_figure(own.tflops)} TFLOP/s{kind}{clock},\nDRAM {own.tb_per_s:.3g} TB/s"
    return canvas.text(name, canvas.LONGEST_LABEL)


def _quoted(own: Roof) -> str | None:
    if (rated := data_sheet(own)) is None:
        return None
    tflops, mhz = rated
    return f"The {own.chip}'s data sheet gives {_figure(tflops)} TFLOP/s for {own.type}, as it is for {mhz:,} MHz."


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _intensity(run: Run) -> float:
    moved = sum(run.bytes.get("dram", {}).values())
    return run.flops / moved if moved else 0.0
