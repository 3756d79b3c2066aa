"""The batch from which it is quicker to read the prefix expanded than to compute on its latents.

This is the host's rule of thumb for choosing a form. No predicted time comes from it.
"""

import math
from collections import defaultdict

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.recorder import Loop
from kernels_ref._frontends.tiles.skeleton import Studio
from kernels_ref._kernels.nvidia.common import GpuConfig, GpuTiling
from kernels_ref._kernels.typhoon.dataflow import Dataflow
from kernels_ref._kernels.typhoon.stages import absorb_tiling, crosses_memory, queue_lengths, sample
from kernels_ref.ir.counts import native_products
from kernels_ref.ir.formats import Array
from kernels_ref.problems.mla import Mla
from kernels_ref.problems.workload import MAX_BATCH

# Stage 1, the merge of its splits and the combination. Each fetches Q or a tile, and then waits for its stores.
_EXTRA_LAUNCHES = 3
_LATENCIES_A_LAUNCH = 3
# FlashMLA's authors see an H800, with a peak of about 1 PFLOP/s, fall from 1980 MHz to about 1600.
_THROTTLE_A_PFLOPS = 0.19


def expanded_bytes(problem: Mla, tokens: int) -> int:
    """What the K and V of all heads take for some tokens."""
    return sum(t.bytes(tokens * t.shape[1], t.shape[3]) for t in problem.expanded.cache)


def roofline_tokens(problem: Mla, chip: Chip) -> float:
    """The paper's threshold, in query tokens: both forms run at the data sheet's peaks, and nothing else costs."""
    w = problem.workload
    reading = expanded_bytes(problem, 1) / chip.dram.bandwidth
    return reading * chip.peak_flops(w.dtype) / (2 * w.heads_q * (2 * problem.rank + problem.rope))


def threshold_batch(problem: Mla, chip: Chip, common: int, private_prefix: bool) -> int | None:
    """The paper's equation at rates that the chip sustains; None if `common` keys never repay a second stage."""
    if not common:
        return None
    w, sequences = problem.workload, problem.sequences
    batch, bandwidth = sum(map(len, sequences.values())), chip.dram.bandwidth * chip.dram.efficiency
    tiling = absorb_tiling(Dataflow(problem, chip, 0).absorb(private_prefix), GpuConfig(), chip)
    tiles = sum(tiling.tiles(lengths) * len(each) for lengths, each in sequences.items()) / batch

    # What absorb spends on the prefix for each sequence, and what stage 1 spends for each and once.
    absorbing = common * tiles * _seconds_a_key(tiling, chip) / chip.cores
    fetches = int(private_prefix) if chip.caches else tiles  # with no cache, every tile goes to DRAM
    absorbing = max(absorbing, fetches * problem.kv.bytes(common, problem.kv.shape[3]) / bandwidth)
    each = (problem.q.size + 3 * problem.out.size) / batch / bandwidth
    launch = (chip.overheads.next_launch or chip.overheads.launch) + _LATENCIES_A_LAUNCH * chip.dram.latency
    once = expanded_bytes(problem, common) / bandwidth + _EXTRA_LAUNCHES * launch
    # Stage 1 has arithmetic too, so a latent narrower than the heads leaves nothing to gain.
    computing = common * problem.tokens / batch * 2 * w.heads_q * (problem.q.shape[3] + w.head_dim_v)
    if absorbing <= each + computing / chip.peak_flops(w.dtype):
        return None
    even = math.ceil(once / (absorbing - each))
    if not crosses_memory(chip) or even > MAX_BATCH:
        return even

    # FlashMLA loads all cores evenly. CATLASS runs whole waves, so one more request can tip the balance.
    batches = np.arange(1, even + 1)
    own = absorb_tiling(Dataflow(problem, chip, common).absorb(private_prefix), GpuConfig(), chip)
    saved = _queue_seconds(tiling, chip, batches / batch) - _queue_seconds(own, chip, batches / batch)
    return int(batches[saved >= once + each * batches].min(initial=even))


def _queue_seconds(tiling: GpuTiling, chip: Chip, copies: Array) -> Array:
    """A queued stage, for each multiple of the batch."""
    pace = _seconds_a_key(tiling, chip) if tiling.problem.sequences else 0.0
    return np.asarray(queue_lengths(tiling, chip.cores, copies).min(axis=1) * pace)


def _seconds_a_key(tiling: GpuTiling, chip: Chip) -> float:
    """One key against one tile of queries on one core, from the operations that the body records."""
    loop = next(part for part in Studio().record(sample(tiling)).skeleton.parts if isinstance(part, Loop))
    scratchpad = sum(m.bandwidth or 0 for m in chip.memories.values() if m.holds == "scratch") or math.inf
    busy: dict[str, float] = defaultdict(float)
    for op in loop.ops:
        if op.kind in ("matmul", "alu", "exp"):
            rate = chip.rate(op.kind, op.format, op.name)
            amount = math.prod(native_products(op, chip)) if op.kind == "matmul" else op.amount
            busy[rate.unit] += amount / rate.per_cycle * chip.units[rate.unit].shared_by
        if op.kind == "matmul":
            busy["operands"] += op.amount / scratchpad + op.handed / (chip.port.handover or math.inf)
    total, largest = sum(busy.values()), max(busy.values())
    sustained = 1 - _THROTTLE_A_PFLOPS * min(1, chip.peak_flops() / 1e15)
    # Units that share a memory hide about half of each other's work. Through global memory, they take turns.
    return (total if crosses_memory(chip) else (total + largest) / 2) / (chip.clock * sustained) / tiling.tile_kv
