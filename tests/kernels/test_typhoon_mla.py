from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from calls import checked_output

import hwspecs
from hwspecs._catalog import load_chip
from kernels_ref import InputError, Refusal, execute, load_kernel
from kernels_ref._api.mla import mla
from kernels_ref.interface import prepare
from kernels_ref.ir import count
from perfsim import simulate

KERNEL = load_kernel("typhoon-mla")
CHIPS = sorted(path.stem for path in Path(hwspecs.__file__).parent.glob("chips/*.toml"))
FORMS = ["naive", "absorb", "typhoon"]
SMALL = {"heads_q": 2, "head_dim": 24, "head_dim_v": 20, "kv_lora_rank": 56, "rope_dim": 8}
AWKWARD = [
    {"batch": 3, "shared_prefix": 600, "own_tokens": 33, "dtype": "fp64"},
    {"seq_kv": "0|151|150|700", "shared_prefix": 150, "page_size": 16},
    {"seq_q": "3|0|2", "seq_kv": "90|70|60", "shared_prefix": 50, "page_size": 16, "causal": True, "kv_append": True},
    {"seq_q": 70, "causal": True, "kv_append": True, "layout": "bshd", "dtype": "fp16"},
    {"batch": 2, "seq_q": 20, "seq_kv": 50, "shared_prefix": 45, "causal": True, "dtype": "fp32"},
    {"batch": 3, "seq_kv": 90, "shared_prefix": 90, "softcap": 2, "kv_dtype": "fp8"},
    {"seq_q": 9, "seq_kv": 4, "shared_prefix": 2, "causal": True, "dtype": "bfp8"},
    {"batch": 2, "seq_kv": 0, "shared_prefix": 4},
    {"seq_q": 0, "seq_kv": 5, "shared_prefix": 3},
]


def planned(workload, config=None, chip="ascend-910b"):
    return prepare(KERNEL, load_chip(chip), workload, config)


def counted(s, *names):
    return count(*(each for each in s.launches if not names or each.name in names), chip=s.chip)


def outline(s):
    return [(each.launch.name, len(each.launch.items), each.footprint) for each in s.placed]


@pytest.fixture(scope="module")
def arrays():
    random = np.random.default_rng(0)
    shapes = {"q": (3, 4, 2, 40), "kv": (3, 37, 56), "w_uk": (4, 32, 48), "w_uv": (4, 24, 48), "kv_prefix": (70, 56)}
    return {name: random.standard_normal(shape) / (7 if name[0] == "w" else 1) for name, shape in shapes.items()}


@pytest.mark.parametrize("chip", ["ascend-910b", "h100"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("workload", AWKWARD)
def test_every_form_matches_the_oracle_and_folds(workload, form, chip):
    s = planned(SMALL | workload, {"form": form}, chip)
    checked_output(s)
    counts = counted(s)
    assert counts.flops >= s.problem.floor_flops
    assert counts.read.total() + counts.written.total() >= sum(s.problem.compulsory_bytes.values())


@pytest.mark.parametrize("form", FORMS)
def test_every_form_matches_torch_on_expanded_arrays(form, arrays):
    torch = pytest.importorskip("torch")
    q, kv, w_uk, w_uv, prefix = map(torch.tensor, arrays.values())
    latent, rotated = torch.cat([prefix.expand(3, -1, -1), kv], 1)[:, None].split([48, 8], -1)
    k, v = torch.cat([latent @ w_uk.mT, rotated.expand(-1, 4, -1, -1)], -1), latent @ w_uv.mT
    seen = torch.ones(2, 107, dtype=torch.bool).tril(105)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask=seen)
    np.testing.assert_allclose(mla(**arrays, form=form, causal=True), expected.numpy(), rtol=0, atol=1e-13)


def test_a_users_paged_cache_and_lengths_give_the_same_output(arrays):
    table = np.array([[8, 1, 5], [0, 7, 2], [6, 3, 4]])
    pages = np.full((9, 16, 56), np.nan)
    pages[table] = np.pad(arrays["kv"], [(0, 0), (0, 11), (0, 0)]).reshape(3, 3, 16, 56)
    lengths = [107, 0, 75]
    expected = mla(**arrays, lengths=lengths, form="absorb")
    assert expected[0].any() and not expected[1].any()
    for form in FORMS:
        paged = mla(**arrays | {"kv": pages}, block_table=table, lengths=lengths, form=form)
        np.testing.assert_allclose(paged, expected, rtol=0, atol=1e-13)


def test_saved_arrays_run_again_in_a_narrower_type(tmp_path):
    first = execute(KERNEL, SMALL | AWKWARD[2])
    np.savez(tmp_path / "inputs.npz", **first.inputs)
    again = execute(KERNEL, {"causal": True, "dtype": "bf16"}, inputs=tmp_path / "inputs.npz")
    assert again.workload.model_dump() == first.workload.model_dump()
    np.testing.assert_array_equal(again.output, first.output)


def test_the_check_catches_the_scale_of_the_absorbed_width():
    workload = {"heads_q": 2, "batch": 2, "shared_prefix": 256, "own_tokens": 64}
    problem = KERNEL.pose(workload)
    assert problem.workload.scale == 192**-0.5
    right, wrong = (execute(KERNEL, workload | {"scale": width**-0.5}) for width in (192, 576))
    assert problem.check(right.inputs, right.output).passed
    assert not problem.check(wrong.inputs, wrong.output).passed


@pytest.mark.parametrize("chip", CHIPS)
def test_it_runs_on_every_chip_and_its_resolved_config_gives_the_same_plan(chip):
    assert execute(KERNEL, SMALL | AWKWARD[1], config={"form": "typhoon"}, hardware=chip, check=True).check.passed
    workload = {"batch": 4, "shared_prefix": 1100, "own_tokens": 600, "page_size": 128}
    s = planned(workload, {"form": "typhoon"}, chip)
    assert None not in s.config.values()
    assert outline(planned(workload, s.config, chip)) == outline(s)


@pytest.mark.parametrize(("form", "prefix_macs", "own_macs"), [("absorb", 1088, 1088), ("typhoon", 320, 1088)])
def test_macs_are_those_of_the_papers_table(form, prefix_macs, own_macs):
    s = planned({"batch": 128, "shared_prefix": 4096, "own_tokens": 512}, {"form": form}, "h100")
    assert counted(s, "prefix", "absorb").flops == 2 * 128 * 128 * (4096 * prefix_macs + 512 * own_macs)
    assert counted(s, "project q", "project out").flops == 2 * 128 * 16_777_216
    assert s.problem.flops == s.problem.floor_flops == 2 * 128 * 128 * 4608 * 320


def test_bytes_are_those_of_the_papers_table():
    batch, prefix, own, heads = 128, 4096, 512, 64
    workload = {"batch": batch, "heads_q": heads, "shared_prefix": prefix, "own_tokens": own}
    naive, absorb, typhoon = (planned(workload, {"form": form}) for form in FORMS)

    def cache_reads(s):
        counts = counted(s)
        labelled = Counter()
        for name, size in counts.read.items():
            labelled[counts.buffers[name].label or name] += size // 2
        return {name: labelled[name] for name in labelled.keys() & {"k", "v", "kv"}}

    tokens = prefix + batch * own
    assert cache_reads(naive) == {"k": tokens * heads * 192, "v": tokens * heads * 128}
    assert cache_reads(typhoon) == {"k": prefix * heads * 192, "v": prefix * heads * 128, "kv": batch * own * 576}
    assert cache_reads(absorb) == {"kv": batch * (prefix + own) * 576}  # a cache has to find that these are shared
    assert absorb.problem.compulsory_bytes["kv"] == absorb.plan.facts["latent_cache_bytes"] == tokens * 576 * 2
    extra = [s.plan.facts["extra_hbm_bytes"] for s in (naive, absorb, typhoon)]
    assert extra == [tokens * heads * 640, 0, prefix * heads * 640]
    merged = counted(typhoon, "combine").read
    assert merged["out_prefix"] + merged["out_own"] == 2 * batch * heads * 128 * 2


@pytest.mark.parametrize("form", ["absorb", "typhoon"])
def test_on_a_gpu_every_absorb_stage_is_flashinfers_mla_kernel_on_pages_of_one(form):
    workload = {"batch": 5, "shared_prefix": 1000, "own_tokens": 700}
    alone = {"batch": 5, "heads_q": 128, "heads_kv": 1, "seq_kv": 1700 if form == "absorb" else 700, "page_size": 1}
    theirs = prepare("flashinfer", "h100", alone | {"latent": True, "head_dim": 576, "head_dim_v": 512})
    s = planned(workload, {"form": form}, "h100")
    stage = next(each for each in s.placed if each.launch.name == "absorb")
    assert stage.generation == "flashinfer-mla"
    assert stage.launch.items.core.tolist() == theirs.placed[0].launch.items.core.tolist()
    assert counted(s, "absorb").marks["gather"] == counted(theirs, "attention").marks["gather"] > 0
    baseline = planned(workload, {"form": form, "absorb_kernel": "flashmla"}, "h100")
    assert "flashmla" in {each.generation for each in baseline.placed}


@pytest.mark.parametrize("kernel", ["flashinfer", "flashmla", "catlass"])
@pytest.mark.parametrize("chip", ["ascend-910b", "a100"])
def test_each_absorb_kernel_matches_the_oracle(chip, kernel):
    checked_output(planned(SMALL | AWKWARD[1], {"form": "typhoon", "absorb_kernel": kernel}, chip))


@pytest.mark.parametrize(("batch", "form", "other"), [(127, "absorb", "typhoon"), (128, "typhoon", "absorb")])
def test_the_authors_code_switches_at_a_batch_of_128(batch, form, other):
    workload = SMALL | {"batch": batch, "shared_prefix": 200, "own_tokens": 9}
    theirs = planned(workload, {"form": "authors"}, "h100")
    assert (theirs.config["form"], theirs.plan.notes, theirs.plan.alternatives) == (form, [], [])
    (note,) = planned(workload, {"form": other}, "h100").plan.notes
    assert f"would run {form} here" in note


def test_on_a_gpu_the_stages_are_combined_by_several_launches():
    workload, config = SMALL | {"batch": 3, "shared_prefix": 100, "own_tokens": 9}, {"form": "typhoon"}
    gpu, npu = ([name for name, *_ in outline(planned(workload, config, chip))] for chip in ("h100", "ascend-910b"))
    assert gpu[-5:] == ["project out", "combine lse", "weigh prefix", "weigh own", "combine"]
    assert npu[-2:] == ["project out", "combine"]


def test_a_private_prefix_is_a_copy_for_each_request():
    workload, config = SMALL | {"batch": 3, "shared_prefix": 100, "own_tokens": 9}, {"form": "absorb"}
    s = planned(workload, config | {"private_prefix": True})
    assert counted(s).buffers["kv"].size == 3 * 109 * 64 * 2
    assert s.plan.facts["extra_hbm_bytes"] == 2 * 100 * 64 * 2
    private, shared = (execute(KERNEL, workload, config=config | {"private_prefix": on}) for on in (True, False))
    np.testing.assert_array_equal(private.output, shared.output)


@pytest.mark.parametrize(("backend", "resident"), [("fa2", 2), (None, 1)])
def test_stage_1_fills_a_gpu_and_reads_the_prefix_once(backend, resident):
    workload = {"batch": 128, "heads_q": 64, "shared_prefix": 26_472, "own_tokens": 128}
    s = planned(workload, config={"backend": backend}, chip="h100")
    first = s.placed[0]
    assert (s.config["form"], len(first.launch.items), first.resident) == ("typhoon", 128 * resident, resident)
    assert counted(s).read["k_prefix"] == 26_472 * 64 * 192 * 2
    assert s.rounds == 2


def test_ascend_takes_four_pages_a_step_for_128_heads_and_loads_v_again():
    workload = {"batch": 24, "seq_kv": 1024}
    wide, narrow = planned(workload), planned(workload | {"heads_q": 64})
    assert (wide.config["tile_kv"], counted(wide).read["kv"]) == (512, 24 * 1024 * (576 + 512) * 2)
    assert (narrow.config["tile_kv"], counted(narrow).read["kv"]) == (128, 24 * 1024 * 576 * 2)
    assert execute(KERNEL, SMALL | {"heads_q": 65, "seq_kv": 700}, check=True).check.passed


@pytest.mark.parametrize("chip", ["ascend-910b", "h100"])
def test_for_the_output_alone_auto_turns_to_typhoon_at_the_papers_threshold(chip):
    workload = {"shared_prefix": 4096, "own_tokens": 128}
    facts = planned(workload, chip=chip).plan.facts
    threshold = facts["threshold_batch"]
    assert threshold == np.ceil(facts["roofline_threshold_batch"])
    forms = [planned(workload | {"batch": b}, chip=chip).config["form"] for b in (threshold - 1, threshold)]
    assert forms == ["absorb", "typhoon"]
    assert planned(workload | {"seq_q": 2}, chip=chip).plan.facts["threshold_batch"] == -(-threshold // 2)


def test_auto_without_a_prefix_worth_a_stage():
    for prefix in (0, 4):
        result = simulate(KERNEL, workload={"batch": 512, "shared_prefix": prefix, "own_tokens": 100})
        assert (result.config["form"], result.plan["threshold_batch"] is None) == ("absorb", not prefix)
    assert planned({"seq_q": 1024, "causal": True}).config["form"] == "naive"


def test_the_roofline_threshold_is_the_papers_formula():
    cube = 24 * 8192 * 1.8e9
    for workload, share in (({}, 1), ({"heads_q": 64}, 1), ({"seq_q": 2}, 1 / 2), ({"kv_dtype": "fp8"}, 1 / 2)):
        assert planned(workload).plan.facts["roofline_threshold_batch"] == pytest.approx(
            share * 320 / 1088 * cube / 1.8e12
        )


@pytest.mark.parametrize(
    ("workload", "config", "message"),
    [
        ({"window": 128}, {}, "MLA does not take window, which is 128"),
        ({"latent": True}, {}, "latent is set.*use flashmla"),
        ({"heads_kv": 8}, {}, "heads_kv is 8, but MLA's heads all share one latent"),
        ({"seq_kv": 4096}, {"tile_kv": 1024}, "bytes .* of L1 on a core.*It fits with tile_kv=512"),
    ],
)
def test_refusals(workload, config, message):
    with pytest.raises(Refusal, match=message):
        planned(workload, config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w_uv": None}, r"'w_uv' \[heads, head_dim_v, kv_lora_rank\] is missing"),
        ({"kv": np.ones((3, 1, 37, 56))}, r"'kv' has shape \(3, 1, 37, 56\), but needs the axes"),
        ({"kv": np.ones((3, 37, 48))}, "'kv' is 48 wide, but should hold the latent"),
        ({"q": np.ones((3, 4, 2, 32))}, r"'q' has shape \(3, 4, 2, 32\), but this workload needs \(3, 4, 2, 40\)"),
        ({"lengths": [200, 80, 80]}, r"'kv' has shape \(3, 37, 56\), but this workload needs \(3, 130, 56\)"),
        ({"block_table": [[0], [1], [3]]}, r"block_table\[2, 0\] is 3"),
        ({"form": "fast"}, "form"),
        ({"form": "naive", "config": {"form": "absorb"}}, "'form' is set twice"),
    ],
)
def test_bad_arrays_are_explained(change, message, arrays):
    with pytest.raises(InputError, match=message):
        mla(**arrays | change)


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["ascend-910b", "h100", "a100", "mi300x"])
@pytest.mark.parametrize("prefix", [1024, 4759])
def test_a_simulation_keeps_the_faster_form(chip, prefix):
    forms = set()
    for batch in (2, 48, 256):
        workload = {"batch": batch, "shared_prefix": prefix, "own_tokens": 64}
        auto, *each = (simulate(KERNEL, chip, workload, {"form": form}) for form in ("auto", "absorb", "typhoon"))
        faster = min(each, key=lambda result: result.time_us)
        assert (auto.time_us, auto.config) == (faster.time_us, faster.config)
        forms.add(auto.config["form"])
    assert forms == {"absorb", "typhoon"}
