import ml_dtypes
import numpy as np
import pytest
from calls import checked_output, in_a_step
from ties import BROKEN, broken_ties

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, load_kernel
from kernels_ref._kernels.amd.moonmath import tail_parts
from kernels_ref.interface import prepare
from kernels_ref.ir import count

KERNEL = load_kernel("moonmath")
MI300X = load_chip("mi300x")
KIB = 1024


def planned(config=None, chip=MI300X, **workload):
    return prepare(KERNEL, chip, workload, config)


def launch(plan, name):
    return next(scheduled for scheduled in plan.placed if scheduled.launch.name == name)


def a_step(plan, kind):
    """The amount of one kind of operation in a step of the main loop."""
    return in_a_step(next(own for own in plan.launches if own.name == "attention"), kind)


def normal_bf16(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(ml_dtypes.bfloat16) for shape in shapes]


@pytest.mark.parametrize(
    ("workload", "config"),
    [
        ({"seq_q": 1, "seq_kv": 1}, {}),
        ({"batch": 3, "heads_q": 3, "seq_q": 385, "seq_kv": 65, "layout": "bshd"}, {"rounding": "rtna"}),
        ({"heads_q": 2, "seq_q": 300, "seq_kv": 200, "scale": 0.2}, {"rounding": "rtz"}),
        ({"seq_q": 300, "seq_kv": 130}, {"q_tiles": 2, "v_place": "lds"}),
        ({"seq_q": 70, "seq_kv": 100}, {"waves": 1, "tile_kv": 33}),
        ({"batch": 2, "seq_q": 390, "seq_kv": 3100}, {}),
    ],
)
def test_it_matches_the_oracle_and_records_what_it_does(workload, config):
    plan = planned(config, **workload)
    checked_output(plan)


def test_a_split_tail_after_whole_rounds_matches_the_oracle():
    small = MI300X.model_copy(update={"cores": 8})
    done = execute(KERNEL, {"batch": 3, "heads_q": 3, "seq_q": 5, "seq_kv": 3073}, hardware=small, check=True)
    plan = planned(chip=small, **done.workload.given())
    assert [scheduled.launch.name for scheduled in plan.placed] == ["pre-pass", "attention", "tail", "merge"]
    assert done.check.passed


def test_it_matches_torch():
    torch = pytest.importorskip("torch")
    q, k, v = normal_bf16((2, 2, 390, 128), (2, 2, 150, 128), (2, 2, 150, 128))
    expected = torch.nn.functional.scaled_dot_product_attention(*(torch.tensor(x.astype("f4")) for x in (q, k, v)))
    np.testing.assert_allclose(attention(q, k, v, kernel="moonmath").astype("f4"), expected.numpy(), atol=8e-3)


def test_truncation_shrinks_the_output_and_runs_repeat():
    q, k, v = normal_bf16(*[(1, 1, 200, 128)] * 3)
    rtne, again, rtz = (
        attention(q, k, v, kernel="moonmath", config={"rounding": mode}).astype("f8")
        for mode in ("rtne", "rtne", "rtz")
    )
    assert np.array_equal(rtne, again)
    assert np.abs(rtz).sum() < 0.999 * np.abs(rtne).sum()


def test_rounding_changes_the_bits():
    assert {mode: broken_ties("moonmath", mode) for mode in BROKEN} == BROKEN


@pytest.mark.parametrize("mode", ["rtne", "rtna", "rtz"])
def test_nan_is_0x7fff_and_infinity_passes_through(mode):
    q, k, v = normal_bf16(*[(1, 1, 70, 128)] * 3)
    q[0, 0, 3, 0], v[0, 0, 5, 1], v[0, 0, 6, 2] = np.nan, np.inf, -np.inf
    bits = attention(q, k, v, kernel="moonmath", config={"rounding": mode})[0, 0].view(np.uint16)
    assert (bits[3] == 0x7FFF).all()
    assert (np.delete(bits, 3, axis=0)[:, 1:3] == [0x7F80, 0xFF80]).all()


def test_rounding_costs_one_or_two_instructions_a_score():
    rtz, rtna, rtne = (a_step(planned({"rounding": mode}, seq_q=1024), "alu") for mode in ("rtz", "rtna", "rtne"))
    assert [(rtna - rtz) / (384 * 64), (rtne - rtz) / (384 * 64)] == pytest.approx([1, 2])


def test_a_long_walk_takes_about_150_vector_instructions_a_wave_and_step():
    plan = planned({"rounding": "rtz", "tail_split": False}, seq_q=384, seq_kv="128k")
    assert a_step(plan, "alu") / (8 * 64) == pytest.approx(150, rel=0.05)


@pytest.mark.parametrize(
    ("config", "rows", "held", "read"),
    [({}, 384, 64, 160), ({"q_tiles": 2}, 256, 32, 128), ({"q_tiles": 2, "v_place": "lds"}, 256, 64, 256)],
)
def test_the_third_q_tile_and_the_place_of_v_set_the_use_of_lds(config, rows, held, read):
    plan = planned(config, seq_q=1024)
    assert plan.plan.facts["tile_q"] == rows
    assert launch(plan, "attention").footprint["scratch"].bytes == held * KIB
    assert a_step(plan, "matmul") == read * KIB
    assert (plan.placed[0].launch.name == "pre-pass") == ("v_place" not in config)


def test_v_and_the_third_q_tile_do_not_both_fit_in_lds():
    with pytest.raises(Refusal, match=r"98,304 bytes .* of LDS .* has 65,536 .* It fits with q_tiles=2\."):
        planned({"v_place": "lds"}, seq_q=1024)


def test_bytes_and_instructions_follow_closed_forms():
    counts = count(*planned(batch=2, heads_q=3, seq_q=1000, seq_kv=700).launches, chip=MI300X)
    row, tiles, steps = 6 * 256, 3, 11
    assert counts.read == {"q": 1000 * row, "k": tiles * 700 * row, "v": 700 * row, "v_packed": tiles * 704 * row}
    assert counts.written == {"v_packed": 704 * row, "out": 1000 * row}
    assert counts.instructions == {"mfma": 6 * tiles * steps * 8 * 192}


@pytest.mark.parametrize(
    ("batch", "heads", "length", "workgroups", "tail", "parts"),
    [
        (2, 24, "8k", 1056, 144, 2),
        (2, 24, "16k", 2064, 240, 1),
        (2, 24, "32k", 4128, 176, 3),
        (1, 16, "128k", 5472, 0, 1),
    ],
)
def test_the_tail_split_of_the_published_shapes(batch, heads, length, workgroups, tail, parts):
    plan = planned(batch=batch, heads_q=heads, seq_q=length)
    facts = plan.plan.facts
    assert (facts["workgroups"], facts["tail_workgroups"], facts["tail_parts"]) == (workgroups, tail, parts)
    assert facts["swizzled"] == (parts == 1)
    assert plan.rounds == (parts > 1)
    assert count(*plan.launches, chip=MI300X).marks["partial"] == tail * parts * (parts > 1)


def test_the_tail_is_left_whole_when_short_or_nearly_full_or_on_request():
    assert [tail_parts(1, 47, 304), tail_parts(1, 48, 304), tail_parts(289, 4096, 304)] == [1, 12, 1]
    assert planned({"tail_split": False}, batch=2, heads_q=24, seq_q="8k").plan.facts["tail_parts"] == 1


def test_a_part_writes_199_680_bytes():
    counts = count(*planned(seq_q=384, seq_kv=3072).launches, chip=MI300X)
    assert counts.written["partial"] == counts.read["partial"] == 12 * 199_680


def test_the_swizzle_keeps_full_groups_of_heads_on_their_dies():
    def order(config):
        items = launch(planned(config, batch=2, heads_q=10, seq_q=3 * 384), "attention").launch.items
        return list(zip((items.sequence * 10 + items.head).tolist(), items.task.tolist(), strict=True))

    plain = [divmod(i, 3) for i in range(60)]
    assert order({"swizzle": False}) == plain
    assert order({}) == [(8 * (i // 8 // 3) + i % 8, i // 8 % 3) for i in range(48)] + plain[48:]


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        ({"causal": True}, "does not take causal"),
        ({"heads_q": 8, "heads_kv": 2}, "no GQA: heads_kv 2 must equal heads_q 8"),
        ({"seq_kv": [64, 65]}, r"no ragged batch, but seq_kv is \(64, 65\)"),
        ({"seq_q": [1, 2], "seq_kv": 9}, "no ragged batch, but seq_q"),
        ({"seq_q": 0}, "no empty sequence, but seq_q is 0"),
        ({"seq_kv": 0}, "no empty sequence, but seq_kv is 0"),
        ({"head_dim": 64}, "only head_dim 128, not 64"),
        ({"head_dim_v": 64}, "only head_dim_v 128, not 64"),
        ({"dtype": "fp16"}, "only dtype bf16, not fp16"),
        ({"kv_dtype": "fp8"}, "only kv_dtype bf16, not fp8"),
        *[({name: 1}, f"does not take {name}") for name in ("window", "softcap", "page_size", "shared_prefix")],
        *[({name: True}, f"does not take {name}") for name in ("latent", "kv_append")],
    ],
)
def test_refusals(workload, message):
    with pytest.raises(Refusal, match=message):
        planned(**workload)


@pytest.mark.parametrize("name", chip_names())
def test_it_fits_every_chip_and_its_resolved_config_repeats(name):
    done = execute(KERNEL, {"seq_q": 200, "seq_kv": 70}, hardware=name, check=True)
    assert done.check.passed
    assert planned(done.config, load_chip(name), seq_q=200, seq_kv=70).config == done.config
