"""The calls that come before a sparse layer's attention: its indexer's logits, and the selection among them."""

from typing import Any, NamedTuple

from kernels_ref.problems.workload import MAX_BATCH, Workload
from perfsim._request.forms import Fields
from perfsim._request.models.layers import Layer

# DeepGEMM's paged kernel takes up to this many tokens a sequence, in pages of this size.
_MOST_PAGED_TOKENS, _PAGE = 2, 64


class LayerStage(NamedTuple):
    name: str
    kernel: str
    workload: Fields
    config: dict[str, Any]


def indexing(layer: Layer, attention: Workload) -> list[LayerStage]:
    """None for a layer that reuses an earlier selection. Each device runs the whole indexer, in fp8."""
    if not (layer.selects and layer.indexer and layer.indexer.heads):
        return []
    heads, width, ratio = layer.indexer
    lengths = _compressed(attention, ratio)
    paged = {"page_size": _PAGE} if max(lengths["seq_q"]) <= _MOST_PAGED_TOKENS else {}
    logits = lengths | paged | {"heads_q": heads, "head_dim": width, "dtype": "fp8"}
    # The selection knows each row's length, so nothing has to be written beyond it.
    return [
        LayerStage("logits", "mqa-logits", logits, {"clean_logits": False}),
        LayerStage("top-k", "top-k", lengths | {"top_k": layer.selects}, {}),
    ]


def _compressed(w: Workload, ratio: int) -> Fields:
    """Every `ratio`th query sees one more compressed key, so a sequence is the work of that many shorter ones."""
    turns = min(ratio, MAX_BATCH // w.batch)
    each = [
        (len(range(turn, queries, turns)), keys // ratio)
        for queries, keys in zip(w.queries, w.keys_each, strict=True)
        for turn in range(max(1, min(turns, queries)))
    ]
    return dict(zip(("seq_q", "seq_kv"), zip(*each, strict=True), strict=True))
