import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ties import BROKEN, broken_ties

import perfsim
from hwspecs import chip_names
from kernels_ref import Refusal, Softmax, attention, execute
from kernels_ref._library import tiling
from kernels_ref.interface import prepare
from kernels_ref.ir.formats import NUMBER_TYPES


@st.composite
def calls(draw):
    batch, heads_kv, prefix = draw(st.integers(1, 3)), draw(st.integers(1, 2)), draw(st.sampled_from([0, 0, 21]))
    queries = draw(st.lists(st.integers(0, 40), min_size=batch, max_size=batch))
    append = draw(st.booleans())
    own = [draw(st.integers(count if append else 0, 150)) for count in queries]
    width = draw(st.sampled_from([7, 16, 40]))
    workload = {
        "heads_q": heads_kv * draw(st.integers(1, 5)),
        "heads_kv": heads_kv,
        "seq_q": queries,
        "seq_kv": [count and count + prefix for count in own],
        "head_dim": width,
        "head_dim_v": draw(st.integers(1, width)),
        "dtype": draw(st.sampled_from(NUMBER_TYPES)),
        "causal": draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, 60)),
        "softcap": draw(st.sampled_from([None, None, 5.0])),
        "scale": draw(st.sampled_from([None, None, 300.0])),
        "layout": draw(st.sampled_from(["bhsd", "bshd"])),
        "page_size": draw(st.sampled_from([None, 1, 12])),
        "latent": draw(st.booleans()),
        "shared_prefix": prefix,
        "kv_append": append,
        "top_k": draw(st.none() | st.integers(1, 70)),
        "sinks": draw(st.booleans()),
        "attention_chunk": draw(st.none() | st.integers(1, 60)),
    }
    config = {
        "tile_q": draw(st.sampled_from([None, 5, 16])),
        "tile_kv": draw(st.sampled_from([None, 9, 32])),
        "splits": draw(st.sampled_from([None, 2, 7])),
        "reduce": draw(st.sampled_from(["tree", "serial", "flat"])),
        "pack_gqa": draw(st.booleans()),
        "rounding": draw(st.sampled_from(["rtne", "rtna", "rtz"])),
    }
    return workload, config, draw(st.sampled_from(chip_names()))


@pytest.mark.slow
@settings(max_examples=160)
@given(calls())
def test_awkward_calls_match_the_oracle_and_never_beat_the_floor(call):
    workload, config, chip = call
    result = perfsim.simulate("flash", chip, workload, config, check=True)
    assert result.check["passed"] and result.notes == []
    assert result.time_us >= result.floor_us
    assert result.flops_issued >= result.flops


@pytest.mark.parametrize("chip", chip_names())
def test_it_runs_on_every_chip(chip):
    for workload in ({"seq_kv": 1500, "batch": 2}, {"seq_q": 200, "causal": True}):
        assert perfsim.simulate("flash", chip, workload | {"heads_q": 4, "heads_kv": 2}, check=True).check["passed"]
    for workload in ({"seq_kv": "8k", "batch": 16}, {"seq_q": "2k", "causal": True}):
        result = perfsim.simulate("flash", chip, workload | {"heads_q": 16, "heads_kv": 4})
        assert result.floor_us <= result.time_us < 12 * result.floor_us


@pytest.mark.parametrize("causal", [False, True])
def test_it_matches_pytorch(causal):
    torch = pytest.importorskip("torch")
    random = np.random.default_rng(1)
    q, k, v = (random.standard_normal((2, heads, 150, 48), np.float32) for heads in (6, 2, 2))
    theirs = torch.nn.functional.scaled_dot_product_attention(
        *map(torch.tensor, (q, k, v)), is_causal=causal, enable_gqa=True
    )
    ours = attention(q, k, v, causal=causal)
    assert ours.dtype == np.float32
    np.testing.assert_allclose(ours, theirs.numpy(), atol=3e-6)


def test_users_own_pages_and_lengths():
    random = np.random.default_rng(2)
    q, k, v = random.standard_normal((2, 2, 1, 8)), *random.standard_normal((2, 6, 2, 4, 8))
    table = np.array([[5, 0, 3], [1, -1, -1]])
    gathered = [pool[table].transpose(0, 2, 1, 3, 4).reshape(2, 2, 12, 8) for pool in (k, v)]
    paged = attention(q, k, v, block_table=table, lengths=[10, 3])
    np.testing.assert_allclose(paged, attention(q, *gathered, lengths=[10, 3]), atol=1e-14)
    with pytest.raises(perfsim.InputError, match=r"block_table\[1, 1\] is -1"):
        attention(q, k, v, block_table=table)


def forget_to_rescale(patch):
    weigh = Softmax.weigh

    def bug(self, *arguments):
        state, weights = weigh(self, *arguments)
        return state._replace(output=self.output), weights

    patch.setattr(Softmax, "weigh", bug)


def see_one_key_too_many(patch):
    mask = tiling.Tiling.mask
    patch.setattr(tiling.Tiling, "mask", lambda *given: dataclasses.replace(own := mask(*given), past=own.past + 1))


def scale_slightly_wrong(patch):
    style = tiling.Style
    patch.setattr(tiling, "Style", lambda scale, *rest: style(scale * 1.02, *rest))


@pytest.mark.parametrize("plant", [forget_to_rescale, see_one_key_too_many, scale_slightly_wrong])
def test_a_planted_bug_fails_the_check(plant, monkeypatch, cli):
    line = "run flash --heads-q 2 --seq-q 64 --seq-kv 1000 --causal --check"
    cli(line)
    plant(monkeypatch)
    assert "FAILED" in cli(line, status=1).stdout


def test_rounding_changes_the_bits():
    assert {mode: broken_ties("flash", mode) for mode in BROKEN} == BROKEN


class TestBytes:
    LLAMA = {"heads_q": 32, "heads_kv": 8, "seq_kv": 4096, "dtype": "fp16"}

    def test_decode_reads_each_kv_head_once(self):
        assert perfsim.simulate("flash", "h100", self.LLAMA).read_bytes("dram", "k", "v") == 16_777_216

    def test_unpacked_requests_grow_with_the_group_and_only_a_cache_hides_it(self):
        gpu, tensix = (perfsim.simulate("flash", chip, self.LLAMA, {"pack_gqa": False}) for chip in ("h100", "n150"))
        assert gpu.read_bytes("requested", "k", "v") == tensix.read_bytes("dram", "k", "v") == 4 * 16_777_216
        assert gpu.read_bytes("dram", "k", "v") == 16_777_216

    def test_prefill_writes_its_output_once_and_skips_masked_blocks(self):
        result = perfsim.simulate("flash", "h100", {"heads_q": 32, "seq_q": 4096, "dtype": "fp16", "causal": True})
        assert result.write_bytes("dram", "out") == 33_554_432
        assert result.read_bytes("requested", "k") == 32 * (32 * 33 // 2) * 128 * 128 * 2
        assert result.flops == 4 * 32 * 128 * (4096 * 4097 // 2)

    def test_a_window_reads_only_its_blocks(self):
        result = perfsim.simulate("flash", "h100", {"seq_kv": 4096, "window": 256})
        assert result.read_bytes("requested", "k") == 256 * 128 * 2

    def test_a_latent_cache_is_read_once_and_a_shared_prefix_reaches_dram_once(self):
        mla = {"batch": 4, "heads_q": 16, "heads_kv": 1, "head_dim": 576, "head_dim_v": 512, "latent": True}
        result = perfsim.simulate("flash", "h100", mla | {"shared_prefix": 1024, "own_tokens": 256})
        assert result.read_bytes("requested", "k", "v") == 4 * 1280 * 576 * 2
        assert result.read_bytes("dram", "k", "v") == (1024 + 4 * 256) * 576 * 2

    def test_an_idle_slot_costs_nothing_and_reads_as_zeros(self):
        alone, beside = (perfsim.simulate("flash", "h100", {"seq_kv": keys}) for keys in (500, [0, 500]))
        assert (alone.time_us, alone.traffic) == (beside.time_us, beside.traffic)
        assert not execute("flash", {"seq_kv": [0, 500]}).output[0].any()


@pytest.mark.parametrize(("reduce", "rounds", "messages"), [("tree", 3, 5), ("serial", 5, 5), ("flat", 1, 6)])
def test_rounds_and_messages_of_six_parts(reduce, rounds, messages):
    result = perfsim.simulate("flash", "wormhole-n150", {"seq_kv": 4096}, {"splits": 6, "reduce": reduce})
    assert (result.reduction_rounds, result.reduction_messages) == (rounds, messages)


def test_a_tile_that_does_not_fit_is_refused_with_a_remedy():
    mla = {"heads_q": 16, "heads_kv": 1, "seq_kv": 4096, "head_dim": 576, "head_dim_v": 512, "latent": True}
    with pytest.raises(Refusal, match=r"LDS.*65,536.*k 288 KiB.*It fits with tile_kv=16"):
        perfsim.simulate("flash", "mi300x", mla, {"tile_kv": 128})


def test_a_long_prefill_takes_cpu_tiles_only_where_no_chip_is_named():
    workload = {"seq_q": 1100, "head_dim": 16, "causal": True}
    free, named = (execute("flash", workload, hardware=chip, check=True) for chip in (None, "h100"))
    assert (free.config["tile_kv"], named.config["tile_kv"]) == (512, 128) and free.check.passed and named.check.passed


def roomy(scratchpad, **changes):
    """A chip whose matrix units outrun its memory, so that larger tiles pay."""
    rates = {"matmul": "8192 FLOP/cycle", "alu": "1024 op/cycle", "exp": "256 op/cycle"}
    return {
        "cores": 8,
        "clock": "1 GHz",
        "memories.sram": {"holds": "scratch", "capacity": scratchpad},
        "units.mxu": {"kind": "matrix", "shape": [32, 32, 32], "rates": rates},
        "port.bandwidth": "2048 B/cycle",
        "dram": {"capacity": "16 GiB", "bandwidth": "100 GB/s", "latency": "200 ns"},
        "overheads.launch": "3 us",
    } | changes


@pytest.mark.parametrize(
    ("key", "workload", "changes"),
    [
        ("tile_q", {"heads_q": 8, "seq_q": "2k"}, {}),
        ("tile_kv", {"seq_kv": "32k"}, {"cores": 1, "dram.bandwidth": "2 TB/s", "dram.latency": "2 us"}),
    ],
)
def test_the_default_tiles_use_a_larger_scratchpad(key, workload, changes):
    small, large = (perfsim.simulate("flash", roomy(size, **changes), workload) for size in ("384 KiB", "256 MiB"))
    assert large.config[key] > small.config[key] and large.time_us < 0.7 * small.time_us
    assert perfsim.simulate("flash", roomy("256 MiB", **changes), workload, {key: 128}).config[key] == 128


@pytest.mark.parametrize("order", ["sht", "sth", "hst", "hts", "tsh", "ths"])
@pytest.mark.parametrize("lengths", [[48, 48], [48, 20, 48]])
def test_work_starts_in_the_grid_order(order, lengths):
    workload, config = {"heads_q": 2, "seq_q": lengths}, {"tile_q": 16, "splits": 1, "grid_order": order}
    items = prepare("flash", "h100", workload, config).plan.launches[0].items
    places, seen = [], Counter()
    for sequence, head in zip(items.sequence.tolist(), items.head.tolist(), strict=True):
        place = {"s": sequence, "h": head, "t": seen[sequence, head]}
        places.append([place[axis] for axis in order])
        seen[sequence, head] += 1
    assert places == sorted(places)
    assert perfsim.simulate("flash", "wormhole-n150", workload, config | {"splits": 2}, check=True).check["passed"]


def test_the_grid_order_decides_what_the_cache_reuses():
    workload = {"batch": 4, "heads_q": 32, "seq_q": 2048}
    near, far = (perfsim.simulate("flash", "h100", workload, {"grid_order": order}) for order in ("sht", "tsh"))
    assert near.read_bytes("requested") == far.read_bytes("requested")
    assert far.read_bytes("dram", "k") > 8 * near.read_bytes("dram", "k")


def test_too_few_warps_leave_units_idle_and_too_many_reread_the_keys():
    workload, tiles = {"heads_q": 32, "seq_q": 2048}, {"tile_q": 128, "tile_kv": 128}
    one, four, eight = (perfsim.simulate("flash", "a100", workload, tiles | {"warps": n}).time_us for n in (1, 4, 8))
    assert one > 1.5 * four and eight > 1.1 * four
    assert perfsim.simulate("flash", "a100", workload, tiles).config["warps"] == 4
    with pytest.raises(perfsim.Refusal, match="wormhole-n150 has no warps"):
        perfsim.simulate("flash", "wormhole-n150", workload, {"warps": 4})
