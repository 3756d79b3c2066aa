"""The default mode is held to exact mode, on calls where it really takes a shortcut."""

from dataclasses import replace

import numpy as np
import pytest
from folding import KERNELS, gap, gaps
from toys import DATA, L2, launch, play

import perfsim
from kernels_ref import Blocks, Items, Launch, Task, Tensor
from perfsim import _pipeline
from perfsim._folding.budget import DEFAULT

COUNTED = ("requested_read", "requested_write", "flops_issued", "reduction_rounds", "reduction_messages")
LLAMA = {"heads_q": 32, "heads_kv": 8}


def hold_to_the_targets(found):
    time, dram, stated = (np.abs([getattr(own, name) for own in found]) for name in ("time", "dram", "stated"))
    assert all(own.skipped for own in found) and {own.kernel for own in found} == set(KERNELS)
    assert (np.percentile(time, [50, 90, 100]) <= [0.003, 0.02, 0.05]).all()
    assert (np.percentile(dram, [50, 90, 100]) <= [1e-6, 0.01, 0.03]).all()  # a cache holds shares of bytes
    assert np.mean(time <= stated) >= 0.95 and np.median(stated) <= 0.015


def test_a_quick_sample_keeps_to_exact_mode():
    hold_to_the_targets(list(gaps(2 * len(KERNELS), seed=1, most_steps=500_000)))


@pytest.mark.slow
@pytest.mark.thorough
def test_a_large_sample_keeps_to_exact_mode():
    hold_to_the_targets(list(gaps(17 * len(KERNELS), seed=2, most_steps=1_000_000)))


def test_a_leap_that_held_in_one_loop_vouches_for_no_other():
    assert abs(gap("moa-decode", 7000909, 3_000_000).dram) < 0.03


def both(*call, **settings):
    default, exact = (perfsim.simulate(*call, exact=exact, **settings) for exact in (False, True))
    assert [default.numbers()[name] for name in COUNTED] == [exact.numbers()[name] for name in COUNTED]
    assert dict(exact.shortcut) == {"skipped_share": 0, "error_pct": 0}
    assert default.time_us == pytest.approx(exact.time_us, rel=default.shortcut.error_pct / 100 + 1e-12)
    assert default.read_bytes("dram") == pytest.approx(exact.read_bytes("dram"), rel=0.01)
    return default


@pytest.mark.parametrize(
    "call",
    [
        ("flash", "mi300x", LLAMA | {"batch": 256, "seq_kv": "8k", "shared_prefix": "7k"}),
        ("flashinfer", "h100", LLAMA | {"batch": 128, "seq_kv": "4k", "shared_prefix": "3k"}),
        ("flash", "ascend-910b", LLAMA | {"batch": 64, "seq_kv": "2k", "shared_prefix": "1k"}),
        ("fa2", "a100", {"heads_q": 16, "seq_q": "2k", "causal": True}),
        ("fa3", "h100", LLAMA | {"seq_q": "8k", "causal": True}),
    ],
)
def test_shared_prefixes_and_causal_prefill_are_as_in_exact_mode(call):
    both(*call)


@pytest.mark.parametrize(
    "call",
    [
        ("flash", "h100", {"batch": 2048, "heads_q": 64, "seq_kv": 1024}),
        ("flash", "h100", {"batch": 8, "heads_q": 16, "seq_q": "16k", "causal": True}),
        ("flash", "mi300x", {"heads_q": 2, "seq_q": "64k"}),
        ("flash", "wormhole-n150", {"heads_q": 8, "heads_kv": 1, "seq_kv": "16m"}, {"splits": 24, "tile_kv": 32}),
        ("tt-prefill", "wormhole-n150", LLAMA | {"seq_q": "8k"}),
    ],
)
def test_a_long_call_skips_most_of_its_work_and_says_so(call):
    result = both(*call)
    assert result.shortcut.skipped_share > 0.5 and 0 < result.shortcut.error_pct < 5
    assert "was skipped" in str(result) and result.numbers()["shortcut_skipped_share"] == result.shortcut.skipped_share


@pytest.mark.parametrize(
    ("kernel", "chip", "workload", "lengths"),
    [
        ("fa2", "a100", {"heads_q": 16, "causal": True}, (2304, 2368)),
        ("flash", "h100", {"batch": 4, "heads_q": 32, "causal": True}, range(8192, 8961, 128)),
    ],
)
def test_neighbouring_lengths_change_as_in_exact_mode(kernel, chip, workload, lengths):
    """The second row crosses the size from which a launch is watched for repeats."""
    results = [[perfsim.simulate(kernel, chip, workload | {"seq_q": n}, exact=e) for n in lengths] for e in (0, 1)]
    default, exact = np.diff(np.log([[result.time_us for result in row] for row in results]))
    assert np.abs(default - exact).max() < 0.02
    assert kernel == "fa2" or results[0][0].shortcut.skipped_share == 0 < results[0][-1].shortcut.skipped_share


def test_the_largest_calls_answer_and_read_k_and_v_as_they_must():
    # Two heads are under way at once, and all that they touch has to fit the half of the cache that is never evicted.
    cached = perfsim.simulate("flash", "mi300x", {"heads_q": 32, "seq_q": "96k"})
    assert cached.read_bytes("dram", "k", "v") == pytest.approx(2 * 32 * 98304 * 128 * 2, rel=0.01)
    chained = perfsim.simulate("tt-prefill", workload={"model": "llama-3-8b", "seq_q": "128k"})
    # Its first cores run out of items early, so the pace changes once near the end.
    assert chained.shortcut.skipped_share > 0.999 and chained.time_us > chained.floor_us


def test_a_trickle_of_misses_does_not_stop_a_leap():
    # The heads under way just outgrow the cache, so a few bytes are fetched again, and never at a steady rate.
    result = perfsim.simulate("flash", "mi300x", {"heads_q": 8, "seq_q": "128k"})
    assert result.shortcut.skipped_share > 0.92
    assert 1 < result.read_bytes("dram", "k", "v") / (2 * 8 * 131072 * 128 * 2) < 1.03


@pytest.mark.parametrize("rise", [0, 3])
def test_chains_of_cores_settle_however_fast_their_first_cores_read(rise):
    profile = perfsim.Profile.parse({"chips": {"wormhole-n150": {"figures": {"dram.latency_rise": rise}}}})
    assert both("tt-prefill", None, LLAMA | {"seq_q": "8k"}, profile=profile).shortcut.skipped_share > 0.5


def test_a_backlog_that_grows_is_no_steady_state(monkeypatch):
    def flood(core, view, blocks):
        for block in core.loop(blocks):
            core.store(view[block], core.full(1, 32))

    monkeypatch.setattr(_pipeline, "DEFAULT", replace(DEFAULT, steps=100))
    flooding = launch(Task(flood, view=DATA.at(), blocks=Blocks(0, 4096, 1)), heads=4)
    assert play(flooding, exact=False).time_us == pytest.approx(play(flooding).time_us, rel=1e-3)


def test_a_run_that_is_too_unsure_plays_more_by_itself(monkeypatch):
    call = ("flash", "h100", {"batch": 2048, "heads_q": 64, "seq_kv": 1024})
    usual = perfsim.simulate(*call).shortcut
    strict = replace(DEFAULT, most_error=usual.error_pct / 100 * 0.9)
    monkeypatch.setattr(_pipeline, "DEFAULT", strict)
    surer = perfsim.simulate(*call).shortcut
    assert surer.skipped_share < usual.skipped_share and surer.error_pct <= 100 * strict.most_error


def test_data_that_comes_back_a_whole_cache_later_is_fetched_again(monkeypatch):
    """Each query head of a pair goes through all sequences, so the second finds nothing of the first's K and V."""
    monkeypatch.setattr(_pipeline, "DEFAULT", replace(DEFAULT, steps=30_000))
    workload = {"heads_q": 8, "heads_kv": 4, "head_dim": 64, "batch": 6, "seq_q": 51_062, "page_size": 16}
    assert both("fa2", "h100", workload | {"causal": True, "window": 256}).shortcut.skipped_share > 0.2


@pytest.mark.parametrize("own", [range(700, 1500), range(1500, 2000), [*range(700), *range(1500, 2000)]])
def test_equal_items_that_share_data_stand_for_none_that_do_not(own, monkeypatch):
    def stream(core, view, blocks):
        for block in core.loop(blocks, stages=2):
            core.load(view[block])

    monkeypatch.setattr(_pipeline, "DEFAULT", replace(DEFAULT, steps=1000))
    task = Task(stream, view=Tensor("data", (1, 2000, 128, 32), "fp32").at(), blocks=Blocks(0, 128, 32))
    items = Launch("mixed", Items.of((task, 0, head if head in own else 0) for head in range(2000)))
    default, exact = (play(items, chip=L2, exact=exact) for exact in (False, True))
    assert default.shortcut.skipped_share > 0.2 and default.time_us == pytest.approx(exact.time_us, rel=0.01)
    assert default.read_bytes("dram") == pytest.approx(exact.read_bytes("dram"), rel=0.01)
