"""One attention layer, from the keys as that layer sees them."""

import math
from collections.abc import Callable
from dataclasses import replace

from hwspecs.support.errors import shown
from kernels_ref.problems.workload import MAX_HEADS, MAX_LENGTH, MAX_WIDTH
from perfsim._request.models import kinds
from perfsim._request.models.families import Family
from perfsim._request.models.keys import Keys
from perfsim._request.models.layers import Indexer, Latent, Layer, Pool


def read_layer(keys: Keys, family: Family, kind: str) -> Layer:
    heads = keys.needed("num_attention_heads", most=MAX_HEADS)
    layer = _latent(keys, heads) if keys.optional("kv_lora_rank", 0, MAX_WIDTH) else _grouped(keys, family, heads)
    layer = replace(layer, scale=family.scale or layer.scale, softcap=keys.number("attn_logit_softcapping") or None)
    sinks = keys.flag(f"add_{'swa' if kind == kinds.SLIDING else 'full'}_attention_sink_bias", family.sinks)
    return _SPANS[kind](keys, replace(layer, sinks=sinks))


def _latent(keys: Keys, heads: int) -> Layer:
    keys.accept("num_key_value_heads", "head_dim", "qk_head_dim")  # none of them sizes a latent cache
    latent = Latent(keys.needed("kv_lora_rank"), keys.needed("qk_rope_head_dim", 0, MAX_WIDTH))
    plain, values = (keys.needed(key, most=MAX_WIDTH) for key in ("qk_nope_head_dim", "v_head_dim"))
    return Layer(heads, 1, plain, values, scale=(plain + latent.rope) ** -0.5 * _yarn(keys) ** 2, latent=latent)


def _yarn(keys: Keys) -> float:
    """DeepSeek's correction of the softmax scale for a stretched context."""
    rope = keys.under("rope_scaling" if keys.peek("rope_scaling") else "rope_parameters")
    return 1 + 0.1 * (rope.number("mscale_all_dim") or 0) * math.log(max(1, rope.number("factor") or 1))


def _grouped(keys: Keys, family: Family, heads: int) -> Layer:
    width = keys.optional("head_dim", most=MAX_WIDTH)
    if width is None:
        width, rest = divmod(keys.needed("hidden_size"), heads)
        if rest:
            raise keys.missing("head_dim", f", and {heads} heads do not divide hidden_size")
    scalar = keys.number("query_pre_attn_scalar")
    scale = scalar**-0.5 if scalar else keys.number("attention_multiplier") or None
    values = keys.optional("v_head_dim", most=MAX_WIDTH) or width
    # A model that compresses its cache has one row for K and V, in the layers that do not compress too.
    one_row = "compress_rates" in keys or keys.in_file("compress_ratios")
    if one_row:
        keys.accept("qk_rope_head_dim")  # it lies inside head_dim
    return Layer(heads, _kv_heads(keys, family, heads), width, values, scale=scale, v_in_k=one_row)


def _kv_heads(keys: Keys, family: Family, heads: int) -> int:
    if keys.peek("multi_query_attention") and "multi_query_group_num" in keys:  # ChatGLM's switch for that key
        keys.accept("multi_query_attention")
    keys.accept("num_key_value_heads")
    one, newer = keys.flag("multi_query"), keys.flag("new_decoder_architecture")
    if one and not newer:
        keys.accept("num_kv_heads")
        return 1
    key = "n_heads_in_group" if keys.peek("n_heads_in_group") is not None else "num_key_value_heads"
    if key not in keys and not family.known:
        raise keys.missing(key, f", and the default of model_type {shown(family.name)} is not known")
    if heads % (found := keys.optional(key) or heads):
        raise keys.bad(key, f"divide the {heads} query heads")
    return heads // found if key == "n_heads_in_group" else found


def _sliding(keys: Keys, layer: Layer) -> Layer:
    window = keys.needed("sliding_window")
    if keys.peek("attention_chunk_size") == window:  # MiMo repeats it there
        keys.accept("attention_chunk_size")
    return replace(layer, window=min(window, MAX_LENGTH))


def _chunked(keys: Keys, layer: Layer) -> Layer:
    size = keys.needed("attention_chunk_size", most=MAX_LENGTH)
    return replace(layer, window=size, chunked=True)


def _indexed(keys: Keys, layer: Layer) -> Layer:
    indexer = _indexer(keys, 1)
    if blocks := keys.optional("index_topk_blocks"):
        size = keys.needed("index_block_size")
        what = f"block-sparse attention ({keys.spelt('index_topk_blocks')} {blocks}, of {size} keys each)"
    elif top := keys.optional("index_topk"):
        untimed = "sparse attention, whose indexer is not timed" + (_NO_HEADS if indexer else _NO_INDEXER)
        return replace(
            layer, top_k=min(top, MAX_LENGTH), indexer=indexer, caveat="" if indexer and indexer.heads else untimed
        )
    else:
        what = "sparse attention"
    caveat = f"{what}, which is not modelled: an attention kernel times it as dense attention, without the indexer"
    return replace(layer, indexer=indexer, caveat=caveat + ("" if indexer else _NO_INDEXER))


def _indexer(keys: Keys, ratio: int) -> Indexer | None:
    heads, width = keys.optional("index_n_heads", most=MAX_HEADS), keys.optional("index_head_dim", most=MAX_WIDTH)
    return Indexer(heads, width, ratio) if width else None


def _compressed(kind: str) -> Callable[[Keys, Layer], Layer]:
    def span(keys: Keys, layer: Layer) -> Layer:
        ratio = keys.optional(f"compress_rates.{kind}") or kinds.RATIOS[kind]
        top = keys.needed("index_topk") if kind == kinds.COMPRESSED_SPARSE else None
        indexer = _indexer(keys, ratio) if top else None
        caveat = (
            f"a compressed cache (compress_ratios: a row for every {ratio} tokens), whose pooling is not timed. Each "
            "query is taken to read as many keys as the longest sequence's last: its window and "
            + (f"{top} of those rows at most" if top else "all those rows")
            + (_NO_INDEXER if top and not indexer else "")
        )
        return replace(_sliding(keys, layer), pool=Pool(ratio, top), indexer=indexer, caveat=caveat)

    return span


_NO_HEADS = ", as index_n_heads is not given"
_NO_INDEXER = "; the indexer's cache is not counted, as index_head_dim is not given"
_SPANS: dict[str, Callable[[Keys, Layer], Layer]] = {
    kinds.FULL: lambda _, layer: layer,
    kinds.SLIDING: _sliding,
    kinds.CHUNKED: _chunked,
    kinds.INDEXED: _indexed,
    kinds.COMPRESSED_SPARSE: _compressed(kinds.COMPRESSED_SPARSE),
    kinds.HEAVILY_COMPRESSED: _compressed(kinds.HEAVILY_COMPRESSED),
}
