"""Softmax in three passes over the keys, with no rescaling: the operational normal form of MoA's decode."""

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.notes import note_rows
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, View
from kernels_ref._library.softmax import LOWEST, Softmax, Style, deliver, log_sum_exp


def three_passes(
    core: Core,
    *,
    q: View,
    k: View,
    v: View,
    scores: View,
    blocks: Blocks,
    score_blocks: Blocks,
    keys: Mask,
    to: View,
    style: Style,
) -> None:
    """Attend from some query heads to a run of keys. `scores` has a row for each key and a column for each head."""
    queries = core.load(q, space=style.q_space)
    rows, format = queries.rows, style.state_format
    core.mark("item")

    with core.stage("scores"):
        top = core.full(rows, 1, LOWEST, format=format)
        for block in core.loop(blocks, stages=style.stages):
            core.mark("step")
            s = core.matmul(queries, core.load(k[block]).T, mode=style.mode) * style.scale
            if style.softcap:
                s = core.tanh(s / style.softcap) * style.softcap
            top = core.maximum(top, core.row_max(core.mask(s, keys, block)))
            core.store(scores[block], s.T)

    with core.stage("exponentials"):
        total = core.full(rows, 1, format=format)
        for block in core.loop(score_blocks, stages=style.stages):
            e = core.exp(core.mask(core.load(scores[block], space="registers").T, keys, block), minus=top)
            total = total + core.row_sum(e)
            core.store(scores[block], e.T)

    with core.stage("weighted sum"):
        inverse = core.apply(lambda z: 1 / np.where(z == 0, 1, z), total)
        output = core.full(rows, style.width_v, format=format)
        for block in core.loop(blocks, stages=style.stages):
            core.mark("step")
            e, values = core.load(scores[block], space="registers").T, core.load(v[block])
            output = core.matmul(e * inverse, values, into=output, mode=style.mode)

    if to.shape == output.shape:
        core.mark("finish")
        core.store(to, core.convert(output, to.format))
        note_rows(core, to, log_sum_exp, top, total)
    else:  # one of several splits, whose sums are merged before they are normalised
        deliver(core, Softmax(top, total, output * total), to, style)
