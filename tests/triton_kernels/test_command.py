"""`perfsim triton`: what it prints, and how it ends."""

import importlib.util
import json
from pathlib import Path

import pytest

import perfsim

EXAMPLES = Path(__file__).parents[2] / "examples" / "triton"
LAUNCH = """import sys, torch, triton, triton.language as tl

@triton.jit
def fill(X):
    tl.store(X + tl.arange(0, 64), 1.0)

fill[(1,)](x := torch.empty(64, device="cuda"))
"""


def with_triton(test):
    return pytest.mark.slow(pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")(test))


def words(result):
    return " ".join(result.output.split())


@pytest.fixture
def run(cli):
    def run(text, flags="", status=0):
        Path("script.py").write_text(text)
        return cli(f"triton script.py {flags}", status)

    return run


def test_a_chip_with_no_target_is_refused_with_those_that_have_one(run):
    assert "These chips do: a100, b200, b300, gb200, gb300, h100, h20, h200, l40s, mi300x, mi325x" in words(
        run("", "--hw wormhole-n150", 2)
    )


def test_without_triton_it_says_how_to_install_it(run, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: name != "triton" and find(name, *rest))
    assert 'In a clone of perfsim, run: pip install ".[triton]"' in words(run("", status=2))


def test_no_output_replaces_the_script(run, cli):
    run(LAUNCH, "--out script.py", 2)
    assert Path("script.py").read_text() == LAUNCH
    assert "absent.py" in words(cli("triton absent.py", 2))


@with_triton
def test_json_stays_apart_from_what_the_script_prints(run):
    done = run(
        LAUNCH + "print(sys.argv[1:], x.sum().item())\nimport os; os.chdir('..')", "--json --out all.json -- --size 3"
    )
    (result,) = json.loads(done.stdout)
    assert "['--size', '3'] 64.0" in done.stderr
    assert perfsim.load_results("all.json")[0].to_dict() == result and result["kernel"] == "fill"


@with_triton
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("assert x[0] == 2, 'wrong'", 1, "script.py:8: AssertionError: wrong"),
        ("sys.exit(3)", 1, "sys.exit(3)"),
        ("sys.exit(0)", 0, "fill on h100"),
        ("1 / 0", 2, "script.py:8: ZeroDivisionError"),
    ],
)
def test_launches_are_reported_however_the_script_ends(run, ending, status, message):
    text = words(run(LAUNCH + ending, status=status))
    assert message in text and "fill on h100" in text


@with_triton
def test_a_compile_error_gives_its_cause(run):
    inner = "@triton.jit\ndef span():\n    return tl.arange(0, 63)\n\n@triton.jit"
    text = words(run(LAUNCH.replace("tl.arange(0, 64)", "span()").replace("@triton.jit", inner), status=2))
    assert "must be a power of 2" in text


@with_triton
def test_repeated_launches_are_described_once(run):
    text = words(run(LAUNCH + "fill[(1,)](x)"))
    assert text.count("fill on h100") == 1 and "2 launches take" in text


@with_triton
def test_the_ranking_is_printed_and_its_best_is_a_config(cli):
    import triton

    done = cli(f"triton {EXAMPLES / 'matmul.py'} --emit --out all.json")
    assert "autotuner's config" in words(done) and "Hardware limit: 232448" in words(done)
    emitted = eval(done.stdout.splitlines()[-1], {"triton": triton})
    assert emitted.all_kwargs().items() - {("num_ctas", 1)} == perfsim.load_results("all.json")[0].config.items()
