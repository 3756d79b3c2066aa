"""Layers that use an earlier layer's cache, or the keys that its indexer picked."""

from dataclasses import replace

from hwspecs.support.errors import shown
from perfsim._request.models.keys import Keys, is_whole
from perfsim._request.models.layers import Layer

Layers = list[Layer | str]


def with_sharing(keys: Keys, layers: Layers) -> Layers:
    owners, picks = _owners(keys, layers), _picks(keys, len(layers))
    return [
        layer
        if isinstance(layer, str)
        else replace(layer, cache_owner=None if owner == n else owner, indexer=layer.indexer if own else None)
        for n, (layer, owner, own) in enumerate(zip(layers, owners, picks, strict=True))
    ]


def _owners(keys: Keys, layers: Layers) -> list[int]:
    """The layer whose cache each one reads."""
    count, caches = len(layers), [_cache(layer) for layer in layers]
    if keys.peek("kv_source_layers") is not None:
        owners = keys.each("kv_source_layers", count)
        for n, owner in enumerate(owners):
            if not (is_whole(owner, 0, n) and owners[int(owner)] == owner and caches[int(owner)] == caches[n]):
                wanted = f"give layer {n} itself, or an earlier layer that owns a cache of the same shape"
                raise keys.bad("kv_source_layers", f"{wanted}, not {shown(owner)}")
        return list(map(int, owners))
    first = count - (keys.optional("num_kv_shared_layers", 0, count - 1) or 0)
    latest = {cache: n for n, cache in enumerate(caches[:first])}
    if not latest.keys() >= set(caches) - {None}:
        raise keys.bad("num_kv_shared_layers", "be lower, so that each kind of layer has one that owns a cache")
    return [n if n < first else latest.get(cache, n) for n, cache in enumerate(caches)]


def _cache(layer: Layer | str) -> object:
    """What has to agree between layers that share one."""
    return None if isinstance(layer, str) else (layer.row, layer.window, layer.pool)


def _picks(keys: Keys, count: int) -> list[bool]:
    """Whether each layer runs an indexer of its own, if it is sparse."""
    step = keys.optional("index_topk_freq", 0) or 1
    offset = keys.optional("index_skip_topk_offset", 0) if "index_skip_topk_offset" in keys else 2
    if keys.peek("indexer_types") is None:
        return [not max(n - (offset or 0) + 1, 0) % step for n in range(count)]
    types = keys.each("indexer_types", count)
    if strange := [own for own in types if own not in ("full", "F", "shared", "S")]:
        raise keys.bad("indexer_types", f"hold only full and shared, not {shown(strange[0])}")
    return [own in ("full", "F") for own in types]
