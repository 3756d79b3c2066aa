"""Reading a Hugging Face config.json. A key that may change attention is read, refused, or named in a note."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hwspecs.support.errors import shown
from perfsim._request.models import overrides
from perfsim._request.models.families import Family, find_family
from perfsim._request.models.keys import Keys, unread
from perfsim._request.models.kinds import (
    ATTENDING,
    ATTENTION,
    FULL,
    INDEXED,
    INSTEAD,
    SLIDING,
    Kinds,
    is_windowed,
    read_kinds,
)
from perfsim._request.models.layers import Layer, Model
from perfsim._request.models.shapes import read_layer
from perfsim._request.models.sharing import with_sharing

_MOST_LAYERS = 4_096
_MOST_NAMED = 100
# Where a multimodal model keeps its language model.
_INNER = ("text_config", "llm_config", "language_config", "thinker_config")


def read_model(config: dict[str, Any], name: str, where: str) -> Model:
    """The model that a config describes."""
    keys, named_by, given = _language_model(Keys({}, where).of(config))
    family = find_family(given)
    keys = keys.with_defaults(family.defaults)
    keys.accept(*family.ignores)
    if "num_attention_heads" not in keys:
        raise keys.missing("num_attention_heads")
    kinds = read_kinds(keys, family, _count(keys, family))
    layers = with_sharing(keys, list(_layers(keys, family, kinds)))
    causal = keys.flag("is_causal", family.causal or keys.flag("is_decoder"))

    doubts = [family.note] if family.note else []
    if given and not family.known:
        doubts.append(f"its {named_by} {shown(given)} is not known, so what only that family's code says is missed")
    doubts += [
        f"the file has no {key}, which {family.name} models have; it is read as a model without that"
        for key in family.expects
        if key not in keys
    ]
    doubts += [f"{key} is ignored, as it disagrees with {kinds.key}" for key in kinds.disagreeing]
    if ignored := unread(config, keys.read):
        listed = [f"{path} = {shown(value, 30)}" for path, value in list(ignored.items())[:_MOST_NAMED]]
        listed += [f"and {len(ignored) - _MOST_NAMED:,} more"] * (len(ignored) > _MOST_NAMED)
        doubts.append(f"the figures ignore what the reader does not know and may change attention: {', '.join(listed)}")
    return Model(name, tuple(layers), (*_caveats(layers), *doubts), causal)


def _language_model(keys: Keys, named_by: str = "", name: str = "") -> tuple[Keys, str, str]:
    """Its keys, and the key and the value that name its family."""
    if keys.peek("model_type"):
        named_by, name = "model_type", str(keys.peek("model_type"))
    elif keys.peek("architectures") and not name:
        named_by, name = "architectures", str(keys.listed("architectures")[0])
    for table in _INNER:
        if isinstance(keys.peek(table), dict):
            inner = keys.under(table)
            keys.accept(*(key for key in inner.entries if keys.peek(key) == inner.peek(key)))  # repeated outside
            return _language_model(inner, named_by, name)
    return keys, named_by, name


def _count(keys: Keys, family: Family) -> int:
    if family.attentions > 1 and "num_layers" in keys:
        keys.accept("num_hidden_layers")
        return family.attentions * keys.needed("num_layers", most=_MOST_LAYERS // family.attentions)
    if keys.peek("num_hidden_layers") is None and keys.peek("layers_block_type"):
        if len(keys.listed("layers_block_type")) > _MOST_LAYERS:
            raise keys.bad("layers_block_type", f"list {_MOST_LAYERS:,} layers at most")
        return len(keys.listed("layers_block_type"))
    return keys.needed("num_hidden_layers", most=_MOST_LAYERS)


def _layers(keys: Keys, family: Family, kinds: Kinds) -> Iterator[Layer | str]:
    if keys.in_file("layer_types") or SLIDING in kinds.each:  # which layers have a window is settled
        keys.accept("sliding_window", "max_window_layers")
        if SLIDING not in kinds.each or keys.peek("use_sliding_window") is True:
            keys.accept("use_sliding_window")
    # An indexer that no list of kinds places is in every layer that sees all keys.
    indexed = INDEXED not in kinds.each and (keys.peek("index_topk") or keys.in_file("index_head_dim"))
    indexed = indexed and not keys.peek("index_topk_blocks")
    of_kind = {kind: overrides.by_kind(keys, kind) for kind in ATTENDING}

    for number, (kind, own) in enumerate(zip(kinds.each, overrides.by_layer(keys, len(kinds.each)), strict=True)):
        seen = keys.replaced(own)
        if any([seen.flag("no_op"), seen.flag("replace_with_linear")]):
            seen.accept("n_heads_in_group")
            yield "no attention"
        elif kind not in ATTENDING:
            yield INSTEAD.get(kind) or f"a kind that is not known ({kinds.key}: {shown(kind)})"
        else:
            if kind == ATTENTION:
                kind = SLIDING if is_windowed(seen, family, number) else FULL
            where = f"{keys.where}, layer {number} ({kind}, by {kinds.key})" if kinds.key else keys.where
            seen = replace(keys.replaced(of_kind[kind]).replaced(own), where=where)
            yield read_layer(seen, family, INDEXED if indexed and kind == FULL else kind)


def _caveats(layers: list[Layer | str]) -> list[str]:
    found = Counter(f"{layer}, and are left out" if isinstance(layer, str) else layer.caveat for layer in layers)
    return [f"{count} of its {len(layers)} layers have {what}" for what, count in found.items() if what]
