"""MQA logits, DeepSeek's indexer: for each query token and key, a weighted sum over heads of ReLU(q . k)."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hwspecs.support.errors import InputError, Refusal, shown
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.formats import Array, format_name, quantize
from kernels_ref.problems import logits_oracle
from kernels_ref.problems.attention import Lengths
from kernels_ref.problems.problem import SHAPES, Arrays, ArraySpec, Check, Problem, refuse_others
from kernels_ref.problems.workload import Workload

_FIELDS = (*SHAPES, "causal", "page_size", "max_model_len")
_OPTIONAL = ("kv_scales", "context_lens", "lengths_q", "max_model_len")
_FP8_LARGEST = 448
# The PAC 2026 contest's cases: sequences, new tokens of each, and the mean length.
_CONTEST = {1: (32, 2, 1024), 2: (128, 1, 4096)}
_CONTEST_ROW = 8192


class Logits(Problem):
    """The tensors `q`, `weights`, `k` and `out`. A position that a token does not see is -inf."""

    defaults: ClassVar[Mapping[str, Any]] = {"heads_q": 64, "heads_kv": 1, "causal": True, "layout": "bshd"}

    def __init__(self, workload: Workload) -> None:
        _refuse_unsupported(workload)
        rows, longest = max(workload.queries), max(workload.keys_each)
        self.columns = workload.max_model_len or max(1, longest)
        self.workload = w = workload.model_copy(update={"max_model_len": self.columns})
        each = enumerate(zip(w.queries, w.keys_each, strict=True))
        self.live = {sequence: Lengths(*lengths) for sequence, lengths in each if all(lengths)}
        """The lengths of each sequence that is not idle."""

        active = tuple(queries if keys else 0 for queries, keys in zip(w.queries, w.keys_each, strict=True))
        self.q = Tensor("q", (w.batch, w.heads_q, rows, w.head_dim), w.dtype, "input", active)
        self.weights = Tensor("weights", (w.batch, w.heads_q, rows, 1), "fp32", "input", active)
        shape = (w.batch, 1, longest, w.head_dim)
        self.k = Tensor("k", shape, w.kv_dtype, "input", w.keys_each, w.page_size, scaled=w.kv_dtype == "fp8")
        self.out = Tensor("out", (w.batch, 1, rows, self.columns), "fp32", "output", active)

    @property
    def flops(self) -> int:
        return 2 * self._pairs * self.workload.heads_q * self.workload.head_dim

    @cached_property
    def compulsory_bytes(self) -> dict[str, int]:
        w = self.workload
        rows = w.heads_q * sum(min(lengths) for lengths in self.live.values())
        return {
            "q": self.q.bytes(rows, w.head_dim),
            "weights": self.weights.bytes(rows, 1),
            "k": self.k.bytes(sum(lengths.keys for lengths in self.live.values()), w.head_dim),
            "out": self.out.bytes(self._pairs, 1),  # a kernel may leave the -inf unwritten
        }

    def arrays(self) -> dict[str, ArraySpec]:
        w, (batch, heads, tokens, width) = self.workload, self.q.shape
        pages = -(-self.columns // (w.page_size or 1))
        slots = (batch * pages, w.page_size) if w.page_size else (batch, self.k.shape[2])
        axes = "pages, page_size" if w.page_size else "batch, keys"
        specs = {
            "q": ArraySpec((batch, tokens, heads, width), w.dtype, "[batch, tokens, heads, width]"),
            "kv_cache": ArraySpec((*slots, 1, width), w.kv_dtype, f"[{axes}, 1, width]"),
            "weights": ArraySpec((batch * tokens, heads), "fp32", "[batch * tokens, heads]"),
        }
        if self.k.scaled:
            specs["kv_scales"] = ArraySpec(slots, "fp32", f"[{axes}], a factor for each key; optional")
        if w.page_size:
            specs["block_tables"] = ArraySpec((batch, pages), "int", "[batch, pages a sequence]")
        return specs | {
            "context_lens": ArraySpec((batch,), "int", "keys of each sequence, new tokens included; optional"),
            "lengths_q": ArraySpec((batch,), "int", "query tokens of each sequence; optional"),
            "max_model_len": ArraySpec((1,), "int", "the length of an output row; optional"),
        }

    @classmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        for name, axes in (("q", "batch, tokens, heads, width"), ("kv_cache", "pages, page_size, 1, width")):
            if name not in arrays:
                raise InputError(f"The array '{name}' is missing; there are {', '.join(arrays) or 'none'}. Add it.")
            if arrays[name].ndim != 4:
                raise InputError(f"'{name}' has shape {arrays[name].shape}, but needs four axes: [{axes}].")
        q, k, table = arrays["q"], arrays["kv_cache"], arrays.get("block_tables")
        if table is not None and table.ndim != 2:
            raise InputError(f"'block_tables' has shape {table.shape}, but needs two axes: [batch, pages a sequence].")
        fields: dict[str, Any] = {"batch": q.shape[0], "heads_q": q.shape[2], "head_dim": q.shape[3]}
        fields |= {} if table is None else {"page_size": k.shape[1]}
        room = k.shape[1] * (1 if table is None else table.shape[1])
        for field, name, most in (("seq_q", "lengths_q", q.shape[1]), ("seq_kv", "context_lens", room)):
            if name in arrays:
                lengths = arrays[name].reshape(-1).tolist()
                fields[field] = lengths[0] if len(set(lengths)) == 1 and len(lengths) == len(q) else lengths
            elif field not in given:
                fields[field] = most
        if "max_model_len" in arrays:
            fields["max_model_len"] = arrays["max_model_len"].squeeze().tolist()
        if "dtype" not in given:
            fields["dtype"] = _format_of(q)
        if "kv_dtype" not in given:
            fields["kv_dtype"] = given["dtype"] if "dtype" in given and k.dtype == q.dtype else _format_of(k)
        return fields

    def generate(self, seed: int) -> Arrays:
        """Inputs as the contest draws them. The table shuffles a pool with room for every sequence to grow."""
        w, specs, random = self.workload, self.arrays(), np.random.default_rng(seed)
        arrays = {name: quantize(_draw(random, specs[name].shape), specs[name].format) for name in ("q", "weights")}
        arrays |= {name: np.zeros(specs[name].shape, "f4") for name in ("kv_cache", "kv_scales") if name in specs}
        if w.page_size:
            table = random.permutation(len(arrays["kv_cache"])).reshape(w.batch, -1)
            arrays["block_tables"] = table
        for sequence, length in enumerate(w.keys_each):
            used = table[sequence, : -(-length // w.page_size)] if w.page_size else [sequence]
            keys = _draw(random, (len(used), *specs["kv_cache"].shape[1:]))
            if self.k.scaled:
                scales = np.maximum(np.abs(keys).max(axis=(2, 3)), 1e-4) / _FP8_LARGEST
                arrays["kv_scales"][used] = scales
                keys /= scales[..., None, None]
            arrays["kv_cache"][used] = quantize(keys, w.kv_dtype)
        lengths = {"context_lens": w.keys_each, "lengths_q": w.queries, "max_model_len": [self.columns]}
        return arrays | {name: np.array(values) for name, values in lengths.items()}

    def memory(self, arrays: Arrays) -> Arrays:
        self._check_shapes(arrays)
        batch, heads, tokens, _ = self.q.shape
        keys = arrays["kv_cache"]
        if "kv_scales" in arrays:  # a key and its scale are loaded together
            keys = keys * arrays["kv_scales"][..., None, None]
        memory = {"q": arrays["q"], "weights": arrays["weights"].reshape(batch, tokens, heads, 1), "k": keys}
        memory = {name: array.swapaxes(1, 2) for name, array in memory.items()}
        return memory | ({"block_table": np.maximum(arrays["block_tables"], 0)} if self.k.page_size else {})

    def complete(self, out: Array, arrays: Arrays) -> Array:
        """-inf where a kernel left an unseen position as it was, and over pages that the table marks as absent."""
        hidden = ~self.must_write() & (out == 0)
        if size := self.k.page_size:
            absent = np.repeat(arrays["block_tables"][:, : -(-self.columns // size)] < 0, size, axis=1)
            hidden[..., : absent.shape[1]] |= absent[:, None, None, : self.columns]
        return np.where(hidden, np.float32("-inf"), out)

    def output(self, out: Array) -> Array:
        return out.reshape(-1, self.columns)

    def must_write(self) -> Array:
        queries, keys = np.array([self.workload.queries, self.workload.keys_each])[..., None, None, None]
        token = np.arange(self.out.shape[2])[:, None]
        return np.asarray((token < queries) & (np.arange(self.columns) <= keys - queries + token))

    def check(self, arrays: Arrays, output: Array) -> Check:
        return logits_oracle.check(self.workload, arrays, output)

    @cached_property
    def _pairs(self) -> int:
        """The pairs of a token and a key that it sees."""
        seeing = [(min(lengths), lengths.keys) for lengths in self.live.values()]
        return sum(tokens * keys - tokens * (tokens - 1) // 2 for tokens, keys in seeing)

    def _check_shapes(self, arrays: Arrays) -> None:
        size, longest = self.k.page_size, self.k.shape[2]
        for name, spec in self.arrays().items():
            if name not in arrays:
                if name in _OPTIONAL:
                    continue
                raise InputError(f"The array '{name}' {spec.meaning} is missing. Add it.")
            wanted, got = list(spec.shape), arrays[name].shape
            # A pool, a table and an unpaged cache may be of any size that holds the keys.
            if name == "kv_cache":
                wanted[:2] = (max(1, got[0]), size) if size else (wanted[0], max(longest, got[1]))
            elif name == "kv_scales":
                wanted = list(arrays["kv_cache"].shape[:2])
            elif name == "block_tables" and size:
                wanted[1] = max(-(-longest // size), got[1])
            if name in ("q", "kv_cache", "weights", "kv_scales", "block_tables") and got != tuple(wanted):
                raise InputError(f"'{name}' has shape {got}, but this workload needs {tuple(wanted)}: {spec.meaning}.")
        if size:
            table, pool = arrays["block_tables"], len(arrays["kv_cache"])
            used = np.arange(table.shape[1]) * size < np.array(self.workload.keys_each)[:, None]
            for sequence, page in np.argwhere(used & (table >= pool))[:1]:
                raise InputError(
                    f"block_tables[{sequence}, {page}] is {table[sequence, page]}, but the cache has pages 0 to "
                    f"{pool - 1}. Correct it, or give context_lens."
                )


def contest_workload(case: int, seed: int = 0) -> Workload:
    """Case 1 or 2 of the PAC 2026 contest, for `mqa-logits`. Lengths are drawn within 30% of the case's mean."""
    if case not in tuple(_CONTEST):
        raise InputError(f"The contest has no case {shown(case)}. Choose 1 or 2.")
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"The seed is {shown(seed)}, but should be a whole number from 0 up.")
    batch, tokens, mean = _CONTEST[case]
    lengths = (mean * (1 + 0.3 * _draw(np.random.default_rng(seed), (batch,)))).astype(int)
    return Workload(
        **Logits.defaults,
        batch=batch,
        seq_q=tokens,
        seq_kv=lengths.clip(tokens, _CONTEST_ROW).tolist(),
        page_size=64,
        max_model_len=_CONTEST_ROW,
    )


def _draw(random: np.random.Generator, shape: tuple[int, ...]) -> Array:
    """The contest's distribution: a standard normal, clipped at 3 and scaled into -1 to 1."""
    return np.asarray(random.standard_normal(shape, np.float32).clip(-3, 3) / 3)


def _format_of(array: Array) -> str:
    return "fp64" if array.dtype.kind in "iub" else format_name(array.dtype.name)


def _refuse_unsupported(w: Workload) -> None:
    refuse_others(w, _FIELDS, "mqa-logits")
    for name, wanted, why in (
        ("heads_kv", 1, "has one KV head"),
        ("causal", True, "is always causal"),
        ("layout", "bshd", "takes tokens before heads"),
        ("head_dim_v", w.head_dim, "has no V"),
    ):
        if (value := getattr(w, name)) != wanted:
            raise Refusal(f"mqa-logits {why}, but {name} is {value}. Leave it out.")
    w.check()
    if w.max_model_len and w.max_model_len < (longest := max(w.keys_each)):
        raise InputError(f"max_model_len {w.max_model_len} is less than the longest seq_kv, {longest}. Raise it.")
