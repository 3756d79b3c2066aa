"""Folded mode is held to exact mode."""

import numpy as np
import pytest
from folding import gaps

import perfsim


@pytest.fixture(scope="module")
def found():
    return list(gaps(63, seed=1, most_steps=20_000))


def test_time_and_dram_bytes_keep_to_exact_mode(found):
    median, ninth, worst = np.percentile([abs(gap.time) for gap in found], [50, 90, 100])
    assert median < 0.01 and ninth < 0.03 and worst < 0.10
    assert max(abs(gap.dram) for gap in found if not gap.cached) < 1e-12
    assert np.percentile([abs(gap.dram) for gap in found if gap.cached], 90) < 0.05
    assert max(abs(gap.dram_of_requested) for gap in found) < 0.10


SMALL = {"cores": 8, "caches.l2.capacity": "1 MiB"}


@pytest.mark.parametrize(
    ("chip", "changes", "workload", "config"),
    [
        ("h100", SMALL, {"batch": 12, "heads_q": 8, "heads_kv": 2, "seq_q": 1024, "causal": True}, {}),
        ("h100", SMALL, {"batch": 150, "heads_q": 8, "heads_kv": 2, "seq_kv": 1024}, {"pack_gqa": False}),
        ("mi300x", SMALL | {"cores": 16}, {"heads_q": 3, "seq_q": 3072}, {"tile_q": 32}),
        ("wormhole-n150", {}, {"batch": 200, "heads_q": 4, "seq_kv": 1024}, {}),
        ("wormhole-n150", {}, {"batch": 2, "heads_q": 8, "heads_kv": 1, "seq_kv": 131072}, {"splits": 24}),
    ],
)
def test_skipped_waves_and_long_strides_count_the_same(chip, changes, workload, config):
    folded, exact = (
        perfsim.simulate("flash", perfsim.load_chip(chip, changes), workload, config, exact=e) for e in (0, 1)
    )
    for name in ("requested_read", "requested_write", "flops_issued", "reduction_rounds", "reduction_messages"):
        assert folded.numbers()[name] == exact.numbers()[name]
    assert folded.time_us == pytest.approx(exact.time_us, rel=0.03)
    assert folded.read_bytes("dram") == pytest.approx(exact.read_bytes("dram"), rel=0.05)


def test_a_long_prefill_reads_k_and_v_from_dram_about_once():
    result = perfsim.simulate("flash", "mi300x", {"heads_q": 16, "seq_q": "128k"})
    assert result.read_bytes("dram", "k", "v") == pytest.approx(2 * 16 * 131072 * 128 * 2, rel=0.05)
