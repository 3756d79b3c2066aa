"""SGLang's top-k: one thread block for each query, which reads its row of scores twice."""

from functools import partial

from pydantic import Field

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Blocks, Mask
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Series, Task, check_item_count, even_runs
from kernels_ref._kernel import Config, Kernel, Stages, TileSize
from kernels_ref._kernels.top_k.bodies import pass_through, select
from kernels_ref._marks import EACH, Generation, Mark
from kernels_ref.ir.formats import Array
from kernels_ref.problems.top_k import TopK

# Two thread blocks of 1,024 threads fill an SM.
_RESIDENT = 2


class TopKConfig(Config):
    tile_kv: TileSize = Field(4096, description="Scores that a thread block has in flight: four a thread")
    stages: Stages = Field(1, description="Buffers for those scores")


def plan(problem: TopK, config: TopKConfig, chip: Chip) -> Plan:
    scores, out, top_k = problem.scores.at(), problem.out.at(), problem.top_k
    order = Mask(problem.columns)

    def task(seen: Array, token: int) -> Task:
        keys, row = int(seen[token]), out.rows(token, 1)
        if keys <= top_k:
            return Task(pass_through, blocks=Blocks(0, keys, top_k, at_least=1), order=order, out=row)
        own, blocks = scores.rows(token * problem.columns, problem.columns), Blocks(0, keys, config.tile_kv)
        return Task(select, scores=own, blocks=blocks, order=order, out=row, stages=config.stages)

    check_item_count(problem.tokens)
    parts = []
    for lengths, sequences in problem.sequences.items():
        seen = problem.seen(lengths)
        tasks = [Series(partial(task, seen), run) for run in even_runs(seen, seen - top_k)]
        parts.append(Items.grid(tasks, sequences, 1))
    items = Items.join(parts)
    items = items.take(items.sequence.argsort(kind="stable"))
    return Plan([Launch("select", items, resident=min(_RESIDENT, chip.resident))], facts={"rows": len(items)})


KERNEL = Kernel(
    "top-k",
    plan,
    TopKConfig,
    home="h100",
    runs_on=("sm80", "sm89", "sm90", "sm100", "sm103", "sm120"),
    summary="SGLang's selection of each query's top_k keys, by a radix pass over its scores",
    problem=TopK,
    takes=("top_k",),
    space={"tile_kv": [1024, 2048, 4096, 8192], "stages": [1, 2]},
    marks={
        "binned": Mark("Atomic adds that meet in a bin", f"{EACH} scores", 2_000, 50, vector=True),
        "sift": Mark("Every warp's part in the rounds that sift a bin", "cycles", 30_000, 1_000, vector=True),
    },
    compiled=("tile_kv", "stages"),
    generations={"top-k": Generation(("item", "binned", "sift", "finish"), ())},
)
