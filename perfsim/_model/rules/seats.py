"""What a seat does with its work item, step by step. This is the definition of the model."""

from perfsim._model.rules.dispatch import cursor_frame, finish_item, seek, start_item
from perfsim._model.rules.mail import must_hold, receive, send
from perfsim._model.rules.memory import load, store
from perfsim._model.rules.records import rule
from perfsim._model.rules.state import (
    END,
    FREE,
    ISSUING,
    READY,
    RECEIVING,
    STEPPED,
    WORKING,
    Instruction,
    Machine,
    Seat,
)
from perfsim._model.rules.waiting import NEVER, note, reserve, wake


def advance(m: Machine, steps: int) -> None:
    """Let the seats act in time order, until that many steps are done in all, none can act, or a pool is full."""
    totals, earliest = m.totals[0], m.agenda[1]
    while totals.steps < steps and earliest.time < NEVER and has_room(m):
        totals.now = earliest.time
        _turn(m, m.seats[earliest.seat], totals.now)


@rule
def has_room(m: Machine) -> bool:
    """Whether the pools of cache runs and of letters will last for one more turn."""
    figures = m.figures[0]
    runs, letters = m.caches.ledger[0].runs + figures.runs_a_turn, m.mail.office[0].used + figures.letters_a_turn
    return runs < len(m.caches.runs) and letters < len(m.mail.letters)


@rule
def _turn(m: Machine, seat: Seat, now: float) -> None:
    """Go through the phases of a step until one has to wait. A seat that sets no alarm is next again."""
    if seat.phase == WORKING:
        _retire(m, seat, now)
    if seat.phase == FREE:
        start_item(m, seat, now)
    if seat.phase == ISSUING:
        _issue(m, seat, now)
    if seat.phase == RECEIVING and _gather(m, seat, now):
        return
    if seat.phase == READY:
        _work(m, seat, now)


@rule
def _issue(m: Machine, seat: Seat, now: float) -> None:
    """Issue the loads of as many coming steps as may have them in flight. Then turn to the oldest step."""
    while seat.issued - seat.retired < m.figures[0].ring and _may_issue(seat, m.code.instructions[seat.cursor]):
        if not has_room(m):
            return
        step = m.code.instructions[seat.cursor]
        _issue_step(m, seat, step, now)
        if seat.opening and step.loads < step.stores:  # cores that start together take turns at the memory
            wake(m.agenda, seat.number, now)
            return
    if seat.issued == seat.retired:
        finish_item(m, seat, now)
    else:
        seat.phase, seat.received, seat.waiting_since = RECEIVING, 0, now


@rule
def _may_issue(seat: Seat, step: Instruction) -> bool:
    """A load in a loop waits for a free buffer. Any other waits for all steps before it."""
    if step.depth:
        return seat.buffered < step.depth
    return step.kind != END and (step.loads == step.stores or seat.issued == seat.retired)


@rule
def _issue_step(m: Machine, seat: Seat, step: Instruction, now: float) -> None:
    at, depth, frame = _entry(m, seat, seat.issued), m.figures[0].depth, cursor_frame(m, seat)
    for level in range(depth):
        m.frames[at * depth + level] = m.frames[frame + level]
    ready = now
    for move in range(step.loads, step.stores):
        ready = max(ready, load(m, seat, m.code.moves[move], frame, now))
    if step.reader:
        reserve(m.pipes[m.cores[seat.core].reading], now, step.reader)
    m.pending[at].step, m.pending[at].ready = seat.cursor, ready
    seat.issued += 1
    seat.buffered += step.depth > 0
    seat.cursor += 1
    seek(m, seat)


@rule
def _gather(m: Machine, seat: Seat, now: float) -> bool:
    """Find when the oldest step has all its inputs. Returns whether the seat has gone to sleep."""
    oldest = m.pending[_entry(m, seat, seat.retired)]
    step = m.code.instructions[oldest.step]
    while step.receives + seat.received < step.sends:
        arrival = receive(m, seat, m.code.messages[step.receives + seat.received], now)
        if arrival == NEVER:
            wake(m.agenda, seat.number, NEVER)
            return True
        oldest.ready, seat.received = max(oldest.ready, arrival), seat.received + 1
    seat.phase = READY
    if oldest.ready > now and not m.figures[0].alone:  # another item may take the core meanwhile
        wake(m.agenda, seat.number, oldest.ready)
        return True
    return False


@rule
def _work(m: Machine, seat: Seat, now: float) -> None:
    """Take the core's units for the oldest step's burst, after whatever holds them, and then stall."""
    oldest, core = m.pending[_entry(m, seat, seat.retired)], m.cores[seat.core]
    step = m.code.instructions[oldest.step]
    start = end = max(now, oldest.ready)
    if step.burst:
        end = reserve(m.pipes[core.units], start, step.burst)
    if step.shared:
        end = max(end, reserve(m.pipes[core.shared_unit], start, step.shared))
    note(m, STEPPED, seat.core, seat.slot, oldest.step, seat.waiting_since, start, end)
    seat.phase = WORKING
    if step.depth:
        seat.opening = 0
    if end + step.stall > now:
        wake(m.agenda, seat.number, end + step.stall)


@rule
def _retire(m: Machine, seat: Seat, now: float) -> None:
    """The oldest step is done: its buffers are free, and its stores and sends set out, once those have room."""
    at = _entry(m, seat, seat.retired)
    step = m.code.instructions[m.pending[at].step]
    for message in range(step.sends, step.end_messages):
        if must_hold(m.mail, seat, m.code.messages[message]):
            wake(m.agenda, seat.number, NEVER)
            return
    for move in range(step.stores, step.end_moves):
        store(m, seat, m.code.moves[move], at * m.figures[0].depth, now)
    for message in range(step.sends, step.end_messages):
        send(m, seat, m.code.messages[message], now)
    if step.laps:
        seat.laps, seat.lapped = seat.laps + 1, now
    seat.phase = ISSUING
    seat.retired += 1
    seat.buffered -= step.depth > 0
    m.totals[0].steps += 1


@rule
def _entry(m: Machine, seat: Seat, count: int) -> int:
    """The place in `pending` of a seat's `count`th step."""
    ring = m.figures[0].ring
    return seat.number * ring + (count & ring - 1)
