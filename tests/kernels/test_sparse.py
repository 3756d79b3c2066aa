"""Attention with top_k: the selection, and the kernels that gather it."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from calls import checked_output, in_a_step
from nvidia_checks import OTHER_CHIPS, SHARED_KEYS, assert_every_key_acts_or_says_why, counted, names, planned

import kernels_ref
from hwspecs import InputError, chip_names
from kernels_ref import Refusal, load_kernel
from perfsim import simulate

DECODE = {"heads_q": 128, "top_k": 2048, "kv_dtype": "fp8", "page_size": 64}


def drawn(**workload):
    problem = load_kernel("flash").pose({"head_dim": 1} | workload)
    return problem.generate(0)["indices"]


@pytest.mark.parametrize("mask", [{}, {"causal": True}, {"causal": True, "window": 50}, {"attention_chunk": 40}])
@pytest.mark.parametrize("overlap", [0, 0.7])
def test_each_query_selects_as_many_different_visible_keys_as_it_may(mask, overlap):
    for token, keys in enumerate(drawn(seq_q=90, seq_kv=100, top_k=33, top_k_overlap=overlap, **mask)[0]):
        at, every = token + 10, np.arange(100)
        seen = every[(every <= at) | ("causal" not in mask)][-mask.get("window", 100) :]
        seen = seen[seen // mask.get("attention_chunk", 100) == at // mask.get("attention_chunk", 100)]
        assert len(set(keys[keys >= 0]) & set(seen)) == (keys >= 0).sum() == min(33, len(seen))


@pytest.mark.parametrize("overlap", [0, 0.5, 1])
@pytest.mark.parametrize("queries", [40, 3000])
def test_neighbours_overlap_as_stated(overlap, queries):
    lists = drawn(seq_q=queries, seq_kv=8192, top_k=512, top_k_overlap=overlap)[0]
    shared = np.mean([np.isin(one, other).mean() for one, other in pairwise(lists)])
    assert shared == pytest.approx(overlap + (1 - overlap) / 16, abs=0.015)


def test_random_queries_touch_as_many_keys_as_chance_says_and_overlap_saves_bytes():
    workload = {"heads_q": 64, "seq_q": 16, "seq_kv": "32k", "top_k": 2048}
    apart, alike = (simulate("flashmla", "h100", workload | {"top_k_overlap": own}) for own in (0, 1))
    assert apart.read_bytes("requested", "k") == alike.read_bytes("requested", "k") == 16 * 2048 * 1152
    assert apart.compulsory_bytes["k"] == pytest.approx(32768 * (1 - (15 / 16) ** 16) * 1152, rel=0.01)
    assert apart.read_bytes("dram", "k") == pytest.approx(apart.compulsory_bytes["k"], rel=0.01)
    assert alike.read_bytes("dram", "k") == 2048 * 1152


@pytest.mark.parametrize("chip", chip_names())
def test_flash_gathers_on_every_chip(chip):
    workload = {"heads_q": 6, "heads_kv": 2, "seq_q": "4|2", "seq_kv": "700|9", "causal": True, "head_dim": 32}
    checked_output(planned("flash", workload | {"top_k": 600, "page_size": 16, "sinks": True}, chip=chip))


@pytest.mark.parametrize("config", [{}, {"splits": 3, "tile_kv": 8}, {"splits": 2, "tile_kv": 8, "reduce": "tree"}])
@pytest.mark.parametrize("paged", [False, True])
def test_given_indices_may_repeat_be_absent_or_lie_past_the_end(config, paged):
    random = np.random.default_rng(1)
    q, (k, v) = random.standard_normal((3, 4, 5, 16)), random.standard_normal((2, 3, 2, 48, 16))
    indices = random.integers(-1, 52, (3, 5, 30))
    indices[0, 1], indices[1, 2, 3:], sinks = -1, -1, random.standard_normal(4)
    valid, expected = (indices >= 0) & (indices < 48), np.zeros_like(q)
    for b, head, token in np.ndindex(q.shape[:3]):
        own = indices[b, token][valid[b, token]]
        weights = np.exp(k[b, head // 2, own] @ q[b, head, token] / 4)
        expected[b, head, token] = weights @ v[b, head // 2, own] / (weights.sum() + np.exp(sinks[head]))
    arrays = {"k": k, "v": v, "indices": indices, "sinks": sinks}
    if paged:
        table = random.permutation(18)
        pools = {
            n: arrays[n].reshape(3, 2, 6, 8, 16).swapaxes(1, 2).reshape(18, 2, 8, 16)[table.argsort()] for n in "kv"
        }
        arrays |= pools | {"block_table": table.reshape(3, 6)}
    np.testing.assert_allclose(kernels_ref.attention(q, config=config, **arrays), expected, atol=1e-12)
    result = simulate("flash", "h100", config=config, inputs={"q": q} | arrays, check=True)
    assert result.check["passed"] and result.flops == valid.sum() * 4 * 2 * 32
    assert result.read_bytes("requested", "k") == valid.sum() * 2 * 16 * 8
    assert (
        result.read_bytes("dram", "k") == sum(len(set(own[ok])) for own, ok in zip(indices, valid, strict=True)) * 256
    )


def test_with_room_for_every_key_it_is_dense_attention():
    run = kernels_ref.execute("flash", {"heads_q": 2, "seq_q": 20, "causal": True, "top_k": 64, "dtype": "fp64"})
    np.testing.assert_allclose(run.output, kernels_ref.attention(*(run.inputs[n] for n in "qkv"), causal=True))


@pytest.mark.parametrize(
    ("indices", "words"),
    [
        (np.full((1, 2, 3), -2), r"indices\[0, 0, 0\] is -2"),
        (np.zeros((2, 3), int), "three axes"),
        (np.zeros((1, 1, 3), int), r"needs \(1, 2, 3\)"),
        (np.zeros((1, 2, 3)), "whole numbers"),
    ],
)
def test_bad_indices_are_named(indices, words):
    with pytest.raises(InputError, match=words):
        kernels_ref.attention(*np.ones((3, 1, 1, 2, 8)), indices=indices)


def test_too_many_queries_are_refused_at_once():
    with pytest.raises(Refusal, match="limit"):
        planned("flash", {"batch": 4096, "seq_q": "64k", "top_k": 64})


@pytest.mark.parametrize("chip", ["h100", "b200"])
@pytest.mark.parametrize(
    "workload",
    [
        {"heads_q": 128, "seq_q": 3, "seq_kv": "300|2", "causal": True},
        {"heads_q": 16, "seq_q": 2, "seq_kv": 100, "dtype": "fp16"},
        DECODE | {"seq_q": 2, "seq_kv": "700|0|90", "causal": True, "kv_append": True},
        DECODE | {"seq_kv": 600, "head_dim": 512, "sinks": True},
    ],
)
def test_flashmla_matches_the_oracle(chip, workload):
    call = planned("flashmla", workload | {"top_k": 256}, chip=chip)
    checked_output(call)
    assert not call.what_if


@pytest.mark.parametrize("chip", OTHER_CHIPS)
@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_other_chips_run_flashmla_too(chip, cache):
    checked_output(planned("flashmla", {"heads_q": 128, "seq_kv": 90, "top_k": 64, "kv_dtype": cache}, chip=chip))


def test_a_short_cache_saves_loads_but_no_products():
    short, full = (counted(planned("flashmla", {"heads_q": 64, "seq_kv": n, "top_k": 2048})) for n in (100, 5000))
    assert (short.read["k"], full.read["k"], short.flops) == (100 * 1152, 2048 * 1152, full.flops)


@pytest.mark.parametrize(
    ("chip", "change", "a_key"),
    [
        ("h100", {}, 656),
        ("h100", {"head_dim": 512}, 584),
        ("b200", {}, 2 * 656),
        ("h100", {"kv_dtype": "bf16"}, 2 * 1152),
        ("b200", {"kv_dtype": "bf16"}, 2 * (576 + 512)),
    ],
)
def test_the_bytes_of_a_key_for_128_heads(chip, change, a_key):
    assert (
        counted(planned("flashmla", DECODE | {"batch": 64, "seq_kv": "8k"} | change, chip=chip)).read["k"]
        == 64 * 2048 * a_key
    )


def test_the_decode_schedule_is_the_dense_one_and_a_cluster_halves_the_dequantising():
    paired, alone = (planned("flashmla", DECODE | {"batch": 64, "seq_kv": "8k", "heads_q": n}) for n in (128, 64))
    facts = paired.plan.facts
    assert (facts["parts"], facts["budget_pages"], facts["busy_parts"], names(paired)) == (66, 41, 64, ["attention"])
    assert in_a_step(alone.launches[0], "alu", 2) - in_a_step(paired.launches[0], "alu", 2) == 64 * 576 * 11 / 2
    assert names(planned("flashmla", DECODE | {"batch": 148, "seq_kv": "8k"}, chip="b200")) == ["attention"] * 2


def test_an_fp8_entry_scales_each_group_and_keeps_its_rotated_part_in_bf16():
    k = np.random.default_rng(0).standard_normal((1, 1, 70, 576)).astype(np.float32)
    k[..., :128] *= 1e4
    inputs = {"q": np.zeros((1, 64, 1, 576), ml_dtypes.bfloat16), "k": k, "indices": np.arange(64)[None, None]}
    kept = kernels_ref.execute("flashmla", {"kv_dtype": "fp8", "latent": True}, inputs=inputs).inputs["k"]
    error = np.abs(kept - k) / np.maximum(np.abs(k), np.where(np.arange(576) < 128, 10, 1e-3))
    assert 2**-5 < error[..., :512].max() <= 2**-4 and error[..., 512:].max() <= 2**-8


@pytest.mark.parametrize("cache", ["bf16", "fp8"])
def test_every_key_acts_or_says_why(cache):
    workload = {"heads_q": 128, "seq_kv": 900, "top_k": 512, "kv_dtype": cache}
    assert_every_key_acts_or_says_why("flashmla", workload, SHARED_KEYS)
