"""A model as a list of attention layers, and one layer as a workload."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, Refusal
from kernels_ref.interface import Kernel
from kernels_ref.problems.attention import Attention


class Latent(NamedTuple):
    """MLA's cache: `rank + rope` elements a token, which all heads share."""

    rank: int
    rope: int


@dataclass(frozen=True)
class Layer:
    """One layer of softmax attention. With `latent`, the widths are those of the expanded heads, less RoPE."""

    heads_q: int
    heads_kv: int
    head_dim: int
    head_dim_v: int
    window: int | None = None
    scale: float | None = None
    softcap: float | None = None
    latent: Latent | None = None

    @property
    def cached_elements(self) -> int:
        """What one token adds to the KV cache."""
        return sum(self.latent) if self.latent else self.heads_kv * (self.head_dim + self.head_dim_v)

    def share(self, devices: int) -> "Layer":
        heads_q, heads_kv = share_heads(self.heads_q, self.heads_kv, devices)
        return replace(self, heads_q=heads_q, heads_kv=heads_kv)


@dataclass(frozen=True)
class Model:
    """A layer that is not softmax attention is a phrase that says what it is."""

    name: str
    layers: tuple[Layer | str, ...]
    unmodelled: tuple[str, ...] = ()
    causal: bool = True
    """A model that is not causal keeps no KV cache either."""
    indexer: tuple[int, int] | None = None
    """The heads and width of the logits that pick keys for sparse attention."""

    def pick(self, number: int | None) -> tuple[int, Layer]:
        """A layer by its number; by default, the first that sees all keys, or else the first of any."""
        attending = [(n, layer) for n, layer in enumerate(self.layers) if isinstance(layer, Layer)]
        if not attending:
            raise Refusal(f"{self.name} has no softmax attention: its layers have {self.layers[0]}.")
        if number is None:
            return next((entry for entry in attending if entry[1].window is None), attending[0])
        if not 0 <= number < len(self.layers):
            raise InputError(f"{self.name} has layers 0 to {len(self.layers) - 1}, and no layer {number}. Pick one.")
        if isinstance(layer := self.layers[number], str):
            raise Refusal(
                f"Layer {number} of {self.name} has {layer}, so there is nothing to simulate. "
                f"Layer {attending[0][0]} has softmax attention."
            )
        return number, layer

    def fields(self, layer: Layer, kernel: Kernel) -> dict[str, Any]:
        """A layer as the workload fields of a kernel's problem."""
        fields: dict[str, Any] = {"heads_q": layer.heads_q, "scale": layer.scale}
        if issubclass(kernel.problem, Attention):
            fields |= {"window": layer.window, "softcap": layer.softcap}
            if layer.latent is None:
                return fields | {"heads_kv": layer.heads_kv, "head_dim": layer.head_dim, "head_dim_v": layer.head_dim_v}
            widths = {"head_dim": sum(layer.latent), "head_dim_v": layer.latent.rank}
            return fields | widths | {"heads_kv": 1, "latent": True}
        if "kv_lora_rank" in kernel.problem.defaults:
            if layer.latent is None:
                raise Refusal(f"{kernel.name} needs an MLA model, and {self.name} is not one. Use flash for it.")
            widths = {"head_dim": layer.head_dim, "head_dim_v": layer.head_dim_v}
            return fields | widths | {"kv_lora_rank": layer.latent.rank, "rope_dim": layer.latent.rope}
        if self.indexer is None:
            raise Refusal(f"{kernel.name} needs a model with an indexer (index_n_heads), and {self.name} has none.")
        return {"heads_q": self.indexer[0], "head_dim": self.indexer[1]}


def share_heads(heads_q: int, heads_kv: int, devices: int) -> tuple[int, int]:
    """One device's heads under tensor parallelism. A KV head that cannot be divided is repeated."""

    def divides(count: int) -> bool:
        return heads_q % count == 0 and (heads_kv % count == 0 or count % heads_kv == 0)

    if devices < 1 or not divides(devices):
        usable = ", ".join(str(count) for count in range(1, heads_q + 1) if divides(count))
        raise InputError(f"tp {devices} does not divide {heads_q} query heads on {heads_kv} KV heads. Use {usable}.")
    return heads_q // devices, max(1, heads_kv // devices)
