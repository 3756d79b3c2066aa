"""What --emit prints is Python, and holds the config that was timed."""

from types import SimpleNamespace

import pytest

import perfsim
from kernels_ref import kernel_names

DECODE = {"heads_q": 8, "heads_kv": 1, "seq_kv": 2048}
PREFILL = {"heads_q": 2, "seq_q": 512, "causal": True}
FIDELITIES = SimpleNamespace(LoFi="LoFi", HiFi2="HiFi2", HiFi3="HiFi3", HiFi4="HiFi4")
TTNN = SimpleNamespace(SDPAProgramConfig=dict, WormholeComputeKernelConfig=dict, MathFidelity=FIDELITIES)


def pasted(code):
    names = {"ttnn": TTNN}
    exec(code, names)
    return names


def emitted(kernel, workload, config=None):
    return pasted(perfsim.emit(perfsim.simulate(kernel, None, workload, config)))


def test_ttnn_gets_its_two_configs():
    names = emitted("tt-decode", DECODE, {"tile_kv": 256, "max_cores_per_head": 4, "fidelity": "hifi4"})
    program, compute = names["program_config"], names["compute_kernel_config"]
    assert (program["k_chunk_size"], program["max_cores_per_head_batch"]) == (256, 4)
    assert program["compute_with_storage_grid_size"] == (8, 8) and compute["math_fidelity"] == "HiFi4"
    program = emitted("tt-prefill", PREFILL, {"tile_q": 64, "tile_kv": 128})["program_config"]
    assert (program["q_chunk_size"], program["k_chunk_size"]) == (64, 128)


@pytest.mark.parametrize("kernel", ["fa2", "fa3", "fa4"])
def test_flashattention_gets_its_splits(kernel):
    assert emitted(kernel, DECODE, {"splits": 4})["kwargs"]["num_splits"] == 4


def test_flashinfers_arguments_give_the_same_time_again():
    workload = DECODE | {"page_size": 16}
    first = perfsim.simulate("flashinfer", None, workload, {"splits": 4})
    names = pasted(perfsim.emit(first))
    assert names["plan_kwargs"] == {"fixed_split_size": 2048 // 4 // 16}
    again = perfsim.simulate("flashinfer", None, workload, names["wrapper_kwargs"] | names["plan_kwargs"])
    assert again.time_us == first.time_us


def test_a_key_that_is_no_argument_is_a_comment(cli):
    shown = cli("run fa3 --heads-q 8 --seq-kv 2k --set tile_kv=64 --emit").stdout
    code = shown[shown.index("# flash_attn") :]
    assert "rebuild the kernel with kBlockN=64" in code and set(pasted(code)["kwargs"]) == {"num_splits", "pack_gqa"}


@pytest.mark.parametrize("kernel", kernel_names())
def test_every_kernel_emits_python_from_a_saved_result(kernel, tmp_path):
    workload = {
        "flashmla": {"model": "deepseek-v3", "seq_kv": 128},
        "typhoon-mla": {"seq_kv": 128},
        "mqa-logits": {"seq_kv": 128},
        "top-k": {"seq_kv": 128, "top_k": 16},
        "moonmath": {"seq_q": 128},
        "tt-prefill": PREFILL,
    }.get(kernel, {"seq_kv": 128})
    perfsim.simulate(kernel, None, workload).save(tmp_path / "r.json")
    assert pasted(perfsim.emit(perfsim.Result.load(tmp_path / "r.json"))).keys() - {"ttnn", "__builtins__"}
