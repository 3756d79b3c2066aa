from collections import Counter

import pytest
from calls import operations
from nvidia_checks import (
    OTHER_CHIPS,
    SHARED_KEYS,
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

from kernels_ref import Refusal
from kernels_ref.ir import Matmul
from perfsim import simulate

GQA = {"heads_q": 6, "heads_kv": 2}
MLA = {"heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "latent": True}
DECODE = {"heads_q": 32, "heads_kv": 8, "seq_kv": 8192, "page_size": 16}
UNEQUAL = {"seq_q": 200, "head_dim": 192, "head_dim_v": 128}
BACKENDS = pytest.mark.parametrize("backend", ["fa2", "fa3"])


@BACKENDS
@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({**GQA, "seq_q": 150, "seq_kv": 333, "causal": True, "head_dim": 64}, {}),
        ({**GQA, "seq_kv": "700|0|3", "page_size": 5, "kv_append": True, "head_dim": 256}, {}),
        ({**GQA, "seq_q": 9, "seq_kv": "200|3", "head_dim": 192, "head_dim_v": 128}, {}),
        ({**GQA, "seq_kv": "100|0|3"}, {"use_cuda_graph": True}),
        ({**GQA, "seq_kv": "300|7", "page_size": 16}, {"use_tensor_cores": False, "fixed_split_size": 5}),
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


@pytest.mark.parametrize(
    ("config", "chunk", "splits"),
    [
        ({"fixed_split_size": 100}, 1600, 6),
        ({"disable_split_kv": True}, 8192, 1),
        ({"disable_split_kv": True, "fixed_split_size": 100, "use_cuda_graph": True}, 8192, 1),
    ],
)
def test_a_caller_sets_the_chunks(config, chunk, splits):
    s = planned("flashinfer", DECODE, config)
    assert (s.plan.facts["chunk_keys"], len(order(s)), "merge" in names(s)) == (chunk, 8 * splits, splits > 1)


@pytest.mark.parametrize(("splits", "key", "value"), [(4, "fixed_split_size", 128), (1, "disable_split_kv", "true")])
def test_a_count_of_splits_is_turned_into_a_real_argument(splits, key, value):
    asked, followed = (planned("flashinfer", DECODE, config) for config in ({"splits": splits}, {key: value}))
    assert asked.plan.notes[0].endswith(f"{key}={value}.") and not followed.plan.notes
    assert (followed.plan.facts, followed.config["splits"]) == (asked.plan.facts, splits)


def test_a_plan_for_a_graph_merges_even_one_chunk():
    plain, graph = (planned("flashinfer", {**DECODE, "batch": 32}, {"use_cuda_graph": on}) for on in (False, True))
    assert (names(plain), names(graph), graph.config["splits"]) == (["attention"], ["attention", "merge"], 1)
    assert counted(graph).written["partial"] == counted(graph).read["partial"] == 32 * 32 * 130 * 4


@pytest.mark.parametrize(("config", "merges"), [({}, True), ({"use_cuda_graph": False}, False)])
def test_a_call_that_is_timed_in_a_graph_is_planned_for_one(config, merges):
    result = simulate("flashinfer", None, {**GQA, "seq_kv": 100}, config, timing="graph")
    launched = "merge" in [stage.name for stage in result.stages]
    assert (result.config["use_cuda_graph"], launched, result.notes) == (merges, merges, [])


def test_decode_without_tensor_cores_pads_no_rows_and_is_not_calibrated():
    s = planned("flashinfer", DECODE, {"use_tensor_cores": False})
    assert counted(s).flops == s.problem.flops == counted(planned("flashinfer", DECODE)).flops // 4
    assert {s.chip.rate("matmul", op.format, op.mode).unit for op in operations(s.launches[0], Matmul)} == {"cuda"}
    assert simulate("flashinfer", None, DECODE, {"use_tensor_cores": False}).basis == "transferred"


@pytest.mark.parametrize(
    ("workload", "keys", "staged"),
    [({"seq_q": 128}, 32, True), ({"seq_q": 128, "head_dim": 64}, 64, False), ({"seq_q": 16}, 128, False)],
)
def test_the_fa2_back_end_stages_an_fp8_cache_in_16_bits(workload, keys, staged):
    s = planned("flashinfer", {"seq_kv": 512, "kv_dtype": "fp8", **workload}, chip="l40s")
    rows, width = s.config["tile_q"], s.problem.workload.head_dim
    assert (s.config["tile_kv"], s.scratch_bytes) == (keys, 2 * rows * width + (2 + 2 * staged) * keys * width)


def test_mla_widens_an_fp8_cache_in_shared_memory():
    workload = {**MLA, "heads_q": 16, "seq_kv": 200, "kv_dtype": "fp8"}
    s = planned("flashinfer", workload)
    assert (tiles(s), s.config["stages"], counted(s).read["k"]) == ((64, 64), 2, 200 * 576)
    assert s.scratch_bytes == 64 * 576 * (2 + 2 * 1 + 2)  # Q, two stages of fp8, and one block widened
    assert_sound("flashinfer", workload)


@pytest.mark.parametrize(
    ("width", "unpaged", "stages", "paged"),
    [(64, (192, 128), 4, (192, 128)), (128, (128, 192), 2, (128, 128)), (256, (128, 128), 2, (128, 64))],
)
@pytest.mark.parametrize("causal", [False, True])
def test_hopper_has_tiles_of_its_own_for_fp8(width, unpaged, stages, paged, causal):
    workload = {"seq_q": 512, "head_dim": width, "dtype": "fp8", "causal": causal}
    plans = planned("flashinfer", workload), planned("flashinfer", {**workload, "page_size": 16})
    assert [(tiles(s), s.config["stages"]) for s in plans] == [(unpaged, stages), (paged, 2)]
    assert counted(plans[0]).written["out"] == 512 * width * 2


def test_hopper_has_no_paged_or_fp8_kernel_for_unequal_widths():
    paged, fp8 = {**UNEQUAL, "page_size": 16}, {**UNEQUAL, "dtype": "fp8"}
    assert planned("flashinfer", UNEQUAL).config["backend"] == "fa3"
    assert "takes the fa2 back end" in planned("flashinfer", paged).plan.notes[0]
    with pytest.raises(Refusal, match=r"page_size is 16, but .* Set backend=fa2"):
        planned("flashinfer", paged, {"backend": "fa3"})
    assert_sound("flashinfer", paged, {"backend": "fa2"})
    with pytest.raises(Refusal, match=r"dtype is fp8, but .* Use the kernel fa3"):
        planned("flashinfer", fp8)
    assert_sound("fa3", fp8)


def test_the_hopper_planner_ignores_a_window():
    workload = {"heads_q": 16, "seq_q": "8k", "causal": True}
    plain, windowed = (planned("flashinfer", {**workload, "window": window}) for window in (None, 1024))
    cores = [main_launch(s).launch.items.core.tolist() for s in (plain, windowed)]
    assert cores[0] == cores[1]
    # Under the window nearly all tiles take equally long, so the longest list sets the time.
    assert max(Counter(cores[1]).values()) > 1.25 * len(cores[1]) / 132


def test_the_hopper_back_end_on_another_chip_is_a_what_if():
    assert [planned("flashinfer", {}, {"backend": name}, "a100").what_if for name in ("fa2", "fa3")] == [False, True]


@pytest.mark.parametrize(
    ("workload", "beside"),
    [
        ({**GQA, "seq_kv": 900, "page_size": 16}, {}),
        ({**GQA, "seq_kv": 900}, {"disable_split_kv": True}),
        ({**GQA, "seq_kv": 900}, {"fixed_split_size": 200}),
        ({**GQA, "seq_kv": 900, "page_size": 16, "window": 100}, {"splits": 1}),
        ({"heads_q": 2, "seq_q": 100}, {"backend": "fa2"}),
        ({**GQA, "seq_q": 150, "causal": True}, {}),
        ({**MLA, "heads_q": 16, "seq_kv": 150}, {}),
    ],
)
def test_every_key_acts_or_says_why(workload, beside):
    switches = {key: [True, False] for key in ("use_tensor_cores", "disable_split_kv", "use_cuda_graph")}
    values = SHARED_KEYS | switches | {"backend": ["fa2", "fa3"], "fixed_split_size": [8, 128]}
    assert_every_key_acts_or_says_why("flashinfer", workload, values, beside)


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
        ({**MLA, "dtype": "fp16", "kv_dtype": "fp8"}, None, "an fp8 cache only with dtype bf16 .* Use kv_dtype fp16"),
        ({**MLA, "kv_dtype": "fp8"}, "fa2", "only with dtype bf16 and Hopper's backend, fa3. Use kv_dtype bf16"),
    ],
)
def test_refusals(workload, backend, text):
    with pytest.raises(Refusal, match=text):
        planned("flashinfer", workload, {"backend": backend})
