"""Attention with linear biases (ALiBi, arXiv:2108.12409): a key loses score in step with its distance."""

import numpy as np

from kernels_ref import Attention, Config, Items, Kernel, Launch, Plan, Softmax, Tiling, deliver


def slope(head, heads):
    return 2 ** (-8 * (head + 1) / heads)


class Alibi(Attention):
    """The problem: what the float64 oracle adds to each scaled score."""

    def score(self, scores, head, distance):
        return scores - slope(head, self.workload.heads_q) * np.abs(distance)


def attend(core, q, k, v, sweeps, to, style, children, mask, bias):
    """The body: what one core does for one tile of queries."""
    core.mark("item")
    queries = core.load(q)
    state = Softmax.empty(core, queries.rows, style)
    for blocks, edge in sweeps:
        for block in core.loop(blocks, stages=2):
            scores = core.matmul(queries, core.load(k[block]).T) * style.scale
            scores -= core.apply(np.abs, core.distance(scores, mask, block)) * bias
            if edge:
                scores = core.mask(scores, edge, block)
            state, weights = state.weigh(core, scores, style, scale=1.0)
            state = state.accumulate(core, weights, core.load(v[block]), style)
    deliver(core, state, to, style)


class Tiles(Config):
    tile_q: int = 64
    tile_kv: int = 64


def plan(problem, config, chip):
    """The plan: one work item for each sequence, head and tile of queries."""
    tiling, items = Tiling(problem, config.tile_q, config.tile_kv, body=attend), []
    for lengths, sequences in problem.sequences.items():
        for head in range(tiling.heads):
            bias, tiles = slope(head, tiling.heads), reversed(range(tiling.tiles(lengths)))
            tasks = [tiling.task(lengths, tile, mask=tiling.mask(lengths, tile), bias=bias) for tile in tiles]
            items.append(Items.grid(tasks, sequences, [head]))
    return Plan([Launch("alibi", Items.join(items), overlap=True)])


ALIBI = Kernel("alibi", plan, Tiles, problem=Alibi, space={"tile_q": [32, 64, 128], "tile_kv": [32, 64, 128]})
