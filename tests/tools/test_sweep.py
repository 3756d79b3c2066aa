import functools
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import pandas
import pytest

import perfsim

LONG = "sweep flash --heads-q 16 --heads-kv 4 --vary batch=" + ",".join(map(str, range(1, 31))) + " --vary seq_kv=2k,4k"
PERFSIM = [sys.executable, "-m", "perfsim"]


def wait_for_rows(path, count, process):
    while not (path.exists() and len(path.read_text().splitlines()) > count):
        assert process.poll() is None
        time.sleep(0.01)


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "whole.csv"
    subprocess.run([*PERFSIM, *LONG.split(), "--out", path, "--jobs", "1"], check=True, capture_output=True)
    return path.read_text()


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_row_for_each_point_with_refusals_and_speedups(suffix, cli):
    grid = "--vary tile_kv=32,2k --vary 'dram.bandwidth=1 TB/s,2 TB/s' --baseline 'dram.bandwidth=1 TB/s'"
    cli(f"sweep flash,fa2 --hw a100,h100 --batch 64 --heads-q 4 --seq-kv 4k {grid} --out s.{suffix}")
    table = pandas.read_csv("s.csv") if suffix == "csv" else pandas.read_json("s.jsonl", lines=True)
    assert len(table) == 16 and table.time_us.dtype == float
    assert (table.error.notna() == (table.tile_kv == 2048)).all() and table.error.str.contains("It fits with").any()
    ran = table[table.error.isna()]
    assert (ran.speedup[ran["dram.bandwidth"] == "1 TB/s"] == 1).all() and ran.speedup.max() > 1.5
    assert (ran.dram_read_k == 64 * 4 * 4096 * 256).all()


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_rows_match_single_runs_and_load_as_they_were(suffix, tmp_path):
    rows = perfsim.sweep("flash", vary={"heads_q": [2, 4], "seq_kv": ["1k", [5, 70]]}, out=tmp_path / f"s.{suffix}")
    assert rows[2]["time_us"] == perfsim.simulate("flash", "h100", {"heads_q": 4, "seq_kv": 1024}).time_us
    assert perfsim.Sweep.load(tmp_path / f"s.{suffix}") == rows
    assert pandas.DataFrame(rows).heads_kv.tolist() == [2, 2, 4, 4]


def test_a_baseline_need_not_be_on_the_grid():
    rows = perfsim.sweep("flash", workload={"seq_kv": "32k"}, vary={"splits": [8, 32]}, baseline={"splits": 1})
    assert len(rows) == 2 and rows[1]["speedup"] > rows[0]["speedup"] > 3
    assert "It fits with" in perfsim.sweep("flash", baseline={"tile_kv": "16k"})[0]["baseline_error"]


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_stopped_sweep_resumes_without_losing_or_repeating_rows(stop, whole, tmp_path):
    path = tmp_path / "s.csv"
    # A shell's background jobs ignore Ctrl-C, and would hand that down.
    heed = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    command = [*PERFSIM, *LONG.split(), "--out", path, "-j", "2"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=heed)
    wait_for_rows(path, 3, process)
    process.send_signal(stop)
    errors = process.communicate(timeout=60)[1]  # returns only once the workers have gone too
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "Traceback" not in errors
    saved = len(path.read_text().splitlines()) - 1
    path.write_text(path.read_text() + "flash,h100,7,20")  # a row cut short

    seen = []
    vary = {"batch": range(1, 31), "seq_kv": [2048, 4096]}
    workload = {"heads_q": 16, "heads_kv": 4}
    perfsim.sweep("flash", None, workload, vary=vary, out=path, jobs=1, progress=lambda done, _: seen.append(done))
    assert 0 < len(seen) == 60 - saved
    assert path.read_text() == whole


def test_another_sweeps_file_is_not_lost(cli):
    cli("sweep flash --vary batch=1,2 --out s.csv")
    cli("sweep flash --vary batch=1,2,3 --out s.csv")
    assert "--overwrite" in cli("sweep flash --vary batch=5 --out s.csv", status=2).stderr
    assert len(pandas.read_csv("s.csv")) == 3


def test_names_stay_text_in_cells(cli):
    Path("odd.toml").write_text('base = "h100"\nname = "=1+1"')
    cli("sweep flash --hw odd.toml --out s.csv")
    assert pandas.read_csv("s.csv").hardware[0] == "'=1+1"
    assert perfsim.Sweep.load("s.csv")[0]["hardware"] == "=1+1"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--vary tile_k=1,2", "Did you mean"),
        ("--vary batch", "KEY=A,B,C"),
        ("--vary dram.bandwith=1,2", "Did you mean 'bandwidth'"),
        ("--vary batch=1,2 --baseline batch=0", "batch is"),
        ("--vary tile_kv=32,64 --set tile_kv=16", "both set and varied"),
        ("--dtype bf17", "bf16"),
        ("--out s.xlsx", ".csv or .jsonl"),
        (
            " ".join(f"--vary {key}={','.join(map(str, range(1, 60)))}" for key in ("batch", "seq_q", "splits")),
            "100,000",
        ),
    ],
    ids=range(8),
)
def test_a_mistake_in_the_grid_is_an_error(flags, message, cli):
    assert message in cli(f"sweep flash {flags}", status=2).stderr


@pytest.mark.slow
def test_a_dask_cluster_gives_the_same_rows_though_a_worker_is_killed(whole, tmp_path):
    pytest.importorskip("distributed")
    dask, file = [sys.executable, "-m", "dask"], tmp_path / "scheduler.json"
    loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", file]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "cwd": tmp_path}
    processes = [subprocess.Popen([*dask, "scheduler", "--port", "0", *loopback], **quiet)]
    try:
        wait_for_rows(file, 3, processes[0])
        processes += [
            subprocess.Popen([*dask, "worker", "--no-nanny", "--nthreads", "1", *loopback], **quiet) for _ in "ab"
        ]
        import distributed

        with distributed.Client(scheduler_file=str(file)) as client:
            client.wait_for_workers(2, timeout=120)
        path, address = tmp_path / "s.csv", json.loads(file.read_text())["address"]
        processes.append(
            sweep := subprocess.Popen([*PERFSIM, *LONG.split(), "--out", path, "--scheduler", address], **quiet)
        )
        wait_for_rows(path, 5, sweep)
        processes[1].kill()
        assert len(path.read_text().splitlines()) < 61
        assert sweep.wait(timeout=180) == 0
        assert path.read_text() == whole
    finally:
        for process in processes:
            process.kill()
            process.wait()
