import pytest
from calls import checked_output, in_a_step

from kernels_ref import Refusal
from kernels_ref.interface import prepare
from perfsim import Profile, simulate

MLA = {"latent": True, "heads_q": 16, "heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "kv_dtype": "fp8"}
GQA = {"heads_q": 8, "heads_kv": 2}
PUBLISHED = MLA | {"batch": 128, "seq_q": 4, "seq_kv": "4k", "page_size": 1}


def planned(workload, config=None, chip=None):
    return prepare("amd-decode", chip, workload, config)


def assumed(workload, config=None):
    notes = [note for note in planned(workload, config).plan.notes if note.startswith("Assumed here: ")]
    return [phrase for note in notes for phrase in note.removeprefix("Assumed here: ").split(". ")[0].split("; ")]


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        (MLA | {"seq_kv": "600|0|3", "page_size": 1}, {}),
        (MLA | {"heads_q": 5, "seq_q": "8|1|4|0", "seq_kv": "70|9|3|5", "causal": True}, {"splits": 3}),
        (MLA | {"heads_q": 3, "seq_q": 3, "seq_kv": 130, "causal": True, "dtype": "fp8"}, {"splits": 2}),
        (MLA | {"heads_q": 72, "seq_q": 2, "seq_kv": 40, "kv_dtype": "bf16", "causal": True}, {"splits": 2}),
        (GQA | {"seq_q": 5, "seq_kv": "90|20", "causal": True, "window": 33, "softcap": 5, "page_size": 16}, {}),
        (GQA | {"batch": 2, "seq_kv": 150, "dtype": "fp16", "kv_dtype": "fp8", "kv_append": True}, {"splits": 9}),
        (GQA | {"batch": 2, "seq_kv": 99, "kv_dtype": "fp16", "shared_prefix": 70}, {"pack_gqa": False}),
        ({"heads_q": 2, "seq_q": 8, "seq_kv": 50, "head_dim": 40, "layout": "bshd"}, {"tile_q": 3, "tile_kv": 24}),
        ({"batch": 2, "seq_kv": 0}, {}),
        ({"seq_q": 0, "seq_kv": 9}, {"splits": 2}),
    ],
)
def test_matches_the_oracle(workload, config):
    checked_output(planned(workload, config))


@pytest.mark.parametrize("chip", ["h100", "wormhole-n150", "apple-m4"])
def test_other_chips_are_what_ifs(chip):
    call = planned(MLA | {"heads_q": 40, "seq_kv": "70|20"}, {"splits": 2}, chip)
    checked_output(call)
    assert call.what_if and not planned(MLA).what_if


@pytest.mark.parametrize(
    ("changes", "design", "rows", "keys", "stages", "tiles", "scratch"),
    [
        ({}, "narrow", 16, 64, 1, 1, 36_864 + 2_048),  # the cache's buffers, and the weights in bf16
        ({"heads_q": 8, "seq_q": 3}, "narrow", 16, 64, 1, 3, 36_864 + 2_048),
        ({"kv_dtype": "bf16"}, "narrow", 16, 32, 1, 1, 36_864 + 1_024),
        ({"heads_q": 8, "seq_q": 4}, "wide", 64, 16, 2, 1, 18_432 + 2_048),
        ({"seq_q": 8}, "wide", 128, 16, 2, 1, 18_432 + 4_096),
        ({"heads_q": 96, "seq_q": 2}, "wide", 96, 16, 2, 2, 18_432 + 3_072),
    ],
)
def test_the_rows_pick_the_design(changes, design, rows, keys, stages, tiles, scratch):
    call = planned(MLA | {"seq_kv": 128} | changes)
    assert call.plan.facts == {"design": design, "padded_rows": rows, "workgroups": tiles}
    assert (call.config["tile_kv"], call.config["stages"], call.scratch_bytes) == (keys, stages, scratch)
    assert call.placed[0].resident == 1


@pytest.mark.parametrize(
    ("workload", "splits"),
    [
        (PUBLISHED, 2),
        (PUBLISHED | {"batch": 32}, 9),
        (PUBLISHED | {"batch": 153}, 1),
        (PUBLISHED | {"batch": 400}, 1),
        (PUBLISHED | {"batch": 1}, 16),  # of 256 keys each
        (GQA | {"batch": 20, "seq_kv": "4k"}, 7),
    ],
)
def test_parts_fill_one_round_of_cores(workload, splits):
    call = planned(workload)
    assert call.config["splits"] == splits
    assert [launch.name for launch in call.launches] == ["attention", "merge"][: 1 + (splits > 1)]


def test_a_tile_is_no_taller_than_the_rows_that_there_are():
    call = planned(MLA | {"heads_q": 2, "seq_q": 4, "seq_kv": 99}, {"tile_q": 64})
    assert (call.config["tile_q"], call.plan.facts["padded_rows"]) == (8, 64)
    assert "tile_q=64 gives only 8 here, because no more rows share a cache." in call.plan.notes


def test_bytes_of_mla():
    attention, merge = planned(PUBLISHED).counts
    partial = 33_685_504  # 256 parts of 64 rows of 514 fp32 values
    # 128 x 4,096 rows of 576 bytes, once for K and V; and 64 rows of Q, of 1,152 bytes, for each part.
    assert attention.read == {"k": 301_989_888, "q": 18_874_368}
    assert attention.written == merge.read == {"partial": partial}
    assert merge.written == {"out": 8_388_608}


@pytest.mark.parametrize(("pack_gqa", "each"), [(True, 51_200), (False, 204_800)])
def test_bytes_of_gqa(pack_gqa, each):
    (counts,) = planned(GQA | {"seq_kv": "70|30"}, {"pack_gqa": pack_gqa}).counts
    assert counts.read == {"k": each, "v": each, "q": 4_096}  # 100 keys x 2 or 8 heads x 256 bytes


@pytest.mark.parametrize(
    ("positions", "widened", "read"),
    [
        (1, 64 * (576 + 512), 64 * (576 + 512) + 4 * 2_048),
        (4, 16 * (4 * 576 + 512), 16 * (4 * 576 + 512) + 8 * 2_048),
    ],
)
def test_a_wave_widens_all_that_it_reads_of_the_cache(positions, widened, read):
    workload = MLA | {"seq_q": positions, "seq_kv": 256}
    narrow = planned(workload).launches[0]
    keys = {"tile_kv": 64 if positions == 1 else 16}
    plain = planned(workload | {"kv_dtype": "bf16"}, keys, "h100").launches[0]
    assert in_a_step(narrow, "alu") - in_a_step(plain, "alu") == widened
    assert in_a_step(narrow, "matmul") == read


def test_fp8_queries_are_multiplied_in_bf16():
    workload = PUBLISHED | {"batch": 4}
    wide, narrow = (simulate("amd-decode", None, workload | {"dtype": dtype}) for dtype in ("bf16", "fp8"))
    assert narrow.time_us == pytest.approx(wide.time_us, rel=0.1)
    call = planned(workload | {"dtype": "fp8"})
    assert call.problem.out.format == "bf16" and any("widens an fp8 Q" in note for note in call.plan.notes)


@pytest.mark.parametrize(
    ("changes", "config", "phrases"),
    [
        ({}, {}, []),
        ({}, {"tile_q": 64, "tile_kv": 16, "stages": 2, "splits": 2}, []),
        ({"heads_q": 32}, {}, ["32 query heads"]),
        ({"kv_dtype": "bf16"}, {}, ["a 16-bit cache (bf16)"]),
        ({"latent": False, "head_dim": 128, "head_dim_v": 128}, {}, ["a cache that is not latent (MHA or GQA)"]),
        ({"head_dim": 320, "head_dim_v": 256, "page_size": 64}, {}, ["widths of 320/256", "pages of 64"]),
        ({"seq_q": 1}, {}, ["splits=2"]),
        ({"seq_q": 2}, {}, ["2 query positions", "splits=1"]),
        ({"seq_kv": 300}, {}, ["splits=1"]),
        ({}, {"tile_kv": 32}, ["tile_kv=32"]),
    ],
)
def test_what_goes_beyond_the_source_is_noted(changes, config, phrases):
    assert assumed(PUBLISHED | changes, config) == phrases


@pytest.mark.parametrize(
    ("workload", "config", "message"),
    [
        ({"seq_q": "1|9", "seq_kv": 99}, {}, r"seq_q is 9, .* at most 8 .* use aiter-v3"),
        ({"dtype": "fp32"}, {}, r"^dtype is fp32, .* bf16, fp16 or fp8\. Use"),
        ({"kv_dtype": "bfp8"}, {}, r"kv_dtype is bfp8"),
        (MLA | {"seq_kv": 999}, {"tile_kv": 64, "stages": 2}, r"75,776 bytes .* 65,536 .* fits with tile_kv=32"),
    ],
)
def test_refusals(workload, config, message):
    with pytest.raises(Refusal, match=message):
        planned(workload, config)


def test_wide_mla_is_near_the_rate_that_amd_reports():
    result = simulate("amd-decode", None, MLA | {"batch": 128, "heads_q": 64, "seq_kv": "32k"})
    assert result.tflops == pytest.approx(367, rel=0.35)
    assert result.basis == "transferred"


def test_even_its_own_timings_do_not_make_it_calibrated():
    profile = Profile.parse({"chips": {"mi300x": {"generations": {"amd-decode": {"error_pct": 1}}}}})
    result = simulate("amd-decode", "mi300x", {"heads_q": 8, "seq_kv": 64}, profile=profile)
    assert (
        result.basis == "transferred" and "fitted to amd-decode on mi300x; its design is partly" in result.basis_detail
    )
