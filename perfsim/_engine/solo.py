"""How long a program takes with the chip to itself, if one level serves all its loads."""

from collections import deque

from perfsim._engine.machine import Machine
from perfsim._engine.pricing import Price
from perfsim._engine.program import Bound, Program, Run, Section, Step


class Solo:
    """Every figure is a list with one entry for each level."""

    def __init__(self, machine: Machine, prices: dict[Step, Price]) -> None:
        self._machine, self._prices = machine, prices
        self._levels = range(len(machine.latency))
        self._periods: dict[int, list[float]] = {}
        self._fills: dict[tuple[object, ...], list[float]] = {}

    def period(self, run: Run) -> list[float]:
        """One iteration in the steady state: bound by the core, by its port, or by a buffer's round trip."""
        found = self._periods.get(run.kind)
        if found is None:
            found = self._periods[run.kind] = [self._period(run.section, run.steps, level) for level in self._levels]
        return found

    def fill(self, program: Program) -> list[float]:
        """What filling and draining the pipeline add to the periods, from a run with shortened loops."""
        most = 2 + 2 * max([run.section.loop.stages for run in program.runs if run.section.loop], default=0)
        key: list[object] = [program.skeleton]
        for _, steps, span, kind in program.runs:
            key += kind, min(most, len(span))
            for bound in steps:
                for load in bound.loads:
                    if load.step:  # a clipped last tile counts, to the nearest quarter
                        key.append(min(4, 4 * (load.stop - load.start) // load.step - 4 * span[-1]))
        found = self._fills.get(fixed := tuple(key))
        if found is None:
            found = self._fills[fixed] = [
                self._played(program, most, level)
                - sum([self.period(run)[level] * min(most, len(run.iterations)) for run in program.runs])
                for level in self._levels
            ]
        return found

    def _period(self, section: Section, steps: list[Bound], level: int) -> float:
        latency = self._machine.latency[level]
        core = port = trip = 0.0
        for bound in steps:
            price = self._prices[bound.step]
            fetches = [(self._machine.fetch(load.shape), load.shape.bytes) for load in bound.loads]
            moving = sum([fetch.port[level] * size for fetch, size in fetches])
            waiting = latency if fetches and not fetches[-1][0].waits else 0.0
            core, port = core + price.cycles, port + moving + price.reader
            trip = max(trip, waiting + moving + price.cycles)
        return max(core, port, trip / section.loop.stages) if section.loop else trip

    def _played(self, program: Program, most: int, level: int) -> float:
        """The player's rules, with no one else on the chip."""
        machine = self._machine
        now = port = issue = 0.0
        ends: deque[float] = deque(maxlen=max([run.section.depth for run in program.runs], default=0))
        for bound, iteration, depth in program.walk(most):
            if depth and len(ends) >= depth:
                issue = max(issue, ends[-depth])
            elif not depth and bound.loads:
                issue = now
            for load in bound.loads:
                fetch = machine.fetch(load.shape)
                port = max(port, issue) + fetch.port[level] * load.size(iteration, iteration + 1)
                now = max(now, port + (0 if fetch.waits else machine.latency[level]))
            price = self._prices[bound.step]
            now, port = now + price.cycles, port + price.reader
            if depth:
                ends.append(now)
        return now
