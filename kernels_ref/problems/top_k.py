"""Top-k: for each query, the keys with the largest scores among those that it sees."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hwspecs.support.errors import InputError, Refusal
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.formats import Array
from kernels_ref.problems import top_k_oracle
from kernels_ref.problems.attention import Lengths
from kernels_ref.problems.problem import SHAPES, Arrays, ArraySpec, Check, Problem, refuse_others
from kernels_ref.problems.workload import Workload

_FIELDS = (*SHAPES, "causal", "top_k", "page_size", "max_model_len")


class TopK(Problem):
    """The tensors `scores` and `out`. A query's scores are `columns` rows of one value, after those of the one before.

    An index has the size of an fp32 value, which holds any length that a workload may have.
    """

    defaults: ClassVar[Mapping[str, Any]] = {"dtype": "fp32", "causal": True, "top_k": 2048}

    def __init__(self, workload: Workload) -> None:
        _refuse_unsupported(workload)
        rows, longest = max(workload.queries), max(workload.keys_each)
        self.columns, self.top_k = workload.max_model_len or max(1, longest), workload.top_k or 0
        self.workload = w = workload.model_copy(update={"max_model_len": self.columns})
        self.sequences: dict[Lengths, list[int]] = {}
        for sequence, lengths in enumerate(zip(w.queries, w.keys_each, strict=True)):
            if all(lengths):
                self.sequences.setdefault(Lengths(*lengths), []).append(sequence)
        active = tuple(queries if keys else 0 for queries, keys in zip(w.queries, w.keys_each, strict=True))
        self.scores = Tensor("scores", (w.batch, 1, rows * self.columns, 1), "fp32", "input")
        self.out = Tensor("out", (w.batch, 1, rows, self.top_k), "fp32", "output", active)

    def seen(self, lengths: Lengths) -> Array:
        """The keys that each query of a sequence sees."""
        last = np.arange(lengths.keys - lengths.queries, lengths.keys) + 1
        return np.maximum(last, 0) if self.workload.causal else np.full(lengths.queries, lengths.keys)

    @property
    def flops(self) -> int:
        return 0

    @cached_property
    def compulsory_bytes(self) -> dict[str, int]:
        """A query that sees no more than `top_k` keys takes them all, whatever their scores."""
        each = ((self.seen(lengths), len(group)) for lengths, group in self.sequences.items())
        read = sum(int(seen[seen > self.top_k].sum()) * count for seen, count in each)
        return {"scores": self.scores.bytes(read, 1), "out": self.out.size}

    def arrays(self) -> dict[str, ArraySpec]:
        batch, _, tokens, _ = self.out.shape
        return {
            "scores": ArraySpec((batch, tokens, self.columns), "fp32", "[batch, tokens, keys]"),
            "lengths": ArraySpec((batch,), "int", "keys of each sequence; optional"),
            "lengths_q": ArraySpec((batch,), "int", "query tokens of each sequence; optional"),
        }

    @classmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        if "scores" not in arrays:
            raise InputError(f"The array 'scores' is missing; there are {', '.join(arrays) or 'none'}. Add it.")
        if (scores := arrays["scores"]).ndim != 3:
            raise InputError(f"'scores' has shape {scores.shape}, but needs three axes: [batch, tokens, keys].")
        fields: dict[str, Any] = {"batch": len(scores), "max_model_len": scores.shape[2]}
        for field, name, most in (("seq_q", "lengths_q", scores.shape[1]), ("seq_kv", "lengths", scores.shape[2])):
            if name in arrays:
                lengths = arrays[name].reshape(-1).tolist()
                fields[field] = lengths[0] if len(set(lengths)) == 1 and len(lengths) == len(scores) else lengths
            elif field not in given:
                fields[field] = most
        return fields

    def generate(self, seed: int) -> Arrays:
        w = self.workload
        return super().generate(seed) | {"lengths": np.array(w.keys_each), "lengths_q": np.array(w.queries)}

    def memory(self, arrays: Arrays) -> Arrays:
        scores, (batch, tokens, _) = arrays["scores"], self.arrays()["scores"].shape
        if scores.shape[1] < tokens:
            raise InputError(f"'scores' has {scores.shape[1]} tokens a sequence, but seq_q is {tokens}. Lower it.")
        for lengths, group in self.sequences.items():
            visible = np.arange(self.columns) < self.seen(lengths)[:, None]
            if (np.isnan(scores[group, : lengths.queries]) & visible).any():
                raise InputError("'scores' has NaN among the keys that a query sees, which has no rank. Use -inf.")
        return {"scores": scores.reshape(batch, 1, -1, 1)}

    @property
    def output_format(self) -> str:
        return "int"

    def output(self, out: Array) -> Array:
        """[batch, tokens, top_k], in no special order, with -1 where a query has no more keys."""
        return np.where(self.must_write(), out, -1)[:, 0].astype(np.int32)

    def check(self, arrays: Arrays, output: Array) -> Check:
        return top_k_oracle.check(self.workload, arrays["scores"], output)


def _refuse_unsupported(w: Workload) -> None:
    refuse_others(w, _FIELDS, "top-k")
    for name, wanted, why in (("heads_q", 1, "has one score a key"), ("dtype", "fp32", "reads fp32 scores")):
        if (value := getattr(w, name)) != wanted:
            raise Refusal(f"top-k {why}, but {name} is {value}. Leave it out.")
    w.check()
    if w.max_model_len and w.max_model_len < (longest := max(w.keys_each)):
        raise InputError(f"max_model_len {w.max_model_len} is less than the longest seq_kv, {longest}. Raise it.")
