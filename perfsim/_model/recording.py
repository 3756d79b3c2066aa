"""A call's launches, made ready to play. They can be played again and again, with other rates and prices."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np

from hwspecs.interface import Chip
from kernels_ref import ir
from kernels_ref.ir import Array
from perfsim._model.assembler import Assembly
from perfsim._model.caches import Geometry
from perfsim._model.channels import Channels
from perfsim._model.dealing import deal
from perfsim._model.steps import Section


class LaunchRecording:
    def __init__(self, launch: ir.Launch, counts: ir.Counts, buffers: Mapping[str, int], chip: Chip) -> None:
        self.launch, self.counts, self.buffers = launch, counts, buffers
        self.assembly = Assembly(launch, buffers)
        self.channels = Channels(launch, self.assembly.peers)
        self.task_steps = self.by_task([[len(own.steps) for own in each.walk()] for each in self.assembly.sections])
        self.steps = int(launch.repeats @ self.task_steps)
        self.lengths = np.concatenate([tasks.runs[:, 1:].sum(axis=1) for tasks in launch.groups])
        """The loop iterations of each task."""
        self.deal = deal(launch, self.lengths[launch.repeats > 0], chip)
        self.cores: list[int] = np.unique(self.deal.seats["core"]).tolist()
        """Those that get work."""

    def by_task(self, each_run: Sequence[Sequence[float]]) -> Array:
        """Each task's total of something, from its amount in one run of each loop of each group."""
        return np.concatenate([tasks.runs @ own for tasks, own in zip(self.launch.groups, each_run, strict=True)])

    def sections(self) -> Iterator[tuple[Section, int]]:
        """Each section of each program, and how often it runs over all items."""
        for (tasks, numbers), program in zip(self.launch.each_group(), self.assembly.sections, strict=True):
            yield from zip(program.walk(), (self.launch.repeats[numbers] @ tasks.runs).tolist(), strict=True)


class Recording:
    def __init__(self, launches: Sequence[ir.Launch], counts: Sequence[ir.Counts], chip: Chip) -> None:
        transfers = (op for launch in launches for tasks in launch.groups for op, _ in tasks.program.transfers)
        names = dict.fromkeys(op.access.buffer.name for op in transfers if not op.access.buffer.on_chip)
        self.buffers = {name: number for number, name in enumerate(names)}
        self.launches = [LaunchRecording(*own, self.buffers, chip) for own in zip(launches, counts, strict=True)]
        self.steps = sum(launch.steps for launch in self.launches)
        self.geometry = Geometry(launches, self.buffers) if chip.caches else Geometry([], {})
        self.runs_a_turn = len(chip.caches) and len(chip.caches) * max(map(self._most_runs, self.launches), default=0)

    @cached_property
    def footprint(self) -> int:
        """The different bytes that the whole call touches."""
        largest: Counter[str] = Counter()
        for launch in self.launches:
            largest |= Counter(launch.counts.distinct)
        return largest.total()

    def _most_runs(self, launch: LaunchRecording) -> int:
        """Between two looks at the pool, a seat makes one step's loads or one step's stores."""
        each = np.cumsum([0, *map(self.geometry.most_runs, launch.assembly.accesses)])
        steps: Array = np.asarray(launch.assembly.code.instructions)
        return int((each[steps["end_moves"]] - each[steps["loads"]]).max())
