from dataclasses import replace

import numpy as np
import pytest
from calls import checked_output
from nvidia_checks import counted, planned

import kernels_ref
from hwspecs import chip_names
from kernels_ref import Attention, Refusal, Workload, kernel_names, load_kernel

GQA = {"heads_q": 6, "heads_kv": 2, "head_dim": 64}
CHUNKED = ["flash", "fa2", "fa3", "fa4", "flashinfer", "trtllm-gen"]
Q, K, V = np.random.default_rng(0).standard_normal((3, 2, 3, 50, 16))


def test_a_sink_scales_the_output_by_the_sigmoid_of_the_log_sum_exp():
    sinks = np.array([2.0, -np.inf, 900])
    lse = np.log(np.exp(Q @ K.swapaxes(2, 3) / 4).sum(axis=-1, keepdims=True))
    share = np.exp(-np.logaddexp(0, sinks[:, None, None] - lse))
    found = kernels_ref.attention(Q, K, V, sinks=sinks, config={"splits": 3, "tile_kv": 16})
    np.testing.assert_allclose(found, kernels_ref.attention(Q, K, V) * share, atol=1e-12)


@pytest.mark.parametrize("causal", [True, False])
def test_chunks_are_separate_sequences(causal):
    parts = [kernels_ref.attention(*(own[:, :, n : n + 20] for own in (Q, K, V)), causal=causal) for n in (0, 20, 40)]
    found = kernels_ref.attention(Q, K, V, causal=causal, attention_chunk=20, config={"tile_q": 8, "tile_kv": 8})
    np.testing.assert_allclose(found, np.concatenate(parts, axis=2), atol=1e-12)


@pytest.mark.parametrize("chip", chip_names())
def test_flash_has_both_on_every_chip(chip):
    workload = GQA | {"seq_q": "50|1", "seq_kv": "90|1500", "causal": True, "sinks": True, "attention_chunk": 800}
    checked_output(planned("flash", workload, chip=chip))


@pytest.mark.parametrize("kernel", CHUNKED)
@pytest.mark.parametrize(
    "shape",
    [
        {"seq_q": 200, "seq_kv": 330, "causal": True, "attention_chunk": 150},
        {"seq_q": 200, "seq_kv": 190, "attention_chunk": 70, "window": 100},
        {"seq_kv": "3000|1700|5", "page_size": 16, "kv_append": True, "attention_chunk": 1600},
    ],
)
def test_vendors_kernels_take_chunks(kernel, shape):
    checked_output(planned(kernel, GQA | shape))


@pytest.mark.parametrize("kernel", CHUNKED)
def test_a_decode_costs_what_its_chunk_alone_would(kernel):
    chunked, alone = (
        counted(planned(kernel, GQA | own))
        for own in ({"seq_kv": 4 * 8192 + 3000, "attention_chunk": 8192}, {"seq_kv": 3000})
    )
    assert 0 <= chunked.read["k"] - alone.read["k"] <= 192 * 2 * 128  # a block of keys may begin before the chunk


@pytest.mark.parametrize("kernel", ["fa3", "fa4", "trtllm-gen"])
@pytest.mark.parametrize("shape", [{"seq_q": 100, "causal": True, "dtype": "fp8"}, {"seq_kv": 2000}])
def test_vendors_kernels_take_sinks_at_no_cost_in_products(kernel, shape):
    call = planned(kernel, GQA | shape | {"sinks": True}, {"pack_gqa": True})
    checked_output(call)
    assert counted(call).flops == counted(planned(kernel, GQA | shape, {"pack_gqa": True})).flops


@pytest.mark.parametrize("kernel", kernel_names())
@pytest.mark.parametrize("feature", [{"top_k": 8}, {"sinks": True}, {"attention_chunk": 8}])
def test_a_feature_is_carried_out_or_refused(kernel, feature):
    try:
        call = planned(kernel, {"seq_kv": 20} | feature)
    except Refusal as refusal:
        assert next(iter(feature)) in str(refusal)
    else:
        checked_output(call)


def test_a_users_own_field_of_such_a_name_keeps_its_meaning():
    class Streaming(Workload):
        sinks: int = 4

    class Problem(Attention):
        workload_type = Streaming

    kernel = replace(load_kernel("flash"), name="mine", problem=Problem, takes=())
    run = kernels_ref.execute(kernel, {"seq_kv": 40}, check=True)
    assert run.workload.sinks == 4 and "sinks" not in run.inputs and run.check.passed
