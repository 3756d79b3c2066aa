import itertools
import json

import pytest

import perfsim

DECODE = {"model": "llama-3-8b", "seq_kv": 8192}


@pytest.mark.slow
def test_it_finds_the_best_of_every_legal_config():
    best = perfsim.tune("tt-decode", "wormhole-n150", DECODE, jobs=1)
    everything = {
        "tile_kv": [32 << n for n in range(7)],
        "max_cores_per_head": range(1, 9),
        "reduce": ["tree", "serial"],
    }
    fastest = min(
        row["time_us"] for row in perfsim.sweep("tt-decode", None, DECODE, vary=everything, jobs=1) if row["time_us"]
    )
    assert best[0].time_us <= 1.02 * fastest
    assert all(a.time_us <= b.time_us for a, b in itertools.pairwise(best))
    about = best[0].tuning
    assert about["speedup"] == pytest.approx(perfsim.simulate("tt-decode", workload=DECODE).time_us / best[0].time_us)
    assert about["vendor_config"]["k_chunk_size"] == about["config"]["tile_kv"]
    assert about["merged"] > 0 and best[0].config["fidelity"] == "hifi2"


def test_a_key_with_no_effect_is_named(cli):
    assert "max_cores_per_head has no effect" in cli("tune tt-decode --model llama-3-8b --batch 32 --seq-kv 1k").stdout


def test_set_keys_stay_fixed_and_unshipped_ones_are_tried_only_on_request(cli):
    line = "tune tt-prefill --heads-q 8 --heads-kv 1 --seq-q 2k --causal --set q_chunk_size=32 --set tile_kv=256 --json"
    plain, asked = (json.loads(cli(line + more).stdout) for more in ("", " --include multicast"))
    assert {(found["config"]["tile_q"], found["config"]["multicast"]) for found in plain} == {(32, False)}
    assert asked[0]["config"]["multicast"]


def test_one_config_serves_several_shapes():
    best = perfsim.tune("tt-decode", workload={"heads_q": 8, "heads_kv": 1}, vary={"seq_kv": [256, 8192]}, jobs=1)[0]
    times = [
        perfsim.simulate(
            "tt-decode", None, {"heads_q": 8, "heads_kv": 1, "seq_kv": keys}, best.tuning["config"]
        ).time_us
        for keys in (256, 8192)
    ]
    assert best.tuning["times_us"] == pytest.approx(times)


def test_if_nothing_runs_the_reason_is_given():
    with pytest.raises(perfsim.Refusal, match="causal"):
        perfsim.tune("moonmath", workload={"seq_q": 64, "causal": True})


@pytest.mark.slow
def test_ties_and_keys_that_need_a_rebuild_are_marked_and_can_be_left_out(cli):
    line = "tune fa3 --heads-q 32 --heads-kv 8 --batch 2 --seq-kv 2k"
    free, shipped = (json.loads(cli(f"{line} --json {more}").stdout) for more in ("", "--no-rebuild"))
    default = perfsim.simulate("fa3", None, {"heads_q": 32, "heads_kv": 8, "batch": 2, "seq_kv": 2048}).config
    for found in (*free, *shipped):
        changed = [key for key in ("tile_q", "tile_kv") if found["config"][key] != default[key]]
        assert found["tuning"]["rebuild_keys"] == changed
    assert free[0]["tuning"]["rebuild_keys"] and not any(found["tuning"]["rebuild_keys"] for found in shipped)
    ties = [found["tuning"]["near_tie"] for found in shipped]
    assert ties == [found["time_us"] <= 1.05 * shipped[0]["time_us"] for found in shipped] and not all(ties)
    assert "num_splits" in cli(f"{line} --no-rebuild --emit").stdout.split("# flash_attn")[1]


def test_a_search_with_no_effort_to_spare_ends_where_no_one_key_improves(monkeypatch):
    monkeypatch.setattr("perfsim._tools.explore.tune._EFFORT", 1)
    workload = {"heads_q": 8, "heads_kv": 2, "seq_kv": 2048}
    searched, twice = (perfsim.tune("flash", "a100", workload, {"stages": 2}, jobs=jobs) for jobs in (1, 2))
    whole = perfsim.tune("flash", "a100", workload, {"stages": 2}, exhaustive=True, jobs=1)[0]
    assert searched[0].tuning["tried"] < whole.tuning["tried"] / 2 and "--exhaustive" in repr(searched)
    assert whole.time_us <= searched[0].time_us <= 1.02 * whole.time_us
    assert [own.tuning for own in searched] == [own.tuning for own in twice]


@pytest.mark.slow
def test_a_sweep_can_tune_each_design(cli, tmp_path):
    line = "sweep tt-decode --heads-q 8 --heads-kv 1 --seq-kv 2k --vary 'dram.bandwidth=144 GB/s,576 GB/s' --out s.csv"
    assert "tile_kv=" in cli(f"{line} --tune").stdout
    for row in perfsim.Sweep.load(tmp_path / "s.csv"):
        chip = perfsim.load_chip("wormhole-n150", {"dram.bandwidth": row["dram.bandwidth"]})
        best = perfsim.tune("tt-decode", chip, {"heads_q": 8, "heads_kv": 1, "seq_kv": 2048}, jobs=1)[0]
        assert (row["time_us"], row["over_default"]) == pytest.approx((best.time_us, best.tuning["speedup"]))
    assert "--overwrite" in cli(line, 2).output
    assert "Add --tune" in cli(f"{line} --no-rebuild", 2).output
