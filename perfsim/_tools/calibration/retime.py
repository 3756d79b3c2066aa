"""Kept recordings of measured cases, timed again and again with other constants."""

from collections.abc import Iterator, Sequence, Set
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError
from kernels_ref.interface import load_kernel, prepare
from kernels_ref.ir.formats import Array
from perfsim._folding.budget import Budget
from perfsim._folding.fold import play_within
from perfsim._model.call import Conditions
from perfsim._model.recording import Recording
from perfsim._pipeline import play_fastest, record
from perfsim._profiles.basis import generations
from perfsim._profiles.constants import chip_constants, with_figures
from perfsim._profiles.coverage import Range, range_of
from perfsim._profiles.effects import idle_figures
from perfsim._profiles.profile import load_profile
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
    ranges: tuple[Range, ...] = ()
    """Its own, unless it is refused."""

    def reach(self, generation: str) -> Set[str]:
        return self.marks.get(generation, set()) if generation else self.figures


class Request(NamedTuple):
    rows: Sequence[int]
    values: Values
    budget: Budget


class _Shard:
    """The recordings that one process keeps."""

    def __init__(self, cases: dict[int, Measured]) -> None:
        self.kept: dict[int, tuple[Recording, Chip, Settings]] = {}
        self.uses: dict[int, Uses] = {}
        for row, measured in cases.items():
            try:
                kernel = load_kernel(measured.kernel)
                case = read_case(kernel, measured.workload)
                config = kernel.settings(measured.config) | measured.former_defaults()
                call = prepare(kernel, measured.hardware, case.fields(), config, timing=case.settings.timing)
                if call.plan.alternatives:
                    call = play_fastest(call, load_profile(None), case.settings).call
                self.kept[row] = record(call), call.chip, case.settings
            except InputError as error:
                self.uses[row] = Uses({}, str(error))
                continue
            marks = {name: {"power"} for name in generations(call)}
            for launch, counts in zip(call.launches, call.counts, strict=True):
                marks[launch.generation] |= {*counts.marks, *(["exposed"] if launch.overlap else [])}
            idle = idle_figures(call, case.settings.cache, case.settings.timing)
            figures = frozenset(chip_constants(call.chip).keys() - idle)
            self.uses[row] = Uses(marks, "" if marks else "all its sequences are idle.", figures, (range_of(call),))

    def time(self, requests: Sequence[Request]) -> list[dict[int, float]]:
        times: list[dict[int, float]] = [{} for _ in requests]
        for row, (recording, chip, settings) in self.kept.items():
            for (rows, (figures, constants), budget), found in zip(requests, times, strict=True):
                if row in rows:
                    conditions = Conditions(with_figures(chip, figures), constants, settings.cache, settings.timing)
                    found[row] = 1e6 * play_within(recording, conditions, budget).seconds
        return times


# A worker process keeps its shard here from one request to the next.
_worker: list[_Shard] = []


def _keep(cases: dict[int, Measured]) -> None:
    _worker[:] = [_Shard(cases)]


def _uses() -> dict[int, Uses]:
    return _worker[0].uses


def _time(requests: Sequence[Request]) -> list[dict[int, float]]:
    return _worker[0].time(requests)


class Retimer:
    """Times this process's rows, and those that some workers keep."""

    def __init__(self, own: dict[int, Measured], workers: Sequence[Any]) -> None:
        pending = [worker.submit(_uses) for worker in workers]
        self._workers, self._own = workers, _Shard(own)
        uses = self._own.uses | {row: use for future in pending for row, use in future.result().items()}
        self.uses = [uses[row] for row in range(len(uses))]

    def time(self, requests: Sequence[Request]) -> list[Array]:
        """For each request, the microseconds of its rows."""
        pending = [worker.submit(_time, requests) for worker in self._workers]
        parts = [self._own.time(requests), *(future.result() for future in pending)]
        merged = [{row: time for part in parts for row, time in part[n].items()} for n in range(len(requests))]
        return [np.array([times[row] for row in request.rows]) for request, times in zip(requests, merged, strict=True)]


@contextmanager
def retimer(cases: Sequence[Measured], jobs: int) -> Iterator[Retimer]:
    shards = min(jobs, len(cases) // 8 + 1)
    own, *others = (dict(list(enumerate(cases))[first::shards]) for first in range(shards))
    with ExitStack() as stack:
        yield Retimer(own, [stack.enter_context(pool(1, partial(_keep, rows))) for rows in others])
