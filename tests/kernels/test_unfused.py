import numpy as np
import pytest
from calls import checked_output

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, load_kernel
from kernels_ref.interface import prepare
from kernels_ref.ir import count

KERNEL = load_kernel("unfused")
WORMHOLE = load_chip("wormhole-n150")


def planned(workload, chip=WORMHOLE, **config):
    return prepare(KERNEL, chip, workload, config)


def counted(plan):
    return count(*plan.launches, chip=plan.chip)


AWKWARD = [
    {"heads_q": 6, "heads_kv": 2, "seq_q": "70|0|33|5", "seq_kv": "100|9|33|0", "head_dim": 40, "head_dim_v": 24},
    {"heads_q": 2, "heads_kv": 1, "seq_q": 130, "seq_kv": 50, "causal": True, "dtype": "bfp8", "kv_dtype": "bfp4"},
    {"heads_q": 2, "seq_q": "90|40", "seq_kv": 150, "causal": True, "window": 45, "page_size": 16, "dtype": "fp64"},
    {"heads_q": 3, "heads_kv": 1, "seq_kv": 700, "head_dim": 72, "head_dim_v": 40, "latent": True, "dtype": "fp8"},
    {"batch": 2, "seq_q": 70, "seq_kv": 120, "shared_prefix": 50, "kv_append": True, "softcap": 2, "layout": "bshd"},
    {"heads_q": 2, "seq_q": 100, "window": 40, "scale": 30, "dtype": "fp32"},
    {"seq_q": 4, "seq_kv": "0|0"},
    {"seq_q": 0, "seq_kv": 5},
]
CONFIGS = [{}, {"scores": "l1", "slice_q": 48, "tile_q": 32, "tile_kv": 32, "transpose_k": False}]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("workload", AWKWARD)
def test_matches_the_oracle_and_records_what_it_ran(workload, config):
    plan = planned(workload, **config)
    checked_output(plan)
    again = planned(workload, **plan.config)
    assert (again.config, counted(again).read) == (plan.config, counted(plan).read)


@pytest.mark.parametrize("causal", [False, True])
def test_matches_torch(causal):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 100, 64) for heads in (4, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    output = attention(q.numpy(), k.numpy(), v.numpy(), kernel="unfused", causal=causal)
    np.testing.assert_allclose(output, expected.numpy(), atol=1e-5)


@pytest.mark.parametrize("chip", chip_names())
def test_runs_on_every_chip(chip):
    workload = {"heads_q": 2, "seq_q": 150, "causal": True}
    assert execute(KERNEL, workload, hardware=chip, check=True).check.passed


def test_the_check_allows_for_rounded_scores_but_not_for_a_lost_key():
    workload = {"heads_q": 2, "seq_q": 256, "scale": 0.2}
    done = execute(KERNEL, workload, check=True)
    assert done.check.passed
    v = done.inputs["v"].copy()
    v[:, :, 17] = 0
    wrong = execute(KERNEL, workload, inputs=done.inputs | {"v": v}).output
    assert not KERNEL.pose(workload).check(done.inputs, wrong).passed


@pytest.mark.parametrize("causal", [False, True])
def test_all_scores_cross_dram_four_times(causal):
    plan = planned({"heads_q": 8, "heads_kv": 2, "seq_q": 1024, "causal": causal})
    head, scores, reread = 1024 * 128 * 2, 8 * 1024 * 1024 * 2, 8 * 1024 // 128
    assert [launch.launch.name for launch in plan.placed] == ["transpose", *["scores", "softmax", "output"] * 2]
    counts = counted(plan)
    assert counts.written == {"k_t": 2 * head, "scores": 2 * scores, "out": 8 * head}
    assert counts.read == {
        "k": 2 * head,
        "q": 2 * 8 * head,
        "k_t": reread * head,
        "scores": 2 * scores,
        "v": reread * head,
    }
    assert counts.flops == 4 * 8 * 1024 * 1024 * 128


def test_sharded_scores_cause_no_traffic_but_take_room():
    workload = {"heads_q": 8, "seq_q": 1024}
    spilled, sharded = planned(workload), planned(workload, scores="l1")
    assert "scores" not in counted(sharded).read + counted(sharded).written
    room = [plan.placed[1].footprint["scratch"].bytes for plan in (spilled, sharded)]
    assert room[1] - room[0] == 8 * 512 * 1024 * 2 // 64


def test_rows_that_a_core_cannot_hold_take_a_second_pass():
    workload = {"seq_q": 8, "seq_kv": 40_001, "head_dim": 8, "causal": True, "dtype": "fp16"}
    plan = planned(workload, tile_kv=2048)
    assert (plan.plan.facts["softmax_passes"], counted(plan).read["scores"]) == (2, 3 * 8 * 40_001 * 2)
    assert execute(KERNEL, workload, config={"tile_kv": 2048}, check=True).check.passed


def test_scores_that_do_not_fit_l1_are_refused_with_a_slice_that_does():
    workload = {"heads_q": 32, "seq_q": 512, "seq_kv": 4096}
    with pytest.raises(Refusal, match=r"scores of 512 query tokens take .* L1 holds .* scores=dram, or slice_q=128"):
        planned(workload, scores="l1")
    assert planned(workload, scores="l1", slice_q=128).plan.facts["slices"] == 4


def test_too_many_slices_are_refused():
    with pytest.raises(Refusal, match=r"4,096 slices of 1; the limit is 1,024\. Raise slice_q to 4"):
        planned({"seq_q": 4096}, slice_q=1)
