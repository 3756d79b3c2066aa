"""No output replaces an input, another output, or the work of another command."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import perfsim

KERNEL = (
    "import dataclasses, helper, kernels_ref\nK = dataclasses.replace(kernels_ref.load_kernel('flash'), name='k')\n"
)
MODEL = {"model_type": "llama", "hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}


@pytest.fixture
def inputs(cli):
    Path("chip.json").write_text('{"base": "h100"}')
    Path("derived.toml").write_text('base = "chip.json"')
    Path("profile.json").write_text('{"chips": {}}')
    Path("config.json").write_text(json.dumps(MODEL))
    Path("k.py").write_text(KERNEL)
    Path("helper.py").write_text("")
    Path("cases.csv").write_text("kernel,hardware,seq_kv,time_us\nflash,chip.json,64,9\nflash,chip.json,128,9\n")
    cli("exec flash --save-inputs a.npz")
    cli("run flash --out r.json")


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("line", "link"),
    [
        ("exec flash --inputs a.npz --out a.npz", None),
        ("exec flash --inputs ./a.npz --save-inputs sub/../a.npz", None),
        ("exec flash --inputs a.npz --out b.npz", ("b.npz", "a.npz")),
        ("run flash --hw derived.toml --out chip.json", None),
        ("run flash --model . --out config.json", None),
        ("run flash --profile profile.json --trace profile.json", None),
        ("run k.py --trace helper.py", None),
        ("tune flash --vary tile_kv=64 --model config.json --out config.json", None),
        ("sweep flash --hw chip.json --overwrite --out s.csv", ("s.csv", "chip.json")),
        ("sweep flash --model config.json --overwrite --out s.csv", ("s.csv", "config.json")),
        ("plot traffic r.json --out t.png", ("t.png", "r.json")),
        ("report r.json --out r.json", None),
        ("validate cases.csv --out cases.csv", None),
        ("validate cases.csv --out chip.json --jobs 2", None),
        ("calibrate cases.csv --profile profile.json --out profile.json", None),
        ("measure --model config.json --seq-kv 8 --device cpu --out config.json", None),
        ("hw chip.json --out chip.json", None),
    ],
)
def test_an_output_may_not_be_an_input(line, link, inputs, cli):
    Path("sub").mkdir()
    if link:
        Path(link[0]).symlink_to(link[1])
    before = contents()
    assert "would overwrite the input" in cli(line, status=2).stderr
    assert contents() == before


def test_a_hard_link_is_the_same_file_and_the_name_offered_works(inputs, cli):
    Path("b.npz").hardlink_to("a.npz")
    offered = re.search(r"such as (\S+)\.$", cli("exec flash --inputs a.npz --out b.npz", status=2).stderr)[1]
    cli(f"exec flash --inputs a.npz --out {offered}")
    assert Path(offered).exists()


def test_a_report_from_python_keeps_its_input(inputs):
    with pytest.raises(perfsim.InputError, match="would overwrite the input"):
        perfsim.report("r.json", "r.json")


@pytest.mark.parametrize(
    "line",
    [
        "exec flash --out x.npz --save-inputs x.npz",
        "run flash --out x.json --trace ./x.json",
        "run flash --out x.json --trace link.json",
        "validate example --out x.png --plot x.png",
    ],
)
def test_two_outputs_may_not_be_one_file(line, cli):
    Path("link.json").symlink_to("x.json")
    assert "are the same file" in cli(line, status=2).stderr
    assert not contents()


def test_two_writers_cannot_share_a_file(cli):
    Path("link.csv").symlink_to("s.csv")
    refusals = []

    def meanwhile(done, total):
        line = [sys.executable, "-m", "perfsim", "sweep", "flash", "--overwrite", "--out", "link.csv"]
        refusals.append(subprocess.run(line, capture_output=True, text=True))

    rows = perfsim.sweep("flash", workload={"batch": 3}, out="s.csv", progress=meanwhile)
    assert refusals[0].returncode == 2 and "Another command is writing link.csv" in refusals[0].stderr
    assert perfsim.Sweep.load("s.csv") == rows and set(contents()) == {"s.csv", "link.csv"}
    cli("sweep flash --batch 3 --out link.csv")


@pytest.mark.parametrize("handling", ["raise ValueError('as a library may')", "pass"])
def test_ctrl_c_ends_cleanly_though_something_catches_it(handling, tmp_path):
    (tmp_path / "k.py").write_text(
        "import dataclasses, signal, kernels_ref\nflash = kernels_ref.load_kernel('flash')\n"
        "def plan(problem, config, chip):\n"
        "    try:\n        problem.workload.batch == 2 and signal.raise_signal(signal.SIGINT)\n"
        f"    except KeyboardInterrupt:\n        {handling}\n"
        "    return flash.plan(problem, config, chip)\n"
        "K = dataclasses.replace(flash, name='k', plan=plan)\n"
    )
    done = subprocess.run(
        [sys.executable, "-m", "perfsim", *["sweep", "k.py:K", "--vary", "batch=1,2,3", "--out", "s.csv", "-j", "1"]],
        capture_output=True,
        text=True,
        cwd=tmp_path,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (done.returncode, done.stderr.splitlines()[-1]) == (130, "Interrupted.") and "Traceback" not in done.stderr
    assert perfsim.Sweep.load(tmp_path / "s.csv").column("batch") == [1]
