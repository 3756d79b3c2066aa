from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from calls import checked_output, operations

from hwspecs import InputError, Refusal, chip_names, load_chip
from kernels_ref import execute, ir, load_kernel
from kernels_ref._api.logits import mqa_logits
from kernels_ref._calls.array_files import write_arrays
from kernels_ref._frontends.tiles.tensors import Blocks
from kernels_ref.interface import prepare
from kernels_ref.ir import count
from kernels_ref.problems.logits import contest_workload
from perfsim import simulate

KERNEL = load_kernel("mqa-logits")
SME, GPU = load_chip("kunpeng-lx2"), load_chip("h100")
both_schedules = pytest.mark.parametrize("chip", [SME, GPU], ids=["sme", "deepgemm"])


def planned(chip, config=None, **workload):
    return prepare(KERNEL, chip, workload, config)


def counted(chip, config=None, **workload):
    return count(*planned(chip, config, **workload).launches, chip=chip)


def blocks_by_core(plan):
    scheduled = next(scheduled for scheduled in plan.placed if scheduled.launch.name == "logits")
    items, blocks = scheduled.launch.items, Counter()
    for task, core in zip(items.task, items.core.tolist(), strict=True):
        blocks[core] += sum(slot._count for slot in scheduled.tasks[task].slots if isinstance(slot, Blocks))
    return [blocks[core] for core in range(plan.chip.cores)]


@pytest.fixture
def arrays():
    """Two sequences of two tokens, with 7 and 10 keys in pages of four."""
    random = np.random.default_rng(0)
    return {
        "q": random.standard_normal((2, 2, 3, 8)).astype(ml_dtypes.bfloat16),
        "kv_cache": random.standard_normal((6, 4, 1, 8)).astype(ml_dtypes.bfloat16),
        "block_tables": np.array([[4, 1, 99], [0, 5, 2]]),
        "context_lens": np.array([7, 10]),
        "weights": random.standard_normal((4, 3)).astype("f4"),
    }


@both_schedules
@pytest.mark.parametrize(
    "workload",
    [
        {"seq_q": 2, "seq_kv": [65, 0, 1, 600, 64], "page_size": 64, "max_model_len": 3000},
        {"seq_q": 11, "seq_kv": [300, 11], "page_size": 7, "heads_q": 48, "head_dim": 40, "dtype": "fp8"},
        {"seq_q": [1, 0, 1, 9, 2, 1], "seq_kv": [257, 8, 20, 700, 0, 255], "heads_q": 32, "dtype": "fp8"},
        {"batch": 3, "seq_q": 13, "seq_kv": 4, "heads_q": 16, "dtype": "fp32"},
        {"seq_kv": 70, "heads_q": 200, "kv_dtype": "fp8"},
        {"seq_kv": 70, "heads_q": 1, "dtype": "fp64"},
        {"batch": 2, "seq_kv": 0, "page_size": 64},
        {"seq_q": 0, "seq_kv": 9},
    ],
)
def test_it_matches_the_oracle_and_records_what_it_does(chip, workload):
    plan = planned(chip, **workload)
    output = checked_output(plan)
    counts = count(*plan.launches, chip=chip)
    assert all((counts.read + counts.written)[name] >= size for name, size in plan.problem.compulsory_bytes.items())
    assert plan.problem.flops == 2 * np.isfinite(output).sum() * np.prod(plan.problem.q.shape[1::2]) <= counts.flops


@pytest.mark.parametrize("seed", range(20))
def test_random_shapes_and_configs(seed):
    random = np.random.default_rng(seed)
    workload = {"seq_q": random.integers(0, 7, 6), "seq_kv": random.integers(0, 40, 6), "heads_q": 2, "head_dim": 4}
    config = {
        "schedule": "sme" if seed % 4 == 0 else "deepgemm",
        "tile_q": 2 * random.integers(1, 9),
        "tile_kv": random.integers(1, 20),
        "cores": random.integers(1, 9),
        "clean_logits": seed % 3 == 0,
    }
    assert execute(
        KERNEL, workload | {"page_size": 5 if seed % 5 < 2 else None}, config=config, check=True
    ).check.passed


@pytest.mark.slow
@pytest.mark.parametrize(("case", "batch", "tokens", "mean"), [(1, 32, 2, 1024), (2, 128, 1, 4096)])
def test_the_contest_cases(case, batch, tokens, mean):
    done = execute(KERNEL, contest_workload(case), check=True)
    assert done.check.passed
    assert done.check.metrics["cos_diff"] < 1e-12
    assert (done.output.shape, done.output.dtype) == ((batch * tokens, 8192), np.float32)
    lengths, table = done.inputs["context_lens"], done.inputs["block_tables"].ravel()
    assert 0.7 * mean - 1 <= lengths.min() < mean < lengths.max() <= 1.3 * mean
    assert sorted(table) == list(range(batch * 128)) != table.tolist()


@pytest.mark.parametrize("hardware", ["kunpeng-lx2", "h100"])
def test_own_arrays_follow_the_definition(arrays, hardware):
    expected = np.full((4, 12), -np.inf)
    for b, n in np.ndindex(2, 2):
        for t in range(arrays["context_lens"][b] - 2 + n + 1):
            key = arrays["kv_cache"][arrays["block_tables"][b, t // 4], t % 4, 0].astype("f8")
            expected[2 * b + n, t] = arrays["weights"][2 * b + n] @ np.maximum(arrays["q"][b, n].astype("f8") @ key, 0)
    np.testing.assert_allclose(mqa_logits(*arrays.values(), 12, hardware=hardware), expected, atol=1e-5)


def test_a_negative_table_entry_gives_minus_infinity(arrays):
    expected = mqa_logits(**arrays)
    arrays["block_tables"][1, 1], expected[2:, 4:8] = -1, -np.inf
    done = execute(KERNEL, inputs=arrays, check=True)
    assert done.check.passed
    np.testing.assert_array_equal(done.output, expected)


def test_fp8_keys_are_multiplied_by_their_scales(arrays):
    arrays["kv_cache"] = arrays["kv_cache"].astype(ml_dtypes.float8_e4m3fn)
    np.testing.assert_array_equal(mqa_logits(**arrays, kv_scales=np.full((6, 4), 4.0)), 4 * mqa_logits(**arrays))


@pytest.mark.parametrize("workload", [{"page_size": 16, "max_model_len": 100}, {"dtype": "fp8"}])
def test_saved_inputs_give_the_same_output(workload, tmp_path):
    done = execute(KERNEL, {"seq_q": [2, 1], "seq_kv": [40, 9], **workload})
    write_arrays(tmp_path / "inputs.npz", done.inputs)
    again = execute(KERNEL, {"dtype": done.workload.dtype}, inputs=tmp_path / "inputs.npz")
    np.testing.assert_array_equal(again.output, done.output)


def test_the_check_catches_what_cos_diff_misses():
    done = execute(KERNEL, {"seq_q": 2, "seq_kv": 200})
    problem = KERNEL.pose(done.workload)
    scaled = problem.check(done.inputs, done.output * 1.003)
    assert scaled.metrics["cos_diff"] == pytest.approx(4.5e-6, rel=0.01)
    assert not scaled.passed
    assert not problem.check(done.inputs, np.nan_to_num(done.output, neginf=0)).passed


def test_contest_case_1_at_its_mean_length():
    plan = planned(SME, batch=32, seq_q=2, seq_kv=1024, page_size=64, max_model_len=8192)
    counts = count(*plan.launches, chip=SME)
    assert counts.read == {"q": 2**20, "q_packed": len(plan.placed[1].tasks) * 2**15, "k": 2**23, "weights": 66 * 512}
    assert counts.written == {"q_packed": 2**20, "out": 2**21}
    assert counts.instructions == {"bfmopa": 512 * 2 * 1024}
    assert blocks_by_core(plan) == [512 * (i + 1) // 38 - 512 * i // 38 for i in range(38)]
    assert plan.rounds == 0
    stages = {op.stage for launch in plan.launches for op in operations(launch, ir.Work)}
    assert stages == {"pack_q", "schedule", "pack_k", "score", "reduce", "mask"}


@pytest.mark.parametrize(("keys", "instructions"), [(64, 1024), (65, 1280), (80, 1280), (81, 1536)])
def test_a_partial_page_takes_a_round_for_each_16_keys(keys, instructions):
    assert counted(SME, seq_kv=keys, page_size=64).instructions == {"bfmopa": instructions}


def test_prefetch_holds_a_second_page():
    on, off = (planned(SME, {"prefetch": value}, seq_kv="8k").placed[1].footprint["scratch"] for value in (True, False))
    assert (on.buffers["k"], off.buffers["k"]) == (2 * 16384, 16384)


def test_deepgemm_deals_256_key_segments_and_reads_132_bytes_a_key():
    plan = planned(GPU, batch=64, seq_q=2, seq_kv=1000, page_size=64, dtype="fp8")
    assert blocks_by_core(plan) == [2] * 124 + [1] * 8
    assert count(*plan.launches, chip=GPU).read["k"] == 64 * 1000 * 132


def test_unpaged_deepgemm_never_splits_keys_and_rereads_them_for_each_tile():
    assert len(planned(GPU, seq_kv="128k", dtype="fp8").placed[0].launch.items) == 1
    assert counted(GPU, heads_q=32, seq_q=8, seq_kv=1000, dtype="fp8").read["k"] == (996 + 1000) * 132


def test_an_unpaged_tile_walks_the_keys_of_its_sequences_as_one_run():
    counts = counted(GPU, batch=8, heads_q=32, seq_kv=320, dtype="fp8")
    assert counts.marks["item"] == 2
    assert counts.flops == 2 * 5 * (2 * 128 * 256 * 128)  # four sequences of 320 keys fill five steps


@both_schedules
def test_the_tail_is_written_only_with_clean_logits(chip):
    workload = {"seq_kv": [100, 30], "max_model_len": 5000}
    clean, plain = (counted(chip, {"clean_logits": value}, **workload).written["out"] for value in (True, False))
    assert (clean, plain) == (2 * 5000 * 4, 130 * 4)
    assert counted(chip, **workload).written["out"] == clean
    assert counted(chip, page_size=64, **workload).written["out"] == (clean if chip is SME else plain)


def test_unpaged_deepgemm_cleans_by_default_which_takes_time():
    workload = {"seq_q": "4k", "dtype": "fp8"}
    default, plain = (simulate(KERNEL, GPU, workload, config) for config in ({}, {"clean_logits": False}))
    assert default.config["clean_logits"] and default.write_bytes("requested") == 4096 * 4096 * 4
    assert default.time_us > 1.03 * plain.time_us


@pytest.mark.parametrize(
    ("chip", "workload", "config", "note"),
    [
        (GPU, {"heads_q": 32, "seq_q": 9}, {}, None),
        (GPU, {"page_size": 64, "seq_q": 2}, {}, None),
        (SME, {"heads_q": 16, "page_size": 16, "seq_q": 3}, {}, None),
        (GPU, {"heads_q": 16}, {}, "heads_q 32 or 64, not 16"),
        (GPU, {"page_size": 16}, {}, "page_size 64, not 16"),
        (GPU, {"page_size": 64, "seq_q": 3}, {}, "a paged seq_q of 1 or 2, not 3"),
        (GPU, {"dtype": "bf16"}, {}, "dtype fp8, not bf16"),
        (GPU, {"kv_dtype": "bf16"}, {}, "kv_dtype fp8, not bf16"),
    ],
)
def test_a_call_that_the_real_kernel_would_refuse_says_so(chip, workload, config, note):
    notes = planned(chip, config, **{"seq_kv": 300, "dtype": "fp8"} | workload).plan.notes
    assert [note in own and "cannot run" in own for own in notes] == ([True] if note else [])


def test_a_schedule_on_the_others_chip_is_a_what_if():
    marked = [planned(chip, {"schedule": name}).what_if for chip in (GPU, SME) for name in ("deepgemm", "sme")]
    assert marked == [False, True, True, False]


@pytest.mark.parametrize("name", chip_names())
def test_it_fits_every_chip_and_its_resolved_config_repeats(name):
    chip = load_chip(name)
    done = execute(KERNEL, {"seq_q": 3, "seq_kv": [300, 70], "page_size": 64}, hardware=chip, check=True)
    again = prepare(KERNEL, chip, done.workload.model_dump(), done.config)
    assert done.check.passed
    assert again.config == done.config
    outer_products = any(unit.instruction == "bfmopa" for unit in chip.units.values())
    assert again.plan.generation == ("logits-sme" if outer_products else "logits-deepgemm")


@pytest.mark.parametrize(
    ("workload", "config", "message"),
    [
        ({"heads_kv": 2}, {}, "has one KV head, but heads_kv is 2"),
        ({"causal": False}, {}, "is always causal"),
        ({"layout": "bhsd"}, {}, "takes tokens before heads"),
        ({"head_dim_v": 64}, {}, "has no V, but head_dim_v is 64"),
        *[({name: 1}, {}, f"does not take {name}") for name in ("window", "scale", "softcap", "shared_prefix")],
        *[({name: 1}, {}, f"does not take {name}") for name in ("latent", "kv_append", "kv_lora_rank", "rope_dim")],
        ({}, {"tile_q": 100}, "tile_q 100 is not a multiple of heads_q 64.* Use 128"),
        ({}, {"cores": 39}, "39 cores, but kunpeng-lx2 has 38"),
    ],
)
def test_refusals(workload, config, message):
    with pytest.raises(Refusal, match=message):
        planned(SME, config, **workload)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": None}, r"'weights' \[batch \* tokens, heads\] is missing"),
        ({"weights": np.ones((2, 3))}, r"'weights' has shape \(2, 3\), but this workload needs \(4, 3\)"),
        ({"q": np.ones((2, 3, 8))}, "'q' has shape .* needs four axes"),
        ({"kv_cache": np.ones((6, 4, 2, 8))}, r"needs \(6, 4, 1, 8\)"),
        ({"block_tables": np.arange(6)}, "needs two axes"),
        ({"context_lens": [9, 10]}, r"block_tables\[0, 2\] is 99, but the cache has pages 0 to 5"),
        ({"context_lens": [7, 13]}, r"'block_tables' has shape \(2, 3\), but this workload needs \(2, 4\)"),
        ({"max_model_len": 9}, "max_model_len 9 is less than the longest seq_kv, 10"),
    ],
)
def test_bad_arrays(arrays, change, message):
    with pytest.raises(InputError, match=message):
        mqa_logits(**arrays | change)


def test_the_contest_has_two_cases():
    with pytest.raises(InputError, match="no case 3"):
        contest_workload(3)


@pytest.mark.parametrize("shape", [{"seq_q": "70|9", "seq_kv": "600|5"}, {"seq_kv": 900, "page_size": 64}])
def test_blackwell_runs_deepgemm_with_five_stages(shape):
    call = prepare("mqa-logits", "b200", {"heads_q": 32, "dtype": "fp8"} | shape)
    checked_output(call)
    assert (call.config["schedule"], call.config["stages"], call.what_if) == ("deepgemm", 5, False)
