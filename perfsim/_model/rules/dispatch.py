"""Giving work items to seats, and walking their programs."""

from perfsim._model.rules.addresses import uneven
from perfsim._model.rules.mail import join
from perfsim._model.rules.records import rule
from perfsim._model.rules.state import AGAIN, ENTER, FREE, ISSUING, NONE, RAN, Instruction, Machine, Seat
from perfsim._model.rules.waiting import NEVER, note, wake


@rule
def start_item(m: Machine, seat: Seat, now: float) -> None:
    """Once all seats of a cluster are free, each takes the next item of its queue."""
    leader, cluster = m.seats[seat.leader], m.figures[0].cluster
    leader.idle += 1
    if leader.idle == cluster:
        leader.idle = 0
        for number in range(seat.leader, seat.leader + cluster):
            if _take(m, m.seats[number], now) and number != seat.number:
                wake(m.agenda, number, now)
    if seat.phase == FREE:
        wake(m.agenda, seat.number, NEVER)


@rule
def finish_item(m: Machine, seat: Seat, now: float) -> None:
    note(m, RAN, seat.core, seat.slot, seat.item, seat.began, seat.began, now)
    m.tally[seat.tally] += now - seat.began
    m.queues[seat.queue].finished = now
    seat.phase, seat.item, seat.opening = FREE, NONE, 0


@rule
def seek(m: Machine, seat: Seat) -> None:
    """Move the cursor through the ends of loops, until it is at a step or at the end of the program."""
    code, frame = m.code, cursor_frame(m, seat)
    while True:
        at = code.instructions[seat.cursor]
        if at.kind == ENTER:
            first, stop = _iterations(m, seat, at, frame)
            if first < stop:
                m.frames[frame + at.level] = first
                seat.loop, seat.visits, seat.cursor = seat.cursor, seat.visits + 1, seat.cursor + 1
            else:
                seat.cursor = at.jump
        elif at.kind == AGAIN:
            m.frames[frame + at.level] += 1
            if m.frames[frame + at.level] < _iterations(m, seat, at, frame)[1]:
                seat.cursor = at.jump
            else:
                seat.loop, seat.cursor = NONE, seat.cursor + 1
        else:
            return


@rule
def cursor_frame(m: Machine, seat: Seat) -> int:
    return (len(m.pending) + seat.number) * m.figures[0].depth


@rule
def _iterations(m: Machine, seat: Seat, loop: Instruction, frame: int) -> tuple[int, int]:
    """A loop's first index on this visit, and one past its last."""
    if loop.edges:
        return uneven(m, seat.values + loop.edges, m.frames[frame + loop.level - 1])
    return 0, m.code.values[seat.values + loop.trips]


@rule
def _take(m: Machine, seat: Seat, now: float) -> bool:
    queue = m.queues[seat.queue]
    while queue.next < queue.end and m.skipped[m.queued[queue.next]]:
        queue.next += 1
    if queue.next == queue.end:
        return False
    seat.item = m.queued[queue.next]
    queue.next += 1
    task = m.code.tasks[m.code.item_tasks[seat.item]]
    seat.phase, seat.cursor, seat.values, seat.began = ISSUING, task.start, task.values, now
    seat.tally = seat.item * m.figures[0].tally_row
    seek(m, seat)
    if len(m.mail.members):
        join(m, seat, now)
    return True
