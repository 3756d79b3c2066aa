"""Computing a schedule's output, item by item."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from kernels_ref._calls.prepare import Schedule, Scheduled
from kernels_ref._executor.memory import Memory
from kernels_ref._executor.teams import Team
from kernels_ref._frontends.tiles.recorder import Recorder
from kernels_ref._frontends.tiles.skeleton import Recorded, Skeleton, run_body, source_of
from kernels_ref._frontends.tiles.tensors import Peer, View
from kernels_ref.ir.errors import KernelError
from kernels_ref.ir.formats import Array
from kernels_ref.problems.problem import Arrays

DIFFERS = "its operations with values differ from the folded ones"


@dataclass
class _Item:
    """Memory and messages as one work item sees them."""

    memory: Memory
    sequence: int
    head: int
    rank: int
    team: Team

    def load(self, view: View) -> Array:
        return self.memory.load(view, self.sequence, self.head)

    def store(self, view: View, value: Array) -> None:
        self.memory.store(view, self.sequence, self.head, value)

    def send(self, rank: int, values: Sequence[Array]) -> None:
        self.team.send(self.rank, rank, values)

    def receive(self, rank: int) -> Sequence[Array]:
        return self.team.receive(rank, self.rank)


def compute(schedule: Schedule, arrays: Arrays, *, watch: bool = False) -> tuple[Array, Schedule]:
    """The output, in the user's layout.

    With `watch`, the run is recorded, and the schedule that comes back holds just what this run did.
    """
    problem = schedule.problem
    memory = Memory(problem.memory(arrays))
    shape = problem.output_shape
    memory.arrays["out"] = np.zeros(shape, "f8" if problem.output_format == "fp64" else "f4")
    memory.written["out"] = np.zeros(shape, bool)
    wanted = np.broadcast_to(problem.must_write(), shape)
    memory.arrays["out"][wanted] = np.nan
    launches = [_launch(launch, memory, watch) for launch in schedule.launches]
    missing = wanted & ~memory.written["out"]
    if missing.any():
        first = ", ".join(map(str, np.unravel_index(missing.argmax(), shape)))
        writer = launches[-1].tasks[0].task.body if launches else schedule.kernel.plan
        raise KernelError(
            f"{source_of(writer)}: {missing.sum():,} elements of the output were never written; the first is "
            f"out[{first}]. Check that the body stores its result, and that the items cover every row."
        )
    return problem.output(problem.complete(memory.arrays["out"], arrays)), replace(schedule, launches=launches)


def _launch(scheduled: Scheduled, memory: Memory, watch: bool) -> Scheduled:
    items, tasks = scheduled.launch.items, list(scheduled.tasks)
    talks = [any(isinstance(slot, Peer) for slot in recorded.slots) for recorded in tasks]

    def run(index: int, item: _Item) -> None:
        recorded = tasks[index]
        recorder = Recorder(folding=False) if watch else None
        run_body(recorded.task, recorder, item)
        if recorder and recorder.parts != recorded.expanded():
            tasks[index] = Recorded(recorded.task, Skeleton(recorder, DIFFERS), recorded.slots)

    teams: dict[tuple[int, int, int], tuple[Team, dict[int, Callable[[], None]]]] = {}
    alone = Team("no team")
    for index, sequence, head in zip(items.task.tolist(), items.sequence.tolist(), items.head.tolist(), strict=True):
        task = tasks[index].task
        if not any(talks):
            run(index, _Item(memory, sequence, head, task.rank, alone))
            continue
        key = (sequence, head, task.team)
        if key not in teams:
            teams[key] = Team(f"team {task.team} of sequence {sequence}, head {head}"), {}
        team, members = teams[key]
        if task.rank not in members:
            members[task.rank] = partial(run, index, _Item(memory, sequence, head, task.rank, team))
        elif talks[index]:
            raise KernelError(
                f"{source_of(task.body)}: two items of one team have rank {task.rank}. Number them apart."
            )
        else:
            run(index, _Item(memory, sequence, head, task.rank, alone))
    for team, members in teams.values():
        team.run(members)
    return replace(scheduled, tasks=tasks)
