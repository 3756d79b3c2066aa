"""One launch as a simpy process. Its cores run ahead to the next moment that some other process wants to see."""

from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import simpy

from hwspecs.interface import Chip
from kernels_ref.ir import Array
from perfsim._model.compiling import compiled
from perfsim._model.estimate import Estimate
from perfsim._model.pricing import Price
from perfsim._model.recording import LaunchRecording
from perfsim._model.rules.records import column, enlarged, only
from perfsim._model.rules.seats import advance
from perfsim._model.rules.state import Machine
from perfsim._model.rules.waiting import NEVER
from perfsim._model.steps import Step

Process = Generator[simpy.Event, None, None]

# Compiled code does not hear Ctrl-C, so it comes back this often.
_MOST_STEPS_AHEAD = 1_000_000


@dataclass
class Skipped:
    """What a run has left out, as estimated by whoever skipped it."""

    cycles: Array
    """For each queue."""
    reads: Array
    """[buffers, levels], of items that never ran."""
    doubt: float = 0.0
    """How far off the cycles may be."""
    byte_doubt: float = 0.0
    """The same for the bytes read from DRAM."""


@dataclass(eq=False)
class Run:
    env: simpy.Environment
    recording: LaunchRecording
    chip: Chip
    prices: Mapping[Step, Price]
    point: Estimate
    machine: Machine
    rehearsal: bool
    """It is played only for what it leaves in the caches."""
    preceded: bool
    """It may find something in the caches."""
    followed: bool

    def __post_init__(self) -> None:
        self.start = self.env.now
        shape = (len(self.recording.buffers), len(self.machine.levels))
        self.skipped = Skipped(np.zeros(len(self.machine.queues)), np.zeros(shape))
        self._pauses: list[tuple[int, simpy.Event]] = []

    @property
    def steps(self) -> int:
        """Those played so far."""
        return int(only(self.machine.totals, "steps"))

    @property
    def now(self) -> float:
        """In cycles, without those that were skipped."""
        return float(only(self.machine.totals, "now"))

    @property
    def tally(self) -> Array:
        """[items or 1, 1 + buffers x levels]"""
        return np.asarray(self.machine.tally).reshape(-1, 1 + self.skipped.reads.size)

    @property
    def ends(self) -> Array:
        """When each queue has ended, in cycles."""
        return np.asarray(column(self.machine.queues, "finished") + self.skipped.cycles)

    @property
    def cycles(self) -> float:
        """A launch ends when its last store has landed."""
        return float(self.ends.max() + max(0.0, only(self.machine.totals, "drained") - self.now))

    def after(self, steps: int) -> simpy.Event:
        """An event for when that many more steps have been played. It never comes if the launch ends first."""
        self._pauses.append((self.steps + max(1, steps), self.env.event()))
        return self._pauses[-1][1]

    def play(self) -> Process:
        plain = isinstance(self.machine.seats, list)
        ahead = advance if plain else compiled(advance, self.machine, 0)
        while only(self.machine.agenda[1:2], "time") < NEVER:
            self.make_room()
            ahead(self.machine, min([self.steps + _MOST_STEPS_AHEAD, *(steps for steps, _ in self._pauses)]))
            yield self._until(self.now + self.skipped.cycles.min())
            for pause in [pause for pause in self._pauses if pause[0] <= self.steps]:
                self._pauses.remove(pause)
                yield pause[1].succeed()
        self.recording.channels.check(self.machine.mail)
        yield self._until(self.cycles)

    def make_room(self) -> None:
        """Enlarge the pools that the rules take from, which they cannot do themselves."""
        m = self.machine
        runs = _roomy(m.caches.runs, only(m.caches.ledger, "runs") + only(m.figures, "runs_a_turn"))
        letters = _roomy(m.mail.letters, only(m.mail.office, "used") + only(m.figures, "letters_a_turn"))
        self.machine = m._replace(caches=m.caches._replace(runs=runs), mail=m.mail._replace(letters=letters))

    def _until(self, cycles: float) -> simpy.Event:
        return self.env.timeout(max(0.0, self.start + float(cycles) / self.point.clock - self.env.now))


def _roomy(pool: Any, wanted: int) -> Any:
    return pool if wanted < len(pool) else enlarged(pool, wanted + 1)
