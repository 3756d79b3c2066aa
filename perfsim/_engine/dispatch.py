"""Dealing a launch's work items to cores: one simpy process for each slot."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kernels_ref._calls.prepare import Scheduled
from kernels_ref.ir.formats import Array
from perfsim._engine.memory import Tally
from perfsim._engine.player import Player, Process, Seat
from perfsim._engine.program import Program
from perfsim._engine.waves import Skip

Progress = Callable[[int], None]
# The parts of a run with skipped waves.
WARM_UP, WINDOW, TAIL = range(3)


@dataclass
class Queue:
    """Items in order, and the seats that take them."""

    seats: list[tuple[int, int]]
    items: Array
    end: float = 0.0
    window_time: float = 0.0
    """How long the items of the measured window were on their cores, all together."""


def queues(scheduled: Scheduled, domains: int, even: bool) -> list[Queue]:
    """A queue for each dispatch domain, or for each core if items are fixed to cores.

    `even` items that share cores are dealt round instead. A core favours its oldest item, so its slots come
    free one by one and a last, partial wave spreads over all cores. Taking turns, as items do here, would
    free a core's slots together and pile that wave on the first few.
    """
    items = scheduled.launch.items
    if items.core is not None:
        order = np.argsort(items.core, kind="stable")
        cores, starts = np.unique(items.core[order], return_index=True)
        return [Queue([(c, 0)], own) for c, own in zip(cores.tolist(), np.split(order, starts[1:]), strict=True)]
    domains = min(domains, scheduled.cores)
    found = []
    for domain in range(min(domains, len(items))):
        own = np.arange(domain, len(items), domains)
        seats = [(core, slot) for slot in range(scheduled.resident) for core in range(domain, scheduled.cores, domains)]
        seats = seats[: len(own)]
        if even and scheduled.resident > 1 and len(own) > len(seats):
            found += [Queue([seat], own[first :: len(seats)]) for first, seat in enumerate(seats)]
        else:
            found.append(Queue(seats, own))
    return found


def run(
    player: Player,
    scheduled: Scheduled,
    programs: list[Program],
    lines: list[Queue],
    skip: Skip | None,
    progress: Progress | None,
) -> list[Tally]:
    """Play every item that is not skipped. Returns the reads of the warm-up, the window and the tail."""
    env, items, timeline = player.env, scheduled.launch.items, player.timeline
    tallies = [player.memory.tally() for _ in range(3)]
    phases = np.zeros(len(items), int) if skip is None else 2 * skip.later - skip.window

    def slot(queue: Queue, waiting: deque[list[int]], seat: Seat) -> Process:
        while waiting:
            task, sequence, head, phase = waiting.popleft()
            program, start = programs[task], env.now
            if program.talks:
                player.mail.arrive((sequence, head, program.task.team, program.task.rank), seat.core)
            yield from player.play(program, seat, (sequence, head), tallies[phase])
            if seat.first:
                seat = seat._replace(first=False)
            if phase == WINDOW:
                queue.window_time += env.now - start
            if timeline:
                label = f"{scheduled.launch.name}: sequence {sequence}, head {head}"
                timeline.add(seat.core, seat.slot, "item", start, env.now, label)
            if progress:
                progress(program.steps)
        queue.end = max(queue.end, env.now)

    table = np.stack([items.task, items.sequence, items.head, phases], axis=1)
    starters = []
    for queue in lines:
        waiting = deque(table[queue.items if skip is None else queue.items[~skip.dropped[queue.items]]].tolist())
        starters += [(place, core, queue, waiting) for core, place in queue.seats]
        if items.core is not None:  # so that a message can set out before its receiver starts
            for task, sequence, head, _ in waiting:
                if (program := programs[task]).talks:
                    player.mail.cores[sequence, head, program.task.team, program.task.rank] = queue.seats[0][0]
    for place, core, queue, waiting in sorted(starters, key=lambda starter: starter[:2]):
        env.process(slot(queue, waiting, Seat(core, place, True)))
    env.run()
    player.mail.check()
    return tallies
