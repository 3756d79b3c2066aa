"""Running the C kernel, on one step's arrays or on a whole problem."""

import ctypes

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import Refusal
from kernels_ref._kernels.moa import build
from kernels_ref._kernels.moa.dnf import operands
from kernels_ref.ir.formats import Array, quantize
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Arrays


def decode_openacc(q: ArrayLike, k: ArrayLike, v: ArrayLike, *, scale: float | None = None) -> Array:
    """One decode step in FP32 by the compiled kernel. Shapes are as for `decode_dnf`."""
    return call(build.library(), *operands(q, k, v), scale)


def call(library: ctypes.CDLL, q: Array, k: Array, v: Array, scale: float | None) -> Array:
    """Run one build of the kernel on arrays whose shapes agree."""
    (n, d_k), d_v = k.shape[-2:], v.shape[-1]
    h_q, h_kv = (len(q), len(k)) if q.ndim == 2 else (1, 1)
    inputs = [np.require(array, np.float32, ["C", "A"]) for array in (q, k, v)]
    out, s, e = (np.zeros(shape, np.float32) for shape in ((*q.shape[:-1], d_v), n, n))
    function = library.moa_decode
    function.argtypes, function.restype = [ctypes.c_void_p] * 6 + [ctypes.c_int64] * 5 + [ctypes.c_float], None
    function(*[array.ctypes.data for array in (*inputs, out, s, e)], h_q, h_kv, n, d_k, d_v, scale or d_k**-0.5)
    return out


def backend(problem: Attention, arrays: Arrays) -> Array:
    """A problem's output, with one call of the compiled kernel for each sequence."""
    w = problem.workload
    if "fp64" in (w.dtype, w.kv_dtype):
        raise Refusal("The openacc backend computes in fp32, but the type is fp64. Use fp32, or the numpy backend.")
    if w.softcap:
        raise Refusal(f"The openacc backend does not take softcap, which is {w.softcap}. Use the numpy backend.")
    library, memory = build.library(), problem.memory(arrays)
    out = np.zeros(problem.output_shape, np.float32)
    for lengths, sequences in problem.sequences.items():
        keys = range(*problem.visible(lengths, 0))
        for sequence in sequences:
            k, *rest = _cache(problem, memory, sequence, keys)
            v = rest[0] if rest else k[..., : w.head_dim_v]
            out[sequence, :, 0] = call(library, memory["q"][sequence, :, 0], k, v, problem.scale)
    return problem.output(quantize(out, w.dtype))


def _cache(problem: Attention, memory: Arrays, sequence: int, keys: range) -> list[Array]:
    """A sequence's K and V as [heads, keys, width]. The C kernel knows no pages, so the host gathers them."""
    w, found = problem.workload, []
    for tensor in problem.cache:
        rows = memory[tensor.name]
        if w.page_size:
            pages = memory["block_table"][sequence, : -(-(keys.stop - w.shared_prefix) // w.page_size)]
            rows = rows[pages].swapaxes(0, 1).reshape(w.heads_kv, -1, tensor.shape[3])
        else:
            rows = rows[sequence]
        if w.shared_prefix:
            rows = np.concatenate([memory[f"{tensor.name}_prefix"][0], rows], axis=1)
        rows = rows[:, keys.start : keys.stop]
        if w.kv_append:  # `memory` has its own copy of a cache that is appended to
            rows[:, -1] = memory[f"{tensor.name}_new"][sequence, :, 0]
        found.append(rows)
    return found
