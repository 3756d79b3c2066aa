"""Multi-head latent attention on your own arrays, computed tile by tile as `typhoon-mla` would."""

from typing import Any

from numpy.typing import ArrayLike

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError
from kernels_ref._api.execute import execute
from kernels_ref._api.output import like_queries
from kernels_ref._calls.registry import load_kernel
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.formats import Array


def mla(
    q: ArrayLike,
    kv: ArrayLike,
    w_uk: ArrayLike,
    w_uv: ArrayLike,
    *,
    kv_prefix: ArrayLike | None = None,
    form: str | None = None,
    causal: bool = False,
    scale: float | None = None,
    lengths: ArrayLike | None = None,
    lengths_q: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    config: ConfigLike = None,
    hardware: ChipLike | None = None,
    **fields: Any,
) -> Array:
    """MLA's output, as [batch, heads, tokens, head_dim_v] in q's type.

    q is [batch, heads, tokens, head_dim + rope_dim]. The cache `kv` is [batch, keys, kv_lora_rank + rope_dim],
    or [pages, page_size, ...] with a `block_table`; in both, the RoPE part comes last and is rotated already.
    The up-projections are w_uk [heads, head_dim, kv_lora_rank] and w_uv [heads, head_dim_v, kv_lora_rank].
    `kv_prefix` [keys, kv_lora_rank + rope_dim] comes before every sequence's own keys, and `lengths` count it.
    `form` is naive, absorb, typhoon or auto. `fields` are other workload fields, such as `layout` or `dtype`.
    """
    kernel = load_kernel("typhoon-mla")
    settings = kernel.settings(config)
    if form is not None and "form" in settings:
        raise InputError("'form' is set twice, once in the config. Keep one.")
    inputs = {"q": q, "kv": kv, "w_uk": w_uk, "w_uv": w_uv, "kv_prefix": kv_prefix}
    inputs |= {"lengths": lengths, "lengths_q": lengths_q, "block_table": block_table}
    workload = {"causal": causal, "scale": scale, **fields}
    done = execute(kernel, workload, config={"form": form} | settings, hardware=hardware, inputs=inputs)
    return like_queries(done.output, q)
