"""Everything that the rules read and change. Times are cycles since the launch began, and 0 is false."""

from collections.abc import MutableSequence, Sequence
from typing import NamedTuple

from perfsim._model.rules.records import record

NONE = -1

# The chip.


@record
class Pipe:
    """Anything that serves one request after another: a port, a link, a cache, DRAM, or a core's units."""

    free: float
    busy: float


@record
class Core:
    reading: int
    """This and the next three are pipes."""
    writing: int
    units: int
    shared_unit: int
    x: int
    y: int
    read_hops: int
    """Its hops from the banks run from here to `write_hops`, and those to the banks on to `end_hops`."""
    write_hops: int
    end_hops: int
    camped: int
    traced: int


@record
class Level:
    """A cache, or, last of all, DRAM. Core i uses copy i mod `copies`."""

    copies: int
    first_pipe: int
    first_copy: int
    latency: float
    cycles: float
    """For a byte on one copy's pipe."""
    port_cycles: float
    """For a byte that it serves, on the core's port."""


@record
class Figures:
    """The chip's other figures, under the names of its file, and the sizes of the launch's arrays."""

    port: float
    request: float
    lookup: float
    message_trips: float
    shared_level: int
    page_rows: int
    page_columns: int
    lockstep: float
    dirty_share: float
    """Of what the last cache evicts, while earlier calls' bytes last."""
    alone: int
    """No other item can want a core's units."""
    cluster: int
    coordinates: int
    depth: int
    """Of the deepest nest of loops."""
    ring: int
    """The `pending` entries of each seat: a power of two."""
    tally_row: int
    """The distance between items' rows of the tally. At 0, they all share one."""
    runs_a_turn: int
    letters_a_turn: int


@record
class Totals:
    now: float
    steps: int
    drained: float
    """When the last store has landed."""
    dirty: float
    """Bytes of earlier calls that the last cache has yet to write back."""
    stored: float
    absorbed: float
    """Of the bytes stored, those that cost DRAM nothing."""
    notes: int


# The NoC. A link's number is that of its pipe.


@record
class Grid:
    width: int
    height: int
    banks: int
    link: float
    multicast: float
    packet: float
    hop: float
    message: float
    contended_efficiency: float
    first_axis: int
    """Of the way that messages take: 0 for x, and 1 for y."""
    x_step: int
    y_step: int
    messages: int


@record
class Hop:
    """A link between a core and the banks, and what each byte of an interleaved transfer takes on it."""

    link: int
    cycles: float


@record
class Wire:
    """The last message on a link, and the core that sent it."""

    message: int
    sender: int


class Network(NamedTuple):
    grid: Sequence[Grid]
    hops: Sequence[Hop]
    wires: Sequence[Wire]


# The caches. They last from one launch to the next.


@record
class Copy:
    """One copy of a cache. An epoch lasts while a small share of the capacity passes through it."""

    capacity: float
    protected: float
    """The most recently used bytes, which are never evicted."""
    partitions: int
    mirrored: float
    held: float
    epoch: int
    oldest: int
    """Anything last touched before this epoch has left."""
    first_age: int
    last_age: int
    """Its ages run from the oldest to this, the present one."""
    first_bucket: int
    buckets: int


@record
class Age:
    """The bytes of a copy whose last touch lies between this epoch and that of the next age."""

    epoch: int
    bytes: float
    left: float
    """The share of them that has not been evicted."""


@record
class Run:
    """Rows `low` to `high` of one strip of a buffer, which were last touched together."""

    line: int
    low: int
    high: int
    row_bytes: float
    """With their mirrors."""
    dirty: float
    """The share that has been stored to during its stay."""
    partition: int
    """That of the cores that use them, or NONE for several."""
    epoch: int
    ready: float
    """When they arrive, on the caches' own clock."""
    next: int


@record
class Region:
    """How a buffer is looked up: in strips of columns that no access divides, and lines of `2 ** shift` rows."""

    first_cut: int
    last_cut: int
    shift: int
    element_bytes: float
    revisited: int
    """Its bytes may be found again, so where they lie is worth keeping."""


@record
class Ledger:
    origin: float
    """The caches' clock when the launch began."""
    runs: int
    touched: int
    partition: int
    """Of the present access, as is the next."""
    storing: int
    ready: float
    """When all that the present load has hit on arrives."""


class Caches(NamedTuple):
    ledger: Sequence[Ledger]
    copies: Sequence[Copy]
    ages: Sequence[Age]
    regions: Sequence[Region]
    cuts: Sequence[int]
    buckets: MutableSequence[int]
    """Chains of runs, by a hash of their line. Run 0 ends a chain."""
    runs: Sequence[Run]
    touched: MutableSequence[int]
    """The runs that the present load has placed."""


# The programs.

STEP, ENTER, AGAIN, END = range(4)


@record
class Instruction:
    """A step, either end of a loop, or the end of a program.

    A step waits for its loads and receives, works, and then issues its stores and sends.
    """

    kind: int
    level: int
    """For a loop: its depth, where its trip count is among a task's values, and where it goes on or back to."""
    trips: int
    jump: int
    edges: int
    """For an uneven loop, where `Loop.edges` is among a task's values; else 0."""
    loads: int
    """Its loads are the moves from here to `stores`, and its stores go on to `end_moves`. Messages likewise."""
    stores: int
    end_moves: int
    receives: int
    sends: int
    end_messages: int
    depth: int
    """How many steps may have their loads in flight. At 0, it waits for all steps before it."""
    laps: int
    """It is the last step of its loop."""
    burst: float
    """It holds the core for this long, and then stalls, which leaves the core to other items."""
    stall: float
    shared: float
    """On a unit that several cores share."""
    reader: float
    """For which the core issues no loads."""


@record
class Move:
    """A load or a store, with the fields of its `ir.Access`."""

    buffer: int
    values: int
    """Where `Access.values` are among a task's values."""
    slopes: int
    """Where its base's slope by each coordinate is, and then its entry's."""
    rows: int
    columns: int
    row_loop: int
    column_loop: int
    edges: int
    """The same as an instruction's, for uneven rows."""
    padded: int
    ways: int
    way_stride: int
    first_run: int
    end_runs: int
    """Its table's runs end here. It has none if they also begin here."""
    page: int
    bits: int
    block: int
    scale: int
    extra: int
    by_columns: int
    max_open: int


@record
class Message:
    """A send or a receive, on the channels from `first` to `end` of an item's own."""

    first: int
    end: int
    bytes: float
    room: int


@record
class Task:
    start: int
    values: int


class Code(NamedTuple):
    instructions: Sequence[Instruction]
    moves: Sequence[Move]
    messages: Sequence[Message]
    tasks: Sequence[Task]
    values: Sequence[int]
    slopes: Sequence[int]
    starts: Sequence[int]
    """With `rows`, the runs of all index tables."""
    rows: Sequence[int]
    edges: Sequence[int]
    item_tasks: Sequence[int]
    coordinates: Sequence[int]


# Messages in flight.


@record
class Channel:
    """From one rank of a team to another. Its letters are a chain, which letter 0 ends."""

    sender: int
    receiver: int
    """Both are items, or NONE."""
    first: int
    last: int
    unread: int
    waiter: int
    """The seat that waits for a letter, or for room to send one, or NONE."""


@record
class Letter:
    arrival: float
    bytes: float
    next: int


@record
class Member:
    """An item: where its own channels are listed, and its core, or NONE while it has none."""

    channels: int
    end_channels: int
    core: int


@record
class Office:
    used: int
    spare: int
    """A chain of letters that have been read."""


class Mail(NamedTuple):
    office: Sequence[Office]
    members: Sequence[Member]
    listed: Sequence[int]
    channels: Sequence[Channel]
    letters: Sequence[Letter]


# The work.

FREE, ISSUING, RECEIVING, READY, WORKING = range(5)


@record
class Seat:
    """A place for one item on a core. Its cursor runs ahead of its work, and issues loads."""

    number: int
    core: int
    slot: int
    queue: int
    leader: int
    """The first seat of its cluster, which counts how many of them are `idle`."""
    idle: int
    phase: int
    item: int
    values: int
    tally: int
    began: float
    cursor: int
    issued: int
    retired: int
    buffered: int
    opening: int
    """It has not yet worked in a loop since the launch began."""
    received: int
    waiting_since: float
    loop: int
    """The loop that the cursor is in, or NONE. This and the next three are only for watchers."""
    visits: int
    laps: int
    lapped: float


@record
class Pending:
    """A step whose loads have been issued."""

    step: int
    ready: float


@record
class Queue:
    next: int
    end: int
    finished: float


@record
class Alarm:
    """When a seat next acts. Of equal times, the lower ticket was set first."""

    time: float
    ticket: int
    seat: int


LOADED, STEPPED, RAN, SENT = range(4)


@record
class Note:
    """Something for a timeline. `what` is a buffer, an instruction, an item or a receiving core, by `kind`."""

    kind: int
    core: int
    slot: int
    what: int
    start: float
    ready: float
    end: float


class Machine(NamedTuple):
    """A chip with one launch on it."""

    figures: Sequence[Figures]
    totals: Sequence[Totals]
    cores: Sequence[Core]
    levels: Sequence[Level]
    pipes: Sequence[Pipe]
    network: Network
    caches: Caches
    code: Code
    mail: Mail
    queues: Sequence[Queue]
    queued: Sequence[int]
    skipped: MutableSequence[int]
    seats: Sequence[Seat]
    pending: Sequence[Pending]
    frames: MutableSequence[int]
    """Loop indices: those of each pending step, and then those of each seat's cursor."""
    agenda: Sequence[Alarm]
    tally: MutableSequence[float]
    """Rows of: the time on a seat, then for each buffer the bytes of reads that reach each level."""
    notes: Sequence[Note]
