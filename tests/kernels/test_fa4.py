import numpy as np
import pytest
from calls import checked_output, in_a_step
from nvidia_checks import (
    OTHER_CHIPS,
    STACK_KEYS,
    assert_every_key_acts_or_says_why,
    assert_matches_torch,
    assert_sound,
    counted,
    main_launch,
    names,
    order,
    planned,
    tiles,
)

import kernels_ref
from kernels_ref import Refusal
from kernels_ref._kernels.nvidia.tensor_memory import polynomial_exp
from perfsim import simulate

GQA = {"heads_q": 8, "heads_kv": 2}
LONG = {"heads_q": 16, "seq_q": "8k"}


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({"heads_q": 2, "seq_q": 700}, {}),
        ({"seq_q": 300, "seq_kv": 500, "causal": True, "head_dim": 256}, {}),
        ({**GQA, "seq_q": "70|0|9", "seq_kv": "300|0|5", "causal": True, "head_dim": 72, "window": 100}, {}),
        ({**GQA, "batch": 2, "seq_kv": 900, "page_size": 16, "kv_append": True, "sinks": True}, {"stack": "vllm"}),
        ({"seq_q": 300, "head_dim": 192, "head_dim_v": 128, "softcap": 2}, {"splits": 2}),
        ({"seq_q": 200, "causal": True, "dtype": "fp8"}, {}),
    ],
)
def test_the_output_is_the_oracles(workload, config):
    assert_sound("fa4", workload, config)


def test_it_matches_pytorch():
    assert_matches_torch("fa4", {**GQA, "seq_q": 150, "seq_kv": 300, "causal": True})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
def test_any_other_chip_runs_it_as_a_what_if(chip):
    call = planned("fa4", {"seq_q": 300, "head_dim": 64}, chip=chip)
    checked_output(call)
    assert call.what_if


def test_two_tiles_of_scores_and_two_outputs_fill_tensor_memory():
    call = planned("fa4", LONG)
    assert tiles(call) == (256, 128) and main_launch(call).footprint["tensor"].bytes == 256 * 1024
    assert tiles(planned("fa4", {"seq_q": 128})) == (128, 128)


@pytest.mark.parametrize(("width", "slots"), [(128, 3), (64, 10)])
def test_k_and_v_share_a_ring(width, slots):
    assert planned("fa4", LONG | {"causal": True, "head_dim": width}).plan.facts["kv_slots"] == slots


@pytest.mark.parametrize(
    ("workload", "config", "chip", "software"),
    [
        ({"head_dim": 64}, {}, "b200", 16),
        ({}, {}, "b200", 24),
        ({"causal": True, "head_dim": 192, "head_dim_v": 128}, {}, "b200", 8),
        ({"causal": True, "dtype": "fp8"}, {}, "gb200", 32),
        ({"heads_kv": 4}, {"varlen": True}, "b200", 8),
        ({}, {}, "b300", 0),
    ],
)
def test_some_of_each_rows_exps_are_a_polynomial(workload, config, chip, software):
    call = planned("fa4", LONG | workload, config, chip)
    assert call.config["software_exp"] == software
    assert in_a_step(call.launches[0], "exp") == 256 * (128 - software + 1)


def test_the_polynomial_is_within_its_stated_error_and_shows_in_the_output():
    x = np.linspace(-80, 6, 100_001, dtype=np.float32)
    assert 5e-5 < np.abs(polynomial_exp(x) / np.exp(x.astype(float)) - 1).max() < 1e-4
    assert polynomial_exp(np.array([-np.inf], np.float32)) == 0
    workload = {"seq_q": 130, "dtype": "fp16"}
    hard, soft = (checked_output(planned("fa4", workload, {"software_exp": n})) for n in (0, 128))
    assert (hard != soft).any()


def test_a_stale_maximum_changes_only_the_rounding_however_scores_grow():
    random = np.random.default_rng(0)
    q, v = np.ones((1, 1, 4, 64), np.float16), random.standard_normal((1, 1, 1024, 64)).astype(np.float16)
    k = (np.linspace(0, 4, 1024)[:, None] * np.ones((1, 1, 1, 64))).astype(np.float16)
    runs = [
        kernels_ref.execute("fa4", inputs={"q": q, "k": k, "v": v}, config={"rescale_threshold": lag}, check=True)
        for lag in (0, 8)
    ]
    assert all(run.check.passed for run in runs) and (runs[0].output != runs[1].output).any()


def test_a_pair_loads_k_and_v_once_and_each_reads_half():
    pair, alone = (planned("fa4", LONG, {"two_cta": own}) for own in (None, False))
    assert (pair.launches[0].cluster, alone.launches[0].cluster) == (2, 1)
    assert 2 * counted(pair).read["k"] == counted(alone).read["k"] == 16 * 32 * 8192 * 256
    assert in_a_step(alone.launches[0], "matmul") - in_a_step(pair.launches[0], "matmul") == 2 * 128 * 256


@pytest.mark.parametrize(
    ("change", "config"),
    [({"causal": True}, {}), ({"head_dim": 64}, {}), ({"seq_q": 256}, {}), ({}, {"varlen": True}), ({}, {"splits": 2})],
)
def test_other_calls_have_no_pairs(change, config):
    assert not planned("fa4", LONG | change, config).config["two_cta"]


def test_causal_tiles_go_longest_first_within_a_section_of_heads():
    first = order(planned("fa4", LONG | {"causal": True}))[:9]  # 50 MiB holds 8 heads of 4 MiB, as a power of two
    assert first == [*((0, head, 8192 - 256) for head in range(8)), (0, 0, 8192 - 512)]


def test_keys_are_split_only_on_request():
    decode = {**GQA, "batch": 2, "seq_kv": "32k"}
    assert names(planned("fa4", decode)) == ["attention"]
    served = planned("fa4", decode, {"stack": "vllm"})
    assert (served.config["splits"], names(served)) == (148 // 4, ["attention", "merge"])
    assert planned("fa4", decode | {"seq_kv": 512}, {"stack": "vllm"}).config["splits"] == 1


def test_twice_the_exp_rate_pays_most_at_narrow_heads():
    def gain(width):
        b200, b300 = (simulate("fa4", chip, LONG | {"head_dim": width}).time_us for chip in ("b200", "b300"))
        return b200 / b300

    assert gain(64) > gain(128) > 1


@pytest.mark.parametrize(
    ("workload", "config", "words"),
    [
        ({"head_dim": 160}, {}, "head_dim is 160"),
        ({"dtype": "fp32"}, {}, "dtype is fp32"),
        ({"latent": True}, {}, "trtllm-gen"),
        ({"top_k": 4}, {}, "does not take top_k"),
        ({"dtype": "fp8"}, {"rescale_threshold": 8}, "overflow fp8"),
    ],
)
def test_refusals(workload, config, words):
    with pytest.raises(Refusal, match=words):
        planned("fa4", workload, config)


@pytest.mark.parametrize("workload", [{"heads_q": 2, "seq_q": 600}, {**GQA, "seq_kv": 900, "kv_append": True}])
def test_every_key_acts_or_says_why(workload):
    # The threshold changes the numbers alone, which another test shows.
    own = {"two_cta": [True, False], "software_exp": [0, 40], "rescale_threshold": []}
    assert_every_key_acts_or_says_why("fa4", workload, STACK_KEYS | own)
