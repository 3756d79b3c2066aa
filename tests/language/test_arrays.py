"""Users' arrays whose numbers are not what their type makes of them."""

import json
import re

import ml_dtypes
import numpy as np
import pytest

import kernels_ref

SHAPE = (1, 1, 4, 16)


def arrays(dtype=np.float32):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(SHAPE).astype(dtype) for name in "qkv"}


@pytest.mark.parametrize(
    ("format", "dtype", "integer"),
    [
        ("bf16", ml_dtypes.bfloat16, "uint16"),
        ("bf16", ml_dtypes.bfloat16, "int16"),
        ("fp16", np.float16, "uint16"),
        ("fp8", ml_dtypes.float8_e4m3fn, "uint8"),
        ("fp8", ml_dtypes.float8_e4m3fn, "int8"),
    ],
)
def test_integers_of_the_types_width_are_refused_and_the_remedy_works(format, dtype, integer, cli):
    bits = {name: array.view(integer) for name, array in arrays(dtype).items()}
    np.savez("a.npz", **bits)
    line = f"exec flash --inputs a.npz --dtype {format} --check --out o.npz"
    module, name = re.search(r"Save q\.view\((\w+)\.(\w+)\)", cli(line, status=2).stderr).groups()
    named = getattr({"numpy": np, "ml_dtypes": ml_dtypes}[module], name)
    np.savez("a.npz", **{key: array.view(named) for key, array in bits.items()})
    assert "note" not in cli(line).stdout
    np.testing.assert_array_equal(np.load("o.npz")["out"], kernels_ref.attention(**arrays(dtype)).astype(np.float32))


def test_other_narrow_integers_are_numbers_and_a_note_says_so(cli):
    np.savez("a.npz", **arrays(np.int16))
    assert "is read as whole numbers" in cli("exec flash --inputs a.npz").stdout


@pytest.mark.parametrize(
    ("format", "value", "message"),
    [
        ("fp16", 1e6, "overflow fp16: they reach 1e+06, its largest is 65504, and they became infinity"),
        ("fp8", -1000, "overflow fp8: they reach 1000, its largest is 448"),
        ("fp8", np.inf, "overflow fp8"),
        ("bf16", 1e39, "overflow bf16"),
        ("fp32", 1e39, "overflow fp32"),
        ("bfp8", 1e39, "overflow bfp8"),
        ("fp16", 1e-9, "too small for fp16"),
        ("fp8", 1e-4, "too small for fp8"),
    ],
)
@pytest.mark.parametrize("command", ["exec", "run"])
def test_values_outside_the_types_range_get_a_warning(format, value, message, command, cli):
    np.savez("a.npz", **arrays() | {"v": np.full(SHAPE, value, np.float64)})
    notes = json.loads(cli(f"{command} flash --inputs a.npz --dtype {format} --json").stdout)["notes"]
    assert [note for note in notes if "'v'" in note and message in note]


@pytest.mark.parametrize("format", ["fp16", "bf16", "fp8", "bfp8", "bfp4"])
def test_ordinary_values_get_none(format):
    assert not kernels_ref.execute("flash", {"dtype": format}, inputs=arrays()).notes


def test_a_function_that_returns_only_an_array_warns():
    with pytest.warns(RuntimeWarning, match="'v' overflow fp16"):
        kernels_ref.attention(**arrays() | {"v": np.full(SHAPE, 1e6)}, dtype="fp16")
