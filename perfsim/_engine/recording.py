"""A call, recorded and lowered once. It can be played again with other constants."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernels_ref._counts import Counts, count, reduction_rounds
from kernels_ref._formats import FORMATS, Array
from kernels_ref._schedule import Schedule, Scheduled
from perfsim._engine.program import Section, lower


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
        for program, repeat in zip(self.programs, self.repeats.tolist(), strict=True):
            for run in program.runs:
                self.runs[run.section] += repeat * len(run.iterations)

    @cached_property
    def even(self) -> bool:
        """Whether its items are about equally long, and wait for no messages."""
        return bool(self.lengths.max() <= 1.15 * self.lengths.min()) and not any(p.talks for p in self.programs)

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
    return Recording(schedule, launches)
