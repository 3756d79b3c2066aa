"""A kernel file's own problem: the two examples, through every command, and slips in one."""

import ast
import json
import re
from pathlib import Path

import numpy as np
import pytest

import kernels_ref
import perfsim

EXAMPLES = Path(__file__).parents[2] / "examples"
SPARSE, NORM = f"{EXAMPLES}/block_sparse.py:BLOCK_SPARSE", f"{EXAMPLES}/rms_norm.py:RMS_NORM"


def said(result):
    return " ".join(result.output.split())


@pytest.mark.parametrize("name", ["block_sparse.py", "rms_norm.py"])
def test_an_example_uses_only_public_names(name):
    text = (EXAMPLES / name).read_text()
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    assert {node.module for node in imports} == {"pydantic", "kernels_ref"} and not re.search(r"\._(?!_init__)", text)
    assert {alias.name for alias in imports[-1].names} <= set(kernels_ref.__all__)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_block_sparse_matches_its_oracle_and_keeps_to_its_floor(density, causal):
    workload = {"batch": 2, "heads_q": 4, "heads_kv": 2, "seq_q": 200, "seq_kv": 330, "head_dim": 32, "causal": causal}
    result = perfsim.simulate(SPARSE, "h100", workload | {"block": 64, "density": density}, {"tile_q": 32}, check=True)
    assert result.check["passed"] and result.time_us >= result.floor_us and result.flops <= result.flops_issued
    if density == 1:
        dense = perfsim.simulate("flash", "h100", workload)
        assert (result.flops, result.compulsory_bytes) == (dense.flops, dense.compulsory_bytes)


def test_a_users_mask_decides_the_output_the_work_and_the_bytes():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 256, 16))
    inputs = {"q": q, "k": k, "v": v, "block_mask": np.eye(4, dtype=bool)}
    out = kernels_ref.execute(SPARSE, {"block": 64}, inputs=inputs).output
    np.testing.assert_allclose(out, kernels_ref.attention(q, k, v, attention_chunk=64), atol=1e-12)
    result = perfsim.simulate(SPARSE, "h100", {"block": 64}, inputs=inputs)
    assert (result.flops, result.read_bytes("requested", "k")) == (4 * 256 * 64 * 16, 256 * 16 * 8)


def test_bytes_and_time_fall_with_density(cli):
    rows = json.loads(cli(f"sweep {SPARSE} --seq-q 1k --vary density=1,0.5,0.1 --jobs 1 --json").stdout)
    for column in ("requested_read_k", "flops", "time_us"):
        assert rows[0][column] > rows[1][column] > rows[2][column]


@pytest.mark.parametrize(
    ("kernel", "flags", "suffix"),
    [
        (SPARSE, "--seq-q 150 --causal --field block=64 --field density=0.7", "safetensors"),
        (NORM, "--field rows=9 --field epsilon=2", "npz"),
    ],
    ids=["block-sparse", "rms-norm"],
)
def test_saved_inputs_give_the_same_call(cli, kernel, flags, suffix):
    first = cli(f"exec {kernel} {flags} --save-inputs in.{suffix} --out a.npz --json").stdout
    cli(f"exec {kernel} --inputs in.{suffix} --out b.npz --check")
    assert all((np.load("b.npz")[name] == array).all() for name, array in np.load("a.npz").items())
    second = cli(f"run {kernel} --inputs in.{suffix} --check --json --out r.json").stdout
    assert json.loads(first)["workload"] == json.loads(second)["workload"]
    cli(f"exec {kernel} --inputs in.{suffix} --dtype fp32 --check")


def test_arrays_set_the_fields_that_their_axes_name():
    inputs = {"x": np.array([[3, 4], [0, 2]], "f4"), "gain": np.array([1, 2], "f4")}
    done = kernels_ref.execute(NORM, inputs=inputs, check=True)
    assert (done.workload.rows, done.workload.width, done.workload.dtype, done.check.passed) == (2, 2, "fp32", True)
    np.testing.assert_allclose(done.outputs["rstd"], [[12.5**-0.5], [2**-0.5]], rtol=1e-6)
    for changes, message in (
        ({"gain": None}, r"'gain' \[width\] is missing"),
        ({"gain": np.ones(3)}, r"'gain' has shape \(3,\), but this workload needs \(2,\)"),
        ({"x": np.ones(2)}, "needs 2 axes"),
    ):
        with pytest.raises(kernels_ref.InputError, match=message):
            kernels_ref.execute(NORM, inputs=inputs | changes)


def test_the_other_commands_take_it(cli):
    about = json.loads(cli(f"kernels {NORM} --field rows=8 --json").stdout)
    shapes = {name: own["shape"] for name, own in about["arrays"].items()}
    assert shapes == {"x": [8, 1024], "gain": [1024], "out": [8, 1024], "rstd": [8, 1]}
    assert list(about["fields"]) == ["rows", "width", "epsilon"]
    text = said(cli(f"kernels {SPARSE} --field density=0"))
    assert "block_mask" in text and "density=0:" in text
    best = json.loads(cli(f"tune {NORM} --field rows=64 --jobs 1 --json").stdout)
    assert len(best) > 1 and best[0]["workload"]["rows"] == 64
    formula = {"measured": "dram_read_x + dram_write_rstd", "formula": "rows * (2 * width + 4)"}
    perfsim.assert_claim(kernel=NORM, vary={"rows": [8, 24]}, **formula)


def test_fields_that_it_does_not_read_are_refused(cli):
    assert "RmsNorm does not take batch, which is 2" in said(cli(f"run {NORM} --batch 2", status=2))
    assert "BlockSparse does not take window" in said(cli(f"run {SPARSE} --window 2", status=2))
    assert "rms-norm is not that" in said(cli(f"run {NORM} --model glm-5", status=2))
    assert "Did you mean" in said(cli(f"run {NORM} --field row=2", status=2))
    assert "given twice" in said(cli("run flash --batch 2 --field batch=3", status=2))


@pytest.mark.parametrize("slip", [("store(rstd, factor)", "store(rstd, factor * 1.001)"), (" * core.load(gain)", "")])
def test_either_wrong_output_fails_the_check(cli, slip):
    Path("mine.py").write_text((EXAMPLES / "rms_norm.py").read_text().replace(*slip))
    cli("exec mine.py --field rows=4 --check", status=1)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("super().__init__(workload)", "pass", "def __init__", "super().__init__(workload)"),
        ('self.out = self.add_output("out"', 'self.y = self.add_output("y"', "def __init__", 'no output called "out"'),
        ('("width",)', '("wide",)', "wide", "unknown workload field 'wide'"),
        ('("width",)', '"width"', 'add_input("gain"', "a tuple of 1 to 4"),
        ('("width",)', "(0,)", "(0,)", "should be 1 or more"),
        ('("width",)', '("width",), "int"', '"int"', "Give it a default"),
        ('("width",)', '("width",), default=[1]', "default=", "has shape (1,)"),
        ('add_input("gain"', 'add_input("x"', '"x", ("width"', "already has an array called 'x'"),
        ('"fp32"', '"fp33"', "fp33", "unknown number type"),
        ("@property\n", "\n", "def tokens", "Put @property above it"),
        ("def tokens", "def compulsory_bytes", "@property", "a dict of bytes by tensor"),
        ("def expected_outputs", "def other", "def __init__", 'no oracle for "out"'),
        (', "rstd": rstd}', "}", "def __init__", "no oracle for 'rstd'"),
        ('"rstd": rstd}', '"std": rstd}', "def expected_outputs", "has the keys ['out', 'std']"),
        ('"rstd": rstd}', '"rstd": rstd[:, 0]}', "def expected_outputs", "has shape (4,), but the output has (4, 1)"),
        ('arrays["gain"]', 'arrays["g"]', '["g"]', "KeyError"),
        ("w.epsilon", 'problem.value_of("x")', "value_of", "declared with a default"),
    ],
)
def test_a_slip_is_reported_at_its_line(tmp_path, old, new, line, message):
    text = (EXAMPLES / "rms_norm.py").read_text().replace(old, new)
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(kernels_ref.KernelError) as caught:
        perfsim.simulate(f"{tmp_path}/mine.py", workload={"rows": 4}, check=True)
    number = text[: text.index(line)].count("\n") + 1
    assert f"mine.py:{number}: " in str(caught.value) and message in str(caught.value)
