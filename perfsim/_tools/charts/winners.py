"""Which chip is fastest at each load of a comparison."""

from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from hwspecs.support.errors import InputError
from perfsim._results.display import format_time, format_value
from perfsim._tools.charts import canvas
from perfsim._tools.serving.comparison import ONLY_ATTENTION, Comparison

_MOST_COLOURED = 7
_MOST_TICKS = 12
_TIME = "Attention of one layer (us)"


def winners(comparison: Comparison, *, ax: Axes | None = None) -> Axes:
    """Bars for one load, lines for one varied key, and a map of the winners for two."""
    if not isinstance(comparison, Comparison):
        raise InputError("The winners chart draws what perfsim.compare returns. Give it that.")
    ax = (_bars, _lines, _map)[len(comparison.varied)](ax, comparison)
    ax.set_title(canvas.text(f"{comparison[0]['model']}: the fastest chip with room"), loc="left")
    keys = (
        "Whiskers are the typical error, where it is known. A grey chip has no room.",
        "The winner is ringed, and its name heads the loads that it wins. A hollow point has no room.",
        "A ~ marks a winner that is too close to another chip to call.",
    )
    canvas.caption(ax, [], [keys[len(comparison.varied)], ONLY_ATTENTION])
    return ax


def _bars(ax: Axes | None, entries: Comparison) -> Axes:
    ax = canvas.axes(ax, 8.5, 1.5 + 0.25 * len(entries))
    times = [entry["time_us"] for entry in entries]
    errors = [entry["time_us"] * (entry["typical_error_pct"] or float("nan")) / 100 for entry in entries]
    shades = [canvas.colour(0) if entry["fits"] else canvas.GREY for entry in entries]
    names = [canvas.text(f"{entry['hardware']} ({entry['kernel']})") for entry in entries]
    bars = ax.barh(range(len(times)), times, xerr=errors, color=shades, log=max(times) > 30 * min(times) > 0)
    for bar, time, error in zip(bars, times, errors, strict=True):
        at = max(time, time + error), bar.get_center()[1]
        ax.annotate(format_time(time), at, (4, 0), textcoords="offset points", va="center", fontsize=8)
    ax.set_yticks(range(len(times)), names, fontsize=8)
    ax.set(xlabel=_TIME, ylim=(len(times) - 0.4, -0.6))
    ax.xaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    return ax


def _lines(ax: Axes | None, comparison: Comparison) -> Axes:
    ax, (key,), loads = canvas.axes(ax), comparison.varied, comparison.loads()
    won = [(comparison.winner(entries) or {}).get("hardware") for entries in loads]
    chips = list(dict.fromkeys([*filter(None, won), *(entry["hardware"] for entry in comparison)]))
    for number, chip in enumerate(chips):
        own = [(place, entry) for place, entries in enumerate(loads) for entry in entries if entry["hardware"] == chip]
        named = number < _MOST_COLOURED
        shade, depth = (canvas.colour(number), 3) if named else (canvas.GREY, 2)
        name = canvas.text(chip) if named else "other chips" if number == _MOST_COLOURED else None
        ax.plot([x for x, _ in own], [entry["time_us"] for _, entry in own], color=shade, label=name, zorder=depth)
        for x, entry in own:
            face = shade if entry["fits"] else "white"
            ax.plot(x, entry["time_us"], "o", color=shade, markerfacecolor=face, markersize=5, zorder=depth)
            if won[x] == chip:
                ax.plot(x, entry["time_us"], "o", color="black", fillstyle="none", markersize=11, zorder=4)
    for x, chip in enumerate(won):
        shade = canvas.colour(chips.index(chip)) if chip else "white"
        ax.axvspan(x - 0.5, x + 0.5, color=shade, alpha=0.1, linewidth=0)
        if not x or chip != won[x - 1]:
            ax.text(x - 0.45, 0.98, canvas.text(chip or "none"), transform=ax.get_xaxis_transform(), va="top")
    step = -(-len(loads) // _MOST_TICKS)
    ax.set_xticks(range(0, len(loads), step), [_tick(entries[0]["at"][key]) for entries in loads[::step]])
    ax.set(xlabel=canvas.text(key), ylabel=_TIME, yscale="log", xlim=(-0.5, len(loads) - 0.5))
    ax.set_ylim(top=1.5 * ax.get_ylim()[1])
    ax.yaxis.set_major_formatter(canvas.PLAIN_NUMBERS)
    canvas.legend(ax)
    return ax


def _map(ax: Axes | None, comparison: Comparison) -> Axes:
    ax, shades = canvas.axes(ax), dict[str, str]()
    across, down = (list(dict.fromkeys(entry["at"][key] for entry in comparison)) for key in comparison.varied)
    for entries in comparison.loads():
        x, y = (own.index(value) for own, value in zip((across, down), entries[0]["at"].values(), strict=True))
        name = "no room"
        if winner := comparison.winner(entries):
            shade = shades.setdefault(winner["hardware"], canvas.colour(len(shades)))
            ax.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=shade, alpha=0.35, edgecolor="white"))
            name = "~" * bool(comparison.rivals(entries)) + winner["hardware"]
        ax.text(x, y, canvas.text(name), ha="center", va="center", fontsize=8)
    ax.set_xticks(range(len(across)), map(_tick, across))
    ax.set_yticks(range(len(down)), map(_tick, down))
    ax.set(xlim=(-0.5, len(across) - 0.5), ylim=(-0.5, len(down) - 0.5))
    ax.set(xlabel=canvas.text(comparison.varied[0]), ylabel=canvas.text(comparison.varied[1]))
    return ax


def _tick(value: object) -> str:
    return canvas.text(
        f"{value // 1024}k" if type(value) is int and value and value % 1024 == 0 else format_value(value)
    )
