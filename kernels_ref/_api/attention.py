"""Attention on your own arrays, computed tile by tile as a kernel would."""

from typing import Any, Literal, overload

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.interface import ChipLike
from kernels_ref._api.execute import execute
from kernels_ref._api.output import like_queries
from kernels_ref._calls.registry import KernelLike
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.formats import FORMATS, Array


@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike | None = None, *, return_lse: Literal[False] = False, **options: Any
) -> Array: ...
@overload
def attention(
    q: ArrayLike, k: ArrayLike, v: ArrayLike | None = None, *, return_lse: Literal[True], **options: Any
) -> tuple[Array, Array]: ...
def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike | None = None,
    *,
    kernel: KernelLike = "flash",
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    lengths: ArrayLike | None = None,
    lengths_q: ArrayLike | None = None,
    block_table: ArrayLike | None = None,
    indices: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    attention_chunk: int | None = None,
    return_lse: bool = False,
    config: ConfigLike = None,
    hardware: ChipLike | None = None,
    **fields: Any,
) -> Array | tuple[Array, Array]:
    """softmax(q k^T * scale) v, on arrays or PyTorch tensors shaped [batch, heads, seq, dim], as a NumPy array.

    The output has q's type, except that fp8 gives bf16 from a kernel that writes that, such as fa3.
    `lengths` and `lengths_q` give each sequence's keys and queries. With a `block_table`, k and v are
    [pages, heads, page_size, dim]. `indices` are the keys that each query attends to, as [batch, seq, top_k] with -1
    for none, and `sinks` a logit for each query head. `fields` are other workload fields, such as `softcap`, `layout`,
    `latent`, or a `dtype` to compute in.

    `return_lse` also gives each row's natural log-sum-exp, sinks included, as [batch, heads, seq] in float32, or in
    float64 for fp64. It is -inf for a row that weighs nothing.
    """
    inputs = {"q": q, "k": k, "v": v, "lengths": lengths, "lengths_q": lengths_q, "block_table": block_table}
    inputs |= {"indices": indices, "sinks": sinks}
    workload = {"causal": causal, "scale": scale, "window": window, "attention_chunk": attention_chunk, **fields}
    done = execute(kernel, workload, config=config, hardware=hardware, inputs=inputs, return_lse=return_lse)
    out = like_queries(done.output, q, widened=done.output.dtype != FORMATS[done.workload.dtype].dtype)
    if not return_lse:
        return out
    lse, rows = done.outputs["lse"], out.shape[done.workload.layout.index("s")]
    return out, np.pad(lse, [(0, 0), (0, 0), (0, rows - lse.shape[2])], constant_values=-np.inf)
