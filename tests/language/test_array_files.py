"""Arrays in .safetensors and .npz files."""

import json
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

import kernels_ref
from kernels_ref._calls.array_files import read_arrays
from kernels_ref.ir.formats import NUMBER_TYPES


@pytest.mark.parametrize(("dtype", "suffix"), [*((own, "safetensors") for own in NUMBER_TYPES), ("fp8-e5m2", "npz")])
def test_every_type_and_the_workload_come_back(cli, dtype, suffix):
    shape = f"--dtype {dtype} --heads-q 2 --seq-q 5 --seq-kv 9,7 --head-dim 32 --causal --window 4 --layout bshd"
    first = cli(f"exec flash {shape} --save-inputs in.{suffix} --out a.{suffix} --json").stdout
    second = cli(f"exec flash --inputs in.{suffix} --out b.{suffix} --check --json").stdout
    assert json.loads(first)["workload"] == json.loads(second)["workload"]
    a, b = (read_arrays(f"{name}.{suffix}")[0]["out"].astype("f8") for name in "ab")
    assert a.any() and (a == b).all()


@pytest.mark.parametrize("kernel", ["typhoon-mla --heads-q 2", "mqa-logits", "top-k --top-k 8"])
def test_other_problems_use_safetensors(cli, kernel):
    cli(f"exec {kernel} --seq-kv 64 --save-inputs in.safetensors --out a.safetensors")
    cli(f"exec {kernel} --inputs in.safetensors --out b.safetensors --check")
    assert Path("a.safetensors").read_bytes() == Path("b.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("name", "format"), [("bfloat16", "bf16"), ("float8_e4m3fn", "fp8"), ("float8_e5m2", "fp8-e5m2")]
)
def test_pytorch_writes_the_inputs_and_reads_the_rest(cli, name, format):
    torch = pytest.importorskip("torch")
    import safetensors.torch

    tensors = {key: torch.randn(1, 6, 2, 8).to(getattr(torch, name)) for key in "qkv"}
    safetensors.torch.save_file(tensors, "in.safetensors", {"format": "pt"})
    cli("exec flash --inputs in.safetensors --layout bshd --out out.safetensors --save-inputs again.safetensors")
    out, again = (safetensors.torch.load_file(f"{own}.safetensors") for own in ("out", "again"))
    assert out["out"].dtype == again["k"].dtype == tensors["q"].dtype
    assert torch.equal(again["k"].float(), tensors["k"].float())
    np.testing.assert_array_equal(out["out"].float(), kernels_ref.attention(**tensors, layout="bshd").astype("f4"))
    assert json.loads(cli("run flash --inputs in.safetensors --json").stdout)["workload"]["dtype"] == format


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16, ">f4"])
def test_numpys_own_files_keep_their_types(tmp_path, dtype):
    array = np.arange(6.0).reshape(2, 3).astype(dtype).T
    np.savez(tmp_path / "a.npz", q=array)
    found = read_arrays(tmp_path / "a.npz")[0]["q"]
    assert found.dtype == dtype and (found == array).all()


def test_broken_files_are_explained(cli):
    cli("exec flash --save-inputs good.safetensors")
    whole = Path("good.safetensors").read_bytes()
    for data in (b"", whole[:20], whole[:-1], b"\xff" * 64):
        Path("bad.safetensors").write_bytes(data)
        assert "is not a whole .safetensors file" in cli("exec flash --inputs bad.safetensors", status=2).stderr
    with zipfile.ZipFile("saved.pt", "w") as archive:
        archive.writestr("saved/data.pkl", b"")
    assert "an archive of other files" in cli("exec flash --inputs saved.pt", status=2).stderr
    assert "Cannot read none.safetensors" in cli("run flash --inputs none.safetensors", status=2).stderr
    save_file({"q": np.zeros(2, np.complex64)}, "bad.safetensors")
    assert "'q' holds C64" in cli("exec flash --inputs bad.safetensors", status=2).stderr
    save_file({f"q{n}": np.zeros(1) for n in range(65)}, "bad.safetensors")
    assert "the limit is 64" in cli("exec flash --inputs bad.safetensors", status=2).stderr
    cli("exec flash --inputs good.safetensors --out good.safetensors", status=2)
    assert Path("good.safetensors").read_bytes() == whole
