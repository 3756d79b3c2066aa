"""Messages between work items: over the NoC where there is one, and otherwise through global memory.

A letter is posted with the time at which it will arrive, which may lie ahead.
"""

from perfsim._model.rules import network
from perfsim._model.rules.memory import relay
from perfsim._model.rules.records import rule
from perfsim._model.rules.state import NONE, SENT, Channel, Machine, Mail, Message, Seat
from perfsim._model.rules.waiting import NEVER, note, reserve, wake


@rule
def send(m: Machine, seat: Seat, message: Message, now: float) -> None:
    """Send to some ranks at once. The letter for one that has no core yet stays with the sender."""
    mail, own = m.mail, m.mail.members[seat.item].channels
    left = _carry(m, seat.core, own + message.first, own + message.end, message.bytes, now)
    for n in range(own + message.first, own + message.end):
        channel = mail.channels[mail.listed[n]]
        target = _receiving_core(mail, channel)
        _post(mail, channel, NEVER if target == NONE else _arrival(m, seat.core, target, now, left), message.bytes)
        _rouse(m, channel, now)


@rule
def must_hold(mail: Mail, seat: Seat, message: Message) -> bool:
    """Whether a receiver has no room for a send yet. If so, the seat is woken when that one takes a letter."""
    own = mail.members[seat.item].channels
    for n in range(own + message.first, own + message.end):
        channel = mail.channels[mail.listed[n]]
        if 0 < message.room <= channel.unread:
            channel.waiter = seat.number
            return True
    return False


@rule
def receive(m: Machine, seat: Seat, message: Message, now: float) -> float:
    """When the next letter arrives. If none is on its way, NEVER: the seat is woken when one is."""
    mail = m.mail
    channel = mail.channels[mail.listed[mail.members[seat.item].channels + message.first]]
    if not channel.first:
        channel.waiter = seat.number
        return NEVER
    number, office = channel.first, mail.office[0]
    letter = mail.letters[number]
    channel.first, letter.next, office.spare = letter.next, office.spare, number
    channel.unread -= 1
    _rouse(m, channel, now)
    return letter.arrival


@rule
def join(m: Machine, seat: Seat, now: float) -> None:
    """An item has got a core. Letters that were sent before it had one set out now."""
    mail, member = m.mail, m.mail.members[seat.item]
    if member.core != NONE:
        return
    member.core = seat.core
    for n in range(member.channels, member.end_channels):
        channel = mail.channels[mail.listed[n]]
        number = channel.first if channel.receiver == seat.item else 0
        while number:
            letter, source = mail.letters[number], mail.members[channel.sender].core
            if letter.arrival == NEVER:
                letter.arrival = _arrival(m, source, seat.core, now, _carry(m, source, n, n + 1, letter.bytes, now))
            number = letter.next


@rule
def _carry(m: Machine, source: int, first: int, end: int, size: float, now: float) -> float:
    """When a message has left a core, for those receivers of some listed channels that have cores."""
    figures, grid, done, targets = m.figures[0], m.network.grid[0], now, 0
    grid.messages += 1
    for n in range(first, end):
        target = _receiving_core(m.mail, m.mail.channels[m.mail.listed[n]])
        if target != NONE:
            targets += 1
            if grid.banks:
                done = max(done, network.route(m, source, m.cores[target], now, size))
    if not targets:
        return now
    width = figures.port
    if grid.banks:
        width = grid.multicast if targets > 1 else min(width, grid.link)
    else:  # written once, and read by each
        done = relay(m, figures.shared_level, source, now, size * (1 + targets))
    return max(done, reserve(m.pipes[m.cores[source].writing], now, size / width))


@rule
def _arrival(m: Machine, source: int, target: int, sent: float, left: float) -> float:
    figures, grid = m.figures[0], m.network.grid[0]
    if grid.banks:
        arrival = left + network.delay(grid, m.cores[source], m.cores[target])
    else:
        arrival = left + figures.message_trips * m.levels[figures.shared_level].latency
    note(m, SENT, source, 0, target, sent, sent, arrival)
    return arrival


@rule
def _post(mail: Mail, channel: Channel, arrival: float, size: float) -> None:
    office = mail.office[0]
    if office.spare:
        number = office.spare
        office.spare = mail.letters[number].next
    else:
        number = office.used = office.used + 1
    letter = mail.letters[number]
    letter.arrival, letter.bytes, letter.next = arrival, size, 0
    if channel.first:
        mail.letters[channel.last].next = number
    else:
        channel.first = number
    channel.last, channel.unread = number, channel.unread + 1


@rule
def _rouse(m: Machine, channel: Channel, now: float) -> None:
    if channel.waiter != NONE:
        wake(m.agenda, channel.waiter, now)
        channel.waiter = NONE


@rule
def _receiving_core(mail: Mail, channel: Channel) -> int:
    return NONE if channel.receiver == NONE else mail.members[channel.receiver].core
