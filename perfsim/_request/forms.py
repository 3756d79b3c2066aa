"""The ways in which a layer becomes a kernel's workload, and in which flags then change what it caches."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from kernels_ref.interface import Kernel
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.logits import Logits
from kernels_ref.problems.mla import Mla
from kernels_ref.problems.top_k import TopK
from kernels_ref.problems.workload import FEATURES, Workload
from perfsim._request.models.layers import Latent, Layer

Fields = dict[str, Any]


class Form(NamedTuple):
    fields: Callable[[Layer], Fields]
    stored: Callable[[Layer, Workload], Layer]
    """The layer with the caches that a workload of this form implies."""
    takes: Callable[[Layer], bool] = lambda _: True
    needs: str = ""
    """What the layers that it takes have."""
    features: tuple[str, ...] = ()
    """Those that it passes on to a kernel which takes them."""


def takes_models(kernel: Kernel) -> bool:
    """A model's config says nothing of a problem that a user has made up."""
    return issubclass(kernel.problem, (Attention, Logits, Mla, TopK))


def form_of(kernel: Kernel, mla_form: str) -> Form:
    if issubclass(kernel.problem, Attention):
        return EXPANDED if mla_form == "expanded" else ABSORBED
    if issubclass(kernel.problem, TopK):
        return SELECTION
    return WHOLE_MLA if "kv_lora_rank" in kernel.problem.defaults else INDEXER


def _common(layer: Layer) -> Fields:
    return {"heads_q": layer.heads_q, "scale": layer.scale, "window": layer.window, "softcap": layer.softcap}


def _absorbed(layer: Layer) -> Fields:
    keys, values = (sum(layer.latent), layer.latent.rank) if layer.latent else (layer.head_dim, layer.head_dim_v)
    fields = _common(layer) | {"heads_kv": layer.heads_kv, "head_dim": keys, "head_dim_v": values}
    return fields | ({"latent": True} if layer.latent or layer.v_in_k else {})


def _as_read(layer: Layer, w: Workload) -> Layer:
    return replace(
        layer, heads_kv=w.heads_kv, head_dim=w.head_dim, head_dim_v=w.head_dim_v, latent=None, v_in_k=w.latent
    )


def _expanded(layer: Layer) -> Fields:
    if layer.latent is None:
        return _absorbed(layer)
    widths = {"head_dim": layer.head_dim + layer.latent.rope, "head_dim_v": layer.head_dim_v}
    return _common(layer) | widths | {"latent": False}  # heads_kv follows heads_q


def _whole_mla(layer: Layer) -> Fields:
    assert layer.latent is not None
    widths = {"head_dim": layer.head_dim, "head_dim_v": layer.head_dim_v}
    return _common(layer) | widths | {"kv_lora_rank": layer.latent.rank, "rope_dim": layer.latent.rope}


def _indexer(layer: Layer) -> Fields:
    assert layer.indexer is not None
    return {"heads_q": layer.indexer.heads, "head_dim": layer.indexer.width}


ABSORBED = Form(_absorbed, _as_read, features=FEATURES)
# A server expands K and V for one call, and still keeps only the latent.
EXPANDED = Form(
    _expanded, lambda layer, w: layer if layer.latent else _as_read(layer, w), features=("sinks", "attention_chunk")
)
WHOLE_MLA = Form(
    _whole_mla,
    lambda layer, w: replace(layer, latent=Latent(w.kv_lora_rank or 0, w.rope_dim or 0)),
    lambda layer: bool(layer.latent and layer.latent.rope),
    "an MLA cache with a RoPE part (kv_lora_rank and qk_rope_head_dim)",
)
INDEXER = Form(
    _indexer,
    lambda layer, w: replace(layer, indexer=layer.indexer and layer.indexer._replace(width=w.head_dim)),
    lambda layer: bool(layer.indexer and layer.indexer.heads),
    "an indexer (index_n_heads and index_head_dim)",
)
SELECTION = INDEXER._replace(
    fields=lambda layer: {"top_k": layer.selects},
    stored=lambda layer, _: layer,
    takes=lambda layer: bool(layer.indexer and layer.selects),
    needs="an indexer (index_topk and index_head_dim)",
)
