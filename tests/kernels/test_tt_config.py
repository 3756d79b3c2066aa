"""The config keys of tt-prefill, tt-decode and unfused: ttnn's names work, and no key is ignored in silence."""

import enum
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest

import perfsim
from hwspecs import InputError
from kernels_ref import load_kernel
from kernels_ref.interface import prepare

GRID = "compute_with_storage_grid_size"
SHAPES = {
    "tt-decode": {"batch": 4, "heads_q": 8, "heads_kv": 1, "seq_kv": 2048},
    "tt-prefill": {"heads_q": 8, "seq_q": 256, "seq_kv": 64},
}
MathFidelity = enum.Enum("MathFidelity", ["LoFi", "HiFi4"])


def simulated(kernel, config, chip=None):
    return perfsim.simulate(kernel, chip, SHAPES[kernel], config)


@pytest.mark.parametrize("kernel", SHAPES)
def test_a_config_in_ttnns_words_is_the_same_call(kernel):
    theirs = {GRID: (8, 4), "q_chunk_size": 32, "k_chunk_size": 64, "exp_approx_mode": False, "sub_core_grids": None}
    theirs |= {"math_fidelity": MathFidelity.HiFi4, "fp32_dest_acc_en": True}
    ours = {"cores": 32, "tile_kv": 64, "exact_exp": True, "fidelity": "hifi4", "fp32_acc": True}
    given, plain = simulated(kernel, theirs), simulated(kernel, ours)
    assert given.time_us == plain.time_us != simulated(kernel, {}).time_us
    assert given.config.items() > plain.config.items() >= ours.items()
    assert simulated(kernel, given.config).time_us == given.time_us


def test_a_results_config_can_be_changed_and_used_again():
    config = simulated("tt-decode", {}).config
    assert simulated("tt-decode", config | {"cores": 8, "exact_exp": True}).cores_active == 8


@pytest.mark.parametrize(
    "grid",
    [
        *("8x4", "8X4", "8 x 4", "8,4", "(8, 4)", "[8,4]", "ttnn.CoreCoord(8, 4)", "(x=8,y=4)"),
        *((8, 4), [8, 4], np.array([8, 4]), SimpleNamespace(y=4, x=8)),
    ],
)
def test_a_grid_as_people_write_it(grid):
    config = load_kernel("tt-decode").configure({GRID: grid})
    assert (config.cores, getattr(config, GRID)) == (32, "8x4")


@pytest.mark.parametrize("kernel", [*SHAPES, "unfused"])
@pytest.mark.parametrize("fidelity", ["LoFi", "MathFidelity.LoFi", "ttnn.MathFidelity.LoFi", MathFidelity.LoFi])
def test_a_fidelity_as_people_write_it(kernel, fidelity):
    assert load_kernel(kernel).configure({"math_fidelity": fidelity}).fidelity == "lofi"


def test_a_grids_shape_decides_which_chains_lie_in_a_row():
    wide, tall = (perfsim.simulate("tt-prefill", None, {"heads_q": 4, "seq_q": 256}, {GRID: g}) for g in ("8x4", "4x8"))
    assert (wide.plan["kv_sharing"], tall.plan["kv_sharing"]) == ("multicast", "chain")


def test_the_names_work_with_set_and_vary(cli):
    line = "tt-decode --batch 8 --seq-kv 1k --json --set math_fidelity=ttnn.MathFidelity.HiFi4 --set q_chunk_size=0"
    result = json.loads(cli(f"run {line} --set {GRID}=8,4 --set exp_approx_mode=False").stdout)
    assert (result["config"]["cores"], result["config"]["exact_exp"]) == (32, True)
    assert any("q_chunk_size has no effect" in note for note in result["notes"])
    rows = json.loads(cli(f"sweep {line} --jobs 1 --vary {GRID}=8x4,4x4 --vary exp_approx_mode=false,true").stdout)
    assert [(row["cores"], row["exact_exp"]) for row in rows] == [(32, True), (32, False), (16, True), (16, False)]
    assert rows[0]["time_us"] == result["time_us"]


@pytest.mark.parametrize(
    ("vary", "cores"), [(f"{GRID}=(8,4),(2,2)", [32, 4]), (f"{GRID}=8,4", [32]), ("cores=(8,4)", [8, 4])]
)
def test_a_comma_inside_a_grid_does_not_part_the_values(cli, vary, cores):
    rows = json.loads(cli(f"sweep tt-decode --seq-kv 64 --jobs 1 --json --vary {vary}").stdout)
    assert [row["cores"] for row in rows] == cores


def test_the_tuner_picks_no_value_that_the_real_kernel_cannot_run():
    mla = {"heads_q": 64, "heads_kv": 1, "seq_kv": 256, "latent": True}
    fixed = {"q_in_l1": False, "tile_kv": 64, "max_cores_per_head": 4}
    offered = perfsim.tune("tt-decode", None, mla, fixed, vary={"cores": [13, 12]}, jobs=1)
    assert [(result.config["cores"], result.config["head_slices"]) for result in offered] == [(12, 1)]


def test_the_tuner_takes_the_names():
    fixed = {"k_chunk_size": 128, "max_cores_per_head_batch": 8, "exp_approx_mode": False}
    best = perfsim.tune("tt-decode", None, SHAPES["tt-decode"], fixed, vary={GRID: [(2, 2), (8, 4)]}, jobs=1).best
    assert (best.tuning["config"][GRID], best.config["exact_exp"]) == ("8x4", True)


@pytest.mark.parametrize(
    ("config", "message", "followed"),
    [
        ({GRID: "64"}, "'64' is no grid. .* as in 8x4", {GRID: "8x4"}),
        ({GRID: (0, 8)}, "is no grid. .* each from 1 up", {GRID: (1, 8)}),
        ({GRID: "16x2"}, "is 16x2, but wormhole-n150 has 64 cores, in 8 columns and 8 rows. Try 8x2", {GRID: "8x2"}),
        ({GRID: "8x4", "cores": 64}, "8x4 means cores=32, but cores is 64. Keep one", {"cores": 64}),
        ({"exp_approx_mode": True, "exact_exp": True}, "exact_exp=false, .* true. Keep one", {"exact_exp": True}),
        ({"sub_core_grids": "[(1,0)-(3,7)]"}, "cannot be simulated, .* set cores to the number", {"cores": 24}),
        ({"program_config": {"k_chunk_size": 64}}, "keys inside it one by one", {"k_chunk_size": 64}),
        ({"fp32_dest_acc": True}, "Did you mean 'fp32_dest_acc_en'", {"fp32_dest_acc_en": True}),
    ],
)
@pytest.mark.parametrize("kernel", SHAPES)
def test_a_refusal_has_a_remedy_that_works(kernel, config, message, followed):
    with pytest.raises(InputError, match=message):
        prepare(kernel, None, SHAPES[kernel], config)
    assert prepare(kernel, None, SHAPES[kernel], followed).launches


@pytest.mark.parametrize("kernel", SHAPES)
@pytest.mark.parametrize(("chip", "cores", "fewer"), [("wormhole-n150", 13, 12), ("blackhole-p100a", 109, 100)])
def test_cores_that_make_no_rectangle_run_with_a_note(kernel, chip, cores, fewer):
    odd, even = (simulated(kernel, {"cores": n}, chip) for n in (cores, fewer))
    assert re.search(rf"cannot run on cores={cores}: .* next smaller one is cores={fewer}\.", " ".join(odd.notes))
    assert odd.plan["what_if_keys"] == ["cores"] and "cannot run" in str(odd) and odd.what_if and not even.what_if
    assert "what_if_keys" not in even.plan and "cannot run" not in str(even)


SHARED = {
    "cores": [6, 48],
    "fidelity": ["lofi", "hifi3"],
    "fp32_acc": [True],
    "exact_exp": [True],
    GRID: ["2x3", "6x8"],
    "exp_approx_mode": [False],
    "math_approx_mode": [False, True],
    "packer_l1_acc": [False, True],
    "sub_core_grids": ["[(0,0)-(1,1)]"],
}
OTHER_VALUES = {
    "tt-decode": SHARED
    | {"tile_kv": [64], "max_cores_per_head": [3, 64], "allocated_kv": [2080, 4096], "reduce": ["serial"]}
    | {"head_slices": [2], "q_in_l1": [True], "q_chunk_size": [0, 32]},
    "tt-prefill": SHARED | {"tile_q": [64], "tile_kv": [64], "order": ["blocked"], "multicast": [True]},
    "unfused": {"scores": ["l1"], "slice_q": [16, 256, 1024], "tile_q": [256], "tile_kv": [64], "stages": [1, 3]}
    | {"cores": [3, 48], "transpose_k": [False], "fidelity": ["lofi", "hifi3"]},
}
CALLS = [
    ("tt-decode", {"heads_q": 2, "seq_kv": 20}),
    ("tt-decode", {"batch": 2, "heads_q": 8, "heads_kv": 1, "seq_kv": 2048}),
    ("tt-decode", {"batch": 6, "heads_q": 16, "heads_kv": 8, "seq_kv": 200, "page_size": 32}),
    ("tt-decode", {"seq_kv": 0}),
    ("tt-prefill", {"seq_q": 20}),
    ("tt-prefill", {"heads_q": 8, "heads_kv": 2, "seq_q": 256, "causal": True}),
    ("tt-prefill", {"seq_q": 0, "seq_kv": 5}),
    ("unfused", {"seq_q": 8, "dtype": "fp32"}),
    ("unfused", {"heads_q": 2, "seq_q": 300}),
    ("unfused", {"seq_q": 0, "seq_kv": 5}),
]


@pytest.mark.parametrize("chip", ["wormhole-n150", "h100"])
@pytest.mark.parametrize(("kernel", "workload"), CALLS)
def test_every_key_takes_effect_or_says_why_not(kernel, workload, chip):
    def outcome(result):
        return result.time_us, result.traffic, result.scratch_bytes, result.cores_active

    assert OTHER_VALUES[kernel].keys() == load_kernel(kernel).config.model_fields.keys()
    default, silent = perfsim.simulate(kernel, chip, workload), []
    assert set(perfsim.simulate(kernel, chip, workload, default.config).notes) == set(default.notes)
    for key, values in OTHER_VALUES[kernel].items():
        for value in values:
            try:
                result = perfsim.simulate(kernel, chip, workload, {key: value})
            except InputError as error:
                said = str(error)
            else:
                if outcome(result) != outcome(default):
                    assert not re.search(rf"\b{key}\S* has no effect", " ".join(result.notes))
                    continue
                if (key, value) == ("cores", result.cores_active):  # just those that the default uses too
                    continue
                said = " ".join(result.notes)
            if not re.search(rf"\b{key}\b|the config has no effect", said):
                silent.append((key, value))
    assert not silent
