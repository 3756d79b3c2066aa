import ml_dtypes
import numpy as np
import pytest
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

from kernels_ref import Refusal, attention, execute, load_kernel, quantize
from perfsim import simulate

GQA = {"heads_q": 6, "heads_kv": 2}
MLA = {"heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "latent": True}
SGLANG = {"varlen": True, "stack": "sglang"}


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({**GQA, "batch": 2, "seq_q": 250, "seq_kv": 333, "causal": True, "head_dim": 40}, {}),
        ({**GQA, "seq_kv": "900|0|3", "page_size": 1, "kv_append": True}, SGLANG),
        ({**GQA, "seq_q": "70|2", "seq_kv": "90|600", "head_dim": 160, "head_dim_v": 104, "kv_append": True}, SGLANG),
        ({**GQA, "seq_q": "70|0|9", "seq_kv": "40|5|300", "causal": True, "layout": "bshd"}, {"splits": 9}),
        ({**GQA, "seq_q": 70, "seq_kv": 900, "causal": True, "window": 600, "softcap": 5}, {"pack_gqa": False}),
        ({**GQA, "seq_q": 100, "seq_kv": 300, "page_size": 128, "shared_prefix": 128}, {"stages": 1}),
        ({**GQA, "seq_q": 30, "seq_kv": 500, "dtype": "fp8"}, {}),
        ({**GQA, "seq_kv": 800, "kv_dtype": "fp8"}, {"tile_q": 16, "tile_kv": 48}),
        ({**MLA, "heads_q": 70, "seq_kv": "400|7", "page_size": 1, "kv_append": True}, SGLANG),
        ({"batch": 140, "seq_kv": 3, "head_dim": 8}, SGLANG),
        ({**GQA, "batch": 2, "seq_kv": 0}, SGLANG),
        ({"seq_q": 0, "seq_kv": 900}, {}),
    ],
)
def test_matches_the_oracle(workload, config):
    assert_sound("fa3", workload, config)


def test_matches_torch():
    assert_matches_torch("fa3", {**GQA, "seq_q": 70, "seq_kv": 700, "causal": True})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
def test_runs_on_other_chips(chip):
    assert_sound("fa3", {"seq_q": 40, "seq_kv": 200, "head_dim": 256}, chip=chip)
    assert_sound("fa3", {**MLA, "heads_q": 8, "seq_kv": 100}, chip=chip)


@pytest.mark.parametrize(
    ("width", "rows", "plain", "causal", "gathered", "fp8"),
    [
        (64, 192, 192, 128, 128, 160),
        (96, 192, 144, 144, 128, 128),
        (128, 128, 176, 128, 128, 224),
        (192, 128, 112, 112, 96, 160),
        (256, 128, 80, 80, 80, 128),
    ],
)
def test_tiles(width, rows, plain, causal, gathered, fp8):
    for keys, change in (
        (plain, {}),
        (causal, {"causal": True}),
        (gathered, {"page_size": 1}),
        (fp8, {"dtype": "fp8"}),
    ):
        s = planned("fa3", {"heads_q": 32, "seq_q": 1024, "head_dim": width, **change})
        assert (tiles(s), main_launch(s).resident) == ((rows, keys), 1)


def test_fp8_inputs_write_bf16():
    s = planned("fa3", {"heads_q": 16, "seq_q": "8k", "dtype": "fp8"})
    assert counted(s).written["out"] == s.problem.compulsory_bytes["out"] == 33_554_432

    done = execute("fa3", {"seq_q": 20, "seq_kv": 50, "dtype": "fp8"}, check=True)
    values = done.output.astype(np.float32)
    assert done.check.passed and done.output.dtype == ml_dtypes.bfloat16
    assert (quantize(values, "fp8") != values).mean() > 0.8
    q, k, v = (done.inputs[name].astype(ml_dtypes.float8_e4m3fn) for name in "qkv")
    assert attention(q, k, v, kernel="fa3").tobytes() == done.output.tobytes()
    assert attention(q, k, v).dtype == q.dtype


def test_the_oracle_allows_a_bf16_output_no_fp8_step():
    # With one key, the output is V. Rounded fp8 weights may cost 45% of it, and an fp8 output another 18%.
    workload = {"seq_kv": 1, "dtype": "fp8"}
    arrays = {name: np.ones((1, 1, 1, 128)) for name in "qkv"}
    passed = [load_kernel(name).pose(workload).check(arrays, 1.5 * arrays["v"]).passed for name in ("flash", "fa3")]
    assert passed == [True, False]


def test_the_forks_have_a_short_decode_tile():
    decode = {"heads_q": 64, "heads_kv": 1, "seq_kv": 99, "page_size": 1}
    assert tiles(planned("fa3", decode)) == (128, 128)
    assert tiles(planned("fa3", decode, SGLANG)) == (64, 128)
    assert tiles(planned("fa3", {**decode, "seq_q": 2}, SGLANG)) == (128, 128)
    assert tiles(planned("fa3", {**decode, "head_dim": 256}, SGLANG)) == (128, 80)


@pytest.mark.parametrize(("page", "tokens", "tma"), [(256, 512, True), (64, 512, False), (256, 128, False)])
def test_tma_needs_whole_blocks_in_a_page_and_several_tiles(page, tokens, tma):
    s = planned("fa3", {"seq_q": tokens, "causal": True, "page_size": page})
    assert (s.plan.facts["tma"], "gather" not in counted(s).marks) == (tma, tma)


@pytest.mark.parametrize(("tokens", "varlen", "packed"), [(256, False, False), (160, False, True), (256, True, True)])
def test_heads_are_packed_where_it_fills_tiles(tokens, varlen, packed):
    s = planned("fa3", {"heads_q": 8, "heads_kv": 2, "seq_q": tokens}, {"varlen": varlen, "multicast": False})
    assert s.config["pack_gqa"] == packed
    readers = 2 * -(-4 * tokens // 128) if packed else 8 * -(-tokens // 128)
    assert counted(s).read["k"] == readers * tokens * 128 * 2


def test_only_ragged_queries_force_packing():
    def packed(**lengths):
        return planned("fa3", {"heads_q": 8, "heads_kv": 2, **lengths}).config["pack_gqa"]

    assert packed(seq_q="256|128", seq_kv=300)
    assert not packed(seq_q=256, seq_kv="300|400")
    assert packed(seq_q=160, seq_kv="300|400")


@pytest.mark.parametrize(
    ("workload", "packed"),
    [({"seq_kv": 4096}, True), ({"seq_kv": 99, "page_size": 16}, True), ({"seq_q": "3|5", "seq_kv": 99}, False)],
)
def test_split_and_gathered_calls_are_always_packed(workload, packed):
    s = planned("fa3", {**GQA, **workload}, {"pack_gqa": False})
    assert (s.config["pack_gqa"], {head for _, head, _ in order(s)}) == (packed, set(range(2 if packed else 6)))
    assert ["pack_gqa=false has no effect" in note for note in s.plan.notes] == [True] * packed


def test_four_blocks_are_never_split():
    assert names(planned("fa3", {"seq_kv": 512, "page_size": 1})) == ["prepare", "attention"]
    assert names(planned("fa3", {"seq_kv": 513, "page_size": 1})) == ["prepare", "attention", "merge"]


def test_the_pre_kernel_splits_each_sequence_by_a_quota():
    # 8 heads x (128 + 16 + 1) blocks x 1.1 / 132 SMs is a quota of 10. The ceiling is 15: 8 x 14 is under 85% of 132.
    s = planned("fa3", {"heads_q": 8, "seq_kv": "16k|2k|100", "page_size": 1})
    assert (s.plan.facts["split_ceiling"], s.config["splits"]) == (15, 13)
    assert [sum(item[:2] == (sequence, 0) for item in order(s)) for sequence in range(3)] == [13, 2, 1]


@pytest.mark.parametrize(("asked", "parts"), [(1, [1, 1, 1]), (4, [4, 2, 1]), (64, [13, 2, 1])])
def test_num_splits_only_replaces_the_ceiling_of_a_variable_length_call(asked, parts):
    s = planned("fa3", {"heads_q": 8, "seq_kv": "16k|2k|100", "page_size": 1}, {"num_splits": asked})
    assert [sum(item[:2] == (sequence, 0) for item in order(s)) for sequence in range(3)] == parts
    assert (s.plan.facts["split_ceiling"], "merge" in names(s)) == (asked, asked > 1)
    assert ["splits=64 gives 13" in note for note in s.plan.notes] == [True] * (asked == 64)


@pytest.mark.parametrize(
    ("change", "splits"),
    [({}, 2), ({"causal": True}, 1), ({"seq_kv": "100k"}, 1), ({"seq_kv": "201k"}, 3), ({"seq_q": 263 * 128}, 1)],
)
def test_a_full_chip_splits_only_a_head_that_outgrows_the_l2(change, splits):
    assert planned("fa3", {"seq_q": 264 * 128, "seq_kv": "128k", **change}).config["splits"] == splits


def test_a_split_plan_too_large_to_record_is_left_whole_with_a_note():
    s = planned("fa3", {"seq_q": 2048 * 128, "seq_kv": "4m"})
    assert names(s) == ["attention"] and "real fa3 cuts this call's keys into 41 splits" in s.plan.notes[0]


def sequences_in_order(workload, config=None):
    return list(dict.fromkeys(sequence for sequence, _, _ in order(planned("fa3", workload, config))))


def test_the_pre_kernel_puts_the_longest_work_items_first():
    ragged, whole = {"seq_q": "1|600|1", "seq_kv": "300|700|400"}, {"splits": 1}
    assert sequences_in_order(ragged, whole) == [1, 2, 0]
    assert sequences_in_order({**ragged, "causal": True}, whole) == [2, 0, 1]  # 3 - 1, 6 - 5 and 4 - 1 tiles
    assert sequences_in_order({**ragged, "window": 350}, whole) == [0, 1, 2]
    # A quota of 10 blocks cuts 11 in two, so the items of 9 are longer.
    assert sequences_in_order({"heads_q": 8, "seq_kv": [11 * 128, 9 * 128, 16384], "page_size": 1}) == [2, 1, 0]


def test_it_matters_little_where_the_long_sequence_stands():
    workload = {"heads_q": 32, "heads_kv": 8, "page_size": 16}
    first, last = (
        simulate("fa3", None, {**workload, "seq_kv": [2048] * n + [8192] + [2048] * (63 - n)}).time_us for n in (0, 63)
    )
    assert last == pytest.approx(first, rel=0.02)


def test_each_992_sequences_are_sorted_apart_and_more_are_never_split():
    keys = [10] * 991 + [20_000]
    assert planned("fa3", {"seq_kv": keys}).config["splits"] > 1
    assert planned("fa3", {"seq_kv": [*keys, 10, 30_000]}).config["splits"] == 1
    assert sequences_in_order({"seq_kv": [*keys, 10, 30_000]}) == [991, *range(991), 993, 992]


@pytest.mark.parametrize("varlen", [True, False])
def test_a_split_sequence_has_no_sections(varlen):
    s = planned("fa3", {"heads_q": 2, "seq_q": 256, "seq_kv": 2048, "causal": True}, {"splits": 2, "varlen": varlen})
    assert order(s) == [(0, head, row) for head in (0, 1) for _split in (0, 1) for row in (128, 0)]


@pytest.mark.parametrize(
    "workload",
    [
        {**GQA, "batch": 2, "seq_kv": 900, "page_size": 16, "kv_append": True},
        {"heads_q": 2, "seq_q": 200, "causal": True},
        {**GQA, "seq_q": 256, "seq_kv": 300},
        {**GQA, "seq_q": "5|70", "seq_kv": 900, "head_dim": 192, "head_dim_v": 128, "kv_append": True},
        {**MLA, "heads_q": 16, "seq_kv": 600},
    ],
)
def test_every_key_acts_or_says_why(workload):
    assert_every_key_acts_or_says_why("fa3", workload, STACK_KEYS | {"multicast": [True, False]})


@pytest.mark.parametrize(
    ("config", "rebuild"),
    [
        ({"kBlockM": 64}, True),
        ({"kBlockN": 64}, True),
        ({"kStages": 1}, True),
        ({"num_splits": 2, "pack_gqa": 1}, False),
    ],
)
def test_tiles_and_stages_need_a_rebuild(config, rebuild):
    notes = planned("fa3", {**GQA, "seq_q": 512}, config).plan.notes
    assert ["needs a rebuild" in note for note in notes] == [True] * rebuild


def test_the_merge_is_launched_even_if_nothing_was_split():
    s = planned("fa3", {"batch": 256, "heads_q": 8, "seq_kv": 4096}, SGLANG)
    assert (s.config["splits"], names(s)[-1], counted(s).marks["partial"]) == (1, "merge", 0)


@pytest.mark.parametrize(("batch", "heads_kv", "passes"), [(512, 1, 5), (512, 4, 2), (512, 8, 1), (16, 1, 1)])
def test_the_scheduler_walks_further_with_fewer_heads(batch, heads_kv, passes):
    s = planned("fa3", {"batch": batch, "heads_q": 8, "heads_kv": heads_kv, "seq_kv": 64}, SGLANG)
    assert s.plan.facts["scheduler_passes"] == passes
    assert ("walk" in counted(s).marks) == (passes > 1)


def test_causal_tiles_run_longest_first_within_a_section_of_heads():
    # One head's K and V take 16 MiB, so two heads make a section.
    s = planned("fa3", {"heads_q": 4, "seq_q": 256, "seq_kv": "32k", "causal": True}, {"splits": 1})
    assert order(s) == [(0, first + h, row) for first in (0, 2) for row in (128, 0) for h in (0, 1)]


def test_sglang_appends_unequal_widths_in_four_launches():
    workload = {"seq_kv": 64, "kv_append": True, "head_dim": 192}
    assert names(planned("fa3", workload, SGLANG))[:-2] == ["append"]
    unequal = planned("fa3", {**workload, "head_dim_v": 128}, SGLANG)
    assert names(unequal)[:-2] == ["stage k", "append k", "stage v", "append v"]


def test_mla_reads_the_latent_cache_once_a_row_tile():
    s = planned("fa3", {**MLA, "batch": 4, "heads_q": 128, "seq_kv": 1000, "page_size": 1})
    assert (tiles(s), s.plan.generation) == ((64, 64), "fa3-mla")
    assert counted(s).read["k"] == 2 * 4 * 1000 * 576 * 2


@pytest.mark.parametrize(
    ("workload", "text"),
    [
        ({"latent": True}, "head_dim is 128 and head_dim_v 128, but with a latent cache fa3 takes 576 and 512"),
        ({"head_dim": 264}, "head_dim is 264, but with bf16 fa3 takes multiples of 8 up to 256"),
        ({"head_dim": 72, "dtype": "fp8"}, "head_dim is 72, but with fp8 fa3 takes multiples of 16"),
        ({"head_dim_v": 64}, "head_dim_v is 64 and head_dim 128, but fa3 needs them equal"),
        ({"dtype": "fp32"}, "dtype is fp32, but fa3 takes fp16 or bf16 or fp8"),
        ({"kv_dtype": "bfp8"}, "kv_dtype is bfp8, but with dtype bf16 fa3 takes a cache of bf16 or fp8"),
        ({"seq_kv": "3|5"}, "seq_kv runs from 3 to 5, but without varlen .* Set varlen=true"),
    ],
)
def test_refusals(workload, text):
    with pytest.raises(Refusal, match=text):
        planned("fa3", workload, {"varlen": False})


def test_pairs_of_thread_blocks_halve_the_requested_keys_and_values():
    paired, alone = (planned("fa3", {"heads_q": 16, "seq_q": "8k"}, {"multicast": own}) for own in (None, False))
    assert [counted(s).read["k"] + counted(s).read["v"] for s in (paired, alone)] == [2 * 2**30, 4 * 2**30]
    assert (paired.launches[0].cluster, paired.scratch_bytes) == (2, alone.scratch_bytes)
    assert_sound("fa3", {"heads_q": 2, "seq_q": 250, "seq_kv": 300, "head_dim": 120})


@pytest.mark.parametrize("change", [{"causal": True}, {"head_dim": 64}, {"seq_q": 8192 + 128}, {"dtype": "fp8"}])
def test_other_calls_have_no_pairs(change):
    assert not planned("fa3", {"heads_q": 16, "seq_q": "8k"} | change).config["multicast"]
