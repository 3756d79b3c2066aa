"""Link load on the chip's floor plan."""

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.collections import LineCollection
from matplotlib.colors import Normalize

from hwspecs.support.errors import InputError
from perfsim._tools.charts import canvas
from perfsim._tools.charts.runs import Sources, one_result
from perfsim._tools.explore.caveats import Caveats

# The two networks run side by side.
_OFFSET = {"reads": -0.09, "writes": 0.09}


def noc(result: Sources, *, ax: Axes | None = None) -> Axes:
    """Each link's colour and width give the share of the call for which it is busy."""
    found = one_result(result, "noc")
    if (floor := found.noc) is None:
        raise InputError(f"{found.hardware} has no NoC to draw. Use the traffic chart for its caches.")
    width, height = floor.size
    ax = canvas.axes(ax, 3 + 0.45 * width, 1.6 + 0.42 * height)
    lines, loads = [], []
    for network, x, y, to_x, to_y, load in sorted(floor.links, key=lambda link: link[5]):
        shift = _OFFSET.get(network, 0)
        dx, dy = (step if abs(step) <= 1 else -step / abs(step) for step in (to_x - x, to_y - y))
        # Drawn as two halves, so that a link that wraps round leaves one edge and enters at the other.
        for a, b in (((x, y), (x + dx / 2, y + dy / 2)), ((to_x - dx / 2, to_y - dy / 2), (to_x, to_y))):
            lines.append([(px + shift * (dx == 0), py + shift * (dy == 0)) for px, py in (a, b)])
            loads.append(100 * load)
    scale = ScalarMappable(Normalize(0, 100), colormaps["viridis_r"])
    widths = [0.8 + load / 30 for load in loads]
    ax.add_collection(LineCollection(lines, colors=[scale.cmap(load / 100) for load in loads], linewidths=widths))
    for places, marker, face, name in (
        (floor.cores, "s", "white", "active core"),
        (floor.idle_cores, "s", canvas.GREY, "idle core"),
        (floor.banks, "D", canvas.COLOURS[5], "DRAM bank"),
    ):
        if places:
            xs, ys = zip(*places, strict=True)
            ax.scatter(
                xs, ys, 60, marker=marker, facecolor=face, edgecolor="black", linewidth=0.8, label=name, zorder=3
            )
    ax.set(
        xlim=(-0.6, width - 0.4), ylim=(height - 0.4, -0.6), xticks=range(width), yticks=range(height), aspect="equal"
    )
    ax.set(xlabel="x (router)", ylabel="y (router)", title=canvas.text(f"NoC load: {found.kernel} on {found.hardware}"))
    ax.figure.colorbar(scale, ax=ax, label="Link busy (% of the call); reads above and left of writes", shrink=0.85)
    legend = ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.1), ncols=3, frameon=False, fontsize=8)
    canvas.caption(ax, [("", Caveats.of_result(found))], under=legend)
    return ax
