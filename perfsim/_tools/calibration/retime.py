"""Kept recordings of measured cases, timed again and again with other constants."""

from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import load_chip
from hwspecs.support.errors import InputError
from kernels_ref._calls.prepare import schedule
from kernels_ref._calls.registry import load_kernel
from kernels_ref.ir.formats import Array
from perfsim._engine.call import Known, play
from perfsim._engine.launch import FOLDED, Budget
from perfsim._engine.recording import Recording, record
from perfsim._profiles.constants import chip_constants, with_figures
from perfsim._request.case import Settings, read_case
from perfsim._tools.calibration.cases import Measured
from perfsim._tools.workers import pool


class Values(NamedTuple):
    """A chip's figures by path, and constants by generation."""

    figures: dict[str, float]
    constants: dict[str, dict[str, float]]


class Uses(NamedTuple):
    """What can matter to a case: the marks of each generation, the main one first, or else why it is refused."""

    marks: dict[str, set[str]]
    fault: str = ""
    figures: frozenset[str] = frozenset()
    """The chip's figures that are in play."""

    def reach(self, generation: str) -> Set[str]:
        return self.marks.get(generation, set()) if generation else self.figures


class Request(NamedTuple):
    rows: Sequence[int]
    values: Values
    budget: Budget


class _Shard:
    """The recordings that one process keeps."""

    def __init__(self, cases: dict[int, Measured]) -> None:
        self.kept: dict[int, tuple[Recording, Settings]] = {}
        self.uses: dict[int, Uses] = {}
        for row, measured in cases.items():
            try:
                kernel = load_kernel(measured.kernel)
                case, chip = read_case(kernel, measured.workload), load_chip(measured.hardware or kernel.home)
                recording = record(schedule(kernel, kernel.pose(case.fields()), measured.config, chip))
            except InputError as error:
                self.uses[row] = Uses({}, str(error))
                continue
            marks: dict[str, set[str]] = {}
            for launch in sorted(recording.launches, key=lambda launch: -launch.counts.flops):
                names = {*launch.counts.marks, *(["exposed"] if launch.scheduled.launch.overlap else []), "power"}
                marks[launch.generation] = marks.get(launch.generation, set()) | names
            figures = _figures_in_play(recording, case.settings)
            self.uses[row] = Uses(marks, "" if marks else "all its sequences are idle.", figures)
            self.kept[row] = recording, case.settings

    def time(self, requests: Sequence[Request]) -> list[dict[int, float]]:
        times: list[dict[int, float]] = [{} for _ in requests]
        for row, (recording, settings) in self.kept.items():
            known: Known = {}
            # A chip with a NoC cannot be sliced, so a sketch of a small call on it saves little.
            in_full = recording.schedule.chip.noc is not None and recording.steps <= 2 * FOLDED.exact_steps
            for (rows, values, budget), found in zip(requests, times, strict=True):
                if row in rows:
                    chip = with_figures(recording.schedule.chip, values.figures)
                    budget = FOLDED if in_full else budget
                    call = play(recording, chip, values.constants, budget, settings.cache, settings.timing, known=known)
                    found[row] = 1e6 * call.seconds
        return times


def _figures_in_play(recording: Recording, settings: Settings) -> frozenset[str]:
    steps = (step for launch in recording.launches for section in launch.runs for step in section.steps)
    modes = {op.name for step in steps for op in step.work if op.kind == "matmul"}
    idle = {
        "overheads.next_launch": len(recording.launches) < 2,
        "overheads.host": settings.timing != "host",
        "overheads.graph": settings.timing != "graph",
        "dram.dirty": settings.cache != "cold",
        "units.tensor.rates.matmul/mma": "mma" not in modes,
    }
    return frozenset(path for path in chip_constants(recording.schedule.chip) if not idle.get(path))


# A worker process keeps its shard here from one request to the next.
_worker: list[_Shard] = []


def _keep(cases: dict[int, Measured]) -> dict[int, Uses]:
    _worker[:] = [_Shard(cases)]
    return _worker[0].uses


def _time(requests: Sequence[Request]) -> list[dict[int, float]]:
    return _worker[0].time(requests)


class Retimer:
    """Rows are dealt round over this process and some workers."""

    def __init__(self, cases: Sequence[Measured], workers: Sequence[Any]) -> None:
        shards = len(workers) + 1
        dealt = [dict(list(enumerate(cases))[first::shards]) for first in range(shards)]
        pending = [worker.submit(_keep, own) for worker, own in zip(workers, dealt[1:], strict=True)]
        self._workers, self._own = workers, _Shard(dealt[0])
        uses = self._own.uses | {row: use for future in pending for row, use in future.result().items()}
        self.uses = [uses[row] for row in range(len(cases))]

    def time(self, requests: Sequence[Request]) -> list[Array]:
        """For each request, the microseconds of its rows."""
        pending = [worker.submit(_time, requests) for worker in self._workers]
        parts = [self._own.time(requests), *(future.result() for future in pending)]
        merged = [{row: time for part in parts for row, time in part[n].items()} for n in range(len(requests))]
        return [np.array([times[row] for row in request.rows]) for request, times in zip(requests, merged, strict=True)]


@contextmanager
def retimer(cases: Sequence[Measured], jobs: int) -> Iterator[Retimer]:
    with ExitStack() as stack:
        yield Retimer(cases, [stack.enter_context(pool(1)) for _ in range(min(jobs, len(cases) // 8 + 1) - 1)])
