"""Checks that the tests of NVIDIA's kernels share."""

import re

import numpy as np
import pytest
from calls import checked_output

from kernels_ref import Refusal, execute, load_kernel
from kernels_ref.interface import prepare
from kernels_ref.ir import count

OTHER_CHIPS = ["a100", "h100", "h20", "l40s", "mi300x", "wormhole-n150", "ascend-910b", "apple-m4"]
SHARED_KEYS = {"tile_q": [32], "tile_kv": [32], "stages": [1, 3], "splits": [1, 3, 999], "pack_gqa": [True, False]}
STACK_KEYS = SHARED_KEYS | {"varlen": [True, False], "stack": ["vllm", "sglang"]}


def planned(name, workload, config=None, chip=None):
    return prepare(name, chip, workload, config)


def counted(s):
    return count(*s.launches, chip=s.chip)


def names(s):
    return [scheduled.launch.name for scheduled in s.placed]


def main_launch(s):
    return s.placed[names(s).index("attention")]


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
    checked_output(s)
    assert None not in s.config.values()
    # What fa3 takes as splits is a ceiling, and what it reports is how many it made.
    again = planned(name, workload, s.config | {"splits": s.plan.facts.get("split_ceiling", s.config["splits"])}, chip)
    assert (again.config, again.plan.facts, names(again)) == (s.config, s.plan.facts, names(s))
    first, second = counted(s), counted(again)
    assert (first.read, first.written, first.marks) == (second.read, second.written, second.marks)


def _what_runs(s):
    """All that the engine is given, and the plan's own account of it."""
    parts = [s.plan.facts]
    for launch in s.launches:
        arrays = [launch.task, launch.coordinates, launch.core, *(tasks.parameters for tasks in launch.groups)]
        parts += [None if array is None else array.tolist() for array in arrays]
        parts += [launch.generation, launch.resident, *(repr(tasks.program.body) for tasks in launch.groups)]
    return parts


def assert_every_key_acts_or_says_why(name, workload, values, beside=None):
    """Set each key to each of its `values`, with the keys `beside` it."""
    assert values.keys() == load_kernel(name).config.model_fields.keys()
    beside = beside or {}
    default = planned(name, workload, beside)
    for key in values.keys() - beside.keys():
        for value in (value for value in values[key] if value != default.config[key]):
            try:
                s = planned(name, workload, beside | {key: value})
            except Refusal as refusal:
                assert any(word in str(refusal) for word in (key, str(value), "It fits with"))
                continue
            setting = f"{key}={str(value).lower()}"
            said = [note for note in s.plan.notes if re.search(rf"(^|for | and ){setting}\b", note)]
            acts = _what_runs(s) != _what_runs(default)
            assert said or (acts and s.config[key] == value), (key, value)
            assert not (acts and any(note.startswith(f"{setting} has no effect") for note in said)), (key, value)


def assert_matches_torch(name, workload, config=None):
    torch = pytest.importorskip("torch")
    run = execute(name, {"dtype": "fp16", **workload}, config=config)
    w = run.workload
    q, k = (torch.tensor(np.asarray(run.inputs[n], np.float64)) for n in "qk")
    v = k[..., : w.head_dim_v] if w.latent else torch.tensor(np.asarray(run.inputs["v"], np.float64))
    mask = torch.ones(w.seq_q, w.seq_kv, dtype=torch.bool).tril(w.seq_kv - w.seq_q) if w.causal else None
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=mask, enable_gqa=True)
    np.testing.assert_allclose(np.asarray(run.output, np.float64), expected.numpy(), atol=3e-3)
