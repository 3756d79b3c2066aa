import json
import subprocess
import sys

import numpy as np
import pytest

import perfsim

EXAMPLE = "tt-decode --hw wormhole-n150 --batch 8 --heads-q 8 --heads-kv 1 --seq-kv 8k --kv-dtype bfp8"
KEYS = """schema kernel hardware workload config time_us tokens_per_s tflops flops flops_issued floor_us bound traffic
reduction_rounds reduction_messages cores_active work_items scratch_bytes stages plan basis typical_error_pct check"""


def test_the_readmes_example(cli):
    found = json.loads(cli(f"run {EXAMPLE} --check --json").stdout)
    assert set(KEYS.split()) <= found.keys()
    assert sum(r["read_bytes"] for r in found["traffic"] if r["level"] == "dram" and r["tensor"] in "kv") == 17_825_792
    assert (found["cores_active"], found["reduction_rounds"], found["check"]["passed"]) == (64, 3, True)


def test_a_result_is_deterministic_and_loads_as_it_was_saved(tmp_path):
    first, second = (perfsim.simulate("flash", "n150", {"seq_kv": "900|40"}, timeline=True) for _ in range(2))
    first.save(tmp_path / "result.json")
    assert first == second == perfsim.Result.load(tmp_path / "result.json")
    assert first.why in str(first) and "<table>" in first._repr_html_()


def test_the_resolved_inputs_give_the_same_result():
    first = perfsim.simulate("flash", "h100", {"heads_q": 8, "heads_kv": 2, "seq_kv": 5000})
    assert None not in first.config.values()
    assert perfsim.simulate("flash", first.hardware, first.workload, first.config).time_us == first.time_us


@pytest.mark.parametrize(
    ("chip", "workload", "config", "bound"),
    [
        ("h100", {"batch": 64, "heads_q": 8, "seq_kv": "8k"}, {}, "dram"),
        ("h100", {"heads_q": 32, "seq_q": "8k"}, {}, "matrix"),
        ("h100", {"heads_q": 32, "seq_q": "8k", "head_dim": 16}, {}, "vector"),
        ("h100", {"seq_kv": "64k"}, {"splits": 1}, "occupancy"),
        ("mi300x", {"seq_kv": 1}, {}, "launch"),
        ("wormhole-n150", {"batch": 64, "seq_kv": "8k"}, {}, "noc"),
    ],
)
def test_the_limiter(chip, workload, config, bound):
    assert perfsim.simulate("flash", chip, workload, config, profile="datasheet").bound == bound


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run flsh", "Did you mean 'flash'"),
        ("run flash --hw h300", "Unknown chip"),
        ("run flash --set tile_kv", "KEY=VALUE"),
        ("run flash --set tile_k=64", "Did you mean 'tile_kv'"),
        ("run flash --set cores=500", "h100 has 132"),
        ("run flash --hw-set dram.bandwidth=2", "TB/s"),
        ("run flash --out nowhere/r.json", "does not exist"),
        ("run flash --batch 64 --heads-q 64 --seq-q 64k --check", "the limit is"),
        ("run flash --batch 64 --heads-q 64 --seq-q 64k --exact", "the limit is 20,000,000,000"),
        ("run flash --batch 64k --heads-q 4k --seq-kv 1k", "the limit is 8,388,608"),
        ("run flash --seq-q 16m --set tile_q=1", "the limit is 300,000"),
        ("exec flash --batch 2k --heads-q 8 --seq-kv 4k", "the limit"),
        ("run flash --out r.csv", "should end in .json"),
        ("run flash --hw-set sibling=blakhole-p100a", "Did you mean 'blackhole-p100a'"),
        ("run flash --hw-set 'units.tensor.rates.matmul/bf61=1 FLOP/cycle'", "Choose from: fp64, fp32, fp16, bf16"),
        ("run flash --set k_chunk_size=64 --set tile_kv=32", "'k_chunk_size' and 'tile_kv' are the same key"),
        ("exec flash --backend cuda", "numpy"),
    ],
)
def test_bad_input_ends_with_status_2_and_a_remedy(line, message, cli):
    assert message in cli(line, status=2).stderr


def test_a_small_run_imports_no_heavy_library():
    code = "import sys, perfsim._cli.app, perfsim; perfsim.simulate('flash', 'n150'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"matplotlib", "scipy", "networkx", "torch", "ml_dtypes", "loky"} & set(loaded)


class TestArrays:
    @pytest.mark.parametrize(
        ("kernel", "shape"),
        [
            ("flash", "--heads-q 4 --heads-kv 2 --seq-q 9 --seq-kv 70,20 --causal --page-size 16 --layout bshd"),
            ("tt-decode", "--heads-q 4 --heads-kv 1 --seq-kv 100 --kv-dtype bfp8"),
            ("moa-decode", "--seq-kv 100"),
            ("moonmath", "--seq-q 50"),
            ("flashmla", "--heads-q 4 --seq-kv 100"),
            ("typhoon-mla", "--batch 2 --heads-q 2 --shared-prefix 30 --own-tokens 9"),
            ("mqa-logits", "--seq-q 2 --seq-kv 70,130 --page-size 64 --max-model-len 256"),
        ],
    )
    def test_a_template_gives_the_same_output_and_time(self, kernel, shape, cli):
        cli(f"exec {kernel} {shape} --save-inputs in.npz --out first.npz")
        cli(f"exec {kernel} --inputs in.npz --out second.npz --check")
        np.testing.assert_array_equal(np.load("first.npz")["out"], np.load("second.npz")["out"])
        times = [json.loads(cli(f"run {kernel} {how} --json").stdout)["time_us"] for how in (shape, "--inputs in.npz")]
        assert times[0] == times[1]

    def test_pickle_is_never_loaded(self, cli):
        np.savez("in.npz", q=np.array([{}], object))
        assert "pickle" in cli("exec flash --inputs in.npz", status=2).stderr

    def test_arrays_that_disagree_are_named(self, cli):
        np.savez("in.npz", q=np.ones((1, 2, 1, 8)), k=np.ones((1, 2, 5, 8)), v=np.ones((1, 2, 4, 8)))
        assert "'v' has shape (1, 2, 4, 8)" in cli("exec flash --inputs in.npz", status=2).stderr
        assert "the arrays say 2" in cli("exec flash --inputs in.npz --heads-q 4", status=2).stderr


def test_a_failed_write_leaves_the_old_file(tmp_path):
    from hwspecs.support.files import writing

    (path := tmp_path / "kept.json").write_text("old")
    with pytest.raises(KeyboardInterrupt), writing(path) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.json", "old")]


def test_a_chip_may_be_a_dict():
    assert perfsim.simulate("flash", {"base": "h100", "cores": 4}, {"batch": 9}).cores_active == 4
