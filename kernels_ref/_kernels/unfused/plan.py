"""The baseline that FlashAttention replaces: a matmul, a softmax and a matmul, with the scores in memory between."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from hwspecs.support.units import format_bytes
from kernels_ref._frontends.tiles.skeleton import needs
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Tensor, View
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.tenstorrent.config import FIDELITIES, Fidelity
from kernels_ref._kernels.tenstorrent.notes import NOTHING_TO_DO, fidelity_notes
from kernels_ref._kernels.unfused.bodies import long_softmax, score, softmax, transpose, weigh
from kernels_ref._kernels.unfused.stored_scores import StoredScores, score_format
from kernels_ref._library.copy import append_launches
from kernels_ref._library.softmax import Style
from kernels_ref._library.tiling import MAX_TASKS, cdiv, cut, round_up, style_for
from kernels_ref._marks import Generation
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.workload import Length

MAX_SLICES = 1_024
_SLICE = 512
_STAGES = 2
_TILES = (128, 64, 32, 16, 8, 4, 2, 1)
_SOFTMAX_ROWS = (32, 16, 8)


class UnfusedConfig(Config):
    scores: Literal["dram", "l1"] = Field("dram", description="Where scores wait: in DRAM, or sharded over the cores")
    slice_q: Length = Field(_SLICE, description="Query tokens whose scores exist at once")
    tile_q: TileSize | None = Field(None, description="Query rows a matmul tile; by default up to 128, as fits")
    tile_kv: TileSize | None = Field(None, description="Keys a matmul block; by default up to 128, as fits")
    stages: Stages = Field(_STAGES, description="Buffers for each operand that streams")
    cores: Count | None = Field(None, description="Cores to use; by default all")
    transpose_k: Switch = Field(True, description="A first launch writes K's transpose, for the matmul to read")
    fidelity: Fidelity | None = Field(
        None, description="On chips that have it; by default hifi2, or hifi4 for fp32 and fp64"
    )


def plan(problem: Attention, config: UnfusedConfig, chip: Chip) -> Plan:
    w, tokens = problem.workload, problem.q.shape[2]
    if (slices := cdiv(tokens, config.slice_q)) > MAX_SLICES:
        raise Refusal(
            f"{tokens:,} query tokens make {slices:,} slices of {config.slice_q}; the limit is {MAX_SLICES:,}. "
            f"Raise slice_q to {cdiv(tokens, MAX_SLICES)} or more."
        )
    fidelity = config.fidelity or _default_fidelity(w.dtype)
    style = style_for(problem, stages=config.stages, mode=fidelity)
    steps = _Steps(problem, config, style, config.cores or chip.cores, _scores(problem, config, chip)).fitted(chip)
    check_item_count(steps.task_count(), MAX_TASKS, "different tasks")

    def launch(name: str, tasks: Callable[[Lengths, range], list[Task]], start: int, heads: int) -> Launch:
        parts = [
            Items.grid(tasks(lengths, range(start, min(start + config.slice_q, lengths.queries))), sequences, heads)
            for lengths, sequences in problem.sequences.items()
            if start < lengths.queries
        ]
        return Launch(name, Items.join(parts), cores=steps.cores)

    launches = append_launches(problem, chip)
    if config.transpose_k:
        launches.append(launch("transpose", lambda lengths, _: steps.transposes(lengths), 0, w.heads_kv))
    for start in range(0, tokens, config.slice_q):
        for name, tasks in (("scores", steps.products), ("softmax", steps.softmaxes), ("output", steps.outputs)):
            launches.append(launch(name, tasks, start, w.heads_q))
    chosen = {"tile_q": steps.tile_q, "tile_kv": steps.tile_kv, "cores": steps.cores, "fidelity": fidelity}
    facts = {"slices": slices, "scores_bytes": steps.scores.size, "softmax_passes": 1 if steps.whole_rows else 2}
    notes = list(_notes(steps, launches, chip)) if problem.sequences else [NOTHING_TO_DO]
    return Plan(launches, chosen, facts, notes=notes)


def _default_fidelity(dtype: str) -> str:
    return "hifi4" if FORMATS[dtype].bits > 16 else "hifi2"


def _notes(steps: "_Steps", launches: list[Launch], chip: Chip) -> Iterator[str]:
    config, dtype = steps.config, steps.problem.workload.dtype
    tokens, keys = map(max, zip(*steps.problem.sequences, strict=True))
    if config.fidelity not in (None, _default_fidelity(dtype)):
        yield from fidelity_notes(steps.style.mode, dtype, chip)
    if config.slice_q != _SLICE and tokens < config.slice_q and tokens <= _SLICE:
        yield f"slice_q={config.slice_q} has no effect: one slice already holds all {tokens} query tokens."
    if config.stages != _STAGES and keys <= steps.tile_kv:
        yield f"stages={config.stages} changes only the room that tiles take: one block holds all {keys} keys."
    if (most := max(len(launch.items) for launch in launches)) < steps.cores < chip.cores:
        yield f"cores={steps.cores} offers more cores than this call has work for: it uses {most}."


def _scores(problem: Attention, config: UnfusedConfig, chip: Chip) -> Tensor:
    """One slice's scores. Each slice uses the same place."""
    batch, heads, tokens, _ = problem.q.shape
    shape = (batch, heads, min(config.slice_q, tokens), problem.k.shape[2])
    scores = Tensor("scores", shape, score_format(problem.workload.dtype), on_chip=config.scores == "l1")
    if scores.on_chip and scores.size >= (room := chip.cores * chip.capacity("scratch")):
        rows = int(shape[2] * room / 2 / scores.size)  # half the room stays free for the tiles
        raise Refusal(
            f"The scores of {shape[2]} query tokens take {format_bytes(scores.size)}, but all of {chip.name}'s "
            f"{chip.memory_name('scratch')} holds {format_bytes(room)}. "
            f"Set scores=dram{f', or slice_q={1 << rows.bit_length() - 1}' if rows else ''}."
        )
    return scores


@dataclass(frozen=True)
class _Steps:
    """Each operation's tasks, for one head of a sequence and the `tokens` of one slice."""

    problem: Attention
    config: UnfusedConfig
    style: Style
    cores: int
    scores: Tensor
    tile_q: int = 1
    tile_kv: int = 1
    softmax_rows: int = 1
    whole_rows: bool = True

    def transposes(self, lengths: Lengths) -> list[Task]:
        runs = self._runs(lengths, self.problem.workload.heads_kv)
        source, target = self.problem.k.at(), self._k_t.at()
        return [Task(transpose, source=source, target=target, blocks=run, style=self.style) for run in runs]

    def products(self, lengths: Lengths, tokens: range) -> list[Task]:
        w, transposed = self.problem.workload, self.config.transpose_k
        k = (self._k_t if transposed else self.problem.k).at(share=w.group)
        runs = self._runs(lengths, w.heads_q * cdiv(len(tokens), self.tile_q))
        return [
            Task(score, q=q, k=k, transposed=transposed, scores=scores, blocks=run, style=self.style)
            for _, q, scores in self._tiles(self.problem.q, tokens, self.tile_q)
            for run in runs
        ]

    def softmaxes(self, lengths: Lengths, tokens: range) -> list[Task]:
        w, (queries, keys) = self.problem.workload, lengths
        body, size = (softmax, keys) if self.whole_rows else (long_softmax, self.tile_kv)
        masked = w.causal or w.window or keys % size
        return [
            Task(
                body,
                scores=scores,
                blocks=Blocks(0, keys, size),
                mask=Mask(keys, first, 1, keys - queries, w.causal, w.window) if masked else None,
                style=self.style,
            )
            for first, _, scores in self._tiles(self.problem.q, tokens, self.softmax_rows)
        ]

    def outputs(self, lengths: Lengths, tokens: range) -> list[Task]:
        problem, w = self.problem, self.problem.workload
        v = (problem.v or problem.k).at(share=w.group).columns(0, w.head_dim_v)
        return [
            Task(weigh, scores=scores, v=v, out=out, blocks=Blocks(0, lengths.keys, self.tile_kv), style=self.style)
            for _, out, scores in self._tiles(problem.out, tokens, self.tile_q)
        ]

    def task_count(self) -> int:
        """Nearly: it leaves out tiles that are cut along the keys, which happens only where there are few."""
        return sum(2 * cdiv(n, self.tile_q) + cdiv(n, self.softmax_rows) for n, _ in self.problem.sequences)

    def fitted(self, chip: Chip) -> "_Steps":
        """The largest tiles that fit beside a core's share of the scores; or else the smallest."""
        config, tokens = self.config, max(1, self.scores.shape[2])
        tallest = round_up(tokens, min(16, chip.rate("matmul", self.style.format).shape[0]))
        sizes = [(config.tile_q or min(n, tallest), config.tile_kv or n) for n in _TILES]
        if not self.problem.sequences:
            return replace(self, tile_q=sizes[0][0], tile_kv=sizes[0][1])
        longest, one = max(self.problem.sequences, key=lambda lengths: lengths.keys), range(1)
        shard = cdiv(self.scores.size, chip.cores) if self.scores.on_chip else 0

        def fit(*tasks: Task) -> bool:
            peaks = [peak for task in tasks for peak in needs(task, chip).items()]
            return all(peak.bytes + shard * (space == "scratch") <= chip.capacity(space) for space, peak in peaks)

        for tile_q, tile_kv in sizes:
            steps = replace(self, tile_q=tile_q, tile_kv=tile_kv)
            if fit(steps.products(longest, one)[0], *steps.outputs(longest, one), steps.transposes(longest)[0]):
                break
        for rows, whole in [*((n, True) for n in _SOFTMAX_ROWS), *((n, False) for n in _TILES[2:])]:
            steps = replace(steps, softmax_rows=min(rows, tokens), whole_rows=whole)
            if fit(*steps.softmaxes(longest, one)):
                break
        return steps

    def _tiles(self, tensor: Tensor, tokens: range, height: int) -> Iterator[tuple[int, View, View]]:
        """Each tile's first token, its rows of Q or the output, and its rows of the scores."""
        whole, scores = tensor.at(), self.scores.at()
        for first in tokens[::height]:
            rows = min(height, tokens.stop - first)
            yield first, whole.rows(first, rows, tile=height), scores.rows(first - tokens.start, rows, tile=height)

    def _runs(self, lengths: Lengths, tiles: int) -> list[Blocks]:
        """The keys, cut so that every core has work even if a sequence has few `tiles`."""
        size, parts = self.tile_kv, self.cores // (tiles * self.problem.workload.batch)
        runs = cut(range(cdiv(lengths.keys, size)), parts)
        return [Blocks(run.start * size, min(run.stop * size, lengths.keys), size) for run in runs]

    @cached_property
    def _k_t(self) -> Tensor:
        """A block format shares exponents along rows, so its transpose is widened to stay exact."""
        k = self.problem.k
        batch, heads, keys, width = k.shape
        return Tensor("k_t", (batch, heads, width, keys), "bf16" if FORMATS[k.format].scaled else k.format)


def space(problem: Attention, chip: Chip) -> Choices:
    tokens = problem.q.shape[2]
    return {
        "slice_q": [n for n in (32, 128, 512, 2048) if n == 32 or n < 4 * tokens],
        "tile_q": [n for n in (16, 32, 64, 128, 256) if n == 16 or n < 2 * tokens],
        "tile_kv": [32, 64, 128, 256],
        "scores": ["dram", "l1"] if chip.noc else ["dram"],
    }


KERNEL = Kernel(
    "unfused",
    plan,
    UnfusedConfig,
    home="wormhole-n150",
    summary="The baseline: separate matmul, softmax and matmul launches, with the scores in memory",
    problem=StoredScores,
    space=space,
    optional_space={"fidelity": FIDELITIES},
    generations={"unfused": Generation()},
)
