"""Cutting a program into strides: runs of many iterations that one event can cover."""

from dataclasses import dataclass, field

from perfsim._engine.machine import Machine
from perfsim._engine.memory import Read
from perfsim._engine.pricing import Price
from perfsim._engine.program import Message, Program, Run, Step, Transfer
from perfsim._engine.solo import Solo


@dataclass(slots=True)
class Stride:
    """`alone` is its time by the level that serves it. Stores come with the iterations that they cover."""

    alone: list[float]
    loads: list[Read] = field(default_factory=list)
    stores: list[tuple[Transfer, int, int]] = field(default_factory=list)
    last_stores: list[Transfer] = field(default_factory=list)
    last_sends: list[Message] = field(default_factory=list)
    receives: list[tuple[Message, float]] = field(default_factory=list)
    """One for each of `rounds`, with the work that is left in its iteration. `sends` are alike."""
    sends: list[tuple[Message, float]] = field(default_factory=list)
    rounds: int = 1
    burst: float = 0.0
    shared: float = 0.0
    reader: float = 0.0
    work: float = 0.0
    lead: float = 0.0
    """The work before the item's first load."""
    tail: float = 0.0
    """The work after the last load."""
    exposed: float = 0.0
    """The share of its wait at the memory that is for an item's first tiles, and so delays all that follows."""
    once: int = 0
    """For an item's first stride: how many of its loads come before any loop."""
    buffered: float = 1.0
    """And the share of the others that is asked for at once."""
    drains: bool = False
    """No later load is in flight when it ends."""


class Cutter:
    """Cuts programs into strides of `length` iterations.

    With `closing`, the last iteration is a stride of its own. Items that share a pipe then end together, as they
    do step by step, and not up to a stride apart.
    """

    def __init__(self, machine: Machine, prices: dict[Step, Price], length: int, closing: bool) -> None:
        self._machine, self._prices, self._length, self._closing = machine, prices, length, closing
        self._solo = Solo(machine, prices)

    def cut(self, program: Program, opening: bool) -> list[Stride]:
        """A slot's `opening` item gets a first stride of one iteration, since all cores then wait for their first
        tiles at once. A section that waits for messages has strides of its own.
        """
        fill, length = self._solo.fill(program), self._length
        strides = [stride := Stride(fill)]
        done, full = 0, False
        for run in program.runs:
            looped, period = run.section.loop is not None, self._solo.period(run)
            talks = program.talks and any(bound.receives or (looped and bound.sends) for bound in run.steps)
            first, last = run.iterations.start, run.iterations.stop
            while first < last:
                stop = min(last, first + (1 if opening and not done else length - done % length))
                if self._closing and looped and done < program.length - 1:
                    stop = min(stop, first + program.length - 1 - done)
                talked = stride.receives or stride.sends or stride.last_sends
                if talked or (full and looped) or (talks and (stride.work or stride.loads)):
                    strides.append(stride := Stride([0.0] * len(fill)))
                count = stop - first
                stride.alone = [before + count * each for before, each in zip(stride.alone, period, strict=True)]
                self._extend(stride, run, first, stop)
                if talks:
                    stride.rounds = count
                elif len(strides) == 1 and not stride.loads:
                    stride.lead = stride.work
                if looped:
                    done += count
                    full = (
                        done % length == 0 or (opening and done == 1) or (self._closing and done == program.length - 1)
                    )
                first = stop
        head = next((stride for stride in strides if stride.loads), stride)
        head.exposed = 1 / (1 if opening else min(length, done or 1))
        head.buffered = min(1, head.exposed * next((r.section.loop.stages for r in program.runs if r.section.loop), 1))
        head.once = sum(not read[0].step for read in head.loads)
        next((stride for stride in reversed(strides) if stride.loads), stride).drains = True
        return strides

    def _extend(self, stride: Stride, run: Run, first: int, stop: int) -> None:
        count, looped = stop - first, run.section.loop is not None
        left, fetches = 0.0, False
        for bound in run.steps:
            left += self._prices[bound.step].cycles
            fetches = fetches or bool(bound.loads)
        stride.work += count * left
        for step, loads, receives, stores, sends in run.steps:
            price = self._prices[step]
            stride.burst += count * price.burst
            stride.reader += count * price.reader
            stride.shared += count * price.shared
            stride.tail = price.cycles if loads else stride.tail + price.cycles * (1 if fetches else count)
            for transfer in loads:
                self._add_read(stride.loads, transfer, first, stop)
            if receives:
                stride.receives += [(message, left) for message in receives]
            left -= price.cycles
            if not looped:
                stride.last_stores += stores
                stride.last_sends += sends
            elif stores or sends:
                stride.stores += [(transfer, first, stop) for transfer in stores]
                stride.sends += [(message, left) for message in sends]

    def _add_read(self, reads: list[Read], transfer: Transfer, first: int, stop: int) -> None:
        low, high = transfer.span(first, stop)
        if high <= low:
            return
        fetch = self._machine.fetch(transfer.shape)
        for at, (other, start, end, repeats, alike) in enumerate(reads if transfer.step else ()):
            if end == low and alike is fetch and repeats == 1 and other[1:3] == transfer[1:3]:
                reads[at] = other, start, high, 1, fetch  # one loop goes on where another left off
                return
        reads.append((transfer, low, high, 1 if transfer.step else stop - first, fetch))
