"""PyTorch's `scaled_dot_product_attention`, computed tile by tile as a kernel would."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from numbers import Real
from typing import Any, NoReturn

import numpy as np

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError, Refusal, shown
from kernels_ref._api.attention import attention
from kernels_ref._api.masks import Piece, pieces, plain_pieces
from kernels_ref._calls.registry import KernelLike, load_kernel
from kernels_ref._calls.tensors import as_array, as_torch
from kernels_ref._kernel import ConfigLike
from kernels_ref.ir.formats import Array

# A score this far below the largest has a weight of 0, even in float64.
_VANISHING = 750.0


def sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    kernel: KernelLike = "flash",
    hardware: ChipLike | None = None,
    config: ConfigLike = None,
) -> Any:
    """`torch.nn.functional.scaled_dot_product_attention` by a kernel: tensors in, and a tensor of the query's type out.

    A mask may hide any keys, and is run as full, causal and windowed calls on the keys that are seen. Dropout, a mask
    that adds a bias, and a backward pass are refused.
    """
    torch = sys.modules.get("torch")
    tensors = {"query": query, "key": key, "value": value} | ({} if attn_mask is None else {"attn_mask": attn_mask})
    for name, tensor in tensors.items():
        if not (torch and isinstance(tensor, torch.Tensor)):
            raise InputError(f"{name} is a {type(tensor).__name__}, but sdpa takes tensors. For arrays, use attention.")
    if dropout_p:
        raise Refusal(
            f"dropout_p is {shown(dropout_p)}, but no kernel has dropout. Pass 0, or call the model's eval()."
        )
    if is_causal and attn_mask is not None:
        raise InputError("Both is_causal and attn_mask are given. Keep one: put the causal part in the mask.")
    if not (query.dtype == key.dtype == value.dtype and query.is_floating_point()):
        types = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise InputError(f"query, key and value hold {types}, but need one floating type. Convert them.")
    if scale is not None and not (isinstance(scale, Real) and math.isfinite(scale)):
        raise InputError(f"scale is {shown(scale)}, but should be a finite number.")

    q, k, v = (as_array(name, tensors[name]) for name in ("query", "key", "value"))
    shape, q, k, v = _four_axes(q, k, v, enable_gqa)
    scale = max(1, q.shape[3]) ** -0.5 if scale is None else float(scale)
    if scale <= 0:  # a kernel's scale is positive
        q, scale = (-q, -scale) if scale else (np.zeros_like(q), 1.0)
    run = partial(attention, kernel=load_kernel(kernel), hardware=hardware, config=config, scale=scale)
    if not (math.prod(shape) and k.shape[2]):
        out = np.zeros(shape, q.dtype)
    elif attn_mask is None:
        out = _by_pieces(run, q, k, v, [plain_pieces(q.shape[2], k.shape[2], is_causal)] * len(q))
    else:
        out = _masked(run, q, k, v, _fitted(as_array("attn_mask", attn_mask), (*shape[:-1], k.shape[2])), scale)
    return _forward_only(torch).apply(partial(as_torch, torch, out.reshape(shape)), *tensors.values())


def _four_axes(q: Array, k: Array, v: Array, grouped: bool) -> tuple[tuple[int, ...], Array, Array, Array]:
    """The output's shape, and the inputs as [batch, heads, seq, dim]. Heads that share K and V still do."""
    given = f"query, key and value have shapes {q.shape}, {k.shape} and {v.shape}"
    if min(q.ndim, k.ndim, v.ndim) < 2 + grouped or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        head = "heads, " * grouped
        raise InputError(f"{given}, but need [..., {head}L, E], [..., {head}S, E] and [..., {head}S, Ev].")
    axes = max(q.ndim, k.ndim, v.ndim)
    q, k, v = (x.reshape((1,) * (max(4, axes) - x.ndim) + x.shape) for x in (q, k, v))
    counts = [x.shape[-3] for x in (q, k, v)]
    heads = counts[0] if grouped or counts[0] != 1 else max(counts)
    if any(count not in (1, heads) and not (grouped and count and heads % count == 0) for count in counts):
        remedy = "Those of key and value must divide the query's." if grouped else "Pass enable_gqa=True."
        raise InputError(f"{given}, whose numbers of heads do not match. {remedy}")
    try:
        batch = np.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v)))
    except ValueError:
        raise InputError(f"{given}, whose batch axes do not broadcast. Make each equal, or 1.") from None

    def spread(x: Array, count: int) -> Array:
        x = x if x.shape[-3] == count else np.repeat(x, count // x.shape[-3], axis=-3)
        return np.broadcast_to(x, (*batch, *x.shape[-3:])).reshape(math.prod(batch), *x.shape[-3:])

    shared = math.lcm(*counts[1:])
    return (*batch, heads, q.shape[-2], v.shape[-1])[-axes:], spread(q, heads), spread(k, shared), spread(v, shared)


def _fitted(mask: Array, scores: tuple[int, ...]) -> Array:
    """A mask as [batch, heads or 1, queries, keys]."""
    if mask.dtype.kind in "iu":
        raise InputError(f"attn_mask holds {mask.dtype}, but should be boolean or floating. Pass attn_mask.bool().")
    try:
        whole = np.broadcast_to(mask, scores)
    except ValueError:
        raise InputError(f"attn_mask has shape {mask.shape}, which does not broadcast to {scores}.") from None
    whole = whole.reshape((1,) * (3 - whole.ndim) + scores)
    whole = whole.reshape(-1, *whole.shape[-3:])
    return whole[:, :1] if whole.strides[1] == 0 or (whole == whole[:, :1]).all() else whole


def _masked(run: Callable[..., Array], q: Array, k: Array, v: Array, mask: Array, scale: float) -> Array:
    if mask.dtype != bool:
        mask, swamped = _without_bias(mask, scale * _longest_row(q) * _longest_row(k), q.dtype == np.float64)
        q = np.where(swamped, np.zeros((), q.dtype), q)
    if mask.shape[1] > 1:  # each head has its own mask, so each becomes a sequence
        k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
        q, k, v, mask = (x.reshape(-1, 1, *x.shape[2:]) for x in (q, k, v, mask))
    return _by_pieces(run, q, k, v, [list(pieces(own)) for own in mask[:, 0]])


def _without_bias(mask: Array, reach: float, double: bool) -> tuple[Array, Array]:
    """The keys that an additive mask leaves, for scores within `reach` of 0, and the rows whose scores it swamps.

    PyTorch adds before it subtracts the maximum, so a row that is all `finfo.min` weighs every key alike.
    """
    added = mask.astype(np.float64)
    top = added.max(axis=-1, keepdims=True)
    with np.errstate(invalid="ignore"):
        seen = (added == top) & np.isfinite(top)
        hidden = (added == -np.inf) | (np.isfinite(top) & (top - added > 2 * reach + _VANISHING))
    if (biased := ~(seen | hidden)).any():
        place = np.unravel_index(biased.argmax(), biased.shape)
        raise Refusal(
            f"attn_mask adds {added[place]:g} to a score, and at most {top[place[:3]][0]:g} to those of its row. "
            "That is a bias, and kernels can only show a key or hide it. Use a boolean mask, or 0 and -inf."
        )
    return seen, np.abs(top) * 2.0 ** (-55 if double else -26) > reach


def _longest_row(x: Array) -> float:
    """Padding may hold anything, so what is not finite is left out."""
    norms = np.linalg.norm(x.astype(np.float64), axis=-1)
    return float(norms.max(initial=0, where=np.isfinite(norms)))


def _by_pieces(run: Callable[..., Array], q: Array, k: Array, v: Array, each: Sequence[Sequence[Piece]]) -> Array:
    """Pieces of one shape make one batch, since some kernels take no ragged one."""
    batches: dict[tuple[int, int, bool, int | None], list[tuple[int, Piece]]] = {}
    for sequence, own in enumerate(each):
        for piece in own:
            batches.setdefault((len(piece.queries), len(piece.keys), *piece[2:]), []).append((sequence, piece))
    out = np.zeros((*q.shape[:3], v.shape[3]), q.dtype)
    for (_, _, causal, window), members in batches.items():
        sequences = np.array([sequence for sequence, _ in members])[:, None]
        queries, keys = np.array([p.queries for _, p in members]), np.array([p.keys for _, p in members])
        gathered = (x[sequences, :, rows].swapaxes(1, 2) for x, rows in ((q, queries), (k, keys), (v, keys)))
        out[sequences, :, queries] = run(*gathered, causal=causal, window=window).swapaxes(1, 2)
    return out


@cache
def _forward_only(torch: Any) -> Any:
    """Keeps the output in the graph, so that a backward pass fails where it would otherwise skip attention."""

    class Sdpa(torch.autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(_: Any, output: Callable[[], Any], query: Any, *others: Any) -> Any:
            return output().to(query.device)

        @staticmethod
        def backward(*_: Any) -> NoReturn:
            raise Refusal("sdpa has no backward pass: the kernels are forward attention. Train with PyTorch's own.")

    return Sdpa
