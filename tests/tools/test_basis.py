"""What a result says that it rests on, and what it warns of."""

import json
import re
from dataclasses import replace

import pytest

import perfsim
from kernels_ref import Attention, Kernel, Launch, Plan, Tiling, load_kernel
from perfsim import simulate
from perfsim._profiles.profile import load_profile

PAGED = {"batch": 4, "heads_q": 8, "heads_kv": 2, "seq_kv": 512, "page_size": 16}
PREFILL = {"heads_q": 8, "seq_q": 512}
TENSTORRENT = {"batch": 8, "heads_q": 8, "heads_kv": 1, "seq_kv": 1024, "kv_dtype": "bfp8"}


@pytest.mark.parametrize(
    ("kernel", "chip", "workload", "config", "basis", "origin"),
    [
        ("fa3", "h100", PAGED, {}, "calibrated", "fa3 on h100"),
        ("fa2", "a100", PAGED | {"dtype": "bf16"}, {}, "calibrated", "fa2 on a100"),
        ("fa3", "h200", PAGED, {}, "transferred", "fa3 on h100"),
        (
            "fa3",
            {"base": "h100", "name": "h100", "cores": 100},
            PAGED,
            {},
            "transferred",
            "before the chip was changed",
        ),
        ("flash", "a100", PAGED, {}, "transferred", "fa2 on a100"),
        ("tt-decode", "wormhole-n150", TENSTORRENT, {}, "transferred", "tt-decode on blackhole-p100a"),
        ("tt-decode", "wormhole-n150", TENSTORRENT, {"reduce": "serial"}, "calibrated", "tt-decode-2024 on wormhole"),
        ("flash", "apple-m4", PAGED, {}, "datasheet", "no timings"),
        ("fa2", "h100", PAGED, {}, "transferred", "no timing had decode or a paged cache"),
        ("fa3", "h100", PAGED | {"kv_dtype": "fp8"}, {}, "transferred", "no timing had fp8 keys"),
        ("fa3", "h100", PAGED | {"window": 64}, {}, "transferred", "no timing had a window"),
        ("fa3", "h100", PAGED | {"page_size": None}, {}, "transferred", "in a call that was otherwise like"),
        ("fa2", "a100", PAGED | {"head_dim": 64}, {}, "transferred", "head_dim 64 (they had 128)"),
        ("fa3", "h100", PAGED | {"seq_kv": "256k"}, {}, "transferred", "seq_kv 262,144 (they had 16 to 131,072)"),
    ],
)
def test_a_result_says_what_it_rests_on(kernel, chip, workload, config, basis, origin):
    result = simulate(kernel, chip, workload, config)
    assert result.basis == basis and origin in result.basis_detail
    lent = basis == "transferred" and any(f" on {name}" in result.basis_detail for name in ("a100", "h100"))
    assert (result.typical_error_pct is not None) == (basis == "calibrated" or lent)


def test_a_users_kernel_is_not_calibrated_by_its_name():
    result = simulate(replace(load_kernel("fa3")), "h100", PAGED)
    assert result.basis == "transferred" and "your own kernel fa3" in result.basis_detail


def test_every_shipped_generation_has_its_range():
    assert all(own.ranges for fit in load_profile(None).chips.values() for own in fit.generations.values())


def test_a_calibration_covers_its_rows_and_no_more(tmp_path):
    perfsim.sweep("flash", "apple-m4", vary={"seq_kv": [100, 200, 400]}, jobs=1).save(table := tmp_path / "timed.csv")
    perfsim.calibrate(table, jobs=1).profile.save(profile := tmp_path / "profile.toml")
    cases = [{"seq_kv": 100}, {"seq_kv": 300}, {"seq_kv": 401}, {"seq_kv": 300, "page_size": 16}]
    found = [simulate("flash", "apple-m4", case, profile=profile).basis for case in cases]
    assert found == ["calibrated", "calibrated", "transferred", "transferred"]


@pytest.mark.parametrize(
    ("kernel", "chip", "what_if"),
    [
        ("flashmla", "mi300x", True),
        ("flashmla", "a100", True),
        ("flashmla", "h20", False),
        ("fa2", "l40s", False),
        ("fa3", {"base": "h100", "cores": 160}, False),
        ("tt-decode", "h100", True),
        ("flash", "mi300x", False),
    ],
)
def test_a_vendors_kernel_where_it_cannot_run_is_a_what_if(kernel, chip, what_if):
    result = simulate(kernel, chip, {"heads_q": 16, "seq_kv": 256})
    assert result.what_if == result.to_dict()["what_if"] == what_if
    assert any("what-if" in note for note in result.notes) == ("what-if" in str(result).splitlines()[0]) == what_if


def test_borrowed_constants_do_not_beat_the_vendors_kernel_on_its_own_plan():
    workload = {"model": "deepseek-v3", "batch": 64, "seq_q": 2, "seq_kv": "8k", "causal": True}
    ours, theirs = (simulate(name, "h100", workload, {"tile_q": 64, "tile_kv": 64}) for name in ("flash", "flashmla"))
    assert "fa3-mla" in ours.basis_detail and ours.time_us >= 0.98 * theirs.time_us


def every_nth_block(step, problem=Attention):
    def plan(problem, config, chip):
        tiling = Tiling(problem, 128, 128)

        def tasks(lengths):
            return [
                tiling.task(lengths, tile, range(len(tiling.blocks(lengths, tile)) // step))
                for tile in range(tiling.tiles(lengths))
            ]

        return Plan([Launch("sparse", tiling.items(tasks), overlap=True)])

    return Kernel("sparse", plan, problem=problem)


@pytest.mark.parametrize(("step", "warning"), [(1, None), (2, "the kernel issues"), (32, "under the roofline floor")])
def test_a_kernel_that_does_less_than_its_problem_is_flagged(step, warning):
    notes = simulate(every_nth_block(step), "h100", {"heads_q": 3, "seq_q": "4k"}).notes
    assert [warning in note for note in notes] == [True] * bool(warning)


def test_a_problem_states_its_own_useful_work():
    class Sparse(Attention):
        @property
        def flops(self):
            return super().flops // 32

        @property
        def compulsory_bytes(self):
            return {name: size // 32 if name in "kv" else size for name, size in super().compulsory_bytes.items()}

    result = simulate(every_nth_block(32, Sparse), "h100", {"heads_q": 4, "seq_q": "4k"})
    assert not result.notes and result.floor_us < result.time_us and result.flops == result.flops_issued


def test_a_warm_time_under_the_floor_is_explained():
    chip = {"base": "h100", "dram.bandwidth": "100 GB/s"}
    result = simulate("flash", chip, PAGED | {"seq_kv": "4k"}, cache="warm")
    assert result.time_us < result.floor_us and "this warm one" in result.notes[0]


def test_a_length_with_a_comma_says_how_it_was_read(cli):
    listed, piped, one = (
        json.loads(cli(f"run flash --json --seq-kv {n}").stdout) for n in ("16,384", "16|384", "16384")
    )
    assert listed["workload"] == piped["workload"] and one["workload"]["seq_kv"] == 16384
    assert "read as 2 sequences" in listed["notes"][0] and not piped["notes"]
    assert "read as 2 sequences" in json.loads(cli("exec flash --json --seq-kv 16,384").stdout)["notes"][0]


@pytest.mark.parametrize("chip", ["wormhole-n150", "h100"])
def test_a_pipe_is_the_bound_only_if_it_is_nearly_full(chip):
    results = [
        simulate("flash", chip, {"batch": n, "heads_q": 8, "heads_kv": 1, "seq_kv": "8k"}) for n in (1, 2, 4, 8, 32)
    ]
    piped = [result for result in results if result.bound in ("dram", "noc")]
    for result in piped:
        shares = [int(share) for share in re.findall(r"busy for (\d+)%", result.why)]
        assert shares[0] >= 75 and (result.utilization[result.bound] >= 0.75 or shares[-1] < 76)
    assert 0 < len(piped) < len(results)


def test_a_config_that_no_real_kernel_has_is_never_calibrated():
    workload = {"heads_q": 32, "heads_kv": 8, "seq_q": "1k", "causal": True, "dtype": "bfp8"}
    real, unreal = (simulate("tt-prefill", "blackhole", workload, {"multicast": on}) for on in (False, True))
    assert [(own.basis, own.what_if) for own in (real, unreal)] == [("calibrated", False), ("transferred", True)]


def test_validate_prints_the_basis(tmp_path):
    (table := tmp_path / "timed.csv").write_text("kernel,hardware,time_us\nflashmla,mi300x,9\n")
    assert "transferred, what-if" in str(perfsim.validate(table, jobs=1))
