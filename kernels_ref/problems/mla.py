"""Multi-head latent attention from end to end: queries and a latent cache in, each head's output out."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.units import format_bytes
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.formats import Array, format_name, quantize
from kernels_ref.problems import mla_oracle
from kernels_ref.problems.attention import FIELDS, Attention, check_block_table
from kernels_ref.problems.problem import Arrays, ArraySpec, Check, Problem, refuse_others
from kernels_ref.problems.workload import Workload

MAX_EXPANDED_ELEMENTS = 2**30
_RANK, _ROPE = 512, 64
_AXES = {
    "q": "batch, heads, tokens, head_dim + rope_dim",
    "kv": "batch, keys, kv_lora_rank + rope_dim",
    "w_uk": "heads, head_dim, kv_lora_rank",
    "w_uv": "heads, head_dim_v, kv_lora_rank",
    "kv_prefix": "keys, kv_lora_rank + rope_dim",
    "kv_new": "batch, tokens, kv_lora_rank + rope_dim",
}


class Mla(Problem):
    """A token caches a latent c and a rotated key r. Head h's key is (w_uk[h] c, r), and its value w_uv[h] c.

    That is ordinary attention in two ways. `expanded` has a K and a V for each head. `absorbed` has one KV
    head, the cache `kv` itself, and queries and outputs that still have to be projected.
    """

    defaults: ClassVar[Mapping[str, Any]] = {"heads_q": 128, "kv_lora_rank": _RANK, "rope_dim": _ROPE}

    def __init__(self, workload: Workload) -> None:
        refuse_others(workload, {*FIELDS, "kv_lora_rank", "rope_dim"} - {"window"}, "MLA")
        if workload.latent:
            raise Refusal(
                "latent is set, but it describes MLA that is absorbed already. Leave it out, and give kv_lora_rank, "
                "rope_dim and the non-RoPE head_dim; or use flashmla."
            )
        if workload.heads_kv not in (1, workload.heads_q):
            raise Refusal(f"heads_kv is {workload.heads_kv}, but MLA's heads all share one latent. Leave it out.")
        self.rank, self.rope = workload.kv_lora_rank or _RANK, workload.rope_dim or _ROPE
        scale = workload.scale or (workload.head_dim + self.rope) ** -0.5
        self.workload = w = workload.model_copy(update={"scale": scale})

        def attention(**fields: Any) -> Attention:
            return Attention(w.model_copy(update={"kv_lora_rank": None, "rope_dim": None, **fields}))

        self.expanded = attention(heads_kv=w.heads_q, head_dim=w.head_dim + self.rope)
        self.expanded.new = tuple(replace(tensor, role="temporary") for tensor in self.expanded.new)
        self.absorbed = attention(heads_kv=1, head_dim=self.rank + self.rope, head_dim_v=self.rank, latent=True)
        self.absorbed.q = replace(self.absorbed.q, name="q_latent", role="temporary")
        self.absorbed.out = replace(self.absorbed.out, name="out_latent", role="temporary")
        self.absorbed.k = self.kv = replace(self.absorbed.k, name="kv")
        self.absorbed.cache = (self.kv,)
        self.absorbed.new = tuple(replace(tensor, name="kv_new") for tensor in self.absorbed.new)

        self.q, self.out, self.sequences = self.expanded.q, self.expanded.out, self.expanded.sequences
        self.w_uk = Tensor("w_uk", (1, w.heads_q, w.head_dim, self.rank), w.dtype, "input")
        self.w_uv = Tensor("w_uv", (1, w.heads_q, w.head_dim_v, self.rank), w.dtype, "input")

    @property
    def flops(self) -> int:
        """Those of the form that needs fewer, without projections. So it is also `floor_flops`."""
        return min(self.expanded.flops, self.absorbed.flops)

    @cached_property
    def compulsory_bytes(self) -> dict[str, int]:
        """Each token once, in its smaller form. The weights are left out: an expanded cache needs none."""
        expanded, absorbed = self.expanded.compulsory_bytes, self.absorbed.compulsory_bytes
        cache = min(absorbed["kv"], expanded["k"] + expanded["v"])
        return {t.name: t.size for t in (self.q, self.out, *self.absorbed.new)} | {"kv": cache}

    def arrays(self) -> dict[str, ArraySpec]:
        w, width = self.workload, self.rank + self.rope
        batch, heads, tokens, _ = self.q.shape
        shapes: dict[str, tuple[int, ...]] = {
            "q": self.q.shape,
            "kv": (batch, max(0, self.kv.shape[2] - w.shared_prefix), width),
            "w_uk": self.w_uk.shape[1:],
            "w_uv": self.w_uv.shape[1:],
        }
        axes = dict(_AXES)
        if w.layout == "bshd":
            shapes["q"], axes["q"] = (
                (batch, tokens, heads, self.q.shape[3]),
                "batch, tokens, heads, head_dim + rope_dim",
            )
        if w.page_size:
            shapes["kv"] = (max(1, sum(self._pages)), w.page_size, width)
            axes["kv"] = "pages, page_size, kv_lora_rank + rope_dim"
        if w.shared_prefix:
            shapes["kv_prefix"] = (w.shared_prefix, width)
        if w.kv_append:
            shapes["kv_new"] = (batch, tokens, width)
        specs = {
            name: ArraySpec(shape, w.kv_dtype if name.startswith("kv") else w.dtype, f"[{axes[name]}]")
            for name, shape in shapes.items()
        }
        return specs | {name: spec for name, spec in self.absorbed.arrays().items() if spec.format == "int"}

    @classmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        for name, axes in _AXES.items():
            if name not in arrays and name not in ("kv_prefix", "kv_new"):
                raise InputError(f"The array '{name}' [{axes}] is missing. Add it.")
            if name in arrays and arrays[name].ndim != axes.count(",") + 1:
                raise InputError(f"'{name}' has shape {arrays[name].shape}, but needs the axes [{axes}].")
        q, kv, table = arrays["q"], arrays["kv"], arrays.get("block_table")
        heads, head_dim, rank = arrays["w_uk"].shape
        if kv.shape[2] <= rank:
            raise InputError(
                f"'kv' is {kv.shape[2]} wide, but should hold the latent, {rank} wide by 'w_uk', and then the "
                "rotated key. Join the two along the last axis."
            )
        prefix = len(arrays.get("kv_prefix", ()))
        fields: dict[str, Any] = {"batch": len(q), "heads_q": heads, "shared_prefix": prefix}
        fields |= {"head_dim": head_dim, "head_dim_v": arrays["w_uv"].shape[1], "kv_append": "kv_new" in arrays}
        fields |= {"kv_lora_rank": rank, "rope_dim": kv.shape[2] - rank}
        fields |= {"page_size": kv.shape[1]} if table is not None else {}
        tokens = q.shape[1 if str(given.get("layout")).lower() == "bshd" else 2]
        room = prefix + kv.shape[1] * (1 if table is None else np.atleast_1d(table).shape[-1])
        for field, name, most in (("seq_q", "lengths_q", tokens), ("seq_kv", "lengths", room)):
            if name in arrays:
                lengths = arrays[name].reshape(-1).tolist()
                fields[field] = lengths[0] if len(set(lengths)) == 1 and len(lengths) == len(q) else lengths
            elif field not in given:
                fields[field] = most
        if "dtype" not in given:
            fields["dtype"] = _format(q)
        if "kv_dtype" not in given and kv.dtype != q.dtype:
            fields["kv_dtype"] = _format(kv)
        return fields

    def generate(self, seed: int) -> Arrays:
        """The weights are scaled so that expanded keys and values are standard normal too."""
        w, arrays = self.workload, super().generate(seed)
        arrays |= {name: quantize(arrays[name] * self.rank**-0.5, w.dtype) for name in ("w_uk", "w_uv")}
        if w.page_size:
            pages = np.array(self._pages)
            table = np.full((w.batch, pages.max()), -1)
            table[np.arange(pages.max()) < pages[:, None]] = np.random.default_rng(seed).permutation(pages.sum())
            arrays["block_table"] = table
        return arrays | {"lengths": np.array(w.keys_each), "lengths_q": np.array(w.queries)}

    def memory(self, arrays: Arrays) -> Arrays:
        w = self.workload
        self._check_shapes(arrays)
        memory = _Prefilled(w.kv_dtype)
        memory |= {"q": self.output(arrays["q"]), "w_uk": arrays["w_uk"][None], "w_uv": arrays["w_uv"][None]}
        memory["kv"] = arrays["kv"][:, None].copy() if w.kv_append else arrays["kv"][:, None]
        if w.kv_append:
            memory["kv_new"] = arrays["kv_new"][:, None]
        if w.shared_prefix:
            memory["kv_prefix"] = arrays["kv_prefix"][None, None]
        if w.page_size:
            check_block_table(arrays["block_table"], self._pages, len(arrays["kv"]))
            memory["block_table"] = arrays["block_table"]
        return memory

    def output(self, out: Array) -> Array:
        return self.expanded.output(out)

    def check(self, arrays: Arrays, output: Array) -> Check:
        return mla_oracle.check(self.workload, arrays, output)

    @cached_property
    def _pages(self) -> list[int]:
        w = self.workload
        return [-(-max(0, keys - w.shared_prefix) // (w.page_size or 1)) for keys in w.keys_each]

    def _check_shapes(self, arrays: Arrays) -> None:
        w = self.workload
        roomy = {"q": 1 if w.layout == "bshd" else 2, "kv": 1, "kv_new": 1, "block_table": 1}  # may be longer
        for name, spec in self.arrays().items():
            if name.startswith("lengths"):
                continue
            if name not in arrays:
                raise InputError(f"The array '{name}' {spec.meaning} is missing. Add it.")
            got, pooled = arrays[name].shape, w.page_size and name == "kv"
            if len(got) != len(spec.shape) or not all(
                have == want or (axis == 0 if pooled else axis == roomy.get(name) and have > want)
                for axis, (have, want) in enumerate(zip(got, spec.shape, strict=True))
            ):
                raise InputError(f"'{name}' has shape {got}, but this workload needs {spec.shape}: {spec.meaning}.")


class _Prefilled(dict[str, Array]):
    """Memory with the expanded K and V that a prefill leaves. They are large, so each is made on first use."""

    _SOURCES: ClassVar = {"k": "kv", "v": "kv", "k_prefix": "kv_prefix", "v_prefix": "kv_prefix"}

    def __init__(self, format: str) -> None:
        self._format = format

    def __contains__(self, name: object) -> bool:
        return name in self._SOURCES or super().__contains__(name)

    def __missing__(self, name: str) -> Array:
        cache, weights = self[self._SOURCES[name]], self[f"w_u{name[0]}"]
        _, heads, width, rank = weights.shape
        shape = (len(cache), heads, cache.shape[2], width + (cache.shape[3] - rank) * name.startswith("k"))
        if math.prod(shape) > MAX_EXPANDED_ELEMENTS:
            raise Refusal(
                f"The expanded '{name}' would take {format_bytes(4 * math.prod(shape))}; the limit for computing "
                f"values is {format_bytes(4 * MAX_EXPANDED_ELEMENTS)}. Use form=absorb, or fewer tokens."
            )
        rows = np.empty(shape, np.result_type(cache, weights))
        for head in range(heads):
            rows[:, head, :, :width] = cache[:, 0, :, :rank] @ weights[0, head].T
        if name.startswith("k"):
            rows[..., width:] = cache[..., rank:]
        self[name] = quantize(rows, self._format)
        return self[name]


def _format(array: Array) -> str:
    return "fp64" if array.dtype.kind in "iub" else format_name(array.dtype.name)
