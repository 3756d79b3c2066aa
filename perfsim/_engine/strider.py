"""The player with longer strides.

A stride ends at the latest of its time alone, its turn on the core, and its turn at the memory.
"""

from collections.abc import Generator

import numpy as np
import simpy

from perfsim._engine.caches import Visit
from perfsim._engine.mail import Address
from perfsim._engine.memory import Demand, Memory, Tally
from perfsim._engine.player import Player, Process, Seat
from perfsim._engine.pricing import Price
from perfsim._engine.program import Program, Step
from perfsim._engine.strides import Cutter, Stride


class Strider(Player):
    """Plays `length` iterations at a time."""

    def __init__(self, memory: Memory, prices: dict[Step, Price], resident: int, length: int, closing: bool) -> None:
        super().__init__(memory, prices, resident)
        self._cutter = Cutter(memory.machine, prices, length, closing)
        self._opened: float | None = None
        self._boundary_free = 0.0
        self._strides: dict[tuple[Program, bool], list[Stride]] = {}

    def play(self, program: Program, seat: Seat, item: tuple[int, int], tally: Tally) -> Process:
        env, memory = self.env, self.memory
        core, _, opening = seat
        strides = self._strides.get((program, opening))
        if strides is None:
            strides = self._strides[program, opening] = self._cutter.cut(program, opening)
        now, ahead = env.now, False
        if strides[0].lead:
            yield env.timeout(strides[0].lead)
        for stride in strides:
            asked, alone = env.now, stride.alone
            visit = Visit(asked, patience := alone[-1] - alone[0])
            end = now + alone[0]
            if stride.loads:
                demand = Demand(memory.levels)
                first, demand.port = 0.0, stride.reader
                if stride.once:
                    memory.look(core, item, stride.loads[: stride.once], visit, demand, tally)
                    first = demand.reach[-1]
                memory.look(core, item, stride.loads[stride.once :], visit, demand, tally)
                if ahead and self._opened is None:
                    self._opened = memory.dram_free
                port, served = memory.serve(core, asked, demand)
                visit.ready = served = max(served, visit.ready)
                if patience > 0 and demand.reach[0]:
                    own = (memory.blend(demand, alone) - alone[0]) / patience
                    visit.pace = min(1.0, own + visit.drag / demand.reach[0])
                    end += visit.pace * patience
                if ahead and self._opened and served > self._opened:  # its first tile is behind every core's first
                    end += max(0.0, self._opened - now)
                if stride.exposed:
                    first += (demand.reach[-1] - first) * stride.buffered
                    crowded = self._at_boundary(asked, first) - demand.port * stride.buffered
                    end += max(0.0, stride.exposed * (served - asked - demand.port), 0 if opening else crowded)
                if stride.drains:
                    served = max(served + memory.blend(demand, memory.machine.latency), port) + stride.tail
                end = max(end, port, served)
            for transfer, first, stop in stride.stores:
                end = max(end, memory.store(core, item, transfer, first, stop, asked))
            if stride.receives or stride.sends:
                end = yield from self._exchange(program, item, stride, now, end)
            if not self._alone:
                late = opening or stride.receives
                end = max(end, self.compute(core, end - stride.burst if late else now, stride.burst, stride.shared))
            visit.end = now = end
            # After the opening stride, the next asks for its data at once, as the pipeline would.
            ahead = opening and bool(stride.loads) and not (stride.drains or stride.last_sends or stride.last_stores)
            yield env.timeout(0 if ahead else max(0.0, end - env.now))
            opening = opening and not stride.loads
            for transfer in stride.last_stores:
                memory.store(core, item, transfer, 0, 1, now)
                self._at_boundary(now, transfer.size(0, 1))
            for message in stride.last_sends:
                self.mail.send(program, (*item, program.task.team, program.task.rank), message, [now])

    def _at_boundary(self, now: float, size: float) -> float:
        """How long DRAM takes over what items move as they end and start, which strides do not spread out."""
        self._boundary_free = max(self._boundary_free, now) + size * self.memory.machine.pipe[-1]
        return self._boundary_free - now

    def _exchange(
        self, program: Program, item: tuple[int, int], stride: Stride, start: float, end: float
    ) -> Generator[simpy.Event, None, float]:
        """Time each iteration by its own messages, send its messages on, and return the new end."""
        me: Address = (*item, program.task.team, program.task.rank)
        rounds = stride.rounds
        count = np.arange(1, rounds + 1)
        ends, working = start + (end - start) / rounds * count, stride.work / rounds * count
        for peer in dict.fromkeys(message.ranks for message, _ in stride.receives):
            awaited = [(message, left) for message, left in stride.receives if message.ranks == peer]
            arrivals = yield from self.mail.receive(program, me, awaited[0][0], rounds * len(awaited))
            earliest = (np.reshape(arrivals, (rounds, -1)) + [left for _, left in awaited]).max(axis=1)
            ends = np.maximum(ends, np.maximum.accumulate(earliest - working) + working)
        for peer in dict.fromkeys(message.ranks for message, _ in stride.sends):
            sent = [(message, left) for message, left in stride.sends if message.ranks == peer]
            mean = sent[0][0]._replace(bytes=sum(message.bytes for message, _ in sent) / len(sent))
            times = (ends[:, None] - [left for _, left in sent]).ravel().tolist()
            yield self.env.timeout(max(0.0, times[0] - self.env.now))  # so that links are taken in order
            self.mail.send(program, me, mean, times)
        return float(ends[-1])
