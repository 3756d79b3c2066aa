"""What users stored with version 0.1.0 keeps working. That version made or ran every file in `files`."""

import json
import shutil
from pathlib import Path

import pytest

import perfsim

FILES = Path(__file__).with_name("files")
DECODE = {"batch": 2, "heads_q": 8, "heads_kv": 2, "seq_kv": 1024}


@pytest.fixture(autouse=True)
def files(cli):
    shutil.copytree(FILES, ".", dirs_exist_ok=True)


def holds(now, then):
    """Whether `now` has all that `then` had."""
    if isinstance(then, dict):
        return all(key in now and holds(now[key], value) for key, value in then.items())
    return all(map(holds, now, then)) and len(now) == len(then) if isinstance(then, list) else now == then


@pytest.mark.parametrize("name", ["alibi.json", "relay.json", "flash.json", "tuned.json"])
def test_a_result_opens_whole_and_draws(name, cli):
    stored = json.loads(Path(name).read_text())
    assert holds([r.to_dict() for r in perfsim.load_results(name)], stored if isinstance(stored, list) else [stored])
    cli(f"report {name} --out page.html")


@pytest.mark.parametrize(("kernel", "result"), [("alibi.py:ALIBI", "alibi.json"), ("relay.py", "relay.json")])
def test_a_kernel_file_gives_what_it_gave(kernel, result):
    then = perfsim.Result.load(result)
    now = perfsim.simulate(kernel, then.hardware, then.workload, check=True)
    assert now.check["passed"]
    for name in ("traffic", "flops_issued", "reduction_rounds", "reduction_messages", "scratch_bytes", "basis"):
        assert getattr(now, name) == getattr(then, name)
    assert now.time_us == pytest.approx(then.time_us, rel=0.1)


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("h100.toml", "h100"),
        ("wormhole.yaml", "wormhole-n150"),
        ("kunpeng.json", "kunpeng-lx2"),
        ("ascend.toml", "ascend-910b"),
    ],
)
@pytest.mark.parametrize(
    ("kernel", "workload"),
    [
        ("flashinfer", {"heads_q": 4, "seq_q": 256}),
        ("tt-decode", DECODE),
        ("mqa-logits", {"seq_kv": 1024}),
        ("typhoon-mla", {"heads_q": 16, "batch": 4, "shared_prefix": 256, "own_tokens": 64}),
    ],
)
def test_a_saved_chip_is_still_the_built_in_one(file, name, kernel, workload):
    saved, built_in = (perfsim.simulate(kernel, chip, workload) for chip in (file, name))
    assert (saved.config, saved.basis, saved.time_us) == (built_in.config, built_in.basis, built_in.time_us)


@pytest.mark.parametrize(("file", "cores"), [("wide.toml", 160), ("npu.toml", 16)])
def test_a_written_chip_runs(file, cores):
    assert perfsim.simulate("flash", file, DECODE, check=True).config["cores"] == cores


def test_a_profile_still_calibrates():
    result = perfsim.simulate("flash", "a100", DECODE, profile="profile.toml")
    assert (result.basis, result.typical_error_pct) == ("calibrated", 27.2)


def test_a_sweep_opens_whole_and_draws(cli):
    rows = perfsim.Sweep.load("sweep.csv")
    assert rows.columns == Path("sweep.csv").read_text().splitlines()[0].split(",")
    assert rows.column("dram_read_k") == [131072, 1048576, 262144, 2097152]
    cli("plot sweep sweep.csv --out sweep.png")


def test_formulas_and_cases_still_run(cli):
    cli("claims formulas.toml")
    assert all(row["predicted_us"] for row in perfsim.validate("cases.csv", jobs=1).rows)
