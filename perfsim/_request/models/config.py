"""Reading a Hugging Face config.json. What cannot be read with confidence is refused."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from hwspecs.support.errors import InputError, shown
from perfsim._request.models.layers import Latent, Layer, Model

_MOST_LAYERS = 4_096
_SPELLINGS = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "hidden_size": ("n_embd", "n_embed", "d_model", "dim"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "multi_query_group_num"),
    "head_dim": ("kv_channels", "attention_head_dim"),
}
_GEMMA = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "sliding_window": 4096}
_GEMMA |= {"num_hidden_layers": 26, "query_pre_attn_scalar": 256}
# An omitted key means the default of the model's class in transformers, which is not always the generic rule.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "gemma": {"num_key_value_heads": 16, "head_dim": 256},
    "gemma2": _GEMMA | {"sliding_window_pattern": 2, "attn_logit_softcapping": 50.0},
    "gemma3": _GEMMA | {"sliding_window_pattern": 6},
    "gemma4": {"query_pre_attn_scalar": 1},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4},
    "gpt_oss": {"num_key_value_heads": 8, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "llama4": {"num_key_value_heads": 8, "head_dim": 128, "attention_chunk_size": 8192},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "mixtral": {"num_key_value_heads": 8},
    "qwen2": {"num_key_value_heads": 32, "use_sliding_window": False, "max_window_layers": 28},
    "qwen2_moe": {"num_key_value_heads": 16, "use_sliding_window": False, "max_window_layers": 28},
    "qwen3": {"num_key_value_heads": 32, "head_dim": 128, "use_sliding_window": False, "max_window_layers": 28},
    "qwen3_moe": {"num_key_value_heads": 4, "use_sliding_window": False},
    "falcon": {"multi_query": True},
    "refinedwebmodel": {"multi_query": True},
    "refinedweb": {"new_decoder_architecture": True},
    "gpt_bigcode": {"multi_query": True},
}
# Classes in which no KV head count means one for each query head.
_PLAIN = ("llama", "gpt2", "gpt_neox", "gptj", "opt", "bloom", "phi", "phi3", "olmo", "olmo2", "distilbert", "bert")
_NOT_CAUSAL = ("bert", "distilbert", "t2v", "i2v")
# Keys that interleave other kinds of layer in ways that are not read here.
_HYBRIDS = ("attn_layer_period", "attn_layer_indices", "layers_block_type", "linear_attn_config", "attn_type_list")


class _Keys:
    """A config's keys, with its class's defaults. Null is not the same as absent."""

    def __init__(self, data: dict[str, Any], where: str, outer_type: object = "") -> None:
        self.where = where
        self.family = str(data.get("model_type") or outer_type).lower().removesuffix("_text")
        spelt = {key: data[other] for key, others in _SPELLINGS.items() for other in others if other in data}
        self.data = _CLASS_DEFAULTS.get(self.family, {}) | spelt | data

    def optional(self, key: str, least: int = 1, most: int = 2**31) -> int | None:
        value = self.data.get(key)
        if value is None:
            return None
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
            raise InputError(
                f"{self.where}: {key} is {shown(value)}, but should be a whole number, {least} to {most:,}."
            )
        return int(value)

    def needed(self, key: str, most: int = 2**31) -> int:
        value = self.optional(key, most=most)
        if value is None:
            raise InputError(f"{self.where}: '{key}' is missing. Add it, or give the heads and widths as flags.")
        return value

    def number(self, key: str) -> float | None:
        value = self.data.get(key)
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1e9
        ):
            raise InputError(f"{self.where}: {key} is {shown(value)}, but should be a positive number.")
        return value

    def each(self, key: str, count: int) -> list[Any] | None:
        values = self.data.get(key)
        if values is not None and (not isinstance(values, list | str) or len(values) != count):
            raise InputError(f"{self.where}: {key} should have one entry for each of the {count} layers.")
        return None if values is None else list(values)


def read_model(data: dict[str, Any], name: str, where: str) -> Model:
    """The model that a config describes. A multimodal model keeps its language model in a table of its own."""
    inner = next((data[key] for key in ("text_config", "llm_config") if isinstance(data.get(key), dict)), data)
    keys = _Keys(inner, where, data.get("model_type", ""))
    for key in _HYBRIDS:
        if keys.data.get(key) is not None and "layer_types" not in keys.data:
            raise InputError(f"{where}: '{key}' mixes kinds of layer, and 'layer_types' is missing. Add it.")
    full = _full_layer(keys)
    count = keys.needed("num_hidden_layers", _MOST_LAYERS)
    kinds = _kinds(keys, count)
    blocks = keys.each("block_configs", count)
    layers = tuple(_layer(keys, full, kind, blocks[n] if blocks else None) for n, kind in enumerate(kinds))

    others = Counter(layer for layer in layers if isinstance(layer, str))
    unmodelled = [f"{n} of its {count} layers have {what}, and are left out" for what, n in others.items()]
    if top := keys.optional("index_topk"):
        unmodelled.append(f"its sparse attention (top-k: index_topk {top}) is not modelled; this is dense attention")
    if "chunked_attention" in kinds:
        unmodelled.append("its chunked layers are taken as a sliding window of one chunk, which is an upper bound")
    if shared := keys.optional("num_kv_shared_layers", 0):
        unmodelled.append(f"{shared} of its layers reuse another's cache, but each is counted with its own")
    if keys.family in ("t2v", "i2v"):
        unmodelled.append("its cross-attention to 512 text tokens is left out; run it with seq_kv 512")
    indexer = (keys.needed("index_n_heads"), keys.needed("index_head_dim")) if "index_n_heads" in keys.data else None
    return Model(name, layers, tuple(unmodelled), keys.family not in _NOT_CAUSAL, indexer)


def _full_layer(keys: _Keys) -> Layer:
    heads = keys.needed("num_attention_heads")
    if rank := keys.optional("kv_lora_rank"):
        rope, plain = keys.needed("qk_rope_head_dim"), keys.needed("qk_nope_head_dim")
        scale = (plain + rope) ** -0.5 * _yarn(keys) ** 2
        return Layer(heads, 1, plain, keys.needed("v_head_dim"), scale=scale, latent=Latent(rank, rope))
    width = keys.optional("head_dim")
    if width is None:
        width, rest = divmod(keys.needed("hidden_size"), heads)
        if rest:
            raise InputError(
                f"{keys.where}: 'head_dim' is missing, and {heads} heads do not divide hidden_size. Add it."
            )
    scalar = keys.number("query_pre_attn_scalar")
    scale = scalar**-0.5 if scalar else keys.number("attention_multiplier")
    softcap = keys.number("attn_logit_softcapping") or None
    return Layer(heads, _kv_heads(keys, heads), width, keys.optional("v_head_dim") or width, None, scale, softcap)


def _kv_heads(keys: _Keys, heads: int) -> int:
    data = keys.data
    if data.get("multi_query") and not data.get("new_decoder_architecture"):
        return 1
    sure = keys.family in (*_PLAIN, *_NOT_CAUSAL, *_CLASS_DEFAULTS) or "block_configs" in data
    if "num_key_value_heads" not in data and not sure:
        raise InputError(
            f"{keys.where}: 'num_key_value_heads' is missing, and the default of model_type "
            f"{shown(keys.family)} is not known. Add it."
        )
    if heads % (found := keys.optional("num_key_value_heads") or heads):
        raise InputError(f"{keys.where}: {found} KV heads do not divide {heads} heads. Set 'num_key_value_heads'.")
    return found


def _yarn(keys: _Keys) -> float:
    """DeepSeek's correction of the softmax scale for a stretched context."""
    table = keys.data.get("rope_scaling") or keys.data.get("rope_parameters")
    if not isinstance(table, dict):
        return 1.0
    rope = _Keys(table, f"{keys.where}: rope_scaling")
    return 1 + 0.1 * (rope.number("mscale_all_dim") or 0) * math.log(max(1, rope.number("factor") or 1))


def _kinds(keys: _Keys, count: int) -> list[str]:
    """Each layer's type, in the words of `layer_types`."""
    data = keys.data
    if listed := keys.each("layer_types", count):
        return [str(kind) for kind in listed]
    if pattern := keys.each("hybrid_layer_pattern", count):
        return ["sliding_attention" if flag else "full_attention" for flag in pattern]
    if pattern := keys.each("hybrid_override_pattern", count):
        return ["full_attention" if letter == "*" else "no_attention" for letter in pattern]
    other, every = "full_attention", 1
    if keys.optional("full_attention_interval"):
        other, every = "linear_attention", keys.needed("full_attention_interval")
    elif keys.family == "llama4" and data["attention_chunk_size"]:
        other, every = "chunked_attention", 4
    elif data.get("use_sliding_window", True) and keys.optional("sliding_window", 0):
        if not keys.optional("sliding_window_pattern"):
            first = keys.optional("max_window_layers", 0) or 0
            return ["sliding_attention" if n >= first else "full_attention" for n in range(count)]
        other, every = "sliding_attention", keys.needed("sliding_window_pattern")
    return [other if (n + 1) % every else "full_attention" for n in range(count)]


def _layer(keys: _Keys, full: Layer, kind: str, block: Any) -> Layer | str:
    if block is not None:
        if not isinstance(block, dict) or not isinstance(block.get("attention"), dict):
            raise InputError(f"{keys.where}: an entry of block_configs has no 'attention'. Add it.")
        own = _Keys(block["attention"], f"{keys.where}: block_configs")
        if own.data.get("no_op") or own.data.get("replace_with_linear"):
            return "no attention"
        return replace(
            full, heads_kv=full.heads_q // own.needed("n_heads_in_group"), window=own.optional("window_length")
        )
    if kind in ("full_attention", "attention", "deepseek_sparse_attention"):
        width = keys.optional("global_head_dim")
        layer = replace(full, heads_kv=keys.optional("num_global_key_value_heads") or full.heads_kv)
        return replace(layer, head_dim=width, head_dim_v=width) if width else layer
    if kind == "chunked_attention":
        return replace(full, window=keys.needed("attention_chunk_size"))
    if kind != "sliding_attention":
        return kind[:40].replace("_", " ")
    names = {"heads_q": "num_attention_heads", "heads_kv": "num_key_value_heads", "head_dim_v": "v_head_dim"}
    own_shape: dict[str, Any] = {
        field: size
        for field, key in (names | {"head_dim": "head_dim"}).items()
        if (size := keys.optional(f"swa_{key}"))
    }
    return replace(full, window=keys.needed("sliding_window"), **own_shape)
