"""What users stored with version 0.1.0 keeps working. That version made or ran every file in `files`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import perfsim
from kernels_ref import Attention, Items, Kernel, Launch, Plan, Task, Tensor, execute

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
    """Under the profile that shipped then, since constants are fitted again from time to time."""
    then = perfsim.Result.load(result)
    now = perfsim.simulate(kernel, then.hardware, then.workload, check=True, profile="shipped.toml")
    assert now.check["passed"]
    assert [row for row in now.traffic if row.tensor != "write_back"] == then.traffic  # which was not shown then
    assert now.numbers()["dram_bytes"] == then.numbers()["dram_bytes"]
    for name in ("flops_issued", "reduction_rounds", "reduction_messages", "scratch_bytes", "basis"):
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


def copier(source, rows, problem=Attention):
    """A kernel that copies the first rows of a view to each sequence's output."""

    def plan(problem, config, chip):
        views = {"source": source(problem).rows(0, rows), "out": problem.out.at().rows(0, rows)}
        task = Task(lambda core, source, out: core.store(out, core.load(source)), **views)
        return Plan([Launch("copy", Items.grid([task], 2, 1))])

    return Kernel("copier", plan, problem=problem)


@pytest.mark.parametrize(
    ("shape", "fields", "at"),
    [
        ((1, 1), {}, {}),
        ((3, 1), {}, {"shift": 1}),
        ((2, 2), {}, {"pack": 2}),
        ((2, 1), {}, {"joined": True}),
        ((2, 1), {"shared": 2}, {}),
        ((2, 1), {"lengths": (2, 8)}, {}),
    ],
)
def test_a_constant_table_is_asked_for_the_items_sequence_and_the_views_rows(shape, fields, at):
    table = Tensor("table", (*shape, 8, 1), "fp32", constant=lambda s, rows, _: 10 * s + rows[:, None], **fields)
    done = execute(copier(lambda _: table.at(**at), 4), {"batch": 2, "seq_q": 4, "head_dim": 1, "dtype": "fp32"})
    assert done.output.ravel().tolist() == [0, 1, 2, 3, 10, 11, 12, 13]


def test_a_problem_says_what_must_be_written_and_completes_the_rest():
    class FirstRow(Attention):
        def must_write(self):
            return np.arange(4)[:, None] < 1

        def complete(self, out, arrays):
            return np.where(self.must_write(), out, 7)

    done = execute(copier(lambda problem: problem.q.at(), 1, FirstRow), {"batch": 2, "seq_q": 4, "dtype": "fp32"})
    assert (done.output[:, :, 0] == done.inputs["q"][:, :, 0]).all() and (done.output[:, :, 1:] == 7).all()


def test_a_saved_chip_takes_corrected_figures_but_keeps_the_users_own():
    assert perfsim.load_chip("h100.toml").dram.capacity == 81_559 * 2**20
    Path("h100.toml").write_text(Path("h100.toml").read_text().replace('"80 GiB"', '"94 GiB"'))
    edited = perfsim.load_chip("h100.toml")
    assert (edited.dram.capacity, edited.capacity("scratch"), edited.pinned) == (
        94 * 2**30,
        232_448,
        ("dram.capacity",),
    )


def test_a_stored_timing_keeps_the_default_that_it_was_written_under():
    rows = ["mqa-logits,h100,64,512,fp8," + end for end in (",9", ",", "clean_logits=true,9")]
    Path("logits.csv").write_text("\n".join(["kernel,hardware,heads_q,seq_q,dtype,config,time_us", *rows]))
    stored, asked, stated = perfsim.validate("logits.csv", jobs=1).rows
    assert stored["predicted_us"] < asked["predicted_us"] == stated["predicted_us"]
    assert "clean_logits=false" in stored["predicted_notes"] and not stated["predicted_notes"]


def test_a_new_sweep_is_not_taken_for_such_a_timing():
    perfsim.sweep("mqa-logits", "h100", {"heads_q": 64, "seq_q": 512, "dtype": "fp8"}, jobs=1).save("new.csv")
    assert perfsim.validate("new.csv", jobs=1).rows[0]["error_pct"] == pytest.approx(0, abs=0.01)
