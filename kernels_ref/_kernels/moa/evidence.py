"""Measurements of the C kernel: the strides of its lanes, and how its bits compare with a sequential reference."""

import ctypes
import ctypes.util
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from kernels_ref._kernels.moa import build, openacc
from kernels_ref._kernels.moa.dnf import operands
from kernels_ref.ir.formats import Array

_Watcher = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64)


class Exactness(NamedTuple):
    """How two FP32 outputs differ."""

    elements: int
    differing: int
    """Elements whose bits are not the same."""
    max_abs_error: float


def lane_strides(n: int = 8, d_k: int = 16, d_v: int = 12, *, h_q: int = 1, h_kv: int = 1) -> dict[str, set[int]]:
    """For q, k, v and out: the distances, in elements, between what neighbouring vector lanes touch.

    The C source is built so that it reports each offset, and run with its loops in the order written.
    """
    offsets: dict[str, list[int]] = defaultdict(list)
    watcher = _Watcher(lambda array, offset: offsets[array.decode()].append(offset))
    library = build.library(["-DMOA_WATCH"])
    ctypes.c_void_p.in_dll(library, "moa_watch").value = ctypes.cast(watcher, ctypes.c_void_p).value
    openacc.call(library, *operands(np.ones((h_q, d_k)), np.ones((h_kv, n, d_k)), np.ones((h_kv, n, d_v))), None)
    lanes = {"q": d_k, "k": d_k, "v": d_v, "out": d_v}
    return {name: set(np.diff(np.reshape(seen, (-1, lanes[name]))).ravel().tolist()) for name, seen in offsets.items()}


def exactness(n: int = 1024, d_k: int = 64, d_v: int = 64, *, seed: int = 0) -> Exactness:
    """Run the compiled kernel and the sequential reference on one standard normal head, and compare them."""
    random = np.random.default_rng(seed)
    q, k, v = (random.standard_normal(shape, np.float32) for shape in ((d_k,), (n, d_k), (n, d_v)))
    ours, theirs = openacc.decode_openacc(q, k, v), sequential_reference(q, k, v)
    differing = np.count_nonzero(ours.view(np.uint32) != theirs.view(np.uint32))
    return Exactness(ours.size, int(differing), float(np.abs(ours - theirs).max(initial=0)))


def sequential_reference(q: ArrayLike, k: ArrayLike, v: ArrayLike, *, scale: float | None = None) -> Array:
    """One decode step with every sum taken left to right, and every operation rounded to FP32.

    Shapes are as for `decode_dnf`. IEEE 754 does not fix the bits of an exponential, so it is the C library's.
    """
    q, k, v = (array.astype(np.float32) for array in operands(q, k, v))
    if q.ndim == 2:
        slabs = np.arange(len(q)) * len(k) // len(q)
        return np.stack([sequential_reference(row, k[i], v[i], scale=scale) for row, i in zip(q, slabs, strict=True)])
    expf = ctypes.CDLL(ctypes.util.find_library("m")).expf
    expf.argtypes, expf.restype = [ctypes.c_float], ctypes.c_float

    scores = _in_order(q[:, None] * k.T) * np.float32(scale or len(q) ** -0.5)
    weights = np.array([expf(x) for x in (scores - scores.max(initial=-np.inf)).tolist()], np.float32)
    inverse = np.float32(1) / (_in_order(weights) or np.float32(1))
    return _in_order((weights * inverse)[:, None] * v)


def _in_order(terms: Array) -> Array:
    """The sum along the first axis, one term after another. NumPy's own sum adds in pairs."""
    total = np.zeros(terms.shape[1:], np.float32)
    for term in terms:
        total = total + term
    return total
