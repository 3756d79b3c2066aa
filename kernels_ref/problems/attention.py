"""Softmax attention: MHA, GQA, MQA and absorbed MLA, for decode and prefill."""

from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hwspecs.support.errors import InputError
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.formats import Array, format_name
from kernels_ref.problems import attention_oracle
from kernels_ref.problems.problem import SHAPES, Arrays, ArraySpec, Check, Problem, refuse_others
from kernels_ref.problems.workload import Workload

FIELDS = (*SHAPES, "causal", "window", "scale", "softcap", "page_size", "latent", "shared_prefix", "kv_append")


class Lengths(NamedTuple):
    """The query tokens and the keys of one sequence."""

    queries: int
    keys: int


class Attention(Problem):
    """The tensors `q`, `k`, `v` and `out`. With a latent cache, `v` is None: it is inside `k`."""

    _output_types: ClassVar[Mapping[str, str]] = {}
    """By the type of Q, where the output has another."""

    def __init__(self, workload: Workload) -> None:
        workload.check()
        refuse_others(workload, FIELDS, "An attention kernel")
        self.scale = workload.scale or workload.head_dim**-0.5
        self.workload = w = workload.model_copy(update={"scale": self.scale})
        groups: dict[Lengths, list[int]] = {}
        for sequence, (queries, keys) in enumerate(zip(w.queries, w.keys_each, strict=True)):
            if queries and keys:
                groups.setdefault(Lengths(queries, keys), []).append(sequence)
        self.sequences = groups
        """The sequences that are not idle, grouped by their lengths."""

        active = tuple(queries if keys else 0 for queries, keys in zip(w.queries, w.keys_each, strict=True))
        rows, longest = max(w.queries), max(w.keys_each)

        def cache(name: str, width: int) -> Tensor:
            shape = (w.batch, w.heads_kv, longest, width)
            return Tensor(name, shape, w.kv_dtype, "input", w.keys_each, w.page_size, w.shared_prefix)

        self.q = Tensor("q", (w.batch, w.heads_q, rows, w.head_dim), w.dtype, "input", active)
        written = self._output_types.get(w.dtype, w.dtype)
        self.out = Tensor("out", (w.batch, w.heads_q, rows, w.head_dim_v), written, "output", active)
        self.k = cache("k", w.head_dim)
        self.v = None if w.latent else cache("v", w.head_dim_v)
        self.cache = (self.k,) if self.v is None else (self.k, self.v)
        self.new = tuple(
            Tensor(f"{t.name}_new", (w.batch, w.heads_kv, rows, t.shape[3]), w.kv_dtype, "input", active)
            for t in (self.cache if w.kv_append else ())
        )
        """With kv_append: the new tokens' rows for each tensor of `cache`."""

    def visible(self, lengths: Lengths, token: int) -> tuple[int, int]:
        """The first key that a query token sees, and one past the last."""
        w = self.workload
        high = max(0, lengths.keys - lengths.queries + token + 1) if w.causal else lengths.keys
        return max(0, high - w.window) if w.window else 0, high

    @cached_property
    def flops(self) -> int:
        w, pairs = self.workload, 0
        for (queries, keys), sequences in self.sequences.items():
            widest = w.window or keys
            if w.causal:
                pairs += len(sequences) * (_ramp(keys, widest) - _ramp(keys - queries, widest))
            else:
                pairs += len(sequences) * queries * min(keys, widest)
        return 2 * pairs * w.heads_q * (w.head_dim + w.head_dim_v)

    @cached_property
    def compulsory_bytes(self) -> dict[str, int]:
        w = self.workload
        own = shared = 0
        for lengths, sequences in self.sequences.items():
            first = self.visible(lengths, 0)[0]
            own += len(sequences) * (lengths.keys - max(first, w.shared_prefix))
            shared = max(shared, w.shared_prefix - first)
        sizes = {tensor.name: tensor.size for tensor in (self.q, self.out, *self.new)}
        return sizes | {t.name: t.bytes(w.heads_kv * (own + shared), t.shape[3]) for t in self.cache}

    def arrays(self) -> dict[str, ArraySpec]:
        w = self.workload
        own = max(0, self.k.shape[2] - w.shared_prefix)
        axes = "heads, {0}" if w.layout == "bhsd" else "{0}, heads"

        def spec(outer: str, rows: str, shape: tuple[int, ...], format: str) -> ArraySpec:
            laid_out = shape if w.layout == "bhsd" else (shape[0], shape[2], shape[1], shape[3])
            return ArraySpec(laid_out, format, f"[{outer}, {axes.format(rows)}, width]")

        specs = {"q": spec("batch", "tokens", self.q.shape, w.dtype)}
        for tensor in self.cache:
            name, width = tensor.name, tensor.shape[3]
            if w.page_size:
                shape = (max(1, sum(self._pages())), w.heads_kv, w.page_size, width)
                specs[name] = spec("pages", "page_size", shape, w.kv_dtype)
            else:
                specs[name] = spec("batch", "keys", (w.batch, w.heads_kv, own, width), w.kv_dtype)
            if w.shared_prefix:
                specs[f"{name}_prefix"] = spec("1", "keys", (1, w.heads_kv, w.shared_prefix, width), w.kv_dtype)
        specs |= {tensor.name: spec("batch", "tokens", tensor.shape, w.kv_dtype) for tensor in self.new}
        if w.page_size:
            specs["block_table"] = ArraySpec((w.batch, max(self._pages())), "int", "[batch, pages a sequence]")
        specs["lengths"] = ArraySpec((w.batch,), "int", "keys of each sequence; optional")
        specs["lengths_q"] = ArraySpec((w.batch,), "int", "query tokens of each sequence; optional")
        return specs

    @classmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in ("q", "k"):
            if name not in arrays:
                raise InputError(f"The array '{name}' is missing; there are {', '.join(arrays) or 'none'}. Add it.")
        for name in ("q", "k", "v", "k_prefix"):
            if name in arrays and arrays[name].ndim != 4:
                raise InputError(
                    f"'{name}' has shape {arrays[name].shape}, but needs four axes: [batch, heads, seq, dim]."
                )
        if "v" not in arrays and not given.get("latent"):
            raise InputError("The array 'v' is missing. Add it, or set latent if V is the first columns of K.")
        heads, rows = (2, 1) if str(given.get("layout")).lower() == "bshd" else (1, 2)
        q, k, table = arrays["q"], arrays["k"], arrays.get("block_table")
        prefix = arrays["k_prefix"].shape[rows] if "k_prefix" in arrays else 0
        fields: dict[str, Any] = {"batch": q.shape[0], "heads_q": q.shape[heads], "heads_kv": k.shape[heads]}
        fields |= {"head_dim": q.shape[3], "shared_prefix": prefix, "kv_append": "k_new" in arrays}
        fields |= {"head_dim_v": arrays["v"].shape[3]} if "v" in arrays else {}
        fields |= {"page_size": k.shape[rows]} if table is not None else {}
        room = prefix + k.shape[rows] * (1 if table is None else table.shape[-1])
        for field, name, most in (("seq_q", "lengths_q", q.shape[rows]), ("seq_kv", "lengths", room)):
            if name in arrays:
                lengths = arrays[name].reshape(-1).tolist()
                fields[field] = lengths[0] if len(set(lengths)) == 1 and len(lengths) == q.shape[0] else lengths
            elif field not in given:
                fields[field] = most
        for field, array in (("dtype", q), ("kv_dtype", k)):
            if field not in given:
                fields[field] = format_name(array.dtype.name) if array.dtype.kind not in "iub" else "fp64"
        return fields

    def generate(self, seed: int) -> Arrays:
        w, arrays = self.workload, super().generate(seed)
        if w.page_size:
            pages = np.array(self._pages())
            table = np.full((w.batch, pages.max()), -1)
            table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(seed).permutation(pages.sum())
            arrays["block_table"] = table
        if w.page_size or isinstance(w.seq_kv, tuple):
            arrays["lengths"] = np.array(w.keys_each)
        return arrays | ({"lengths_q": np.array(w.queries)} if isinstance(w.seq_q, tuple) else {})

    def memory(self, arrays: Arrays) -> Arrays:
        w = self.workload
        memory = {name: self._canonical(array) if array.ndim == 4 else array for name, array in arrays.items()}
        for name, spec in self.arrays().items():
            if name.startswith("lengths"):
                continue
            if name not in arrays:
                raise InputError(f"The array '{name}' {spec.meaning} is missing. Add it.")
            wanted, got = spec.shape, arrays[name].shape
            pooled = w.page_size and name in ("k", "v")
            longer = 1 if name == "block_table" or w.layout == "bshd" else 2  # the axis that may have spare room
            if len(got) != len(wanted) or not all(
                have == want or (axis == 0 if pooled else axis == longer and have > want)
                for axis, (have, want) in enumerate(zip(got, wanted, strict=True))
            ):
                raise InputError(f"'{name}' has shape {got}, but this workload needs {wanted}: {spec.meaning}.")
        if w.page_size:
            pool = min(len(arrays[tensor.name]) for tensor in self.cache)
            check_block_table(arrays["block_table"], self._pages(), pool)
        return memory | {tensor.name: memory[tensor.name].copy() for tensor in self.cache if w.kv_append}

    def output(self, out: Array) -> Array:
        return self._canonical(out)

    def check(self, arrays: Arrays, output: Array) -> Check:
        attend = partial(attention_oracle.attend, written=self.out.format)
        return attention_oracle.check(self.workload, arrays, output, self.score, attend)

    def score(self, scores: Array, head: Array, distance: Array) -> Array:
        """Override this to tell the oracle of a variant of attention. The arguments broadcast together.

        `scores` are scaled and capped, `head` is the query head, and `distance` is how far the key lies behind.
        """
        return scores

    def _canonical(self, array: Array) -> Array:
        return array.swapaxes(1, 2) if self.workload.layout == "bshd" else array

    def _pages(self) -> list[int]:
        w = self.workload
        return [-(-max(0, keys - w.shared_prefix) // (w.page_size or 1)) for keys in w.keys_each]


class WideOutput(Attention):
    """Attention for a kernel that writes bf16 when its inputs are fp8."""

    _output_types: ClassVar[Mapping[str, str]] = {"fp8": "bf16"}


def check_block_table(table: Array, pages: list[int], pool: int) -> None:
    """Refuse a table whose entries in use point outside the pool of pages."""
    used = np.arange(table.shape[1]) < np.array(pages)[:, None]
    for sequence, page in np.argwhere(used & ((table < 0) | (table >= pool)))[:1]:
        raise InputError(
            f"block_table[{sequence}, {page}] is {table[sequence, page]}, but the cache has pages 0 to {pool - 1}. "
            "Correct it, or give the lengths of the sequences."
        )


def _ramp(count: int, cap: int) -> int:
    """The sum of min(i, cap) for i from 1 to `count`."""
    rising = min(max(0, count), cap)
    return rising * (rising + 1) // 2 + max(0, count - cap) * cap
