"""Tenstorrent's prefill FlashAttention: Q chunks over cores, each of which reads all the keys that it sees."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Literal

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Mask, Peer, Tensor
from kernels_ref._frontends.tiles.work import Buffer, Items, Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Kernel, Switch, TileSize
from kernels_ref._kernels.tenstorrent import common as tt
from kernels_ref._kernels.tenstorrent.bodies import MARKS, TILE, Feed, Route, prefill
from kernels_ref._kernels.tenstorrent.chains import build_chains, chain_teams
from kernels_ref._kernels.tenstorrent.config import FIDELITIES, VENDOR_NAMES, TensixConfig
from kernels_ref._kernels.tenstorrent.dealing import Deal, Teams, deal_blocked, deal_pairs, spread, teams
from kernels_ref._kernels.tenstorrent.notes import NOTHING_TO_DO, shared_notes, unreal_cores, unreal_facts
from kernels_ref._kernels.tenstorrent.ttnn import for_prefill
from kernels_ref._library.copy import append_launches
from kernels_ref._library.tiling import MAX_TASKS, Tiling, cdiv, round_up
from kernels_ref._marks import Generation
from kernels_ref._vendor import Unragged
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention

Sharing = Literal["none", "chain", "multicast"]


class PrefillConfig(TensixConfig):
    tile_q: TileSize = Field(TILE, description="Query rows a chunk")
    tile_kv: TileSize = Field(TILE, description="Keys a chunk")
    order: Literal["pairs", "blocked"] = Field(
        "pairs", description="How Q chunks are dealt to cores; blocked selects the 2024 kernel"
    )
    multicast: Switch = Field(False, description="One core reads K and V for all that hold a query head of its group")


def plan(problem: Attention, config: PrefillConfig, chip: Chip) -> Plan:
    w, (cores, columns) = problem.workload, tt.offered_grid(config, chip)
    tt.check_types("tt-prefill", problem)
    for key, size in (("tile_q", config.tile_q), ("tile_kv", config.tile_kv)):
        if size % TILE:
            raise Refusal(f"{key} is {size}, but must be a multiple of {TILE}. Try {round_up(size, TILE)}.")
    generation = "tt-prefill" if config.order == "pairs" else "tt-prefill-2024"
    if not problem.sequences:
        return Plan([], {"cores": cores}, generation=generation, notes=[NOTHING_TO_DO])

    gang = cdiv(w.group, cdiv(w.group, cores)) if config.multicast else 1
    deal = _deal(problem, config, cores, gang)
    sharing, sharers = _sharing(problem, config, deal, chip, columns)
    style = tt.tensix_style(problem, config, max_open=tt.open_reads(cores // gang, TILE, w.dtype))
    tiling = Tiling(problem, config.tile_q, config.tile_kv, style=style)
    items = _items(tiling, config, deal, sharing, sharers)
    lists = np.bincount(deal.core)
    longest_list = int(lists.max())
    buffers = _buffers(tiling, config, longest_list) if chip.has("circular-buffers") else None
    unreal = unreal_cores(cores, chip)
    facts = {
        "cores_per_head": _most_cores_on_a_head(deal),
        "q_chunks_per_core": longest_list,
        "kv_sharing": sharing,
        "cores_per_kv_read": int(sharers.size.max()),
        "max_open_reads": style.max_open,
        **unreal_facts(unreal),
    }
    launch = Launch("attention", items, overlap=config.order == "pairs", columns=columns, buffers=buffers)
    notes = [
        *unreal.values(),
        *shared_notes(problem, config, chip, int(np.count_nonzero(lists))),
        *_notes(problem, config, chip, sharing),
    ]
    launches, what_if = [*append_launches(problem, chip), launch], bool(unreal) or config.multicast
    return Plan(launches, {"cores": cores}, facts, generation, notes=notes, what_if=what_if)


def _notes(problem: Attention, config: PrefillConfig, chip: Chip, sharing: Sharing) -> Iterator[str]:
    w = problem.workload
    if config.multicast:
        idle = " Here it has no effect, as no two cores want the same keys at once." if sharing == "none" else ""
        yield f"The real kernel has no multicast=true. This is what it would cost if it did.{idle}"
    if config.fp32_acc and not (config.order == "pairs" and chip.has("circular-buffers")):
        yield (
            "The cost of fp32_acc=true is known only for order=pairs on Tenstorrent's chips. Here it has no effect, "
            "unless the basis lends it that cost."
        )
    if len(problem.sequences) > 1:
        yield Unragged(
            "Tenstorrent's prefill is not known to take sequences of unequal lengths. This is what it would cost."
        )
    if w.page_size and w.page_size % TILE:
        yield (
            f"Pages of {w.page_size} keys do not fill tiles of {TILE} rows. They are counted here without padding, so "
            f"a real card moves more, if it takes them at all. Use page_size={round_up(w.page_size, TILE)}."
        )


def _deal(problem: Attention, config: PrefillConfig, cores: int, gang: int) -> Deal:
    """Each core's chunks. A `gang` of cores takes the same chunks of as many query heads of a group."""
    w = problem.workload
    chunks = -(-np.array(problem.q.lengths) // config.tile_q)
    check_item_count(int(chunks.sum()) * w.heads_q)
    rule = deal_pairs if config.order == "pairs" else deal_blocked
    return spread(rule(chunks, w.heads_kv * cdiv(w.group, gang), cores // gang, w.causal), w.group, gang)


def _sharing(
    problem: Attention, config: PrefillConfig, deal: Deal, chip: Chip, columns: int | None
) -> tuple[Sharing, Teams]:
    """Which chunks share one read of K and V, and how it gets from the first of them to the others."""
    w, noc = problem.workload, chip.noc
    if config.multicast:
        # Cores share when they are equally far down their lists and want the same keys.
        wanted = deal.chunk if w.causal else np.zeros_like(deal.chunk)
        sharers = teams(deal.sequence, deal.head // w.group, teams(deal.core).rank, wanted)
        return "multicast" if sharers.size.max() > 1 else "none", sharers
    plain = config.order == "pairs" and not (w.causal or w.window or w.page_size)
    chains = build_chains(deal, lambda core: noc.position(core, columns)[0] if noc else 0) if plain else []
    if not chains:
        return "none", teams(np.arange(len(deal.core)))
    at_once = columns and all(chain.can_multicast(columns) for chain in chains)
    return "multicast" if at_once else "chain", chain_teams(deal, chains)


def _items(tiling: Tiling, config: PrefillConfig, deal: Deal, sharing: Sharing, sharers: Teams) -> Items:
    """A team's items must have the same head, so with `multicast` that is the KV head, and tasks pick the rest."""
    problem, w = tiling.problem, tiling.problem.workload
    span = w.group if config.multicast else 1
    head, member = np.divmod(deal.head, span)
    team = np.where(sharers.size > 1, 1 + (deal.chunk * span + member)[sharers.first], 0)
    kinds, kind = list(problem.sequences), np.zeros(w.batch, np.int64)
    for number, sequences in enumerate(problem.sequences.values()):
        kind[sequences] = number

    share = w.group // span
    k = tt.tiled(problem.k, share=share)
    v = tt.tiled(problem.v or problem.k, w.head_dim_v, share=share)  # a latent cache is read again for V
    mask = _mask_tensor(problem).at(whole=True) if config.order == "blocked" else None
    sweeps = cache(lambda lengths, chunk: tiling.sweeps(lengths, chunk, tiling.blocks(lengths, chunk)))
    views = cache(lambda member: [tt.tiled(t, stride=span, offset=member) for t in (problem.q, problem.out)])
    route = cache(partial(_route, sharing))

    def task(kind: int, chunk: int, member: int, team: int, rank: int, size: int) -> Task:
        lengths = kinds[kind]
        q, out = (tiling.rows(view, lengths, chunk) for view in views(member))
        feed = Feed(k, v, route(rank, size), tiling.rows(mask, lengths, chunk) if mask else None)
        own = sweeps(lengths, chunk)
        return Task(prefill, rank=rank, team=team, q=q, feed=feed, sweeps=own, to=out, style=tiling.style)

    keys = (kind[deal.sequence], deal.chunk, member, team, sharers.rank, sharers.size)
    examples, numbers = np.unique(teams(*keys).first, return_inverse=True)
    check_item_count(len(examples), MAX_TASKS, "different tasks")
    tasks = tuple(task(*key) for key in zip(*(column[examples].tolist() for column in keys), strict=True))
    return Items(tasks, numbers, deal.sequence, head).on(deal.core)


def _route(sharing: Sharing, rank: int, size: int) -> Route:
    if sharing == "chain":
        return Route(Peer(rank - 1) if rank else None, (Peer(rank + 1),) if rank + 1 < size else ())
    return Route(source=Peer(0)) if rank else Route(targets=tuple(map(Peer, range(1, size))))


def _mask_tensor(problem: Attention) -> Tensor:
    """The 2024 kernel's mask, which the host prepares."""
    w = problem.workload

    def values(sequence: int, rows: Array, columns: Array) -> Array:
        queries, keys = w.queries[sequence], w.keys_each[sequence]
        low, high = Mask(keys, int(rows[0]), 1, keys - queries, w.causal, w.window).bounds(len(rows))
        return np.asarray((columns >= low[:, None]) & (columns < high[:, None]), np.float32)

    return Tensor("mask", (w.batch, 1, problem.q.shape[2], problem.k.shape[2]), "bf16", "input", constant=values)


def _buffers(tiling: Tiling, config: PrefillConfig, longest_list: int) -> dict[str, Buffer]:
    """The circular buffers of the program factory."""
    w, rows, keys = tiling.problem.workload, tiling.tile_q, tiling.tile_kv
    width, width_v = round_up(w.head_dim, TILE), tiling.style.width_v
    buffers = {
        "q": Buffer(rows, width, w.dtype, min(2, longest_list)),
        "k": Buffer(keys, width, w.kv_dtype, 2),
        "v": Buffer(keys, width_v, w.kv_dtype, 2),
        "scores": Buffer(rows, keys, "bf16"),
        "accumulators": Buffer(rows, width_v, "bf16", 2),
        "statistics": Buffer(rows, TILE, "bf16", 5),
        "constants": Buffer(TILE, TILE, "bf16", 2),
        "out": Buffer(rows, width_v, w.dtype),
    }
    if config.order == "blocked":
        return buffers | {"mask": Buffer(rows, keys, "bf16", 2)}
    buffers |= {"scratch": Buffer(TILE, TILE, "bf16"), "mask": Buffer(TILE, TILE, "bf16", _mask_tiles(tiling))}
    if config.fp32_acc:
        return buffers | {
            "scores": Buffer(rows, keys, "fp32"),
            "statistics": Buffer(rows, TILE, "bf16", 3),
            "fp32 statistics": Buffer(rows, TILE, "fp32", 2),
        }
    # The output leaves a strip at a time, through two buffers.
    return buffers | {"out": Buffer(TILE if rows // TILE % 2 else 2 * TILE, width_v, w.dtype, 2)}


def _mask_tiles(tiling: Tiling) -> int:
    """A tile that hides everything, and one for each kind of edge that can cross a tile."""
    w, lengths = tiling.problem.workload, [own.keys for own in tiling.problem.sequences]
    edges = [w.causal, bool(w.window), any(keys % TILE for keys in lengths)]
    return 1 + sum(edges) if any(edges) or any(keys % tiling.tile_kv for keys in lengths) else 0


def _most_cores_on_a_head(deal: Deal) -> int:
    visits = deal.take(teams(deal.sequence, deal.head, deal.core).rank == 0)
    return int(teams(visits.sequence, visits.head).size.max())


def space(problem: Attention, chip: Chip) -> Choices:
    def sizes(length: int) -> list[int]:
        return [n for n in (32, 64, 128, 256, 512, 1024) if n == TILE or n < 2 * length]

    return {"tile_q": sizes(problem.q.shape[2]), "tile_kv": sizes(problem.k.shape[2])}


KERNEL = Kernel(
    "tt-prefill",
    plan,
    PrefillConfig,
    home="wormhole-n150",
    runs_on=("wormhole", "blackhole"),
    summary="Tenstorrent's prefill FlashAttention: Q chunks over cores, causal ones in pairs",
    space=space,
    optional_space={"fidelity": FIDELITIES, "multicast": [False, True]},
    vendor_names=VENDOR_NAMES | {"tile_q": "q_chunk_size"},
    marks=MARKS,
    emit=for_prefill,
    partners=("tt-decode",),
    generations={
        "tt-prefill": Generation(
            ("exposed", "scores", "fp32_acc", "rows", "step", "item", "forward"),
            starts={"rows": 700, "step": 1_000, "item": 5_000, "fp32_acc": 250, "forward": 100},
        ),
        "tt-prefill-2024": Generation(("scores", "rescale", "item"), starts={"scores": 350, "rescale": 300}),
    },
)
