"""Predictions against real chips: the figures in docs/accuracy.md, and the rankings that vendors report."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

import perfsim
from perfsim import simulate
from perfsim._tools.calibration.calibrate import fitted_rows
from perfsim._tools.calibration.cases import read_cases
from perfsim._tools.calibration.validate import predict

PAGE = (Path(__file__).parents[2] / "docs/accuracy.md").read_text()
FIGURES = {
    suite: float(mean) for suite, mean in re.findall(r"^\| `([\w-]+)` \| \d+ \| [^|]+ \| ([\d.]+) \|", PAGE, re.M)
}
# For the mean error of twelve rows, in percent: a suite's best mean, and twice the standard error of such a sample.
# They are fixed, as a limit that followed the page or the sample's own spread would grow with the errors.
LIMITS = {
    "a100-fa2-decode": 9.01,
    "a100-fa2-decode-vidur": 11.9,
    "a100-fa2-prefill": 11.09,
    "a100-fa2-prefill-vidur": 5.37,
    "a100-flashinfer-ragged": 13.22,
    "ascend-mla": 5.9,
    "b200-fa4-encoder": 7.24,
    "b200-fa4-published": 3.34,
    "b200-logits": 6.25,
    "b200-sparse-flashmla": 10.84,
    "b200-sparse-top-k": 15.28,
    "b200-trtllm-gen-decode": 9.86,
    "b200-trtllm-gen-mla": 8.1,
    "b200-trtllm-gen-prefill": 7.85,
    "blackhole-decode": 2.26,
    "blackhole-mla": 3.62,
    "blackhole-prefill": 6.53,
    "h100-fa2-prefill-paper": 5.96,
    "h100-fa3-decode": 7.48,
    "h100-fa3-mla": 7.03,
    "h100-fa3-prefill": 10.93,
    "h100-fa3-prefill-paper": 7.99,
    "h100-flashinfer-decode": 5.69,
    "h100-flashinfer-mla": 4.6,
    "h100-flashinfer-ragged": 18.86,
    "h100-logits": 7.19,
    "h100-logits-infersim": 8.69,
    "h100-sparse-decode-infersim": 2.24,
    "h100-sparse-flashmla": 5.09,
    "h100-sparse-prefill-infersim": 3.07,
    "h100-sparse-top-k": 14.25,
    "kunpeng-logits": 1.04,
    "mi300x-aiter": 3.55,
    "mi300x-aiter-amd": 7.11,
    "mi300x-moonmath": 2.07,
    "mi355x-aiter-amd": 6.62,
    "mi355x-aiter-hipkittens": 8.93,
    "wormhole-decode": 7.29,
    "wormhole-prefill": 2.45,
}
SHORT = {"batch": 8, "heads_q": 8, "heads_kv": 1, "seq_kv": 128, "kv_dtype": "bfp8", "page_size": 32}
TABLES = sorted(Path(os.environ["PERFSIM_TIMINGS"]).glob("*.csv")) if "PERFSIM_TIMINGS" in os.environ else []


@pytest.mark.slow
@pytest.mark.skipif(not TABLES, reason="set PERFSIM_TIMINGS to a folder of the public timing tables")
@pytest.mark.parametrize(
    "suite", [pytest.param(suite, marks=[pytest.mark.thorough] * suite.startswith("mi300x")) for suite in LIMITS]
)
def test_a_sample_of_each_suite_keeps_to_its_limit(suite):
    cases = [case for case in read_cases(TABLES).rows if case.suite == suite]
    fitted = fitted_rows(cases)
    cases = [case for row, case in enumerate(cases) if row not in fitted] or cases
    errors = [abs(predict(None, case).error_pct) for case in random.Random(1).sample(cases, min(12, len(cases)))]
    assert np.mean(errors) <= LIMITS[suite]


def test_the_page_has_a_figure_for_each_suite():
    assert FIGURES.keys() == LIMITS.keys()


@pytest.mark.slow
def test_the_example_table_is_predicted_within_15_percent():
    assert all(abs(prediction.error_pct) < 15 for prediction in perfsim.validate("example", jobs=1).predictions)


def test_cards_that_were_never_fitted_are_near_their_published_timings():
    fills_the_l2, wide, *hopper = perfsim.validate(
        Path(__file__).parents[2] / "benchmarks/unfitted.csv", jobs=1
    ).predictions
    assert all(abs(own.error_pct) < 10 for own in (fills_the_l2, *hopper)) and abs(wide.error_pct) < 25


@pytest.mark.parametrize(("heads", "measured"), [(8, 1166), (24, 1990), (40, 2809)])
def test_vllms_cache_write_does_not_grow_with_the_query_heads(heads, measured):
    """Timings from ai-dynamo/aiconfigurator."""
    workload = {"batch": 256, "heads_q": heads, "heads_kv": 4, "seq_q": 256, "causal": True, "page_size": 64}
    workload |= {"kv_append": True, "cache": "warm", "timing": "graph"}
    result = simulate("fa2", "a100", workload, {"varlen": True, "stack": "vllm"})
    assert result.time_us == pytest.approx(measured, rel=0.25)
    assert result.stages[0].name == "append" and 400 < result.stages[0].time_us < 750
    assert result.read_bytes("requested", "k_new") == result.write_bytes("requested", "k") == 256 * 256 * 4 * 256


def test_a_transferred_result_quotes_the_error_on_a_chip_that_was_left_out():
    lent = dict(re.findall(r"^\| `\w+` \| `(\w+)` \| \d+ \| ([\d.]+) \|", PAGE, re.M))
    for kernel, chip, lender in (("fa3", "h200", "h100"), ("fa2", "l40s", "a100")):
        result = simulate(kernel, chip, {"heads_q": 8, "seq_kv": 512})
        assert (result.basis, result.typical_error_pct) == ("transferred", float(lent[lender]))


def test_blackhole_mla_is_fastest_on_three_cores_a_head():
    """tt-metal issue 56785: 112, 80, 72, 80 and 92 us on 1, 2, 3, 4 and 6 cores."""
    workload = {"batch": 4, "heads_q": 128, "heads_kv": 1, "seq_kv": 1025, "head_dim": 576, "head_dim_v": 512}
    workload |= {"latent": True, "kv_dtype": "bfp8", "page_size": 64}
    config = {"tile_kv": 128, "head_slices": 4, "q_in_l1": True, "fidelity": "hifi4"}
    times = {
        n: simulate("tt-decode", "blackhole", workload, config | {"max_cores_per_head": n}).time_us
        for n in (1, 2, 3, 4, 6)
    }
    assert min(times, key=times.get) == 3
    assert times[6] / times[3] == pytest.approx(1.29, abs=0.12)


def test_blackhole_prefill_gains_nothing_from_gqa():
    workload = {"heads_q": 32, "seq_q": 4096, "causal": True, "dtype": "bfp8"}
    results = [
        simulate("tt-prefill", "blackhole", workload | {"heads_kv": n}, {"tile_q": 128, "tile_kv": 128})
        for n in (1, 8, 32)
    ]
    assert len({result.time_us for result in results}) == 1 and results[0].bound in ("dram", "noc")


@pytest.mark.xfail(strict=True, reason="it is predicted near 12 us; docs/accuracy.md lists this")
def test_a_short_tree_decode_on_wormhole_takes_7_to_10_us():
    assert 7 <= simulate("tt-decode", "wormhole-n150", SHORT).time_us <= 10


def test_that_short_decode_is_no_further_off_than_the_page_says():
    assert 7 <= simulate("tt-decode", "wormhole-n150", SHORT).time_us <= 13


@pytest.mark.parametrize("rounding", ["rtne", "rtna", "rtz"])
def test_moonmath_is_ahead_of_aiter_and_its_tail_split_helps(rounding):
    workload, config = {"batch": 2, "heads_q": 24, "seq_q": 8192}, {"rounding": rounding}
    split, whole = (simulate("moonmath", None, workload, config | {"tail_split": on}).time_us for on in (True, False))
    assert split < 0.97 * whole and split < simulate("aiter-v3", None, workload, config).time_us


@pytest.mark.parametrize(
    ("kernel", "config", "slope"), [("flashmla", {}, 54.5), ("typhoon-mla", {"form": "typhoon"}, 27.3)]
)
def test_mla_times_grow_with_the_prefix_within_15_percent_of_what_is_published(kernel, config, slope):
    """Nanoseconds a prefix token, from Table 3 of arXiv:2509.21081."""
    workload = {"model": "deepseek-v3", "batch": 128, "own_tokens": 312}
    short, long = (simulate(kernel, "h100", workload | {"shared_prefix": n}, config).time_us for n in (4759, 26472))
    assert 1000 * (long - short) / (26472 - 4759) == pytest.approx(slope, rel=0.15)
