"""The two ways in which time passes: waiting one's turn at a pipe, and sleeping until an alarm."""

from collections.abc import Sequence

from perfsim._model.rules.records import rule
from perfsim._model.rules.state import Alarm, Machine, Pipe

NEVER = float("inf")


@rule
def reserve(pipe: Pipe, now: float, cycles: float) -> float:
    """Take a pipe for a while, after whatever already holds it. Returns when it is free again."""
    pipe.free = max(pipe.free, now) + cycles
    pipe.busy += cycles
    return pipe.free


@rule
def wake(agenda: Sequence[Alarm], seat: int, time: float) -> None:
    """Set a seat's alarm. The agenda is a knock-out tournament: entry 1 is the earliest, and 0 counts tickets."""
    ticket = agenda[0].ticket = agenda[0].ticket + 1
    at = len(agenda) // 2 + seat
    while at:
        own, rival = agenda[at], agenda[at ^ 1]
        own.time, own.ticket, own.seat = time, ticket, seat
        if rival.time < time or (rival.time == time and rival.ticket < ticket):
            time, ticket, seat = rival.time, rival.ticket, rival.seat
        at >>= 1


@rule
def note(m: Machine, kind: int, core: int, slot: int, what: int, start: float, ready: float, end: float) -> None:
    """Keep something for a timeline, while there is room."""
    totals = m.totals[0]
    if totals.notes < len(m.notes) and m.cores[core].traced:
        kept = m.notes[totals.notes]
        kept.kind, kept.core, kept.slot, kept.what = kind, core, slot, what
        kept.start, kept.ready, kept.end = start, ready, end
        totals.notes += 1
