"""How a config.json is read, and what is noted or refused."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import perfsim
from perfsim._request.models.catalog import load_model
from perfsim._request.models.config import read_model

SMALL = {"num_hidden_layers": 6, "hidden_size": 2048, "num_attention_heads": 32}
LLAMA = SMALL | {"model_type": "llama", "num_key_value_heads": 8}
MLA = SMALL | {"model_type": "deepseek_v3"}
ALTERNATING = {"sliding_window": 64, "layer_types": ["sliding_attention", "full_attention"] * 3}
INPUTS = Path(__file__).parents[3] / "shared" / "inputs"
DOUBTS = re.compile("not know|disagrees|the file has no")


@pytest.fixture
def read(tmp_path):
    def load(config):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding="utf-8-sig")
        return load_model(tmp_path)

    return load


def doubts(model):
    return " ".join(filter(DOUBTS.search, model.unmodelled))


def letters(model):
    """A letter a layer: none, indexed, windowed or full."""
    return "".join(
        "-" if isinstance(own, str) else "i" if own.indexer else "w" if own.window else "f" for own in model.layers
    )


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


@pytest.mark.parametrize(
    ("config", "kinds"),
    [
        ({"model_type": "lfm2", "full_attn_idxs": [2, 5]}, "--f--f"),
        ({"model_type": "bamba", "attn_layer_indices": [1]}, "-f----"),
        ({"model_type": "jamba", "attn_layer_period": 3, "attn_layer_offset": 1}, "-f--f-"),
        ({"model_type": "recurrent_gemma"}, "--w--w"),
        (
            {"model_type": "recurrent_gemma", "block_types": ["attention", "recurrent"], "attention_window_size": 8},
            "w-w-w-",
        ),
        ({"model_type": "mllama_text_model", "cross_attention_layers": [3]}, "fff-ff"),
        ({"model_type": "minimax_m2", "attn_type_list": [1] * 6}, "ffffff"),
        ({"model_type": "minimax", "attn_type_list": [0, 0, 1] * 2}, "--f--f"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*-ME*", "chunk_size": 128}, "-f---f"),
        (
            {"model_type": "nemotron_h", "num_hidden_layers": None, "layers_block_type": ["mamba", "attention", "moe"]},
            "-f-",
        ),
        ({"model_type": "qwen3_next"}, "---f--"),
        ({"model_type": "exaone4", "sliding_window_pattern": "LLG"}, "wwfwwf"),
        ({"model_type": "exaone4", "sliding_window": None}, "ffffff"),
        ({"model_type": "llama4", "no_rope_layers": [1, 0] * 3}, "wfwfwf"),
        ({"model_type": "qwen2_moe", "use_sliding_window": True, "max_window_layers": 4}, "wfwfff"),
        ({"model_type": "smollm3", "use_sliding_window": True, "sliding_window": 8}, "fffwff"),
        (LLAMA | {"sliding_window": [8, None, 16] * 2}, "wfwwfw"),
        (LLAMA | {"per_layer_config": {"1": {"sliding_window": 8}}}, "fwffff"),
        (LLAMA | ALTERNATING | {"num_hidden_layers": 4, "num_nextn_predict_layers": 2}, "wfwf"),
        (
            MLA | {"linear_attn_config": {"full_attn_layers": [3, 6], "kda_layers": [1, 2, 4, 5], "head_dim": 128}},
            "--f--f",
        ),
        ({"model_type": "deepseek_v32"}, "iiiiii"),
        ({"model_type": "deepseek_v32", "layer_types": ["indexed_attention", "full_attention"] * 3}, "ififif"),
        ({"model_type": "deepseek_v32", "index_topk_pattern": "FSSFSS"}, "iffiff"),
        ({"model_type": "deepseek_v32", "index_topk_freq": 4, "index_skip_topk_offset": 2}, "iifffi"),
        (
            {
                "model_type": "deepseek_v4",
                "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"] * 3,
            },
            "iwiwiw",
        ),
        (
            {"model_type": "minimax_m3_vl", "sparse_attention_config": {"sparse_attention_freq": [0, 0, 1, 1, 1, 1]}},
            "ffiiii",
        ),
    ],
)
def test_each_way_to_give_the_kinds_of_layer(config, kinds, read):
    model = read(SMALL | config)
    assert (letters(model), doubts(model)) == (kinds, "")


@pytest.mark.parametrize(
    ("config", "shapes"),
    [
        ({"num_attention_heads_per_layer": [64, 48] * 3, "head_dim": 64}, [(64, 8, 64), (48, 8, 64)]),
        ({"num_key_value_heads": [2, 4] * 3}, [(32, 2, 64), (32, 4, 64)]),
        ({"per_layer_config": {"01": {"head_dim": 512, "num_key_value_heads": 2}}}, [(32, 8, 64), (32, 2, 512)]),
        ({"swa_num_key_value_heads": 16, "swa_head_dim": 96}, [(32, 16, 96), (32, 8, 64)]),
        (
            {"head_dim": 64, "attention_other_setting": {"num_attention_heads": 96, "num_attention_groups": 4}},
            [(96, 4, 64), (32, 8, 64)],
        ),
        (
            {"model_type": "gemma4", "num_global_key_value_heads": 2, "attention_k_eq_v": True},
            [(32, 8, 256), (32, 2, 512)],
        ),
        (
            {"model_type": "gemma4", "num_global_key_value_heads": 2, "attention_k_eq_v": False},
            [(32, 8, 256), (32, 8, 512)],
        ),
    ],
)
def test_each_way_to_give_a_layer_its_own_shape(config, shapes, read):
    model = read(LLAMA | ALTERNATING | config)
    assert [(own.heads_q, own.heads_kv, own.head_dim) for own in model.layers[:2]] == shapes
    assert not doubts(model)


def test_a_layer_reads_the_last_cache_of_its_own_kind(read):
    model = read(
        LLAMA | ALTERNATING | {"model_type": "gemma3n", "num_kv_shared_layers": 3, "query_pre_attn_scalar": 256}
    )
    assert [own.cache_owner for own in model.layers] == [None, None, None, 1, 2, 1]
    assert model.layers[0].scale == 1
    model = read(LLAMA | {"kv_source_layers": [0, 0, 2, 2, 0, 5]})
    assert [own.cache_owner for own in model.layers] == [None, 0, None, 2, 0, None]


@pytest.mark.parametrize("name", [{"model_type": "longcat_flash"}, {"architectures": ["LongcatFlashForCausalLM"]}])
def test_a_layer_may_hold_two_attentions(name, read):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
    model = read(name | widths | {"num_attention_heads": 8, "num_layers": 3})
    assert (len(model.attending), doubts(model)) == (6, "")


def test_block_sparse_layers_are_named(read):
    table = {"sparse_block_size": 128, "sparse_topk_blocks": 16, "sparse_attention_freq": [0, 1, 1, 1, 1, 1]}
    [note] = read(LLAMA | {"sparse_attention_config": table}).unmodelled
    assert re.match("5 of its 6 layers have block-sparse.* as dense.*index_head_dim is not given", note)
    assert not read(LLAMA | {"sparse_attention_config": table | {"use_sparse_attention": False}}).unmodelled


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (LLAMA | {"kv_merge_ratio": 4}, "kv_merge_ratio = 4"),
        (LLAMA | {"stride": 4}, "stride = 4"),
        (LLAMA | {"use_rope": False}, "use_rope = False"),
        (LLAMA | {"moe_attention_experts": 4}, "moe_attention_experts"),
        (LLAMA | {"vision_cross_attention_every": 4}, "vision_cross_attention_every"),
        (LLAMA | {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk_attention_config.chunk_size"),
        (LLAMA | {"quantization_config": {"kv_cache_scheme": {"num_bits": 8}}}, "kv_cache_scheme.num_bits = 8"),
        (LLAMA | {"rope_scaling": {"type": "shifted"}}, "rope_scaling.type = 'shifted'"),
        (LLAMA | {"rope_scaling": {"span": 4}}, "rope_scaling.span"),
        (LLAMA | {"per_layer_config": {"2": {"skip": ["attention"]}}}, "per_layer_config.*.skip"),
        (LLAMA | {"block_configs": [{"attention": {"num_sink_tokens": 4}}] * 6}, "attention.num_sink_tokens"),
        ({"text_config": LLAMA | {"kv_bits": 2}}, "text_config.kv_bits"),
        ({"text_config": LLAMA, "cross_layer_interval": 4}, "cross_layer_interval"),
        (LLAMA | {"selection": {"top_k": 64}}, "selection.top_k"),
        (LLAMA | {"mixer": {"type": "linear"}}, "mixer.type"),
        (LLAMA | {"mamba_layers": [0]}, "mamba_layers"),
        (LLAMA | {"attn_scale": 0.1}, "attn_scale"),
        (LLAMA | {"attention_type": "sliding_attention"}, "attention_type"),
        (LLAMA | {"attention_other_setting": {"num_attention_heads": 8}}, "attention_other_setting.num"),
        (LLAMA | {"alibi": True}, "alibi = True"),
        (LLAMA | {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        (LLAMA | {"attention_chunk_size": 64}, "attention_chunk_size"),
        (LLAMA | {"swa_head_dim": 32}, "swa_head_dim"),
        (LLAMA | {"qk_nope_head_dim": 32}, "qk_nope_head_dim"),
        (LLAMA | {"n_kv_heads": 4}, "n_kv_heads = 4"),
        (LLAMA | ALTERNATING | {"use_sliding_window": False}, "use_sliding_window"),
        (LLAMA | ALTERNATING | {"full_attn_idxs": [1]}, "full_attn_idxs is ignored, as it disagrees with layer_types"),
        (LLAMA | {"layer_types": ["full_attention", "dilated"] * 3}, "layer_types: 'dilated'"),
        (LLAMA | {"model_type": "llama9"}, "model_type 'llama9'"),
        (SMALL | {"model_type": "glm5_next"}, "no index_topk"),
    ],
)
def test_what_may_change_attention_and_is_not_read_is_named(config, named, read):
    assert named in doubts(read(config))


def test_what_cannot_change_attention_is_not_named(read):
    others = {"vocab_size": 9, "novel_expert_count": 4, "attention_bias": True, "eos_token_id": [1], "kv_bits": None}
    tables = {"vision_config": {"sliding_window": 4}, "ffn_config": {"top": 2}, "rope_scaling": {"rope_type": "yarn"}}
    assert not read(LLAMA | others | tables | {"alibi": False, "n_kv_heads": 8}).unmodelled
    assert not read(LLAMA | {"text_config": LLAMA}).unmodelled
    assert not any(doubts(load_model(name)) for name in perfsim.model_names())


@pytest.mark.parametrize(
    ("wrong", "message", "mended"),
    [
        ({"attn_type_list": [1, 2] * 3}, "only 0, 1, not 2", {"attn_type_list": [1, 0] * 3}),
        ({"full_attn_idxs": [6]}, "layers from 0 to 5", {"full_attn_idxs": [5]}),
        ({"compress_ratios": [0, 8] * 3}, "only 0, 4, 128, not 8", {"compress_ratios": None}),
        ({"compress_ratios": [128] * 6}, "by compress_ratios.*'sliding_window' is missing", {"sliding_window": 8}),
        ({"per_layer_config": {"6": {}}}, "layers from 0 to 5", {"per_layer_config": {"5": {}}}),
        ({"indexer_types": ["half"] * 6}, "only full and shared", {"indexer_types": ["full"] * 6}),
        ({"kv_source_layers": [0, 0, 1, 3, 4, 5]}, "layer 2 itself", {"kv_source_layers": [0, 0, 2, 3, 4, 5]}),
        (ALTERNATING | {"num_kv_shared_layers": 5}, "should be lower", {"num_kv_shared_layers": 4}),
        ({"model_type": "laguna"}, "'layer_types' is missing", {"layer_types": ["full_attention"] * 6}),
        ({"num_key_value_heads": 5}, "divide the 32 query heads", {"num_key_value_heads": 4}),
    ],
)
def test_a_refusal_can_be_followed(wrong, message, mended, read):
    with pytest.raises(perfsim.InputError, match=message):
        read(LLAMA | wrong)
    assert read(LLAMA | wrong | mended).attending


_ATOMS = st.sampled_from([None, True, 0, 1, 4, -1, 2.5, 10**30, float("nan"), "", "LG", "sliding_attention"])
_NAMES = st.sampled_from(["1", "attention", "head_dim", "full_attn_layers", "sparse_attention_freq", "factor"])
_VALUES = st.recursive(_ATOMS, lambda inner: inner.map(lambda v: [v] * 6) | st.dictionaries(_NAMES, inner, max_size=2))
_DOCUMENTED = sorted(set(re.findall(r"`([a-z_]+)[`.]", (Path(__file__).parents[2] / "docs/models.md").read_text())))


@settings(max_examples=200)
@given(
    st.sampled_from([LLAMA, MLA, LLAMA | ALTERNATING]),
    st.dictionaries(st.sampled_from(_DOCUMENTED), _VALUES, max_size=3),
)
def test_any_value_is_read_or_refused(base, changes):
    try:
        assert read_model(base | changes, "m", "m.json").layers
    except perfsim.InputError as error:
        assert str(error).startswith("m.json")


@pytest.mark.skipif(not INPUTS.is_dir(), reason="needs ../shared")
class TestFiles:
    def run(self, name, **settings):
        return perfsim.simulate("flash", "h200", {"seq_kv": "32k"}, model=INPUTS / f"configs/{name}.json", **settings)

    @pytest.mark.parametrize(
        ("name", "layers", "kv_bytes"),
        [
            ("compressed-kv", 61, 330_694_656),
            ("indexer-cache", 61, 2_814_377_984),
            ("indexed-attention", 61, 2_814_377_984),
            ("per-layer-config", 30, 880_803_840),
            ("shared-kv-layers", 35, 285_212_672),
            ("two-attentions-a-layer", 56, 56 * 32768 * 576 * 2),
            ("hybrid-key-ignored", 6, 6 * 32768 * 8 * 128 * 2),
            ("mla-without-rope", 11, 369_098_752),
            ("hybrid-refused", 24, 905_969_664),
            ("uniform-list-refused", 62, 8_321_499_136),
        ],
    )
    def test_totals(self, name, layers, kv_bytes):
        totals = self.run(name).model
        assert (totals["attention_layers"], totals["kv_cache_bytes"]) == (layers, kv_bytes)
        assert "not know" not in str(totals["not_modelled"])

    def test_single_layers(self):
        assert self.run("heads-by-layer", layer=1).workload["heads_q"] == 64
        shared = self.run("shared-kv-layers")
        assert (shared.workload["scale"], shared.model["cache_layers"]) == (1, 20)
        assert "57 of its 60 layers have block-sparse" in self.run("sparse-unnoted").model["not_modelled"][0]

    def test_real_configs_leave_no_doubt(self):
        found = {path.name: doubts(load_model(path)) for path in (INPUTS / "models").glob("*.json")}
        assert found
        assert not any(found.values()), found
