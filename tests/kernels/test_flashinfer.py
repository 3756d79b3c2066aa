from collections import Counter

import pytest
from nvidia_checks import (
    OTHER_CHIPS,
    assert_matches_torch,
    assert_sound,
    counted,
    main_launch,
    names,
    order,
    planned,
    tiles,
)

from kernels_ref import Refusal

GQA = {"heads_q": 6, "heads_kv": 2}
MLA = {"heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "latent": True}
BACKENDS = pytest.mark.parametrize("backend", ["fa2", "fa3"])


@BACKENDS
@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({**GQA, "seq_q": 150, "seq_kv": 333, "causal": True, "head_dim": 64}, {}),
        ({**GQA, "seq_kv": "700|0|3", "page_size": 5, "kv_append": True, "head_dim": 192, "head_dim_v": 128}, {}),
        ({**GQA, "seq_q": "70|0|9", "seq_kv": "40|5|300", "causal": True, "layout": "bshd"}, {"splits": 7}),
        ({**GQA, "seq_q": 70, "seq_kv": 600, "causal": True, "window": 300, "softcap": 5}, {"pack_gqa": True}),
        ({**GQA, "seq_kv": 500, "window": 250, "shared_prefix": 300}, {"tile_kv": 48, "pack_gqa": False}),
        ({**MLA, "heads_q": 70, "seq_q": "2|1", "seq_kv": "150|7", "causal": True, "page_size": 1}, {}),
        ({**MLA, "heads_q": 40, "seq_q": 5, "seq_kv": 2, "causal": True}, {"splits": 2, "stages": 1}),
        ({**GQA, "batch": 2, "seq_kv": 0}, {}),
        ({**MLA, "seq_q": 0, "seq_kv": 9}, {}),
    ],
)
def test_matches_the_oracle(workload, config, backend):
    assert_sound("flashinfer", workload, {**config, "backend": backend})


@pytest.mark.parametrize(("types", "backend"), [({"kv_dtype": "fp8"}, "fa2"), ({"dtype": "fp8"}, "fa3")])
def test_fp8_picks_the_back_end_that_has_it(types, backend):
    workload = {**GQA, "seq_q": 3, "seq_kv": 300, **types}
    assert planned("flashinfer", workload).config["backend"] == backend
    assert_sound("flashinfer", workload)


@BACKENDS
def test_matches_torch(backend):
    assert_matches_torch("flashinfer", {**GQA, "seq_q": 70, "seq_kv": 300, "causal": True}, {"backend": backend})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
def test_runs_on_other_chips(chip):
    for backend in ("fa2", "fa3"):
        assert_sound("flashinfer", {"seq_q": 40, "seq_kv": 200, "head_dim": 256}, {"backend": backend}, chip)
    assert_sound("flashinfer", {**MLA, "heads_q": 8, "seq_kv": 100}, chip=chip)


@pytest.mark.parametrize(
    ("chip", "workload", "generation", "expected"),
    [
        ("h100", {"heads_q": 16, "heads_kv": 1}, "flashinfer", (16, 128)),
        ("h100", {"heads_q": 17, "heads_kv": 1}, "flashinfer", (64, 128)),
        ("h100", {"heads_q": 65, "heads_kv": 1}, "flashinfer", (128, 64)),
        ("l40s", {}, "flashinfer", (16, 64)),
        ("a100", {"seq_q": 512}, "flashinfer", (128, 64)),
        ("a100", {"seq_q": 512, "head_dim": 256}, "flashinfer", (64, 32)),
        ("h100", {"seq_q": 512, "causal": True}, "flashinfer-hopper", (128, 128)),
        ("h100", {"seq_q": 512, "head_dim": 64}, "flashinfer-hopper", (192, 128)),
        ("h20", {"seq_q": 512, "page_size": 16}, "flashinfer-hopper", (128, 96)),
        ("h100", MLA, "flashinfer-mla", (64, 64)),
        ("a100", MLA, "flashinfer-mla", (64, 32)),
        ("l40s", MLA, "flashinfer-mla", (64, 16)),
    ],
)
def test_kernel_and_tiles(chip, workload, generation, expected):
    s = planned("flashinfer", {"seq_kv": 512, **workload}, chip=chip)
    assert (s.plan.generation, tiles(s)) == (generation, expected)


@pytest.mark.parametrize(
    ("batch", "keys", "page", "chunk", "splits"),
    [
        (1, 1024, 1, 128, 8),
        (1, 8192, 1, 249, 33),
        (1, 8192, 16, 256, 32),
        (16, 8192, 1, 4096, 2),
        (17, 8192, 1, 8192, 1),
    ],
)
def test_chunks_are_the_shortest_that_fit_one_wave(batch, keys, page, chunk, splits):
    # 264 slots over 8 KV heads leave 33 for each.
    s = planned("flashinfer", {"batch": batch, "heads_q": 32, "heads_kv": 8, "seq_kv": keys, "page_size": page})
    assert (s.plan.facts["chunk_keys"], s.config["splits"], "merge" in names(s)) == (chunk, splits, splits > 1)
    assert counted(s).read["k"] == batch * 8 * keys * 128 * 2


def test_hopper_neither_packs_nor_splits():
    s = planned("flashinfer", {"heads_q": 8, "heads_kv": 2, "seq_q": 4, "seq_kv": "64k"})
    assert (names(s), len(order(s))) == (["attention"], 8)
    assert counted(s).read["k"] == 8 * 65536 * 128 * 2


def test_hopper_gives_the_longest_sequence_first_to_the_least_loaded_sm():
    s = planned("flashinfer", {"heads_q": 50, "seq_q": "4|130", "seq_kv": "100|9000", "causal": True})
    assert order(s)[:4] == [(1, 0, 128), (1, 0, 0), (0, 0, 0), (1, 1, 128)]
    cores = main_launch(s).launch.items.core.tolist()
    assert cores[:134] == [*range(132), 2, 5]  # the second round goes to those that got the short sequence


def test_mla_pairs_thread_blocks_and_can_leave_a_short_second_round():
    # 16 x 4,096 keys over 66 pairs round up to chunks of 1,024, which fit one round. 24 requests give 72 of 1,536.
    even, uneven = (planned("flashinfer", {**MLA, "batch": b, "heads_q": 128, "seq_kv": 4096}) for b in (16, 24))
    assert even.plan.facts == {"chunk_keys": 1024, "cluster_size": 2}
    assert Counter(Counter(main_launch(even).launch.items.core.tolist()).values()) == {1: 128}
    assert Counter(Counter(main_launch(uneven).launch.items.core.tolist()).values()) == {1: 120, 2: 12}
    assert counted(even).read["k"] == 2 * 16 * 4096 * 576 * 2
    assert even.placed[-1].launch.chained


@pytest.mark.parametrize(
    ("workload", "backend", "text"),
    [
        ({"head_dim": 96}, None, "head_dim is 96 and head_dim_v 96, but flashinfer takes 64/64, 128/128, 192/128"),
        ({"dtype": "fp8"}, "fa2", "dtype is fp8, but flashinfer's fa2 back end takes fp16 or bf16"),
        ({"kv_dtype": "fp8"}, "fa3", "kv_dtype is fp8, but with dtype bf16 flashinfer's fa3 back end takes"),
        ({"latent": True}, None, "with a latent cache flashinfer takes 576 and 512"),
        ({**MLA, "window": 4}, None, "window is 4, but flashinfer has no window for a latent cache"),
        ({**MLA, "dtype": "fp8"}, None, "dtype is fp8, but flashinfer's MLA kernel takes fp16 or bf16"),
    ],
)
def test_refusals(workload, backend, text):
    with pytest.raises(Refusal, match=text):
        planned("flashinfer", workload, {"backend": backend})
