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

from kernels_ref import Refusal
from kernels_ref._kernels.nvidia.splits import wave_splits

GQA = {"heads_q": 6, "heads_kv": 2}
VLLM = {"varlen": True, "stack": "vllm"}


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({**GQA, "seq_q": 150, "seq_kv": 333, "causal": True, "head_dim": 40}, {}),
        ({**GQA, "seq_kv": "700|0|3", "page_size": 16, "kv_append": True}, {}),
        ({**GQA, "seq_kv": "700|0|3", "page_size": 16, "kv_append": True}, VLLM),
        ({**GQA, "seq_q": 150, "seq_kv": 400, "causal": True, "kv_append": True, "shared_prefix": 30}, {}),
        ({**GQA, "seq_q": "70|0|9", "seq_kv": "40|5|300", "causal": True, "layout": "bshd"}, {"splits": 2}),
        ({**GQA, "seq_q": 70, "seq_kv": 600, "causal": True, "window": 100, "softcap": 5}, {"pack_gqa": True}),
        ({**GQA, "seq_kv": 500, "window": 50, "head_dim": 200}, {"tile_q": 16, "tile_kv": 48, "stages": 2}),
        ({**GQA, "batch": 2, "seq_kv": 0}, VLLM),
        ({"seq_q": 0, "seq_kv": 9}, {}),
    ],
)
def test_matches_the_oracle(workload, config):
    assert_sound("fa2", workload, config)


def test_matches_torch():
    assert_matches_torch("fa2", {**GQA, "seq_q": 70, "seq_kv": 300, "causal": True})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
def test_runs_on_other_chips(chip):
    assert_sound("fa2", {"seq_q": 40, "seq_kv": 200, "head_dim": 256, "kv_append": True}, chip=chip)


@pytest.mark.parametrize(
    ("chip", "workload", "expected", "resident"),
    [
        ("a100", {"head_dim": 64}, (128, 128), 2),
        ("a100", {"head_dim": 128}, (128, 64), 2),
        ("a100", {"head_dim": 192}, (128, 64), 1),
        ("a100", {"head_dim": 256}, (128, 64), 1),
        ("h100", {"head_dim": 256}, (64, 64), 2),
        ("l40s", {"causal": True}, (64, 64), 2),
        ("l40s", {}, (128, 32), 2),
        ("a100", {"head_dim": 64, "page_size": 256}, (64, 128), 2),
        ("a100", {"page_size": 16}, (64, 64), 2),
        ("l40s", {"page_size": 16}, (64, 64), 2),
    ],
)
def test_tiles(chip, workload, expected, resident):
    s = planned("fa2", {"heads_q": 32, "seq_q": 1024, **workload}, chip=chip)
    assert (tiles(s), main_launch(s).resident) == (expected, resident)


@pytest.mark.parametrize(("width", "narrow", "wide"), [(64, 128, 256), (128, 64, 128), (256, 64, 64)])
def test_the_split_kernel_has_narrow_blocks_at_one_split(width, narrow, wide):
    def keys(workload, **config):
        return tiles(planned("fa2", {"head_dim": width, "seq_kv": 2048, "page_size": 16, **workload}, config))[1]

    full = {"batch": 128, **GQA}
    assert [keys(full), keys(full, varlen=True), keys({**full, "seq_q": 2})] == [narrow] * 3
    assert [keys(GQA), keys(full, splits=2), keys({**full, "seq_q": 2}, varlen=True)] == [wide] * 3
    assert [keys(full, split_slots=1), keys(full, stack="vllm"), keys(full, narrow_blocks=False)] == [wide] * 3
    assert keys(full, stack="vllm", narrow_blocks=True) == narrow


def test_q_counts_against_shared_memory():
    """flash-attention issue 2750."""
    workload = {"heads_q": 2, "seq_q": 256, "head_dim": 256, "causal": True}
    with pytest.raises(Refusal, match=r"needs 131,072 bytes .* l40s has 101,376 .* It fits with tile_q=64\."):
        planned("fa2", workload, {"tile_q": 128, "tile_kv": 64}, "l40s")
    assert planned("fa2", workload, {"tile_q": 64, "tile_kv": 64}, "l40s").scratch_bytes == 98_304


def test_q_leaves_the_scratchpad_only_on_another_vendors_chip_and_with_a_note():
    assert not planned("fa2", {"seq_q": 256}, chip="l40s").plan.notes
    s = planned("fa2", {"seq_q": 256}, chip="mi300x")
    assert "q" in main_launch(s).footprint["registers"].buffers
    assert any(note.startswith("Q is kept in") for note in s.plan.notes)


@pytest.mark.parametrize(
    ("workload", "beside"),
    [
        ({**GQA, "batch": 2, "seq_kv": 700, "page_size": 16, "kv_append": True}, {}),
        ({**GQA, "batch": 128, "seq_kv": 300}, {}),
        ({"heads_q": 200, "seq_kv": 300, "page_size": 16}, {}),
        ({"heads_q": 2, "seq_q": 100, "causal": True}, {}),
        ({**GQA, "seq_q": "5|70", "seq_kv": 900}, {}),
        ({**GQA, "batch": 8, "seq_kv": 4096}, {"splits": 2}),
    ],
)
def test_every_key_acts_or_says_why(workload, beside):
    values = STACK_KEYS | {"split_slots": [1, 4], "narrow_blocks": [True, False]}
    assert_every_key_acts_or_says_why("fa2", workload, values, beside)


def test_a_note_says_what_needs_a_rebuild_and_what_was_shrunk():
    workload = {"heads_q": 64, "seq_q": 1024}
    assert not planned("fa2", workload, {"kBlockM": 128, "num_splits": 1}).plan.notes
    assert planned("fa2", workload, {"kBlockM": 64, "stages": 5}).plan.notes == [
        "The real fa2 needs a rebuild for tile_q=64 and stages=5. "
        "As shipped, it runs this call with tile_q=128 and stages=1.",
        "With the real fa2's tile_kv=64, this call does not fit a core of a100, so the plan uses tile_kv=32.",
    ]


def test_split_rule():
    assert wave_splits(48, 108, 64) == 2  # 89% of a wave, which is within 85% of the best
    assert wave_splits(87, 108, 64) == 1
    assert wave_splits(1, 108, 12) == 11
    assert wave_splits(1, 108, 12, distinct=True) == 12  # 11 splits would have two blocks each, as 6 do


@pytest.mark.parametrize(("slots", "first_unsplit"), [(1, 22), (2, 44)])
def test_splitting_ends_at_four_fifths_of_the_slots(slots, first_unsplit):
    def splits(batch):
        workload = {"batch": batch, "heads_q": 32, "heads_kv": 4, "seq_kv": 4096}
        return planned("fa2", workload, {"split_slots": slots}).config["splits"]

    assert splits(first_unsplit - 1) > 1
    assert splits(first_unsplit) == 1


def test_varlen_splits_only_packed_decode():
    mha = {"heads_q": 2, "seq_kv": 8192}
    assert planned("fa2", mha).config["splits"] > 1
    assert planned("fa2", mha, {"varlen": True}).config["splits"] == 1
    assert planned("fa2", {**mha, "heads_kv": 1}, {"varlen": True}).config["splits"] > 1


@pytest.mark.parametrize(("tokens", "config", "readers"), [(1, {}, 2), (1, {"pack_gqa": False}, 6), (2, {}, 6)])
def test_heads_are_packed_only_for_one_token(tokens, config, readers):
    counts = counted(planned("fa2", {**GQA, "batch": 3, "seq_q": tokens, "seq_kv": 1000}, config))
    assert counts.read["k"] == counts.read["v"] == readers * 3 * 1000 * 128 * 2


def test_narrow_heads_pay_for_the_compiled_width_but_move_their_own_bytes():
    counts = counted(planned("fa2", {"seq_q": 128, "head_dim": 72}, {"splits": 1}))
    assert (counts.flops, counts.read["k"]) == (4 * 128 * 128 * 96, 128 * 72 * 2)


def test_every_thread_block_appends_the_new_keys_that_it_sees():
    workload = {**GQA, "seq_q": 256, "seq_kv": 384, "causal": True, "kv_append": True}
    inside, apart = planned("fa2", workload, {"splits": 1}), planned("fa2", workload, {"varlen": True})
    assert (names(inside), names(apart)) == (["attention"], ["append", "attention"])
    assert counted(inside).written["k"] == 6 * (64 + 128 + 192 + 256) * 128 * 2
    assert counted(apart).written["k"] == 2 * 256 * 128 * 2


@pytest.mark.parametrize(
    ("workload", "launches"),
    [
        ({"batch": 2, "heads_q": 2}, ["attention"]),
        ({**GQA, "batch": 1}, ["attention", "copy out"]),
        ({"batch": 2, "heads_q": 2, "heads_kv": 1}, ["attention", "copy out"]),
        ({**GQA, "batch": 2}, ["group q", "attention", "ungroup out", "copy out"]),
    ],
)
def test_vllm_copies_around_packed_decode(workload, launches):
    assert names(planned("fa2", {**workload, "seq_kv": 64}, VLLM)) == launches


def test_the_grid_runs_tiles_then_sequences_then_heads():
    s = planned("fa2", {"batch": 2, "heads_q": 2, "seq_q": 256, "causal": True}, {"splits": 1})
    assert order(s) == [(b, h, row) for h in (0, 1) for b in (0, 1) for row in (0, 128)]


@pytest.mark.parametrize(
    ("workload", "text"),
    [
        ({"latent": True}, "latent is true, but fa2 needs separate K and V"),
        ({"head_dim": 264}, "head_dim is 264, but fa2 takes at most 256"),
        ({"head_dim": 192, "head_dim_v": 128}, "head_dim_v is 128, but fa2 needs it to equal head_dim, 192"),
        ({"dtype": "fp8"}, "dtype is fp8, but fa2 takes fp16 or bf16"),
        ({"kv_dtype": "fp8"}, "kv_dtype is fp8, but with dtype bf16 fa2 takes a cache of bf16"),
        ({"page_size": 1}, "page_size is 1, but fa2 takes multiples of 16"),
        ({"seq_q": "3|5"}, "seq_q runs from 3 to 5, but without varlen .* Set varlen=true"),
    ],
)
def test_refusals(workload, text):
    with pytest.raises(Refusal, match=text):
        planned("fa2", workload, {"varlen": False})
