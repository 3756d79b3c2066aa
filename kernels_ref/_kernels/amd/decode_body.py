"""A decode workgroup: its waves take scores by rows, and then the output by columns."""

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Peer, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._library.softmax import Softmax, Style, Sweep, deliver

# Assumed: one instruction turns two fp8 values into fp32, and a second packs those into 16 bits each.
_WIDENING_INSTRUCTIONS = 1


def attend_by_columns(
    core: Core,
    *,
    q: View,
    k: View,
    v: View | None,
    sweeps: tuple[Sweep, ...],
    children: tuple[Peer, ...],
    to: View,
    style: Style,
    owners: int,
) -> None:
    """`style.rereads` waves each read all of K. `owners` waves each read all the weights, and their columns of V."""
    core.mark("item")
    queries = core.convert(core.load(q, space="registers"), style.format, instructions=_WIDENING_INSTRUCTIONS)
    state = Softmax.empty(core, queries.rows, style)
    for blocks, mask in sweeps:
        for block in core.loop(blocks, stages=style.stages):
            core.mark("step")
            keys = core.load(k[block])
            _widen(core, keys, style, readers=style.rereads)
            scores = core.matmul(queries, keys.T, rereads=style.rereads)
            if style.softcap:
                scores = core.tanh(scores * (style.scale / style.softcap))
            if mask:
                scores = core.mask(scores, mask, block)
            state, weights = state.weigh(core, scores, style, style.softcap or style.scale)
            weights = core.move(weights, "scratch")
            values = keys.columns(0, style.width_v) if v is None else core.load(v[block])
            if style.gather:
                core.mark("gather", keys.size + (0 if v is None else values.size))
            _widen(core, values, style, readers=1)
            # Transposed, since it is the weights that every wave reads.
            output = core.matmul(values.T, weights.T, into=state.output.T, rereads=owners)
            state = state._replace(output=output.T)
    deliver(core, state, to, style)


def _widen(core: Core, tile: Tile, style: Style, readers: int) -> None:
    """Each reader widens a fragment on its way to the matrix unit. No copy is kept, so the product takes `tile`."""
    core.convert(tile, style.format, instructions=_WIDENING_INSTRUCTIONS * readers)
