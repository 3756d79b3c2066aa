"""Installed outside the checkout, the README's example gives its figures."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = (
    "run tt-decode --hw wormhole-n150 --batch 8 --heads-q 8 --heads-kv 1 --seq-kv 8k --kv-dtype bfp8 --check --json"
)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", pytest.param("git", marks=pytest.mark.thorough)])
def test_the_example_runs_from_an_installed_copy(way, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    if way == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
        source = next(tmp_path.glob("*.whl"))
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/python", "-m", "pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", source)
    found = json.loads(run("env/bin/perfsim", *EXAMPLE.split()))
    assert sum(r["read_bytes"] for r in found["traffic"] if r["level"] == "dram" and r["tensor"] in "kv") == 17_825_792
    assert (found["cores_active"], found["reduction_rounds"], found["check"]["passed"]) == (64, 3, True)
    run("env/bin/perfsim", "claims", "moa-openacc-exact")
    run("env/bin/perfsim", "run", "flash", "--model", "kimi-k2")
