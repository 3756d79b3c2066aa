"""Predicted against measured time."""

import numpy as np
from matplotlib.axes import Axes

from hwspecs.support.errors import InputError
from perfsim._tools.calibration.validate import Validation
from perfsim._tools.charts import canvas

_MOST_NAMED = 24


def validation(result: Validation, *, ax: Axes | None = None) -> Axes:
    """Each measured case, by suite, with a band of 10% around agreement."""
    if not (suites := result.suites):
        raise InputError("No row has both a time_us and a prediction, so there is nothing to draw.")
    ax = canvas.axes(ax, 9, 5.6)
    times = []
    for number, suite in enumerate(suites):
        own = [p for p in result.predictions if p.case.suite == suite.suite and p.error_pct is not None]
        pairs = np.array([(p.case.time_us, p.predicted_us) for p in own])
        name = (
            f"{canvas.text(suite.suite, canvas.LONGEST_LABEL)}: {suite.mean_pct:.1f}%" if number < _MOST_NAMED else None
        )
        marker = canvas.MARKERS[number % len(canvas.MARKERS)]
        ax.plot(pairs[:, 0], pairs[:, 1], marker, color=canvas.colour(number), markersize=4, alpha=0.7, label=name)
        times += pairs[pairs > 0].tolist()
    ends = np.array([min(times) / 1.5, max(times) * 1.5])
    ax.fill_between(ends, 0.9 * ends, 1.1 * ends, color=canvas.GREY, alpha=0.6, linewidth=0, label="within 10%")
    ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title="Predicted against measured")
    ax.set(xlabel="Measured time (us)", ylabel="Predicted time (us)")
    canvas.log_ticks(ax.xaxis)
    canvas.log_ticks(ax.yaxis)
    ax.grid(alpha=0.3)
    canvas.legend(ax, title="Suite: mean error")
    canvas.caption(ax, ((p.case.suite, p.caveats) for p in result.predictions if p.error_pct is not None))
    return ax
