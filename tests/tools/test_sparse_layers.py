"""Models whose layers select keys, have sinks or see chunks."""

import pytest

from kernels_ref import execute
from perfsim import Refusal, Result, simulate

DECODE = {"batch": 4, "seq_kv": "16k", "kv_dtype": "fp8", "page_size": 64}


def stages(result):
    return {row["name"]: row["time_us"] for row in result.model["layer_stages"]}


def test_a_layer_is_three_calls_and_the_result_is_the_last(tmp_path):
    layer = simulate("flashmla", "h100", DECODE, model="deepseek-v3.2")
    lengths = {"batch": 4, "seq_kv": "16k"}
    calls = {
        "logits": simulate("mqa-logits", "h100", lengths | {"dtype": "fp8", "page_size": 64}),
        "top-k": simulate("top-k", "h100", lengths),
        "attention": simulate("flashmla", "h100", DECODE | {"heads_q": 128, "top_k": 2048}),
    }
    assert stages(layer) == {name: call.time_us for name, call in calls.items()}
    assert all(getattr(layer, own) == getattr(calls["attention"], own) for own in ("time_us", "flops", "traffic"))
    assert layer.model["total_us"] == pytest.approx(61 * layer.model["layer_us"]) == 61 * sum(stages(layer).values())
    assert not layer.model["not_modelled"] and "top-k" in str(layer)
    layer.save(tmp_path / "layer.json")
    assert Result.load(tmp_path / "layer.json").numbers()["layer_top_k_us"] == calls["top-k"].time_us


def test_layers_that_reuse_a_selection_run_no_indexer():
    full, shared = (simulate("flashmla", "b200", DECODE, model="glm-5.2", layer=n) for n in (0, 3))
    assert list(stages(shared)) == ["attention"] and shared.workload["top_k"] == 2048
    assert full.model["total_us"] == pytest.approx(21 * full.model["layer_us"] + 57 * shared.time_us)


@pytest.mark.parametrize("kernel", ["flash", "flashmla"])
def test_compressed_layers_score_and_read_their_pooled_rows(kernel):
    local, sparse, heavy = (simulate(kernel, "h100", DECODE, model="deepseek-v4-flash", layer=n) for n in (0, None, 3))
    assert [own.flops // (4 * 64 * 2 * 1024) for own in (local, sparse, heavy)] == [128, 128 + 512, 128 + 128]
    assert stages(sparse)["top-k"] == simulate("top-k", "h100", {"batch": 4, "seq_kv": "4k", "top_k": 512}).time_us
    assert list(stages(heavy)) == ["attention"] and sparse.workload["sinks"]
    layers = 2 * local.time_us + 21 * sparse.model["layer_us"] + 20 * heavy.time_us
    assert sparse.model["total_us"] == pytest.approx(layers)


def test_a_compressed_prefill_scores_a_quarter_of_the_pairs():
    prefill = {"seq_q": "16k", "causal": True}
    quarter = stages(simulate("flash", "h100", prefill, {"tile_kv": 64}, model="deepseek-v4-flash", tp=8))["logits"]
    whole = simulate("mqa-logits", "h100", prefill | {"dtype": "fp8"}, {"clean_logits": False}).time_us
    assert quarter == pytest.approx(whole / 4, rel=0.2)


@pytest.mark.parametrize(
    ("kernel", "model", "field", "words", "instead"),
    [
        ("fa3", "deepseek-v3.2", {"top_k": 2048}, "timed as dense attention", {"window": None}),
        ("fa2", "gpt-oss-20b", {"sinks": True}, "sinks, which fa2 lacks", {"window": 128}),
        ("tt-decode", "llama-4-scout", {"attention_chunk": 8192}, "a sliding window of one chunk", {"window": 8192}),
    ],
)
def test_a_kernel_that_lacks_a_feature_says_so_and_refuses_only_a_flag(kernel, model, field, words, instead):
    workload = {"seq_kv": 9000, "model": model, "layer": 0}
    plain, portable = (simulate(name, None, workload) for name in (kernel, "flash"))
    assert words in plain.model["not_modelled"][0] and instead.items() <= plain.workload.items()
    assert list(stages(plain)) == ["attention"]
    assert field.items() <= portable.workload.items() and not portable.model["not_modelled"]
    with pytest.raises(Refusal, match=f"does not take {next(iter(field))}"):
        simulate(kernel, None, workload | field)


def test_top_k_off_makes_a_sparse_model_dense(cli):
    dense = simulate("flash", "h100", {"seq_kv": "8k", "top_k": "off"}, model="deepseek-v3.2")
    assert dense.model["total_us"] == simulate("flash", "h100", {"seq_kv": "8k"}, model="deepseek-v3").model["total_us"]
    assert "selections alone" in " ".join(cli("run top-k --model glm-5 --seq-kv 8k").stdout.split())


@pytest.mark.parametrize(("model", "missing"), [("gpt-oss-20b", "sinks"), ("glm-5", "indices")])
def test_a_model_still_runs_on_q_k_and_v_alone(model, missing):
    workload = {"model": model, "tp": 8, "seq_kv": 2100}
    fields = {name: value for name, value in simulate("flash", None, workload).workload.items() if value}
    arrays = {name: own for name, own in execute("flash", fields).inputs.items() if name != missing}
    result = simulate("flash", None, workload, inputs=arrays, check=True)
    assert result.check["passed"] and f"no array '{missing}'" in result.notes[0]


@pytest.mark.parametrize(
    ("model", "kernel"),
    [("llama-4-scout", "amd-decode"), ("gpt-oss-20b", "fa2"), ("glm-5", "fa3"), ("deepseek-v4-flash", "flash")],
)
def test_a_template_serves_another_kernel(model, kernel, cli):
    layer = f"--model {model} --tp 8" + " --layer 0" * (model == "llama-4-scout")
    cli(f"exec flash {layer} --seq-kv 1000 --save-inputs saved.npz")
    said = " ".join(cli(f"run {kernel} {layer} --inputs saved.npz --check").stdout.split())
    assert ("so it runs without" in said) == (kernel != "flash")


def test_a_flag_changes_only_the_layers_that_have_its_feature():
    def v4(layer, **flags):
        return simulate("flashmla", "h100", DECODE | flags, model="deepseek-v4-flash", layer=layer)

    assert [v4(layer, top_k=64).workload["top_k"] for layer in (0, 2, 3)] == [128, 128 + 64, 128 + 128]
    assert stages(v4(2, top_k=4096))["top-k"] < stages(v4(2))["top-k"]
    assert (v4(2, top_k="off").workload["top_k"], list(stages(v4(2, top_k="off")))) == (128 + 4096, ["attention"])
    local, whole = (
        simulate("flash", None, {"seq_kv": 3000, "attention_chunk": "1k"}, model="llama-4-scout", layer=n)
        for n in (0, 3)
    )
    assert (local.workload["attention_chunk"], whole.workload["attention_chunk"]) == (1024, None)
    assert local.model["kv_cache_bytes"] == (36 * 1024 + 12 * 3000) * 8 * 512


def test_the_cache_has_the_size_that_the_kernel_stores():
    def a_token(kernel, **fields):
        return (
            simulate(kernel, "h100", {"seq_kv": 4096} | fields, model="deepseek-v3.2", tp=8).model["kv_cache_bytes"]
            / 4096
            / 61
        )

    assert (a_token("flashmla", kv_dtype="fp8"), a_token("flash"), a_token("top-k")) == (656 + 128, 2 * 704, 2 * 704)


def test_a_kernel_with_a_problem_of_its_own_says_that_it_is_dense():
    assert "timed as dense" in simulate("typhoon-mla", model="glm-5").model["not_modelled"][0]
