"""Which kind each layer is. Configs say so under many keys, and each key has a small rule here."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import cycle, islice
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, shown
from perfsim._request.models.families import Family
from perfsim._request.models.keys import Keys, is_whole

FULL, SLIDING, CHUNKED, INDEXED = "full_attention", "sliding_attention", "chunked_attention", "indexed_attention"
COMPRESSED_SPARSE, HEAVILY_COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"
# Full or sliding, as the window's keys say.
ATTENTION = "attention"
LINEAR = "linear_attention"

ATTENDING = (ATTENTION, FULL, SLIDING, CHUNKED, INDEXED, COMPRESSED_SPARSE, HEAVILY_COMPRESSED)
# What the layers without softmax self-attention have instead.
INSTEAD = {
    LINEAR: "linear attention",
    "mamba": "a state-space block",
    "recurrent": "a recurrent block",
    "conv": "a convolution",
    "cross_attention": "cross-attention to an image",
    **dict.fromkeys(("moe", "mlp"), "no attention"),
}
_OTHER_NAMES = {
    "hybrid": FULL,
    "hybrid_sliding": SLIDING,
    **dict.fromkeys(("deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"), INDEXED),
}
RATIOS = {SLIDING: 0, COMPRESSED_SPARSE: 4, HEAVILY_COMPRESSED: 128}

# From the keys, the rule's own key and the number of layers.
Rule = Callable[[Keys, str, int], list[str]]


class Kinds(NamedTuple):
    each: list[str]
    key: str
    """The key that gave them, if any did."""
    disagreeing: list[str]
    """The file's other keys that give other kinds."""


def read_kinds(keys: Keys, family: Family, count: int) -> Kinds:
    """By the first rule whose key the file has, or else the family's defaults have."""
    rules = {
        key: rule for key, rule in (_RULES | _OWN_RULES.get(family.name, {})).items() if keys.peek(key) is not None
    }
    if not rules:
        if family.mixed:
            raise keys.missing("layer_types", f", and the layers of model_type {family.name} are of several kinds")
        return Kinds([ATTENTION] * count, "", [])
    first, *others = [key for key in rules if keys.in_file(key)] or list(rules)
    kinds, agreeing = rules[first](keys, first, count), set()
    for key in others:
        with suppress(InputError):
            if all(map(_agree, kinds, rules[key](keys, key, count))):
                agreeing.add(key)
    return Kinds(kinds, keys.spelt(first), [keys.spelt(key) for key in others if key not in agreeing])


def is_windowed(keys: Keys, family: Family, number: int) -> bool:
    """For a layer whose kind leaves that open."""
    window, first = keys.optional("sliding_window", 0), keys.optional("max_window_layers", 0) or 0
    if not (keys.flag("use_sliding_window", True) and window):
        return False
    return _WINDOWED[family.name](keys, number, first) if family.name in _WINDOWED else number >= first


def _agree(one: str, other: str) -> bool:
    if ATTENTION in (one, other) or one not in ATTENDING or other not in ATTENDING:
        return (one in ATTENDING) == (other in ATTENDING)
    return one == other


def _named(values: list[Any]) -> list[str]:
    return [_OTHER_NAMES.get(str(value), str(value)) for value in values]


def _coded(keys: Keys, key: str, values: list[Any], codes: Mapping[Any, str]) -> list[str]:
    for value in values:
        if value not in list(codes):
            raise keys.bad(key, f"hold only {', '.join(map(str, codes))}, not {shown(value)}")
    return [codes[value] for value in values]


def _repeated(keys: Keys, key: str, count: int) -> list[Any]:
    if not (pattern := keys.listed(key)):
        raise keys.bad(key, "have an entry or more")
    return list(islice(cycle(pattern), count))


def _by_name(keys: Keys, key: str, count: int) -> list[str]:
    return _named(keys.each(key, count))


def _by_code(codes: Mapping[Any, str]) -> Rule:
    return lambda keys, key, count: _coded(keys, key, keys.each(key, count), codes)


def _by_number(listed: str, rest: str, first: int = 0) -> Rule:
    def rule(keys: Keys, key: str, count: int) -> list[str]:
        numbers = keys.listed(key)
        if keys.in_file(key) and not all(is_whole(number, first, count - 1 + first) for number in numbers):
            raise keys.bad(key, f"list layers from {first} to {count - 1 + first}")
        return [listed if n + first in numbers else rest for n in range(count)]

    return rule


def _every(step: int, count: int, last: str, rest: str) -> list[str]:
    return [rest if (n + 1) % step else last for n in range(count)]


def _window_pattern(keys: Keys, key: str, count: int) -> list[str]:
    if isinstance(keys.peek(key), str):
        return _coded(keys, key, _repeated(keys, key, count), {"L": ATTENTION, "G": FULL})
    return _every(keys.needed(key, 0) or count + 1, count, FULL, ATTENTION)


def _period(keys: Keys, key: str, count: int) -> list[str]:
    period = keys.needed(key)
    offset = keys.needed("attn_layer_offset", 0, period - 1)
    return [ATTENTION if n % period == offset else "mamba" for n in range(count)]


def _compressed(keys: Keys, key: str, count: int) -> list[str]:
    if len(ratios := keys.listed(key)) < count:
        raise keys.bad(key, f"have one entry for each of the {count} layers, not {len(ratios)}")
    return _coded(keys, key, ratios[:count], {ratio: kind for kind, ratio in RATIOS.items()})


def _block_sparse(keys: Keys, key: str, count: int) -> list[str]:
    on = keys.flag("sparse_attention_config.use_sparse_attention", True)
    if not on:
        keys.accept("index_topk_blocks", "index_block_size", "index_n_heads", "index_head_dim")
    return _by_code({0: FULL, 1: INDEXED if on else FULL})(keys, key, count)


def _chunks(keys: Keys, key: str, count: int) -> list[str]:
    if not keys.optional(key, 0):
        return [FULL] * count
    if keys.peek("no_rope_layers"):  # a 1 marks a layer that does have RoPE
        return _by_code({0: FULL, 1: CHUNKED})(keys, "no_rope_layers", count)
    return _every(keys.optional("no_rope_layer_interval") or 4, count, FULL, CHUNKED)


def _lacks_rope(keys: Keys, number: int, _: int) -> bool:
    if keys.peek("no_rope_layers"):
        return keys.listed("no_rope_layers")[number : number + 1] == [0]
    return not (number + 1) % (keys.optional("no_rope_layer_interval") or 4)


_RULES: dict[str, Rule] = {
    "layer_types": _by_name,
    "layers_block_type": _by_name,
    "block_types": lambda keys, key, count: _named(_repeated(keys, key, count)),
    "compress_ratios": _compressed,
    "sparse_attention_config.sparse_attention_freq": _block_sparse,
    "hybrid_layer_pattern": _by_code({0: FULL, 1: SLIDING}),
    "hybrid_override_pattern": _by_code({"*": ATTENTION, "M": "mamba", "-": "mlp", "E": "moe"}),
    "attn_type_list": _by_code({0: LINEAR, 1: ATTENTION}),
    "full_attn_idxs": _by_number(ATTENTION, "conv"),
    "attn_layer_indices": _by_number(ATTENTION, "mamba"),
    "linear_attn_config.full_attn_layers": _by_number(ATTENTION, LINEAR, first=1),
    "linear_attn_config.kda_layers": _by_number(LINEAR, ATTENTION, first=1),
    "cross_attention_layers": _by_number("cross_attention", ATTENTION),
    "attn_layer_period": _period,
    "full_attention_interval": lambda keys, key, count: _every(keys.needed(key), count, ATTENTION, LINEAR),
    "sliding_window_pattern": _window_pattern,
}
# Other families have these keys too, and do not mean the same by them.
_OWN_RULES: dict[str, dict[str, Rule]] = {"llama4": {"attention_chunk_size": _chunks}}
# Where a window that is on does not simply start at max_window_layers, which is the last argument.
_WINDOWED: dict[str, Callable[[Keys, int, int], bool]] = {
    "qwen2_moe": lambda _, number, limit: number < limit and not number % 2,
    "qwen3_moe": lambda *_: True,
    "smollm3": _lacks_rope,
}
