"""Softmax attention: MHA, GQA, MQA and absorbed MLA, for decode and prefill."""

from collections.abc import Collection, Mapping
from functools import cached_property, partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hwspecs.support.errors import InputError, Refusal
from kernels_ref._frontends.tiles.tensors import Mask, Picks, Tensor
from kernels_ref.ir.formats import Array, format_name
from kernels_ref.problems import attention_oracle, selection
from kernels_ref.problems.problem import SHAPES, Arrays, ArraySpec, Check, Problem, refuse_others
from kernels_ref.problems.workload import FEATURES, Workload

_PLAIN = ("causal", "window", "scale", "softcap", "page_size", "latent", "shared_prefix", "kv_append")
FIELDS = (*SHAPES, *_PLAIN, *FEATURES, "top_k_overlap")


class Lengths(NamedTuple):
    """The query tokens and the keys of one sequence."""

    queries: int
    keys: int


class _Listed(Lengths):
    """Those of a sequence whose queries have lists of keys of their own, so that no other sequence is like it."""

    __eq__, __ne__, __hash__ = object.__eq__, object.__ne__, object.__hash__


class Attention(Problem):
    """The tensors `q`, `k`, `v` and `out`. With a latent cache, `v` is None: it is inside `k`."""

    reads: ClassVar[Collection[str] | None] = None

    _output_types: ClassVar[Mapping[str, str]] = {}
    """By the type of Q, where the output has another."""

    def __init__(self, workload: Workload) -> None:
        workload.check()
        refuse_others(workload, FIELDS, "An attention kernel")
        self.scale = workload.scale or workload.head_dim**-0.5
        # A result's workload spells the default scale out, and may come back here.
        usual = workload.scale == workload.head_dim**-0.5
        super().__init__(workload.model_copy(update={"scale": None}) if usual else workload)
        self.workload = workload.model_copy(update={"scale": self.scale})
        w = self._w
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
            return Tensor(name, shape, self.cache_format, "input", w.keys_each, w.page_size, w.shared_prefix)

        self.q = Tensor("q", (w.batch, w.heads_q, rows, w.head_dim), w.dtype, "input", active)
        written = self._output_types.get(w.dtype, w.dtype)
        self.out = Tensor("out", (w.batch, w.heads_q, rows, w.head_dim_v), written, "output", active)
        self.k = cache("k", w.head_dim)
        self.v = None if w.latent else cache("v", w.head_dim_v)
        self.cache = (self.k,) if self.v is None else (self.k, self.v)
        self.new = tuple(
            Tensor(f"{t.name}_new", (w.batch, w.heads_kv, rows, t.shape[3]), t.format, "input", active)
            for t in (self.cache if w.kv_append else ())
        )
        """With kv_append: the new tokens' rows for each tensor of `cache`."""
        logits = "fp64" if w.dtype == "fp64" else "fp32"
        self.sinks = Tensor("sinks", (1, w.heads_q, 1, 1), logits, "input") if w.sinks else None
        self.indices = Tensor("indices", (w.batch, 1, rows * w.top_k, 1), "fp32", "input") if w.top_k else None
        """With top_k: each query's list of keys, one after another. An entry has the size of an fp32 value."""

    @cached_property
    def _w(self) -> Workload:
        return self.workload.as_built_in()

    @property
    def cache_format(self) -> str:
        return self._w.kv_dtype

    @cached_property
    def picks(self) -> Picks:
        """With top_k: the keys that each query attends to."""
        return selection.drawn(*self._all_visible(), self._w.top_k or 0, self._w.top_k_overlap)

    def stand_ins(self, arrays: Arrays) -> dict[str, tuple[Array, str]]:
        """A model sets these features, and its user may have only Q, K and V."""
        found = super().stand_ins(arrays)
        if self.sinks and "sinks" not in arrays:
            found["sinks"] = (
                np.full(self.sinks.shape[1], -np.inf, "f4"),
                "There is no array 'sinks', so they weigh nothing.",
            )
        if self.indices and "indices" not in arrays:
            note = "There is no array 'indices', so each query selects its keys at random. Add it, or set top_k off."
            chooses = (np.diff(self._all_visible(), axis=0) > self.picks.size).any()
            found["indices"] = selection.as_indices(self.picks, self._w.batch), note if chooses else ""
        return found

    def adopt(self, arrays: Arrays) -> None:
        super().adopt(arrays)
        if self.indices is not None:
            self.picks = selection.given(arrays["indices"][:, : self.q.shape[2]], *self._all_visible())
            each = ((lengths, sequence) for lengths, group in self.sequences.items() for sequence in group)
            self.sequences = {_Listed(*lengths): [sequence] for lengths, sequence in each}

    def picked(self, lengths: Lengths) -> Array:
        """With top_k: how many keys each query of such a sequence attends to."""
        return np.asarray(self._picked[self.sequences[lengths][0], : lengths.queries])

    def first_chunk(self, lengths: Lengths) -> int:
        """The first key of the chunk that a sequence's first query lies in. A server leaves out those before it."""
        chunk = self._w.attention_chunk
        return max(0, lengths.keys - lengths.queries) // chunk * chunk if chunk else 0

    def mask(self, lengths: Lengths, first: int = 0, pack: int = 1) -> Mask:
        """For a sequence's rows from `first` on, of which every `pack` are one token."""
        w = self._w
        return Mask(lengths.keys, first, pack, lengths.keys - lengths.queries, w.causal, w.window, w.attention_chunk)

    def visible(self, lengths: Lengths, token: int) -> tuple[int, int]:
        """The first key that a query token sees, and one past the last."""
        w = self._w
        high = max(0, lengths.keys - lengths.queries + token + 1) if w.causal else lengths.keys
        low = max(0, high - w.window) if w.window else 0
        if chunk := w.attention_chunk:
            first = (lengths.keys - lengths.queries + token) // chunk * chunk
            high = max(0, min(high, first + chunk))
            low = min(max(low, first), high)
        return low, high

    @cached_property
    def flops(self) -> int:
        w, pairs = self._w, 0
        for (queries, keys), sequences in self.sequences.items():
            widest = w.window or keys
            if w.top_k:
                pairs += int(self._picked[sequences].sum())
            elif w.attention_chunk:
                low, high = self._each_visible(Lengths(queries, keys))
                pairs += len(sequences) * int((high - low).sum())
            elif w.causal:
                pairs += len(sequences) * (_ramp(keys, widest) - _ramp(keys - queries, widest))
            else:
                pairs += len(sequences) * queries * min(keys, widest)
        return 2 * pairs * w.heads_q * (w.head_dim + w.head_dim_v)

    @cached_property
    def compulsory_bytes(self) -> dict[str, int]:
        w = self._w
        own = shared = 0
        for lengths, sequences in self.sequences.items():
            first = self.visible(lengths, 0)[0]
            own += len(sequences) * (lengths.keys - max(first, w.shared_prefix))
            shared = max(shared, w.shared_prefix - first)
        keys = selection.distinct_keys(self.picks, w.shared_prefix) if w.top_k else own + shared
        sizes = {t.name: t.size for t in (self.q, self.out, *self.new, self.sinks if self.sequences else None) if t}
        sizes |= {"indices": self.indices.bytes(int(self._picked.sum()), 1)} if self.indices else {}
        sizes |= super().compulsory_bytes
        return sizes | {t.name: t.bytes(w.heads_kv * keys, t.shape[3]) for t in self.cache}

    def arrays(self) -> dict[str, ArraySpec]:
        w = self._w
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
                specs[name] = spec("pages", "page_size", shape, tensor.format)
            else:
                specs[name] = spec("batch", "keys", (w.batch, w.heads_kv, own, width), tensor.format)
            if w.shared_prefix:
                specs[f"{name}_prefix"] = spec("1", "keys", (1, w.heads_kv, w.shared_prefix, width), tensor.format)
        specs |= {tensor.name: spec("batch", "tokens", tensor.shape, tensor.format) for tensor in self.new}
        if w.top_k:
            lists = (w.batch, self.q.shape[2], w.top_k)
            specs["indices"] = ArraySpec(lists, "int", "[batch, tokens, top_k], with -1 for no key")
        if self.sinks:
            specs["sinks"] = ArraySpec((w.heads_q,), self.sinks.format, "[heads], a logit for each query head")
        if w.page_size:
            specs["block_table"] = ArraySpec((w.batch, max(self._pages())), "int", "[batch, pages a sequence]")
        specs["lengths"] = ArraySpec((w.batch,), "int", "keys of each sequence; optional")
        specs["lengths_q"] = ArraySpec((w.batch,), "int", "query tokens of each sequence; optional")
        return specs | super().arrays()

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
        if (lists := arrays.get("indices")) is not None:
            if lists.ndim != 3:
                raise InputError(f"'indices' has shape {lists.shape}, but needs three axes: [batch, tokens, top_k].")
            fields["top_k"] = lists.shape[2]
        fields |= {"sinks": True} if "sinks" in arrays else {}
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
        w, arrays = self._w, super().generate(seed)
        if w.page_size:
            pages = np.array(self._pages())
            table = np.full((w.batch, pages.max()), -1)
            table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(seed).permutation(pages.sum())
            arrays["block_table"] = table
        if w.top_k:
            arrays["indices"] = selection.as_indices(self.picks, w.batch)
        if w.page_size or isinstance(w.seq_kv, tuple):
            arrays["lengths"] = np.array(w.keys_each)
        return arrays | ({"lengths_q": np.array(w.queries)} if isinstance(w.seq_q, tuple) else {})

    def memory(self, arrays: Arrays) -> Arrays:
        w = self._w
        memory = {name: self._canonical(array) if array.ndim == 4 else array for name, array in arrays.items()}
        memory |= (declared := super().memory(arrays))
        for name, spec in self.arrays().items():
            if name.startswith("lengths") or name in declared:
                continue
            if name not in arrays:
                raise InputError(f"The array '{name}' {spec.meaning} is missing. Add it.")
            wanted, got = spec.shape, arrays[name].shape
            pooled = w.page_size and name in ("k", "v")
            longer = (
                1 if name in ("block_table", "indices") or w.layout == "bshd" else 2
            )  # the axis that may have spare room
            if len(got) != len(wanted) or not all(
                have == want or (axis == 0 if pooled else axis == longer and have > want)
                for axis, (have, want) in enumerate(zip(got, wanted, strict=True))
            ):
                raise InputError(f"'{name}' has shape {got}, but this workload needs {wanted}: {spec.meaning}.")
        if w.page_size:
            pool = min(len(arrays[tensor.name]) for tensor in self.cache)
            check_block_table(arrays["block_table"], self._pages(), pool)
        if self.indices:
            memory["indices"] = arrays["indices"].reshape(w.batch, 1, -1, 1).astype(np.float32)
        if self.sinks:
            memory["sinks"] = arrays["sinks"].reshape(self.sinks.shape)
        return memory | {tensor.name: memory[tensor.name].copy() for tensor in self.cache if w.kv_append}

    def output(self, out: Array) -> Array:
        return self._canonical(out)

    def check(self, arrays: Arrays, output: Array) -> Check:
        attend = partial(attention_oracle.attend, written=self.out.format)
        return attention_oracle.check(self._w, arrays, output, self.score, attend)

    def score(self, scores: Array, head: Array, distance: Array) -> Array:
        """Override this to tell the oracle of a variant of attention. The arguments broadcast together.

        `scores` are scaled and capped, `head` is the query head, and `distance` is how far the key lies behind.
        """
        return scores

    @cached_property
    def _picked(self) -> Array:
        """[sequences, tokens]"""
        picks, (batch, tokens) = self.picks, self.q.shape[::2]
        return np.bincount(picks.starts // picks.size, picks.counts, batch * tokens).astype(int).reshape(batch, tokens)

    def _each_visible(self, lengths: Lengths) -> tuple[Array, Array]:
        """`visible`, for every token at once."""
        low, high = np.maximum(self.mask(lengths).bounds(lengths.queries), 0)
        return np.minimum(low, high), high

    def _all_visible(self) -> tuple[Array, Array]:
        """The same as [sequences, tokens]."""
        batch, tokens = self.q.shape[::2]
        if batch * tokens > selection.MAX_QUERIES:
            raise Refusal(
                f"{batch:,} sequences of up to {tokens:,} queries exceed the limit of {selection.MAX_QUERIES:,} with "
                "top_k. Simulate part of the batch, and scale the result."
            )
        ends = np.zeros((2, batch, tokens), np.int64)
        for lengths, sequences in self.sequences.items():
            ends[:, sequences, : lengths.queries] = np.array(self._each_visible(lengths))[:, None]
        return ends[0], ends[1]

    def _canonical(self, array: Array) -> Array:
        return array.swapaxes(1, 2) if self._w.layout == "bshd" else array

    def _pages(self) -> list[int]:
        w = self._w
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
