"""Bodies that merge the normalised outputs of two key ranges: in one pass, or an array operation at a time."""

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._library.softmax import Softmax, WithLse


def combine_by_lse(core: Core, *, first: WithLse, second: WithLse, out: View) -> None:
    """Each part is a softmax state whose weights sum to 1."""
    tiles = [[core.load(view, space="registers") for view in part] for part in (first, second)]
    one, other = (Softmax(lse, core.full(lse.rows, 1, 1.0, format=lse.format), output) for output, lse in tiles)
    state = one.merge(core, other)
    core.merged(*state)
    core.store(out, core.convert(state.result(core), out.format))


def add_lses(core: Core, *, first: View, second: View, out: View) -> None:
    """The log-sum-exp of both ranges together."""
    one, other = (core.load(view, space="registers") for view in (first, second))
    top = core.maximum(one, other)
    core.store(out, top + core.log(core.exp(one, minus=top) + core.exp(other, minus=top)))


def weigh(core: Core, *, part: WithLse, whole: View, out: View) -> None:
    """One range's output, times its share of all the weight."""
    output, lse, total = (core.load(view, space="registers") for view in (*part, whole))
    core.store(out, core.convert(output, out.format) * core.exp(lse, minus=total))


def add_outputs(core: Core, *, first: View, second: View, out: View) -> None:
    total = core.load(first, space="registers") + core.load(second, space="registers")
    core.merged(total)
    core.store(out, core.convert(total, out.format))
