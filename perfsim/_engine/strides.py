"""Cutting a program into strides: runs of many iterations that one event can cover."""

from dataclasses import dataclass, field

from perfsim._engine.pricing import Price
from perfsim._engine.program import Message, Program, Run, Step, Transfer
from perfsim._engine.solo import Solo


@dataclass(slots=True)
class Stride:
    """`alone` is its time by the level that serves it. Transfers come with the iterations that they cover."""

    alone: list[float]
    loads: list[tuple[Transfer, int, int]] = field(default_factory=list)
    stores: list[tuple[Transfer, int, int]] = field(default_factory=list)
    last_stores: list[Transfer] = field(default_factory=list)
    last_sends: list[Message] = field(default_factory=list)
    receives: list[tuple[Message, float]] = field(default_factory=list)
    """One for each of `rounds`, with the work that is left in its iteration. `sends` are alike."""
    sends: list[tuple[Message, float]] = field(default_factory=list)
    rounds: int = 1
    burst: float = 0.0
    shared: float = 0.0
    work: float = 0.0
    lead: float = 0.0
    """The work before the item's first load."""
    tail: float = 0.0
    """The work after the last load."""
    drains: bool = False
    """No later load is in flight when it ends."""


def cut(program: Program, length: int, opening: bool, solo: Solo, prices: dict[Step, Price]) -> list[Stride]:
    """Strides of `length` iterations.

    A slot's `opening` item gets a first stride of one iteration, since all cores then wait for their first
    tiles at once. A section that waits for messages has strides of its own.
    """
    fill = solo.fill(program)
    strides = [Stride(fill)]
    done, closed, loaded = 0, False, False
    for run in program.runs:
        looped, span = run.section.loop is not None, run.iterations
        talks = program.talks and any(bound.receives or (looped and bound.sends) for bound in run.steps)
        first = span.start
        while first < span.stop:
            stop = span.stop
            if looped:
                stop = min(stop, first + (1 if opening and not done else length - done % length))
            if (
                (talks and strides[-1].work + len(strides[-1].loads))
                or (closed and (looped or strides[-1].last_sends))
                or strides[-1].receives
                or strides[-1].sends
            ):
                strides.append(Stride([0.0] * len(fill)))
                closed = False
            stride = strides[-1]
            _extend(stride, run, first, stop, talks, solo, prices)
            if not (loaded := loaded or bool(stride.loads)) and not talks and len(strides) == 1:
                stride.lead = stride.work
            if looped:
                done += stop - first
                closed = done % length == 0 or (opening and done == 1)
            closed = closed or bool(stride.last_sends)
            first = stop
    for stride in reversed(strides):
        if stride.loads:
            stride.drains = True
            break
    return strides


def _extend(
    stride: Stride, run: Run, first: int, stop: int, talks: bool, solo: Solo, prices: dict[Step, Price]
) -> None:
    count, looped = stop - first, run.section.loop is not None
    stride.alone = [before + count * period for before, period in zip(stride.alone, solo.period(run), strict=True)]
    left = sum([prices[bound.step].burst + prices[bound.step].stall for bound in run.steps])
    stride.work += count * left
    if talks:
        stride.rounds = count
    fetches = any(bound.loads for bound in run.steps)
    for bound in run.steps:
        price = prices[bound.step]
        work = price.burst + price.stall
        stride.burst += count * price.burst
        stride.shared += count * price.shared
        stride.tail = work if bound.loads else stride.tail + work * (1 if fetches else count)
        stride.loads += [(transfer, first, stop) for transfer in bound.loads]
        stride.receives += [(message, left) for message in bound.receives]
        left -= work
        if looped:
            stride.stores += [(transfer, first, stop) for transfer in bound.stores]
            stride.sends += [(message, left) for message in bound.sends]
        else:
            stride.last_stores += bound.stores
            stride.last_sends += bound.sends
