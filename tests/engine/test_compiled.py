"""One text of the rules, however it is run: compiled or plain, far ahead or an event a step."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import perfsim
from kernels_ref.interface import prepare
from perfsim._model import call as playing
from perfsim._model.call import Conditions, play
from perfsim._pipeline import record
from perfsim._profiles.basis import fitted
from perfsim._profiles.profile import load_profile

GQA = {"heads_q": 8, "heads_kv": 2}
CASES = [
    ("flash", "mi300x", GQA | {"seq_kv": "3000|700|1500", "shared_prefix": 300, "page_size": 16}, {}),
    ("flash", "h100", GQA | {"seq_kv": 9000}, {"reduce": "tree"}),
    ("flash", "wormhole-n150", {"heads_q": 30, "seq_kv": 2000}, {"splits": 7}),
    ("fa2", {"base": "a100", "caches.l2.capacity": "256 KiB"}, GQA | {"seq_q": 700, "causal": True}, {}),
    ("tt-decode", "blackhole-p100a", GQA | {"batch": 4, "seq_kv": 4096}, {"q_in_l1": True}),
    ("tt-prefill", "wormhole-n150", GQA | {"seq_q": 256}, {"multicast": True}),
    ("unfused", "apple-m4", GQA | {"seq_q": 300, "causal": True}, {}),
    ("mqa-logits", "kunpeng-lx2", {"batch": 8, "seq_q": 2, "seq_kv": 1000, "page_size": 64}, {}),
    ("typhoon-mla", "ascend-910b", {"heads_q": 16, "batch": 4, "shared_prefix": 500, "own_tokens": 90}, {}),
]


def outcome(case, cache, compiled, monkeypatch, watcher=None):
    monkeypatch.setattr(playing, "worth_compiling", lambda steps: compiled)
    call = prepare(*case)
    fit = fitted(call, load_profile(None))
    timed = play(record(call), Conditions(fit.chip, fit.constants, cache), watcher=watcher)
    return [timed.seconds, *(size for own in timed.launches for reach in own.reads.values() for size in reach)]


@pytest.mark.parametrize("cache", ["cold", "warm"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_compiled_rules_give_what_plain_ones_do(case, cache, monkeypatch):
    assert outcome(case, cache, True, monkeypatch) == pytest.approx(outcome(case, cache, False, monkeypatch), rel=1e-12)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case[0])
def test_running_ahead_gives_what_an_event_for_each_step_does(case, monkeypatch):
    seen = []

    def every_step(run):
        while True:
            yield run.after(1)
            seen.append(run.env.now)

    stepped = outcome(case, "cold", True, monkeypatch, every_step)
    assert stepped == pytest.approx(outcome(case, "cold", True, monkeypatch), rel=1e-12)
    assert len(seen) == record(prepare(*case)).steps and seen == sorted(seen) and seen[-1] <= stepped[0]


def python(program, **options):
    return subprocess.run([sys.executable, "-c", program], check=True, capture_output=True, text=True, **options)


def test_a_small_run_does_not_load_the_compiler():
    program = (
        "import sys, perfsim; perfsim.simulate('flash', 'h100', {'model': 'llama-3-8b', 'batch': 8, 'seq_kv': '8k'})"
    )
    assert python(program + "; print('numba' in sys.modules)").stdout == "False\n"


@pytest.mark.slow
def test_a_first_compile_says_so_and_is_kept_where_the_package_cannot_be_written(tmp_path):
    for package in ("hwspecs", "kernels_ref", "perfsim"):
        source = Path(perfsim.__file__).parents[1] / package
        shutil.copytree(source, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [path.parent for path in tmp_path.rglob("__init__.py")]:
        (folder / "__pycache__").touch()  # a file in its place stops even root
    env = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    env |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HOME": str(tmp_path / "cache")}
    program = "import perfsim; print(perfsim.simulate('flash', 'h100', {'heads_q': 32, 'seq_q': '4k'}).time_us)"
    first, second = (python(program, cwd=tmp_path, env=env) for _ in range(2))
    assert ("Compiling" in first.stderr, second.stderr, second.stdout) == (True, "", first.stdout)
    assert list((tmp_path / "cache").rglob("*.nbi"))
