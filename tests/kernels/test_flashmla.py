import random

import pytest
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
from kernels_ref._kernels.nvidia.flashmla import fill_parts


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({"heads_q": 20, "seq_q": "4|1|4|0", "seq_kv": "700|0|3|5", "causal": True, "page_size": 64}, {}),
        ({"heads_q": 6, "heads_kv": 2, "batch": 2, "seq_kv": 333, "kv_append": True, "shared_prefix": 70}, {}),
        ({"heads_q": 3, "seq_kv": "500|65", "layout": "bshd"}, {"splits": 3, "pack_gqa": False, "tile_kv": 32}),
        ({"heads_q": 4, "seq_kv": 130}, {"splits": 99, "stages": 1, "tile_q": 16}),
        ({"batch": 2, "seq_kv": 0}, {}),
        ({"seq_q": 0, "seq_kv": 9}, {}),
    ],
)
def test_matches_the_oracle(workload, config):
    assert_sound("flashmla", workload, config)


def test_matches_torch():
    assert_matches_torch("flashmla", {"batch": 2, "heads_q": 16, "seq_q": 2, "seq_kv": 300, "causal": True})


@pytest.mark.parametrize("chip", OTHER_CHIPS)
def test_runs_on_other_chips(chip):
    assert_sound("flashmla", {"heads_q": 16, "seq_kv": "150|20"}, chip=chip)


@pytest.mark.parametrize(
    ("batch", "keys", "budget", "busy", "pieces"),
    [(128, 4096, 139, 64, 128), (1, 4096, 7, 32, 32), (1, 65536, 21, 64, 64)],
)
def test_schedule(batch, keys, budget, busy, pieces):
    s = planned("flashmla", {"batch": batch, "heads_q": 128, "seq_kv": keys})
    assert s.plan.facts == {"parts": 66, "busy_parts": busy, "budget_pages": budget, "pieces": pieces}
    assert tiles(s) == (64, 64)
    assert len(set(main_launch(s).launch.items.core)) == 2 * busy
    was_cut = pieces > batch
    assert ("merge" in names(s), s.rounds) == (was_cut, was_cut)
    assert counted(s).marks["partial"] == 2 * pieces * was_cut


def test_an_idle_slot_is_charged_as_one_page_and_computes_nothing():
    idle, one_key = (planned("flashmla", {"heads_q": 128, "seq_kv": [4096] * 8 + [n] * 120}) for n in (0, 1))
    assert [(s.plan.facts["budget_pages"], s.config["splits"]) for s in (idle, one_key)] == [(25, 5)] * 2
    assert set(main_launch(idle).launch.items.sequence.tolist()) == set(range(8))
    assert idle.plan.facts["pieces"] == one_key.plan.facts["pieces"] - 120


@pytest.mark.parametrize("workload", [{"heads_q": 16, "seq_kv": "700|0|90"}, {"batch": 2, "seq_kv": 64}])
def test_every_key_acts_or_says_why(workload):
    assert_every_key_acts_or_says_why("flashmla", workload, SHARED_KEYS)


def test_a_count_of_splits_needs_a_rebuild():
    (note,) = planned("flashmla", {"heads_q": 128, "seq_kv": 4096}, {"splits": 4}).plan.notes
    assert note == "The real flashmla needs a rebuild for splits=4. As shipped, it runs this call with splits=32."


def test_parts_hold_every_page_once():
    draw = random.Random(0)
    for _ in range(200):
        pages = [draw.choice([1, 2, 7, 60, 500]) for _ in range(draw.randint(1, 40))]
        parts = draw.randint(1, 132)
        pieces = fill_parts(pages, parts)
        assert [(p.request, n) for p in pieces for n in p.pages] == [
            (r, n) for r, c in enumerate(pages) for n in range(c)
        ]
        assert pieces[-1].part < parts
        assert len(pieces) <= len(pages) + parts


@pytest.mark.parametrize(("heads", "readers"), [(16, 1), (64, 1), (128, 2)])
def test_each_row_tile_reads_the_latent_cache_once(heads, readers):
    counts = counted(planned("flashmla", {"batch": 3, "heads_q": heads, "seq_kv": 1000}))
    assert counts.read["k"] == readers * 3 * 1000 * 576 * 2
    assert counts.written["out"] == 3 * heads * 512 * 2
    assert counts.flops == 2 * 3 * (readers * 64) * 1024 * (576 + 512)


@pytest.mark.parametrize(
    ("workload", "text"),
    [
        ({"latent": False}, "latent is false, but flashmla reads V from inside K"),
        ({"head_dim": 544}, "head_dim is 544 and head_dim_v 512, but .* takes 576 and 512"),
        ({"page_size": 16}, "page_size is 16, but flashmla takes pages of 64"),
        ({"dtype": "fp32"}, "dtype is fp32, but flashmla takes fp16 or bf16"),
        ({"kv_dtype": "fp8"}, "kv_dtype is fp8, but with dtype bf16 flashmla takes a cache of bf16"),
        ({"window": 8}, "window is 8, but flashmla has no window"),
        ({"softcap": 30}, "softcap is 30.0, but flashmla has no softcap"),
    ],
)
def test_refusals(workload, text):
    with pytest.raises(Refusal, match=text):
        planned("flashmla", workload)


def test_a_third_stage_of_whole_pages_does_not_fit():
    with pytest.raises(Refusal, match="It fits with"):
        planned("flashmla", {"seq_kv": 4096}, {"stages": 3, "tile_q": 64, "tile_kv": 64})
