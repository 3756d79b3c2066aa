"""MQA logits on your own arrays, computed tile by tile as the kernel would."""

from typing import Any

from numpy.typing import ArrayLike

from hwspecs.interface import ChipLike
from kernels_ref._api.execute import execute
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.formats import Array


def mqa_logits(
    q: ArrayLike,
    kv_cache: ArrayLike,
    block_tables: ArrayLike | None = None,
    context_lens: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    max_model_len: int | None = None,
    *,
    kv_scales: ArrayLike | None = None,
    lengths_q: ArrayLike | None = None,
    config: ConfigLike = None,
    hardware: ChipLike | None = None,
    **fields: Any,
) -> Array:
    """The sum over heads of `weights * relu(q . k)`, as fp32 [batch * tokens, max_model_len]; -inf where unseen.

    q is [batch, tokens, heads, width], and `weights`, which are required, [batch * tokens, heads]. `kv_cache` is
    [pages, page_size, 1, width], or [batch, keys, 1, width] without `block_tables`. `context_lens` count each
    sequence's keys, new tokens included; `max_model_len` defaults to the longest. An fp8 cache may have
    `kv_scales`, one a key. `fields` are other workload fields, such as a `dtype` to compute in.
    """
    inputs = {
        "q": q,
        "kv_cache": kv_cache,
        "block_tables": block_tables,
        "context_lens": context_lens,
        "weights": weights,
        "kv_scales": kv_scales,
        "lengths_q": lengths_q,
    }
    workload = {"max_model_len": max_model_len, **fields}
    return execute("mqa-logits", workload, config=config, hardware=hardware, inputs=inputs).output
