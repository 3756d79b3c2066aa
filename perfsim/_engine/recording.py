"""A call, recorded and lowered once. It can be played again with other constants."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernels_ref._calls.prepare import Schedule, Scheduled
from kernels_ref._frontends.tiles.skeleton import source_of
from kernels_ref.ir.counts import Counts, count, reduction_rounds
from kernels_ref.ir.errors import KernelError
from kernels_ref.ir.formats import FORMATS, Array
from perfsim._engine.program import Run, Section, lower


class LaunchRecording:
    """One launch's programs, and what they add up to."""

    def __init__(self, scheduled: Scheduled, counts: Counts, generation: str) -> None:
        self.scheduled, self.counts, self.generation = scheduled, counts, generation
        self.programs, self.streams = lower(scheduled.tasks)
        self.repeats: Array = np.bincount(scheduled.launch.items.task, minlength=len(self.programs))
        self.lengths: Array = np.array([program.length for program in self.programs])
        self.step_counts: Array = np.array([program.steps for program in self.programs])
        self.steps = int(self.repeats @ self.step_counts)
        self.runs: Counter[Section] = Counter()
        """How often each section runs, over all items."""
        self._kinds: dict[int, Run] = {}
        table = []
        for number, (program, repeat) in enumerate(zip(self.programs, self.repeats.tolist(), strict=True)):
            for run in program.runs:
                self.runs[run.section] += repeat * len(run.iterations)
                self._kinds.setdefault(run.kind, run)
                table.append((number, run.kind, len(run.iterations)))
        self._table = np.array(table, int).reshape(-1, 3).T
        self.talks = any(program.talks for program in self.programs)

    def totals(self, period: Callable[[Run], list[float]]) -> Array:
        """Roughly how long each program takes from DRAM, given the period of each run."""
        program, kind, iterations = self._table
        periods = np.array([period(run)[-1] for run in self._kinds.values()])
        return np.bincount(program, periods[kind] * iterations, len(self.programs))

    @cached_property
    def seats(self) -> tuple[int, int]:
        """The cores that get work, and the items that run at once."""
        scheduled, items = self.scheduled, self.scheduled.launch.items
        cores = min(scheduled.cores, len(items)) if items.core is None else len(set(items.core.tolist()))
        return cores, min(cores * scheduled.resident, len(items))

    @cached_property
    def sharing(self) -> int:
        """After how many heads the pattern of who reads what repeats."""
        return math.lcm(*{load.place.share for run in self._kinds.values() for b in run.steps for load in b.loads})

    @cached_property
    def broadcasts(self) -> bool:
        """Whether items of different sequences, or of any heads, read the same data."""
        items = self.scheduled.launch.items
        sequences, heads = np.ptp(items.sequence) > 0, items.head.max() >= self.sharing
        places = {load.place for run in self._kinds.values() for bound in run.steps for load in bound.loads}
        return any(
            (
                sequences
                and (place.joined or place.tensor.shape[0] == 1 or (place.tensor.shared and not place.tensor.copied))
            )
            or (heads and (place.tensor.shape[1] == 1 or not place.stride))
            for place in places
        )

    @cached_property
    def even(self) -> bool:
        """Whether its items are about equally long, and wait for no messages."""
        return bool(self.lengths.max() <= 1.15 * self.lengths.min()) and not self.talks

    @cached_property
    def distinct(self) -> dict[str, int]:
        """At most how many different bytes of each tensor it touches."""
        counts = self.counts
        return {name: min(t.size, counts.read[name] + counts.written[name]) for name, t in counts.tensors.items()}

    @cached_property
    def energy(self) -> float:
        """Issued FLOPs, with 8-bit ones counting half, as they draw about half the power."""
        formats = [op.format for s in self.runs for step in s.steps for op in step.work if op.kind == "matmul"]
        return self.counts.flops * min(1, max((FORMATS[name].bits for name in formats), default=16) / 16)


@dataclass(frozen=True, eq=False)
class Recording:
    schedule: Schedule
    launches: list[LaunchRecording]

    @cached_property
    def rounds(self) -> int:
        return reduction_rounds(self.schedule)

    @property
    def steps(self) -> int:
        return sum(launch.steps for launch in self.launches)

    @cached_property
    def footprint(self) -> int:
        """The different bytes that the whole call touches."""
        largest: Counter[str] = Counter()
        for launch in self.launches:
            largest |= Counter(launch.distinct)
        return largest.total()


def record(schedule: Schedule) -> Recording:
    generation = schedule.plan.generation or schedule.kernel.name
    launches = [
        LaunchRecording(scheduled, count(scheduled, chip=schedule.chip), scheduled.launch.generation or generation)
        for scheduled in schedule.launches
    ]
    read = any(t.role == "input" for launch in launches for t in launch.counts.tensors.values())
    if read and not any(launch.counts.written["out"] for launch in launches):
        body = source_of(schedule.launches[-1].tasks[0].task.body)
        raise KernelError(f"{body}: the output is never written. Have the body store its result.")
    return Recording(schedule, launches)
