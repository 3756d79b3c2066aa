"""Messages between work items: over the NoC where there is one, and otherwise through global memory."""

from collections import defaultdict, deque
from collections.abc import Generator

import simpy

from kernels_ref.ir.errors import Deadlock, KernelError
from perfsim._engine.memory import Memory
from perfsim._engine.program import Message, Program
from perfsim._engine.timeline import Timeline

# A work item's sequence, head, team and rank.
Address = tuple[int, int, int, int]
Wait = Generator[simpy.Event, None, list[float]]

_MOST_NAMED = 6


class Mail:
    """A message is posted with the time at which it will arrive, which may lie ahead."""

    def __init__(self, env: simpy.Environment, memory: Memory, timeline: Timeline | None) -> None:
        self._env, self._memory, self._timeline = env, memory, timeline
        self.cores: dict[Address, int] = {}
        self._boxes: dict[tuple[Address, int], deque[float]] = defaultdict(deque)
        self._held: dict[Address, list[tuple[int, int, float, list[float]]]] = defaultdict(list)
        self._waiting: dict[tuple[Address, int], tuple[simpy.Event, Program]] = {}
        self._senders: dict[tuple[Address, int], Program] = {}

    def arrive(self, address: Address, core: int) -> None:
        """A work item has started. Messages that were sent before it had a core set out now."""
        self.cores[address] = core
        for rank, source, size, times in self._held.pop(address, ()):
            self._carry(rank, source, [address], size, [max(time, self._env.now) for time in times])

    def send(self, program: Program, me: Address, message: Message, times: list[float]) -> None:
        """Send one message at each of `times`."""
        targets = [(*me[:3], rank) for rank in message.ranks]
        for target in targets:
            self._senders[target, me[3]] = program
            if target not in self.cores:
                self._held[target].append((me[3], self.cores[me], message.bytes, times))
        if placed := [target for target in targets if target in self.cores]:
            self._carry(me[3], self.cores[me], placed, message.bytes, times)

    def receive(self, program: Program, me: Address, message: Message, count: int) -> Wait:
        """Wait until `count` messages are on their way, and return when each arrives."""
        key = me, message.ranks[0]
        box = self._boxes[key]
        while len(box) < count:
            self._waiting[key] = self._env.event(), program
            yield self._waiting[key][0]
        return [box.popleft() for _ in range(count)]

    def check(self) -> None:
        """Refuse a run that ended with items still waiting, or with messages unread."""
        if self._waiting:
            waits = [
                f"rank {me[3]} of {_team(me)} (core {self.cores[me]}) waits for rank {sender}, which "
                + ("never sends" if (*me[:3], sender) in self.cores else "does not exist or never gets a core")
                for me, sender in list(self._waiting)[:_MOST_NAMED]
            ]
            more = f"; and {len(self._waiting) - _MOST_NAMED} more" if len(self._waiting) > _MOST_NAMED else ""
            line = _line(next(iter(self._waiting.values()))[1], "receive")
            raise Deadlock(
                f"{line}: deadlock: {'; '.join(waits)}{more}. Give each receive a send, and dispatch senders first."
            )
        unread = [key for key, box in self._boxes.items() if box]
        for target, sender in unread + [(target, held[0][0]) for target, held in self._held.items()]:
            raise KernelError(
                f"{_line(self._senders[target, sender], 'send')}: rank {target[3]} of {_team(target)} never receives "
                f"this message from rank {sender}. Give each send a receive."
            )

    def _carry(self, rank: int, source: int, targets: list[Address], size: float, times: list[float]) -> None:
        memory, count = self._memory, len(times)
        cores = [self.cores[target] for target in targets]
        width = memory.machine.chip.port.bandwidth
        if links := memory.links:
            width = links.noc.multicast if len(cores) > 1 else min(width, links.noc.link)
            done, delays = links.send(source, cores, times[0], size, count)
        else:  # written once and read by each, with a flag between
            done, latency = memory.relay(source, times[0], count * size * (1 + len(cores)))
            delays = [2 * latency] * len(cores)
        done = max(done, memory.leave(source, times[0], count * size, width))
        # The pipes have taken all of them by `done`, at an even rate.
        first = done if count == 1 else times[0] + size / width
        each = (done - first) / max(1, count - 1)
        left = [max(time + size / width, first + each * n) for n, time in enumerate(times)]
        for target, core, delay in zip(targets, cores, delays, strict=True):
            self._boxes[target, rank].extend([time + delay for time in left])
            if waiting := self._waiting.pop((target, rank), None):
                waiting[0].succeed()
            if self._timeline:
                self._timeline.message(source, core, times[0], left[-1] + delay)


def _team(address: Address) -> str:
    return f"team {address[2]} of sequence {address[0]}, head {address[1]}"


def _line(program: Program, kind: str) -> str:
    return next(flow.line for flow in program.skeleton.recorder.flows if flow.op.kind == kind)
