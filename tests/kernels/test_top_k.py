import numpy as np
import pytest
from calls import checked_output
from nvidia_checks import counted, planned

from hwspecs import InputError
from kernels_ref import execute
from perfsim import simulate

RANDOM = np.random.default_rng(0)
ROWS = {
    "normal": RANDOM.standard_normal(3000),
    "equal": np.ones(3000),
    "in one bin": 1 + RANDOM.permutation(3000) * 1e-6,
    "beyond fp16": RANDOM.standard_normal(3000) * 1e9,
    "zeros of both signs": RANDOM.choice([0.0, -0.0, -1e-30, 1e-30], 3000, p=[0.02, 0.3, 0.67, 0.01]),
    "mostly masked": np.where(np.arange(3000) % 50, -np.inf, 1.0),
}


@pytest.mark.parametrize("name", ROWS)
def test_it_picks_the_largest_scores(name):
    scores = ROWS[name].astype(np.float32)
    run = execute("top-k", {"top_k": 200}, config={"tile_kv": 512}, inputs={"scores": scores[None, None]}, check=True)
    chosen = run.output[0, 0]
    assert run.check.passed and chosen.dtype == np.int32 and len(set(chosen)) == 200
    assert (np.sort(scores[chosen]) == np.sort(scores)[-200:]).all()


@pytest.mark.parametrize("chip", ["h100", "b200", "mi300x", "wormhole-n150", "apple-m4"])
@pytest.mark.parametrize("causal", [True, False])
def test_ragged_rows_that_see_few_keys_are_filled_with_minus_one(chip, causal):
    workload = {"seq_q": "30|5|2", "seq_kv": "80|3|0", "top_k": 64, "causal": causal}
    counts = (checked_output(planned("top-k", workload, chip=chip)) >= 0).sum(axis=-1)
    assert counts[0].tolist() == [min(64, 51 + n) if causal else 64 for n in range(30)]
    assert counts[1, :6].tolist() == ([0, 0, 1, 2, 3, 0] if causal else [3] * 5 + [0]) and not counts[2].any()


@pytest.mark.parametrize("spoil", [lambda own: own[::-1] * 0, lambda own: (own + 1) % 500, lambda own: own * 0 - 1])
def test_the_oracle_finds_a_wrong_selection(spoil):
    run = execute("top-k", {"seq_kv": 500, "top_k": 16})
    assert not planned("top-k", run.workload).problem.check(run.inputs, spoil(run.output)).passed


def test_a_row_is_read_twice_unless_all_of_it_is_taken():
    counts = counted(planned("top-k", {"batch": 2, "seq_q": 4096}))
    assert (counts.read["scores"], counts.written["out"]) == (2 * 2 * 4 * sum(range(2049, 4097)), 2 * 4096 * 2048 * 4)


def test_a_row_is_never_split_and_its_second_pass_may_hit_the_cache():
    few, many = (simulate("top-k", "h100", {"batch": n, "seq_kv": "256k"}) for n in (4, 264))
    assert (few.cores_active, few.read_bytes("dram")) == (4, 4 * 2**20)
    assert many.read_bytes("dram") > 1.9 * 264 * 2**20


@pytest.mark.parametrize(
    ("workload", "inputs", "words"),
    [
        ({"heads_q": 2}, None, "heads_q is 2"),
        ({"dtype": "bf16"}, None, "dtype is bf16"),
        ({"window": 4}, None, "window"),
        ({}, {"scores": np.full((1, 1, 4), np.nan)}, "NaN"),
        ({}, {"scores": np.ones(4)}, "three axes"),
    ],
)
def test_bad_input(workload, inputs, words):
    with pytest.raises(InputError, match=words):
        execute("top-k", workload, inputs=inputs)
