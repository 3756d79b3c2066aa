"""A KV cache that grows in place, and decoding over it step by step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.interface import ChipLike, load_chip
from hwspecs.support.errors import InputError, Refusal, shown
from kernels_ref._calls.compute import compute
from kernels_ref._calls.prepare import prepare
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.counts import count
from kernels_ref.ir.formats import Array


class KVCache:
    """K and V in fp32, allocated at full capacity, so that `K # k` is a store of one row."""

    def __init__(self, capacity: int, d_k: int, d_v: int | None = None, *, heads: int = 1) -> None:
        d_v = d_k if d_v is None else d_v
        for name, size in {"capacity": capacity, "d_k": d_k, "d_v": d_v, "heads": heads}.items():
            if not isinstance(size, int | np.integer) or size < 1:
                raise InputError(f"{name} is {shown(size)}, but should be a whole number from 1 up.")
        self.capacity = capacity
        self._k, self._v = (np.zeros((heads, capacity, width), np.float32) for width in (d_k, d_v))
        self._length = 0

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<KVCache of {len(self)} in {self.capacity} tokens, K {self.k.shape}, V {self.v.shape}>"

    @property
    def k(self) -> Array:
        """The keys so far, as a view shaped [heads, length, d_k]."""
        return self._k[:, : self._length]

    @property
    def v(self) -> Array:
        """The values so far, as a view shaped [heads, length, d_v]."""
        return self._v[:, : self._length]

    def append(self, k: ArrayLike, v: ArrayLike) -> int:
        """Add one token: k [heads, d_k] and v [heads, d_v], or plain rows for one head. Gives the elements written."""
        self._reserve(1)
        stores = [(self._k[:, self._length], np.atleast_2d(k)), (self._v[:, self._length], np.atleast_2d(v))]
        for name, (slot, row) in zip("kv", stores, strict=True):
            if row.shape != slot.shape:
                raise InputError(f"A token's {name} has shape {row.shape}, but this cache takes {slot.shape}.")
        for slot, row in stores:
            slot[:] = row
        self._length += 1
        return sum(slot.size for slot, _ in stores)

    def _reserve(self, tokens: int) -> None:
        if self._length + tokens > self.capacity:
            raise Refusal(
                f"The cache holds {self._length:,} of {self.capacity:,} tokens, so {tokens:,} more will not fit. "
                "Make one with a larger capacity."
            )


@dataclass(frozen=True, eq=False)
class Step:
    """One token's output, and the bytes that the kernel asked of global memory to get it."""

    length: int
    """The keys attended to, the new one included."""
    output: Array
    append_bytes: int
    """Written to the cache."""
    read: Mapping[str, int]
    """By tensor, in the attention that follows the append."""
    written: Mapping[str, int]

    @property
    def decode_bytes(self) -> int:
        """All that the attention read and wrote."""
        return sum(self.read.values()) + sum(self.written.values())


def decode_steps(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    cache: KVCache | None = None,
    scale: float | None = None,
    config: ConfigLike = None,
    hardware: ChipLike | None = None,
) -> list[Step]:
    """Decode token after token: each step runs `moa-decode`, which appends the token and attends to the cache.

    q is [steps, h_q, d_k], k [steps, h_kv, d_k] and v [steps, h_kv, d_v]; one head needs no axis of heads.
    A given `cache` is continued, and holds the new tokens afterwards.
    """
    q, k, v = np.asarray(q), np.asarray(k), np.asarray(v)
    if not (q.ndim == k.ndim == v.ndim and q.ndim in (2, 3) and len(q) == len(k) == len(v)):
        raise InputError(
            f"q, k and v have shapes {q.shape}, {k.shape} and {v.shape}. Make each [steps, heads, width], "
            "or [steps, width] for one head, with the same number of steps."
        )
    if cache is None:
        cache = KVCache(max(1, len(k)), k.shape[-1], v.shape[-1], heads=k.shape[1] if k.ndim == 3 else 1)
    cache._reserve(len(q))
    workload = {"dtype": "fp32", "kv_dtype": "fp32", "scale": scale}
    chip = None if hardware is None else load_chip(hardware)

    steps = []
    for token in zip(q, k, v, strict=True):
        length = len(cache) + 1
        inputs = {"k": cache._k[None, :, :length], "v": cache._v[None, :, :length]}
        inputs |= {
            n: np.atleast_2d(rows)[None, :, None] for n, rows in zip(("q", "k_new", "v_new"), token, strict=True)
        }
        outputs, ran = compute(prepare("moa-decode", chip, workload, config, inputs=inputs), watch=True)
        cache.append(*token[1:])  # a kernel leaves its caller's arrays as they were
        append, attention = ran.counts[0], count(*ran.launches[1:], chip=ran.chip)
        output = outputs["out"].reshape(*q.shape[1:-1], -1)
        steps.append(Step(length, output, append.written.total(), dict(attention.read), dict(attention.written)))
    return steps
