import json

import pytest

import perfsim
from perfsim._request.models.catalog import load_model

SMALL = {"num_hidden_layers": 6, "hidden_size": 2048, "num_attention_heads": 32}


@pytest.fixture
def read(tmp_path):
    def load(config):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        return load_model(tmp_path)

    return load


@pytest.mark.parametrize(
    ("name", "kv_bytes"),
    [
        ("Meta-Llama-3-8B", 131_072),
        ("qwen3-4b", 147_456),
        ("gemma-2-27b", 376_832),
        ("falcon-7b", 8_192),
        ("falcon-180b", 163_840),
        ("kimi-k2", 70_272),
        ("deepseek-v3", 70_272),
        ("wan2.1-14b", 0),
    ],
)
def test_kv_bytes_a_token(name, kv_bytes):
    assert perfsim.simulate("flash", model=name).model["kv_cache_bytes"] == kv_bytes


def test_every_built_in_model_runs():
    assert all(perfsim.simulate("flash", model=name).time_us > 0 for name in perfsim.model_names())


@pytest.mark.parametrize(
    ("config", "shape"),
    [
        ({"model_type": "llama"}, (32, 32, 64)),
        ({"model_type": "llama", "head_dim": 128, "num_key_value_heads": 8}, (32, 8, 128)),
        ({"model_type": "mistral"}, (32, 8, 64)),
        ({"model_type": "mistral", "num_key_value_heads": None, "head_dim": None}, (32, 32, 64)),
        ({"model_type": "falcon", "num_kv_heads": 32}, (32, 1, 64)),
        ({"model_type": "falcon", "num_kv_heads": 8, "new_decoder_architecture": True}, (32, 8, 64)),
        ({"model_type": "RefinedWeb", "n_head_kv": 8}, (32, 8, 64)),
        ({"model_type": "gpt_bigcode"}, (32, 1, 64)),
        ({"model_type": "gemma3", "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}}, (8, 4, 256)),
    ],
)
def test_heads_and_widths(config, shape, read):
    layer = read(SMALL | config).pick(None)[1]
    assert (layer.heads_q, layer.heads_kv, layer.head_dim) == shape


@pytest.mark.parametrize(
    ("config", "windows"),
    [
        ({"model_type": "mistral"}, "111111"),
        ({"model_type": "mistral", "sliding_window": None}, "000000"),
        ({"model_type": "qwen2", "sliding_window": 131072}, "000000"),
        ({"model_type": "qwen2", "sliding_window": 64, "use_sliding_window": True, "max_window_layers": 4}, "000011"),
        ({"model_type": "gemma2"}, "101010"),
        ({"model_type": "gemma3_text"}, "111110"),
        ({"model_type": "llama4_text"}, "111011"),
        ({"model_type": "llama", "sliding_window": 9, "hybrid_layer_pattern": [0, 1, 1, 0, 1, 1]}, "011011"),
    ],
)
def test_which_layers_are_windowed(config, windows, read):
    assert "".join(str(int(bool(layer.window))) for layer in read(SMALL | config).layers) == windows


def test_layers_may_differ_in_shape_or_have_no_attention(read):
    kinds = ["sliding_attention", "linear_attention", "full_attention"] * 2
    config = {"num_key_value_heads": 8, "sliding_window": 64, "global_head_dim": 512, "num_global_key_value_heads": 2}
    model = read(SMALL | config | {"layer_types": kinds})
    assert [(model.layers[n].heads_kv, model.layers[n].head_dim) for n in (0, 2)] == [(8, 64), (2, 512)]
    assert "2 of its 6 layers have linear attention" in model.unmodelled[0]
    blocks = [{"attention": {"n_heads_in_group": 8}}, {"attention": {"no_op": True}}] * 3
    model = read(SMALL | {"block_configs": blocks})
    assert (model.layers[0].heads_kv, model.layers[1]) == (4, "no attention")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama", "hidden_size": 64}, "'num_attention_heads' is missing"),
        (SMALL | {"model_type": "new"}, "'num_key_value_heads' is missing"),
        (SMALL | {"kv_lora_rank": 512}, "'qk_rope_head_dim' is missing"),
        (SMALL | {"model_type": "llama", "head_dim": "wide"}, "should be a whole number"),
        (SMALL | {"model_type": "llama", "layer_types": ["full_attention"]}, "each of the 6 layers"),
    ],
)
def test_what_cannot_be_read_is_refused(config, message, read):
    with pytest.raises(perfsim.InputError, match=message):
        read(config)


def test_scales_and_caps():
    scales = [
        perfsim.simulate("flash", model=name).workload["scale"] for name in ("deepseek-v3", "kimi-k2", "gemma-2-27b")
    ]
    assert scales == pytest.approx([0.1352338, 0.1308608, 1 / 12])
    assert perfsim.simulate("flash", model="gemma-2-9b").workload["softcap"] == 50


def test_mla_is_one_latent_head_except_for_its_own_kernel():
    flash, typhoon = (perfsim.simulate(k, "h100", model="kimi-k2", tp=8).workload for k in ("flash", "typhoon-mla"))
    assert [flash[key] for key in ("heads_q", "heads_kv", "head_dim", "head_dim_v", "latent")] == [8, 1, 576, 512, True]
    assert [typhoon[key] for key in ("heads_q", "head_dim", "kv_lora_rank", "rope_dim")] == [8, 128, 512, 64]


def test_tp_repeats_a_kv_head_that_cannot_be_divided():
    workload = perfsim.simulate("flash", model="llama-3-70b", tp=16).workload
    assert (workload["heads_q"], workload["heads_kv"]) == (4, 1)
    with pytest.raises(perfsim.InputError, match="Use 1, 71"):
        perfsim.simulate("flash", model="falcon-7b", tp=2)


def test_the_total_counts_windowed_layers_as_such():
    full, windowed = (
        perfsim.simulate("flash", workload={"seq_kv": "8k"}, model="gpt-oss-20b", layer=n) for n in (None, 0)
    )
    assert (full.model["layer"], windowed.workload["window"]) == (1, 128)
    assert full.model["total_us"] == windowed.model["total_us"] == pytest.approx(12 * (full.time_us + windowed.time_us))
    assert full.model["kv_cache_bytes"] == 12 * (8192 + 128) * 2 * 8 * 64 * 2


def test_what_is_not_modelled_or_does_not_fit_is_said():
    assert "top-k" in perfsim.simulate("flash", model="deepseek-v3.2").notes[0]
    notes = perfsim.simulate("flash", "n150", {"batch": 32, "seq_kv": "8k"}, model="llama-3-70b").notes
    assert "KV cache takes 80 GiB, which exceeds the 12 GiB" in notes[0]


def test_a_hub_id_is_fetched(tmp_path, monkeypatch):
    hub = pytest.importorskip("huggingface_hub")
    (tmp_path / "config.json").write_text(json.dumps(SMALL | {"model_type": "llama"}))
    monkeypatch.setattr(hub, "hf_hub_download", lambda repository, file: tmp_path / file)
    assert perfsim.simulate("flash", model="someone/small").workload["heads_q"] == 32


def test_the_cache_follows_fields_that_override_the_model():
    sizes = [
        perfsim.simulate("flash", None, own, model="llama-3-8b").model["kv_cache_bytes"]
        for own in ({"heads_kv": 1}, {"head_dim": 64})
    ]
    assert sizes == [131_072 // 8, 131_072 // 2]
