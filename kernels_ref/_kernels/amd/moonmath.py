"""MoonMath's bf16 forward attention for CDNA3: a V pre-pass, one workgroup a core, and a split of the last round."""

from functools import cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal, shown
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Config, Count, Kernel, Switch, TileSize
from kernels_ref._kernels.amd.workgroups import PACK_INSTRUCTIONS, attend_parked, rescaling_share, same_order, swizzled
from kernels_ref._library.copy import copy
from kernels_ref._library.idle_keys import idle_keys
from kernels_ref._library.tiling import MAX_TASKS, Tiling, cdiv, cut, round_up, shrinking, style_for
from kernels_ref._marks import Generation
from kernels_ref.ir.formats import Rounding
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import refuse_fields
from kernels_ref.problems.workload import Whole

_WIDTH = 128
_WAVES = 8
_TILE_KV = 64
_Q_TILE_ROWS = 16
_HELD_Q_TILES = 2
_PRE_PASS_ROWS = 64
# Integer instructions that round one value: add a half, and for ties to even, find the last kept bit.
_ROUNDING_INSTRUCTIONS = {"rtz": 0, "rtna": 1, "rtne": 2}


class MoonMathConfig(Config):
    rounding: Rounding = Field("rtne", description="How weights and outputs are rounded to bf16")
    tail_split: Switch = Field(True, description="Split the keys of the last, partly filled round of workgroups")
    swizzle: Switch = Field(True, description="Keep each head on one die, in calls whose tail is not split")
    q_tiles: Annotated[Whole, Field(ge=2, le=3)] = Field(
        3, description="16-row Q tiles a wave: two in registers, and a third parked in the scratchpad"
    )
    v_place: Literal["l1", "lds"] = Field(
        "l1", description="V goes through L1 to registers, after a pre-pass; or through the scratchpad, like K"
    )
    waves: Count | None = Field(None, description="Waves a workgroup; by default up to 8, as fit")
    tile_kv: TileSize | None = Field(None, description="Keys a step; by default up to 64, as fit")


def plan(problem: Attention, config: MoonMathConfig, chip: Chip) -> Plan:
    _refuse_unsupported(problem)
    waves, tile_kv = _fitting(problem, config, chip)
    groups = _Workgroups(problem, config, waves, tile_kv)
    tiling, lengths = groups.tiling, groups.lengths
    items = tiling.items(lambda _: [groups.task(tiling, tile) for tile in range(tiling.tiles(lengths))])

    tail = len(items) % chip.cores
    offered = tail_parts(tail, len(groups.blocks), chip.cores)
    parts, heads = offered if config.tail_split else 1, len(items) // len(items.tasks)
    swizzle, by_die = config.swizzle and parts == 1, swizzled(heads, len(items.tasks), chip.dispatch_domains)
    if swizzle:
        items = items.take(by_die)
    whole = len(items) - tail * (parts > 1)

    launches = [groups.pre_pass()] if config.v_place == "l1" else []
    launches.append(Launch("attention", items.take(np.arange(whole)), overlap=True, resident=1))
    if parts > 1:
        launches += groups.split(items.take(np.arange(whole, len(items))), parts, chip)
    facts = {
        "tile_q": tiling.tile_q,
        "workgroups": len(items),
        "tail_workgroups": tail,
        "tail_parts": parts,
        "swizzled": swizzle,
    }
    unmoved = np.array_equal(by_die, np.arange(len(items))) and same_order(heads, chip)
    notes = idle_keys(
        config,
        tail_split=offered == 1
        and f"MoonMath's rule does not split a last round of {tail} workgroups with {len(groups.blocks)} steps each",
        swizzle=unmoved or (parts > 1 and "a call whose tail is split keeps the plain order; see tail_split"),
    )
    return Plan(launches, {"waves": waves, "tile_kv": tile_kv}, facts, notes=notes)


def tail_parts(tail: int, steps: int, cores: int) -> int:
    """The parts that MoonMath cuts each of `tail` workgroups into: the fewest that give the fewest steps in series."""
    if not 0 < tail <= 0.95 * cores or steps < 48:
        return 1
    most = min(2 * cores // tail, steps // 4)
    return min(range(1, most + 1), key=lambda parts: cdiv(tail * parts, cores) * cdiv(steps, parts))


class _Workgroups:
    """The tasks of one call. Every sequence has the same lengths, so every head shares them."""

    def __init__(self, problem: Attention, config: MoonMathConfig, waves: int, tile_kv: int) -> None:
        style = style_for(
            problem,
            rereads=waves,
            rounding=config.rounding,
            convert_instructions=PACK_INSTRUCTIONS + _ROUNDING_INSTRUCTIONS[config.rounding],
            v_space="registers" if config.v_place == "l1" else "scratch",
        )
        self.tiling = Tiling(problem, waves * config.q_tiles * _Q_TILE_ROWS, tile_kv, style=style)
        (self.lengths,) = problem.sequences
        self.blocks = self.tiling.blocks(self.lengths, 0)
        self._held = waves * _HELD_Q_TILES * _Q_TILE_ROWS
        self._rescaling = cache(lambda steps: rescaling_share(steps, _Q_TILE_ROWS))
        w, padded = problem.workload, round_up(self.lengths.keys, _PRE_PASS_ROWS)
        self._packed = Tensor("v_packed", (w.batch, w.heads_kv, padded, _WIDTH), w.kv_dtype)
        self._v = problem.cache[-1].at()
        self._values = self._packed.at(whole=_PRE_PASS_ROWS % tile_kv == 0) if config.v_place == "l1" else self._v

    def task(self, tiling: Tiling, tile: int, blocks: range | None = None, part: int | None = None) -> Task:
        """A query tile over some blocks of keys, or all. With `part`, it leaves a partial result."""
        blocks = self.blocks if blocks is None else blocks
        plain = tiling.task(self.lengths, tile, blocks, part=part).arguments
        q: View = plain["q"]
        rows = min(tiling.tile_q, self.lengths.queries - tile * tiling.tile_q)
        held, spare = min(rows, self._held), tiling.tile_q - self._held
        return Task(
            attend_parked,
            q=q.rows(0, held, tile=self._held),
            parked=q.rows(held, rows - held, tile=spare) if spare else None,
            v=self._values,
            rescaling=self._rescaling(len(blocks)),
            **{name: plain[name] for name in ("k", "sweeps", "to", "style")},
        )

    def pre_pass(self) -> Launch:
        """V is rewritten in the order that the matrix unit takes it, so that waves can load it as it lies."""
        keys, rows, packed = self.lengths.keys, _PRE_PASS_ROWS, self._packed.at()
        check_item_count(cdiv(keys, rows), MAX_TASKS, "tiles of V in a sequence")
        tasks = [
            Task(copy, pairs=((self._v.rows(start, min(rows, keys - start), tile=rows), packed.rows(start, rows)),))
            for start in range(0, keys, rows)
        ]
        return Launch("pre-pass", Items.grid(tasks, *self._packed.shape[:2]))

    def split(self, tail: Items, parts: int, chip: Chip) -> list[Launch]:
        """The launch that runs the tail's workgroups in parts, and the one that merges those."""
        tiling, runs = self.tiling.with_parts(parts), cut(self.blocks, parts)
        places = list(zip(tail.task.tolist(), tail.sequence.tolist(), tail.head.tolist(), strict=True))
        tiles = set(tail.task.tolist())
        pieces = {tile: [self.task(tiling, tile, run, part) for part, run in enumerate(runs)] for tile in tiles}
        merges = {tile: tiling.merge_tasks(self.lengths, tile, parts, chip) for tile in tiles}

        def items(tasks: dict[int, list[Task]]) -> Items:
            return Items.of((task, sequence, head) for tile, sequence, head in places for task in tasks[tile])

        return [Launch("tail", items(pieces), overlap=True, resident=1), Launch("merge", items(merges))]


def _fitting(problem: Attention, config: MoonMathConfig, chip: Chip) -> tuple[int, int]:
    """The waves and the keys a step at which the shipped design fits, so that weighing a choice moves nothing else."""
    for size in shrinking((_WAVES, _TILE_KV), (config.waves, config.tile_kv)):
        groups = _Workgroups(problem, MoonMathConfig.parse({}), *size)
        if occupancy(groups.task(groups.tiling, 0), chip):
            break
    return size


def _refuse_unsupported(problem: Attention) -> None:
    w = problem.workload
    refuse_fields(w, ("causal", "window", "softcap", "page_size", "latent", "shared_prefix", "kv_append"), "moonmath")
    for name, wanted in (("dtype", "bf16"), ("kv_dtype", "bf16"), ("head_dim", _WIDTH), ("head_dim_v", _WIDTH)):
        if (value := getattr(w, name)) != wanted:
            raise Refusal(f"moonmath takes only {name} {wanted}, not {value}. Set {name} to {wanted}, or use flash.")
    if w.heads_kv != w.heads_q:
        raise Refusal(
            f"moonmath has no GQA: heads_kv {w.heads_kv} must equal heads_q {w.heads_q}. Raise it, or use aiter-v3."
        )
    for name, lengths in (("seq_q", w.queries), ("seq_kv", w.keys_each)):
        if len(set(lengths)) > 1:
            raise Refusal(
                f"moonmath takes no ragged batch, but {name} is {shown(lengths)}. Give one length, or use aiter-v3."
            )
        if not lengths[0]:
            raise Refusal(f"moonmath takes no empty sequence, but {name} is 0. Give 1 or more, or use aiter-v3.")


KERNEL = Kernel(
    "moonmath",
    plan,
    MoonMathConfig,
    home="mi300x",
    runs_on=("gfx942",),
    summary="MoonMath's bf16 forward attention for MI300X: two wave groups a phase apart, and a tail KV split",
    defaults={"dtype": "bf16"},
    space={"tail_split": [True, False], "swizzle": [True, False], "q_tiles": [2, 3], "v_place": ["l1", "lds"]},
    optional_space={"rounding": ["rtne", "rtna", "rtz"], "waves": [4, 8], "tile_kv": [32, 64]},
    compiled=("tail_split", "swizzle", "q_tiles", "v_place", "waves", "tile_kv"),
    generations={"moonmath": Generation(("exposed", "item", "step", "power"))},
)
