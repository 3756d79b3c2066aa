"""What a Tenstorrent core does for one work item: online softmax over chunks of whole 32 x 32 tiles."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tensors import Block, Peer, View
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._library.softmax import Softmax, Style, Sweep, deliver
from kernels_ref._marks import EACH, Mark
from kernels_ref.ir.formats import Array

TILE = 32
MARKS = {
    "copy": Mark("Copying V out of K within the scratchpad", f"{EACH} elements", 500, 30),
    "rows": Mark("Updating the statistics of a row of tiles", "cycles a step", 5_000, 400),
    "fp32_acc": Mark("The slower body that fp32 accumulation selects", f"{EACH} scores", 2_000, 150),
    "forward": Mark("Passing a chunk on to the next core", f"{EACH} elements", 1_000, 40),
}


@dataclass(frozen=True, eq=False)
class TensixStyle(Style):
    fp32_acc: bool = False
    """The destination register holds half as many tiles, so scores take more trips through it."""
    latent_width: int = 0
    """The columns of K that are V, where there is no V to read."""
    holds_key: Callable[[Array], Array] | None = None
    """Which rows of the cache are keys, where others are the padding of pages."""


class Route(NamedTuple):
    """Where a core gets a tile (with no `source`, from memory), and the cores that it passes the tile on to."""

    source: Peer | None = None
    targets: tuple[Peer, ...] = ()


class Feed(NamedTuple):
    """What a core's reader brings in for each chunk."""

    k: View
    v: View | None
    route: Route = Route()
    mask: View | None = None
    """A mask in memory, 1 where a query sees a key. Without one, masks are built on the core."""


class Head(NamedTuple):
    """One KV head on a decode core. Its group's queries start at `row`."""

    feed: Feed
    to: View | Peer
    row: int = 0


def decode(
    core: Core,
    *,
    q: View,
    q_route: Route,
    heads: tuple[Head, ...],
    sweeps: tuple[Sweep, ...],
    children: tuple[Peer, ...],
    style: TensixStyle,
) -> None:
    """All query heads against each of this core's KV heads in turn. Only that head's own group is kept."""
    queries = _fetch(core, q, q_route.source, style)
    for worker in q_route.targets:  # each fetches its own copy, so this is no multicast
        core.send(worker, queries)
    core.mark("item")
    for feed, to, row in heads:
        state = _scan(core, queries, feed, sweeps, style)
        for child in children:
            state = state.receive(core, child, style)
        if isinstance(to, View):
            state = Softmax(*(tile.row_range(row, to.shape[0]) for tile in state))
        deliver(core, state, to, style)


def prefill(core: Core, *, q: View, feed: Feed, sweeps: tuple[Sweep, ...], to: View, style: TensixStyle) -> None:
    """One chunk of one head's queries, over every chunk of keys that it sees."""
    queries = core.load(q, max_open=style.max_open)
    core.mark("item")
    deliver(core, _scan(core, queries, feed, sweeps, style), to, style)


def _scan(core: Core, queries: Tile, feed: Feed, sweeps: tuple[Sweep, ...], style: TensixStyle) -> Softmax:
    state = Softmax.empty(core, queries.rows, style)
    for blocks, mask in sweeps:
        for block in core.loop(blocks, stages=style.stages):
            keys = _relay(core, feed.k[block], feed.route, style, is_k=True)
            seen = core.load(feed.mask[:, block], max_open=style.max_open) if mask and feed.mask else None
            core.mark("step")
            core.mark("rows", queries.rows * TILE)  # the statistics: one tile for each row of tiles
            scores = core.matmul(queries, keys.T, mode=style.mode)
            if style.softcap:
                scores = core.tanh(scores * (style.scale / style.softcap))
            if seen is not None:
                scores = core.apply(lambda scores, seen: np.where(seen, scores, -np.inf), scores, seen)
            elif mask:
                scores = core.mask(scores, mask, block)
            if style.holds_key:
                scores = _hide_padding(core, scores, block, style.holds_key)
            if style.fp32_acc:
                core.mark("fp32_acc", scores.size)
            state, weights = state.weigh(core, scores, style, style.softcap or style.scale)
            values = _relay(core, feed.v[block], feed.route, style) if feed.v else _values_in(core, keys, style)
            state = state.accumulate(core, weights, values, style)
    return state


def _hide_padding(core: Core, scores: Tile, block: Block, holds_key: Callable[[Array], Array]) -> Tile:
    return core.apply(lambda scores: np.where(holds_key(block.start + np.arange(block.size)), scores, -np.inf), scores)


def _fetch(core: Core, view: View, source: Peer | None, style: TensixStyle, is_k: bool = False) -> Tile:
    if source:
        return core.receive(source, view)[0]
    return core.load(view, order=style.k_order if is_k else "rows", max_open=style.max_open)


def _relay(core: Core, chunk: View, route: Route, style: TensixStyle, is_k: bool = False) -> Tile:
    tile = _fetch(core, chunk, route.source, style, is_k)
    if route.targets:
        # The next core has `stages` buffers for each of K and V, and works on one of them.
        core.send(route.targets, tile, room=2 * style.stages - 1)
        core.mark("forward", tile.size, reader=True)  # the handshake with the next core, and the write
    return tile


def _values_in(core: Core, keys: Tile, style: TensixStyle) -> Tile:
    """The first columns of a K chunk, copied into V's buffer."""
    values = keys.columns(0, style.latent_width)
    core.mark("copy", values.size)
    if padding := style.width_v - values.width:
        return core.join(values, core.full(values.rows, padding, format=values.format))
    return core.move(values, "scratch")
