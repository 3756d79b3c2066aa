"""Block-sparse attention: a mask of blocks says which keys each block of queries attends to."""

import numpy as np
from pydantic import Field

from kernels_ref import Attention, Config, Kernel, Launch, Plan, Refusal, Tiling, Workload


class Blocked(Workload):
    block: int = Field(128, ge=1, description="Queries and keys on a side of a block")
    density: float = Field(0.25, ge=0, le=1, description="The share of blocks that the default mask keeps")


class BlockSparse(Attention):
    workload_type = Blocked
    reads = ("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim", "dtype", "scale", "causal")

    def __init__(self, workload):
        super().__init__(workload)
        w = self.workload
        if not (isinstance(w.seq_q, int) and isinstance(w.seq_kv, int) and w.seq_q and w.seq_kv):
            raise Refusal("All sequences share one block mask. Give one seq_q and one seq_kv, from 1 up.")
        shape = (-(-w.seq_q // w.block), -(-w.seq_kv // w.block))
        self.add_input("block_mask", shape, "int", default=np.random.default_rng(0).random(shape) < w.density)

    def pairs(self):
        """How many pairs of a query and a key count, in each block."""
        w, kept = self.workload, self.value_of("block_mask") != 0
        ends = np.arange(w.seq_q) + w.seq_kv - w.seq_q + 1 if w.causal else np.full(w.seq_q, w.seq_kv)
        starts, rows = np.arange(0, w.seq_kv, w.block), np.split(ends, range(w.block, w.seq_q, w.block))
        return np.array([np.clip(own[:, None] - starts, 0, w.block).sum(axis=0) for own in rows]) * kept

    @property
    def flops(self):
        w = self.workload
        return 4 * w.batch * w.heads_q * int(self.pairs().sum()) * w.head_dim

    @property
    def compulsory_bytes(self):
        w, used = self.workload, self.pairs() > 0
        queries = int(used.any(axis=1).repeat(w.block)[: w.seq_q].sum())
        keys = int(used.any(axis=0).repeat(w.block)[: w.seq_kv].sum())
        cache = self.k.bytes(w.batch * w.heads_kv * keys, w.head_dim)
        q = self.q.bytes(w.batch * w.heads_q * queries, w.head_dim)
        return {"q": q, "k": cache, "v": cache, "out": self.out.size}

    def expected_outputs(self, arrays):
        w = self.workload
        seen = arrays["block_mask"].repeat(w.block, 0).repeat(w.block, 1)[: w.seq_q, : w.seq_kv] != 0
        seen = np.tril(seen, w.seq_kv - w.seq_q) if w.causal else seen
        k, v = (arrays[name].repeat(w.heads_q // w.heads_kv, axis=1) for name in "kv")
        scores = np.where(seen, arrays["q"] @ k.swapaxes(2, 3) * w.scale, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-1e300))
        return {"out": weights @ v / np.maximum(weights.sum(axis=3, keepdims=True), 1)}


class Tiles(Config):
    tile_q: int = 64
    tile_kv: int = 64


def plan(problem, config, chip):
    """Flash attention, in which a tile of queries sweeps only the runs of blocks that the mask keeps."""
    tiling, block = Tiling(problem, config.tile_q, config.tile_kv), problem.workload.block
    if block % config.tile_q or block % config.tile_kv:
        raise Refusal(f"Tiles are {config.tile_q} x {config.tile_kv}. Set tile_q and tile_kv to divisors of {block}.")

    def task(lengths, tile):
        kept, visible = problem.value_of("block_mask")[tile * config.tile_q // block], tiling.blocks(lengths, tile)
        edges = np.flatnonzero(np.diff(kept != 0, prepend=False, append=False)) * (block // config.tile_kv)
        runs = [range(*run) for run in np.clip(edges, visible.start, visible.stop).reshape(-1, 2)]
        return tiling.task(lengths, tile, sweeps=sum((tiling.sweeps(lengths, tile, run) for run in runs), ()))

    items = tiling.items(lambda lengths: [task(lengths, tile) for tile in range(tiling.tiles(lengths))])
    return Plan([Launch("block-sparse", items, overlap=True)])


BLOCK_SPARSE = Kernel(
    "block-sparse",
    plan,
    Tiles,
    problem=BlockSparse,
    summary="Attention over the blocks that a mask keeps",
    space={"tile_q": [32, 64, 128], "tile_kv": [32, 64, 128]},
)
