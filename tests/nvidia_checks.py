"""Checks that the tests of NVIDIA's four kernels share."""

import numpy as np
import pytest

from hwspecs._catalog import load_chip
from kernels_ref import execute, load_kernel
from kernels_ref._calls.compute import compute
from kernels_ref._calls.prepare import schedule
from kernels_ref.ir.counts import count

OTHER_CHIPS = ["a100", "h100", "h20", "l40s", "mi300x", "wormhole-n150", "ascend-910b", "apple-m4"]


def planned(name, workload, config=None, chip=None):
    kernel = load_kernel(name)
    return schedule(kernel, kernel.pose(workload), config, load_chip(chip or kernel.home))


def counted(s):
    return count(*s.launches, chip=s.chip)


def names(s):
    return [scheduled.launch.name for scheduled in s.launches]


def main_launch(s):
    return s.launches[names(s).index("attention")]


def tiles(s):
    return s.config["tile_q"], s.config["tile_kv"]


def order(s):
    """The (sequence, head, first query row) of each item, in dispatch order."""
    items = main_launch(s).launch.items
    rows = [task.arguments["q"]._down.start for task in items.tasks]
    return [(int(b), int(h), rows[t]) for b, h, t in zip(items.sequence, items.head, items.task, strict=True)]


def assert_sound(name, workload, config=None, chip=None):
    """The output is the oracle's, no loop is unrolled, and the resolved config gives the same plan."""
    s = planned(name, workload, config, chip)
    arrays = s.problem.generate(0)
    output, watched = compute(s, arrays, watch=True)
    check = s.problem.check(arrays, output)
    assert check.passed, check
    assert not any(task.skeleton.unrolled_because for launch in watched.launches for task in launch.tasks)
    assert None not in s.config.values()
    again = planned(name, workload, s.config, chip)
    assert (again.config, again.plan.facts, names(again)) == (s.config, s.plan.facts, names(s))
    first, second = counted(s), counted(again)
    assert (first.read, first.written, first.marks) == (second.read, second.written, second.marks)


def assert_matches_torch(name, workload, config=None):
    torch = pytest.importorskip("torch")
    run = execute(name, {"dtype": "fp16", **workload}, config=config)
    w = run.workload
    q, k = (torch.tensor(np.asarray(run.inputs[n], np.float64)) for n in "qk")
    v = k[..., : w.head_dim_v] if w.latent else torch.tensor(np.asarray(run.inputs["v"], np.float64))
    mask = torch.ones(w.seq_q, w.seq_kv, dtype=torch.bool).tril(w.seq_kv - w.seq_q) if w.causal else None
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    np.testing.assert_allclose(np.asarray(run.output, np.float64), expected.numpy(), atol=3e-3)
