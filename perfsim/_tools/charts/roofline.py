"""The chip's ceilings, and each run at its counted intensity and predicted rate."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from hwspecs.support.errors import InputError
from perfsim._tools.charts import canvas, runs
from perfsim._tools.charts.runs import Run, Sources

_MOST_NAMED = 14


def roofline(results: Sources, *, ax: Axes | None = None, labels: Sequence[str] | None = None) -> Axes:
    """Useful FLOPs for each DRAM byte, against the predicted rate."""
    found = runs.runs(results)
    named = [(run, name) for run, name in zip(found, runs.labels(found, labels), strict=True) if _intensity(run)]
    if not named:
        raise InputError("No run moves any DRAM bytes or does any FLOPs, so none has an intensity to draw.")
    ax = canvas.axes(ax)
    roofs = dict.fromkeys(_roof(run) for run, _ in named)
    spread = [_intensity(run) for run, _ in named] + [peak / bandwidth for _, peak, bandwidth in roofs]
    low, high = min(spread) / 3, max(spread) * 3
    for number, (chip, peak, bandwidth) in enumerate(roofs):
        x = np.array([low, peak / bandwidth, high])
        name = f"{canvas.text(chip, 30)}: {peak:,.4g} TFLOP/s, {bandwidth:.3g} TB/s" if number < _MOST_NAMED else None
        shade = canvas.colour(number) if len(roofs) > 1 else "black"
        ax.plot(x, np.minimum(peak, x * bandwidth), color=shade, linewidth=1.5, label=name)
    if len(roofs) == 1:
        for level, rate in named[0][0].bandwidth.items():
            if level != "dram":
                x = np.array([low, max(low, named[0][0].peak_tflops / rate)])
                ax.plot(x, x * rate, "--", color=canvas.GREY, label=f"{canvas.text(level)}: {rate:.3g} TB/s")

    series: dict[str, list[Run]] = {}
    for run, name in named:
        key = name if len(named) <= _MOST_NAMED else runs.describe(run.settings, ("kernel", "hardware"))
        series.setdefault(key, []).append(run)
    for number, (name, own) in enumerate(series.items()):
        shade = canvas.colour(list(roofs).index(_roof(own[0])) if len(roofs) > 1 else number)
        marker = canvas.MARKERS[number % len(canvas.MARKERS)]
        label = canvas.named(name, (run.caveats for run in own))
        x_values, y_values = [_intensity(run) for run in own], [run.tflops for run in own]
        ax.plot(x_values, y_values, marker, color=shade, markersize=8, markeredgecolor="white", label=label)
    ax.set(xscale="log", yscale="log", xlim=(low, high), title="Roofline")
    ax.set(xlabel="Intensity (useful FLOPs per counted DRAM byte)", ylabel="Predicted rate (TFLOP/s)")
    ax.xaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    ax.yaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    ax.grid(alpha=0.3)
    canvas.legend(ax)
    canvas.caption(ax, ((name, run.caveats) for name, own in series.items() for run in own))
    return ax


def _roof(run: Run) -> tuple[str, float, float]:
    return str(run.settings["hardware"]), run.peak_tflops, run.bandwidth["dram"]


def _intensity(run: Run) -> float:
    moved = sum(run.bytes.get("dram", {}).values())
    return run.flops / moved if moved else 0.0
