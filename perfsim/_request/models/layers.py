"""A model as a list of layers, each with its own shape and caches."""

from dataclasses import dataclass
from typing import NamedTuple

from hwspecs.support.errors import InputError, Refusal


class Latent(NamedTuple):
    """MLA's cache: `rank + rope` elements a token, which all heads share."""

    rank: int
    rope: int


class Pool(NamedTuple):
    """Compressed rows beside a window: one for every `ratio` tokens. A query reads `top_k` of them, or all."""

    ratio: int
    top_k: int | None


class Indexer(NamedTuple):
    """The logits that pick keys for sparse attention. It caches a key of `width` for every `ratio` tokens."""

    heads: int | None
    width: int
    ratio: int


class Cache(NamedTuple):
    """A row of `elements` for every `ratio` tokens, of all tokens or of the latest `window`."""

    elements: int
    window: int | None = None
    ratio: int = 1
    parts: int = 1
    """The keys and values in a row, each of which may have a scale of its own."""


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
    v_in_k: bool = False
    """V is the first columns of K, and takes no room of its own."""
    pool: Pool | None = None
    indexer: Indexer | None = None
    cache_owner: int | None = None
    """The earlier layer whose K and V it reads, if it keeps none itself."""
    top_k: int | None = None
    """The keys that a query attends to, of those that an indexer has scored."""
    sinks: bool = False
    chunked: bool = False
    """Its `window` is a chunk, which begins anew at each multiple."""
    caveat: str = ""
    """What it has that is timed as something else, by any kernel."""

    @property
    def row(self) -> int:
        """The elements of one token's K and V."""
        if self.latent:
            return sum(self.latent)
        return self.heads_kv * (self.head_dim + (0 if self.v_in_k else self.head_dim_v))

    @property
    def caches(self) -> list[Cache]:
        """All that it keeps."""
        parts = 1 if self.latent else self.heads_kv * (1 if self.v_in_k else 2)
        own = [
            Cache(self.row, self.window, 1, parts),
            *([Cache(self.row, None, self.pool.ratio, parts)] if self.pool else []),
        ]
        index = [Cache(self.indexer.width, ratio=self.indexer.ratio)] if self.indexer else []
        return (own if self.cache_owner is None else []) + index

    @property
    def selects(self) -> int | None:
        """How many of the scored keys, or of the compressed rows, a query reads."""
        return self.pool.top_k if self.pool else self.top_k

    @property
    def features(self) -> list[str]:
        """The workload fields that it needs, and that a kernel may lack."""
        has = {"top_k": self.selects, "sinks": self.sinks, "attention_chunk": self.chunked}
        return [name for name, own in has.items() if own]

    @property
    def cached_elements(self) -> float:
        """What one token adds to its caches, before any window is full."""
        return sum(cache.elements / cache.ratio for cache in self.caches)

    @property
    def kind(self) -> str:
        span = f"top {self.top_k} keys" if self.top_k else "full attention"
        span = span if self.window is None else f"{'chunks' if self.chunked else 'window'} of {self.window}"
        return f"{span}, and a row for every {self.pool.ratio} tokens" if self.pool else span


@dataclass(frozen=True)
class Model:
    """A layer that is not softmax attention is a phrase that says what it is."""

    name: str
    layers: tuple[Layer | str, ...]
    unmodelled: tuple[str, ...] = ()
    causal: bool = True
    """A model that is not causal keeps no KV cache either."""

    @property
    def attending(self) -> dict[int, Layer]:
        """The layers of softmax attention, by number."""
        return {number: layer for number, layer in enumerate(self.layers) if isinstance(layer, Layer)}

    @property
    def notes(self) -> list[str]:
        return [f"Of {self.name}, {what}." for what in self.unmodelled]

    def pick(self, number: int | None) -> tuple[int, Layer]:
        """A layer by its number; by default, the first that can see all keys, or else the first of any."""
        attending = list(self.attending.items())
        if not attending:
            kinds = " or ".join(map(str, list(dict.fromkeys(self.layers))[:5]))
            raise Refusal(f"{self.name} has no softmax attention that can be read: its layers have {kinds}.")
        if number is None:
            return min(
                attending, key=lambda entry: (entry[1].window is not None, not (entry[1].pool and entry[1].pool.top_k))
            )
        if not 0 <= number < len(self.layers):
            raise InputError(f"{self.name} has layers 0 to {len(self.layers) - 1}, and no layer {number}. Pick one.")
        if isinstance(layer := self.layers[number], str):
            raise Refusal(
                f"Layer {number} of {self.name} has {layer}, so there is nothing to simulate. "
                f"Layer {attending[0][0]} has softmax attention."
            )
        return number, layer
