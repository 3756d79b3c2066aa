"""Playing one work item step by step. This is the definition of the model."""

from collections import deque
from collections.abc import Generator
from typing import NamedTuple

import simpy

from perfsim._engine.mail import Address, Mail
from perfsim._engine.memory import Memory, Tally
from perfsim._engine.pricing import Price
from perfsim._engine.program import Bound, Program, Step
from perfsim._engine.timeline import Timeline

Process = Generator[simpy.Event, None, None]


class Seat(NamedTuple):
    """Where a work item runs, and whether it is the first there."""

    core: int
    slot: int
    first: bool


class Player:
    """The chip's state during one launch."""

    def __init__(
        self, memory: Memory, prices: dict[Step, Price], resident: int, timeline: Timeline | None = None
    ) -> None:
        chip = memory.machine.chip
        self.env = simpy.Environment()
        self.memory, self.prices, self.timeline = memory, prices, timeline
        self.mail = Mail(self.env, memory, timeline)
        self._cluster = max(unit.shared_by for unit in chip.units.values())
        self._alone = resident == 1 and self._cluster == 1
        self._core_free = [0.0] * chip.cores
        self._cluster_free = [0.0] * chip.cores

    def compute(self, core: int, now: float, burst: float, shared: float) -> float:
        """Take a core's units for a burst of work, after whatever already holds them. Returns its end."""
        free = self._core_free[core]
        end = self._core_free[core] = (free if free > now else now) + burst
        if shared:
            cluster = core // self._cluster
            self._cluster_free[cluster] = max(self._cluster_free[cluster], now) + shared
            return max(end, self._cluster_free[cluster])
        return end

    def play(self, program: Program, seat: Seat, item: tuple[int, int], tally: Tally) -> Process:
        env, memory, timeline = self.env, self.memory, self.timeline
        core, slot, opening = seat
        me: Address = (*item, program.task.team, program.task.rank)
        steps = program.walk()
        coming = next(steps, None)
        issued: deque[tuple[Bound, int, int, float]] = deque()
        buffered = 0
        now = env.now
        while coming or issued:
            # A load in a loop waits for a free buffer; any other waits for all steps before it.
            while coming and (buffered < coming[2] if coming[2] else not (issued and coming[0].loads)):
                bound, iteration, depth = coming
                ready = now
                for transfer in bound.loads:
                    arrival = memory.load(core, item, transfer, iteration, now, tally)
                    ready = arrival if arrival > ready else ready
                    if timeline:
                        timeline.add(core, slot, "load", now, arrival, transfer.tensor)
                if held := self.prices[bound.step].reader:
                    memory.hold(core, now, held)
                issued.append((bound, iteration, depth, ready))
                buffered += depth > 0
                coming = next(steps, None)
                if opening and bound.loads:  # cores that start together take turns at the memory
                    yield env.timeout(0)

            bound, iteration, depth, ready = issued.popleft()
            opening = opening and not depth
            for message in bound.receives:
                ready = max(ready, *(yield from self.mail.receive(program, me, message, 1)), env.now)
            start = ready if ready > now else now
            if start > now and not self._alone:  # another item may take the core meanwhile
                yield env.timeout(max(0, start - env.now))
            price = self.prices[bound.step]
            worked = self.compute(core, start, price.burst, price.shared) if price.burst else start
            if timeline:
                _draw(timeline, seat, price, now, worked, "message" if bound.receives else "memory", start)
            now = worked + price.stall
            if now > env.now:
                yield env.timeout(now - env.now)
            buffered -= depth > 0
            for transfer in bound.stores:
                memory.store(core, item, transfer, iteration, iteration + 1, now)
            for message in bound.sends:
                self.mail.send(program, me, message, [now])


def _draw(timeline: Timeline, seat: Seat, price: Price, idle: float, end: float, awaited: str, ready: float) -> None:
    core, slot, _ = seat
    start = end - price.burst
    timeline.add(core, slot, "wait", idle, ready, awaited)
    timeline.add(core, slot, "wait", ready + 1e-6, start, "another item")
    label = max(price.stages, key=price.stages.__getitem__, default="")
    total = sum(price.units.values())
    for unit, cycles in price.units.items():  # each unit gets its share of the burst, so spans never overlap
        share = price.burst * cycles / total if total else 0
        timeline.add(core, slot, unit, start, start := start + share, label)
    timeline.add(core, slot, "stall", end, end + price.stall, label)
