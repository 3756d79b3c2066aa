import pytest
from calls import checked_output, operations
from nvidia_checks import (
    OTHER_CHIPS,
    SHARED_KEYS,
    assert_every_key_acts_or_says_why,
    assert_matches_torch,
    assert_sound,
    counted,
    main_launch,
    names,
    planned,
    tiles,
)

from kernels_ref import Refusal
from kernels_ref.ir import Matmul

NAME = "trtllm-gen"
GQA = {"heads_q": 8, "heads_kv": 2}
MLA = {"latent": True, "heads_kv": 1, "head_dim": 576, "head_dim_v": 512}


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({**GQA, "seq_q": "300|0|9", "seq_kv": "400|0|9", "causal": True, "sinks": True}, {}),
        ({**GQA, "seq_kv": "2000|10", "page_size": 64, "kv_append": True, "sinks": True}, {"stack": "vllm"}),
        ({"heads_q": 40, "heads_kv": 1, "seq_q": 3, "seq_kv": 900, "causal": True, "head_dim": 256}, {}),
        ({**GQA, "seq_kv": 1500, "window": 700, "dtype": "fp8"}, {}),
        ({**MLA, "heads_q": 12, "seq_kv": "1100|70", "page_size": 64, "kv_append": True}, {"stack": "sglang"}),
        ({**MLA, "heads_q": 128, "batch": 19, "seq_kv": 20}, {"splits": 1}),
        ({**MLA, "heads_q": 32, "seq_q": 2, "seq_kv": 700, "causal": True, "top_k": 600}, {}),
    ],
)
def test_the_output_is_the_oracles(workload, config):
    assert_sound(NAME, workload, config)


@pytest.mark.parametrize("queries", [1, 150])
def test_it_matches_pytorch(queries):
    assert_matches_torch(NAME, {**GQA, "seq_q": queries, "seq_kv": 1100, "causal": True})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
@pytest.mark.parametrize("workload", [GQA, MLA | {"heads_q": 4}])
def test_any_other_chip_runs_it_as_a_what_if(chip, workload):
    call = planned(NAME, workload | {"seq_kv": 600}, chip=chip)
    checked_output(call)
    assert call.what_if


@pytest.mark.parametrize(("width", "rows"), [(64, 256), (128, 256), (256, 128)])
def test_prefill_packs_no_heads_and_never_splits(width, rows):
    call = planned(NAME, {**GQA, "seq_q": 512, "seq_kv": "64k", "head_dim": width})
    assert (tiles(call), call.config["pack_gqa"], names(call)) == ((rows, 128), False, ["attention"])


@pytest.mark.parametrize(("group", "scores"), [(3, (128, 8, 128)), (20, (128, 32, 128)), (40, (64, 128, 128))])
def test_a_small_group_swaps_its_operands(group, scores):
    call = planned(NAME, {"batch": 148, "heads_q": group, "heads_kv": 1, "seq_kv": 1024})
    assert operations(call.launches[0], Matmul)[0].shape == scores


@pytest.mark.parametrize(
    ("batch", "keys", "splits", "merge"),
    [(1, 512, 1, "none"), (1, 4096, 8, "cluster"), (1, "64k", 74, "global memory"), (37, "64k", 2, "cluster")],
)
def test_splits_fill_one_wave_and_merge_with_no_launch(batch, keys, splits, merge):
    call = planned(NAME, {**GQA, "batch": batch, "seq_kv": keys})
    assert (call.config["splits"], call.plan.facts["merge"]) == (splits, merge)
    assert all(launch.chained for launch in call.launches[1:])
    assert bool(counted(call).written["partial"]) == (merge == "global memory")


def test_sglang_splits_a_short_cache_too():
    assert planned(NAME, {**GQA, "seq_kv": 512}, {"stack": "sglang"}).config["splits"] == 2


@pytest.mark.parametrize(
    ("heads", "batch", "keys", "rows", "two_cta", "pieces"),
    [
        (8, 256, 4096, 8, False, 1),
        (32, 256, 4096, 16, False, 1),
        (128, 4, 4096, 16, False, 1),
        (64, 8, "32k", 64, False, 1),
        (128, 64, 4096, 64, True, 1),
        (16, 64, 256, 16, False, 2),
        (16, 8, 256, 16, False, 4),
    ],
)
def test_mla_picks_its_kernel(heads, batch, keys, rows, two_cta, pieces):
    call = planned(NAME, MLA | {"heads_q": heads, "batch": batch, "seq_kv": keys})
    assert (tiles(call)[0], call.plan.facts["two_cta"], call.plan.facts["v_pieces"]) == (rows, two_cta, pieces)
    assert main_launch(call).launch.cluster == 1 + two_cta


def test_each_sixteen_heads_read_the_whole_cache_and_a_pair_reads_it_once():
    few, some, many = (counted(planned(NAME, MLA | {"heads_q": n, "batch": 256, "seq_kv": 512})) for n in (16, 32, 128))
    assert 2 * few.read["k"] == some.read["k"] == 2 * many.read["k"] == 2 * 256 * 512 * (576 + 512) * 2


@pytest.mark.parametrize(
    ("workload", "words"),
    [
        ({"head_dim": 96}, "head_dim is 96"),
        ({"softcap": 30}, "softcap"),
        ({"top_k": 4}, "without a latent cache, does not take top_k"),
        (MLA | {"window": 4}, "window is 4"),
        ({"kv_dtype": "int8"}, "kv_dtype is int8"),
    ],
)
def test_refusals(workload, words):
    with pytest.raises(Refusal, match=words):
        planned(NAME, workload)


@pytest.mark.parametrize(
    "workload",
    [
        {**GQA, "seq_q": 300},
        {**GQA, "seq_kv": 900, "kv_append": True},
        {**GQA, "seq_kv": "32k"},
        MLA | {"heads_q": 8, "seq_kv": 900},
    ],
)
def test_every_key_acts_or_says_why(workload):
    assert_every_key_acts_or_says_why(NAME, workload, SHARED_KEYS | {"stack": ["vllm", "sglang"]})
