import ml_dtypes
import numpy as np
import pytest
from calls import checked_output, in_a_step
from ties import BROKEN, broken_ties

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, load_kernel
from kernels_ref.interface import prepare
from kernels_ref.ir import count

KERNEL = load_kernel("aiter-v3")
MI300X = load_chip("mi300x")


def planned(config=None, chip=MI300X, **workload):
    return prepare(KERNEL, chip, workload, config)


def a_waves_step(plan, kind):
    """The amount of one kind of operation that each of eight waves does in a step."""
    return in_a_step(plan.launches[0], kind) / 8


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({"heads_q": 4, "heads_kv": 2, "seq_q": 257, "seq_kv": 70, "layout": "bshd"}, {}),
        ({"seq_q": 700, "seq_kv": 730, "causal": True}, {"rounding": "rtz"}),
        ({"seq_q": 600, "seq_kv": 40, "causal": True}, {"rounding": "rtne"}),
        ({"heads_q": 8, "heads_kv": 1, "seq_q": [70, 0, 3], "seq_kv": [70, 9, 33], "causal": True}, {"tile_q": 16}),
        ({"seq_q": 130, "head_dim": 192, "head_dim_v": 128, "causal": True}, {}),
        ({"seq_q": 100, "dtype": "fp8"}, {}),
        ({"heads_q": 8, "seq_kv": 0, "causal": True}, {}),
        ({"seq_q": 0, "seq_kv": 5}, {}),
    ],
)
def test_it_matches_the_oracle_and_records_what_it_does(workload, config):
    plan = planned(config, **workload)
    checked_output(plan)


@pytest.mark.parametrize("causal", [False, True])
def test_it_matches_torch(causal):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(0)
    q, k, v = (random.standard_normal((1, heads, 530, 128)).astype(ml_dtypes.bfloat16) for heads in (2, 1, 1))
    tensors = (torch.tensor(x.astype("f4")) for x in (q, k, v))
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=causal, enable_gqa=True)
    output = attention(q, k, v, kernel="aiter-v3", causal=causal)
    np.testing.assert_allclose(output.astype("f4"), expected.numpy(), atol=8e-3, rtol=8e-3)


def test_rounding_changes_the_bits():
    assert {mode: broken_ties("aiter-v3", mode) for mode in BROKEN} == BROKEN


@pytest.mark.parametrize(("mode", "instructions"), [("rtz", 124), ("rtna", 172), ("rtne", 196)])
def test_a_step_matches_the_disassembly(mode, instructions):
    plan = planned({"rounding": mode}, seq_q=256, seq_kv=32)
    assert a_waves_step(plan, "alu") / 64 == pytest.approx(instructions, abs=2)
    assert a_waves_step(plan, "exp") / 64 == pytest.approx(17, abs=0.5)
    assert a_waves_step(plan, "matmul") == 16 * 1024
    assert count(*plan.launches, chip=MI300X).instructions == {"mfma": 8 * 32}


def test_each_query_head_and_tile_reads_all_keys():
    counts = count(*planned(batch=2, heads_q=4, heads_kv=2, seq_q=600, seq_kv=333).launches, chip=MI300X)
    row = 8 * 256
    assert counts.read == {"q": 600 * row, "k": 3 * 333 * row, "v": 3 * 333 * row}
    assert counts.written == {"out": 600 * row}


def test_the_fp8_kernel_writes_bf16():
    workload = {"heads_q": 2, "seq_q": 100, "dtype": "fp8"}
    assert count(*planned(**workload).launches, chip=MI300X).written == {"out": 2 * 100 * 128 * 2}
    output = execute(KERNEL, workload).output
    assert output.dtype == ml_dtypes.bfloat16 and (output.astype(ml_dtypes.float8_e4m3fn).astype("f4") != output).any()


def test_causal_pairs_halve_the_grid_and_are_equally_long():
    (launch,) = planned(seq_q=2048, causal=True).placed
    steps = [
        sum(sweep.blocks._count for turn in t.task.arguments["turns"] for sweep in turn.sweeps) for t in launch.tasks
    ]
    assert steps == [9 * 8] * 4
    assert planned(seq_q=5 * 256, causal=True).plan.facts["workgroups"] == 3


def started(plan):
    """Each workgroup's sequence, head and first query tile, in the order that they start."""
    items = plan.placed[0].launch.items
    views = [task.arguments.get("q") or task.arguments["turns"][0].q for task in items.tasks]
    tiles = [views[task]._down.start // plan.config["tile_q"] for task in items.task]
    return list(zip(items.sequence.tolist(), items.head.tolist(), tiles, strict=True))


def test_at_192_by_128_no_tiles_are_paired_and_heads_are_fastest():
    wide = {"head_dim": 192, "head_dim_v": 128, "causal": True}
    plan = planned(heads_q=16, seq_q="4k", **wide)
    assert (plan.plan.facts["workgroups"], plan.config["swizzle"]) == (512, False)
    expected = [(sequence, head, tile) for sequence in range(2) for tile in range(3) for head in range(4)]
    assert started(planned(batch=2, heads_q=4, seq_q=300, **wide)) == expected


@pytest.mark.parametrize(("causal", "each"), [(False, (3, 0, 1, 3)), (True, (2, 0, 1, 2))])
def test_a_ragged_grid_has_heads_fastest_and_tiles_slowest(causal, each):
    plan = planned(heads_q=8, seq_q=[700, 0, 100, 700], causal=causal)
    assert started(plan) == [(s, h, tile) for tile in range(3) for s in range(4) if tile < each[s] for h in range(8)]


@pytest.mark.parametrize(
    ("workload", "config", "swizzled"),
    [
        ({"heads_q": 16, "seq_q": "16k", "causal": True}, {}, True),
        ({"heads_q": 16, "seq_q": 16385, "causal": True}, {}, False),
        ({"heads_q": 12, "seq_q": 2048, "causal": True}, {}, False),
        ({"heads_q": 16, "seq_q": 2048}, {}, False),
        ({"heads_q": 16, "seq_q": 2048}, {"swizzle": True}, True),
    ],
)
def test_when_head_h_runs_on_die_h_mod_8(workload, config, swizzled):
    plan = planned(config, batch=2, **workload)
    items = plan.placed[0].launch.items
    assert plan.config["swizzle"] == np.array_equal(items.head % 8, np.arange(len(items)) % 8) == swizzled


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"dtype": "fp16"}, "no kernel for dtype fp16 .* it has bf16 at 128/128, bf16 at 192/128, fp8 at 128/128"),
        ({"head_dim": 64}, "no kernel for dtype bf16 at head_dim 64"),
        ({"kv_dtype": "fp8"}, "kv_dtype fp8 to equal dtype bf16"),
        *[({name: 1}, f"does not take {name}") for name in ("window", "softcap", "page_size", "shared_prefix")],
        *[({name: True}, f"does not take {name}") for name in ("latent", "kv_append")],
    ],
)
def test_refusals(workload, message):
    with pytest.raises(Refusal, match=message):
        planned(**workload)


@pytest.mark.parametrize("name", chip_names())
def test_it_fits_every_chip_and_its_resolved_config_repeats(name):
    workload = {"seq_q": 300, "causal": True}
    done = execute(KERNEL, workload, hardware=name, check=True)
    assert done.check.passed
    assert planned(done.config, load_chip(name), **workload).config == done.config


@pytest.mark.parametrize(("widths", "tiles"), [((128, 128), (256, 64)), ((192, 128), (128, 128))])
def test_the_mi355x_has_other_tiles_and_one_rounding(widths, tiles):
    workload = {"heads_q": 2, "seq_q": 300, "causal": True, "head_dim": widths[0], "head_dim_v": widths[1]}
    usual, truncating = (prepare("aiter-v3", "mi355x", workload, own) for own in ({}, {"rounding": "rtz"}))
    assert (usual.config["tile_q"], usual.config["tile_kv"]) == tiles and not usual.what_if
    assert (checked_output(usual) == checked_output(truncating)).all() and "no effect" in truncating.plan.notes[0]
