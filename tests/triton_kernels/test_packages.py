"""Other people's attention kernels, unchanged, pass their scripts' checks and move what a brute-force count says."""

import importlib.util
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from triton_kernels import oracle

import perfsim

pytest.importorskip("torch")
pytest.importorskip("triton")

pytestmark = pytest.mark.slow

HERE = Path(__file__).resolve().parent
SHARED = HERE.parents[2] / "shared" / "triton"


@dataclass
class Script:
    name: str
    packages: tuple = ()
    shared: str = ""  # the module that it takes from SHARED
    removed: tuple = ()  # loads in the source that the compiler removes, by some text of their lines

    @property
    def path(self):
        return HERE / "scripts" / f"{self.name}.py"

    def skip_unless_present(self):
        for package in self.packages:
            if not importlib.util.find_spec(package):  # importing some of them needs a GPU
                pytest.skip(f"{package} is not installed")
        if self.shared and not (SHARED / self.shared).exists():
            pytest.skip(f"{SHARED / self.shared} is absent")


SCRIPTS = [
    Script("conch_paged", ("conch",)),
    Script("conch_varlen", ("conch",)),
    # It loads query_start_len_ptr[seq_idx] twice, and the compiler keeps the first.
    Script("vllm_unified", ("conch",), removed=("cur_batch_in_all_start_index =",)),
    Script("sage", ("sageattention",)),
    Script("flash_forward", ("flash_attention_triton",)),
    Script("flash_backward", ("flash_attention_triton",)),
    Script("fla_parallel", ("fla", "einops")),
    Script("shared_flash", shared="flash_triton.py"),
    Script("shared_sglang", ("sglang",), shared="sglang_calls.py"),
]


@pytest.mark.parametrize("values", [True, pytest.param(False, marks=pytest.mark.thorough)], ids=["values", "no-values"])
@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.name)
def test_a_script_passes_and_is_counted_exactly(script, values, tmp_path):
    script.skip_unless_present()
    out, arguments = tmp_path / "results.json", [str(SHARED)] if script.shared else []
    command = [sys.executable, "-m", "perfsim", "triton", script.path, "--hw", "h100", "--out", out]
    command += ["--", *arguments] if values else ["--no-values", "--", *arguments, "--unchecked"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    results = perfsim.load_results(out)
    configs = {result.kernel: result.config for result in results}
    _, expected = oracle.ask(oracle.run_script, script.path, arguments, configs, script.removed)
    oracle.assert_same_counts(results, expected)
