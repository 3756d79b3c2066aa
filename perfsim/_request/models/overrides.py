"""The keys that hold for one layer, or for one kind of layer, in place of the model's."""

from perfsim._request.models.keys import Entry, Keys
from perfsim._request.models.kinds import FULL, SLIDING

# Each may be a list with an entry for each layer, under its own name or with _per_layer after it.
_LISTED = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim", "sliding_window")

Overrides = dict[str, Entry]


def by_layer(keys: Keys, count: int) -> list[Overrides]:
    layers: list[Overrides] = [{} for _ in range(count)]
    for key in _LISTED:
        for name in (key, f"{key}_per_layer"):
            if isinstance(keys.peek(name), list):
                for own, value in zip(layers, keys.each(name, count), strict=True):
                    own[key] = Entry(keys.spelt(name), value)
    if keys.peek("block_configs") is not None:
        for number, _ in enumerate(keys.each("block_configs", count)):
            layers[number] |= keys.under(f"block_configs.{number}.attention").entries
    if (tables := keys.peek("per_layer_config")) is not None:
        if not isinstance(tables, dict):
            raise keys.bad("per_layer_config", "be a table with layers' numbers as its keys")
        for name in map(str, tables):
            if not (name.isdecimal() and len(name) < 9 and int(name) < count):
                raise keys.bad("per_layer_config", f"have layers from 0 to {count - 1} as its keys, not {name[:20]}")
            layers[int(name)] |= keys.under(f"per_layer_config.{name}").entries
    return layers


def by_kind(keys: Keys, kind: str) -> Overrides:
    other = keys.under("attention_other_setting")
    found = dict(other.entries) if (other.get("attention_type") or SLIDING) == kind else {}
    found |= _BY_KIND[kind](keys) if kind in _BY_KIND else {}
    return {key: entry for key, entry in found.items() if entry.value is not None}


def _full(keys: Keys) -> Overrides:
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    if keys.peek("attention_k_eq_v") is False:  # Gemma 4 then keeps the usual KV heads
        keys.accept(names.pop("num_key_value_heads"))
    # A file with per_layer_config has spelt out what the family's defaults would give.
    given = keys.in_file if "per_layer_config" in keys else keys.peek
    return {key: keys.entries[name] for key, name in names.items() if given(name)}


def _sliding(keys: Keys) -> Overrides:
    return {key.removeprefix("swa_"): entry for key, entry in keys.entries.items() if key.startswith("swa_")}


_BY_KIND = {FULL: _full, SLIDING: _sliding}
