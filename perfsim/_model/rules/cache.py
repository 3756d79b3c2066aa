"""One copy of a cache: which bytes it has seen, and what share of them it still holds.

It is fully associative and keeps exact ranges, so a line is only a way to find them. Once it is full, each new byte
evicts one at random from all but the most recently used. That is played as its mean: bytes of about one age are all
there to the same share.
"""

from perfsim._model.rules.records import rule
from perfsim._model.rules.state import NONE, Caches, Copy, Run

EPOCHS_A_CAPACITY = 32
# Bytes are forgotten after this many fillings of the part that is not protected, when under 2% of them are left.
FILLINGS, _FORGOTTEN = 4, 0.02
# Any two neighbours stand for more than an epoch's bytes.
MOST_AGES = 2 * EPOCHS_A_CAPACITY * (FILLINGS + 1) + 4
_GOLDEN_RATIO = 0x9E3779B1


@rule
def begin(c: Caches, partition: int, storing: int) -> None:
    """Say whose the next touches are. `partition` is NONE for cores of several."""
    c.ledger[0].partition, c.ledger[0].storing = partition, storing


@rule
def room_taken(copy: Copy, partition: int) -> float:
    """By each byte. It lies in its home partition, and may be mirrored in any other from which it is used."""
    return 1 + copy.mirrored * (copy.partitions - 1) / (1 if partition == NONE else copy.partitions)


@rule
def touch(c: Caches, copy: Copy, strip: int, shift: int, low: int, high: int, row_bytes: float) -> float:
    """Touch rows `low` to `high` of a strip. Returns how many of them need nothing of the next level.

    For a load, those are the ones that are there. For a store they also have to be dirty: a line is written back once
    for each stay, and its first store pays for that.
    """
    hits = 0.0
    while low < high:
        line = low >> shift
        stop = min(high, line + 1 << shift)
        hits += _touch_line(c, copy, line * len(c.cuts) + strip, low, stop, row_bytes)
        low = stop
    return hits


@rule
def take_in(c: Caches, copy: Copy, size: float) -> None:
    """Bytes enter as the newest. Room is made for them at the end of their epoch."""
    c.ages[copy.last_age].bytes += size
    copy.held += size
    if c.ages[copy.last_age].bytes * EPOCHS_A_CAPACITY >= copy.capacity:
        _evict(c, copy)
        _next_epoch(c, copy)


@rule
def arrive(c: Caches, time: float) -> None:
    """What the present load has touched is there at `time`. A hit before then waits for it."""
    ledger = c.ledger[0]
    for n in range(ledger.touched):
        c.runs[c.touched[n]].ready = ledger.origin + time
    ledger.touched, ledger.ready = 0, 0.0


@rule
def _touch_line(c: Caches, copy: Copy, line: int, low: int, high: int, row_bytes: float) -> float:
    bucket, ledger = copy.first_bucket + (line * _GOLDEN_RATIO >> 20 & copy.buckets - 1), c.ledger[0]
    hits, dirty, partition, spare, at = 0.0, 0.0, ledger.partition, 0, c.buckets[bucket]
    while at:
        run = c.runs[at]
        if run.line == line and run.epoch >= copy.oldest and run.low < high and low < run.high:
            rows = min(high, run.high) - max(low, run.low)
            found = _reuse(c, copy, run, rows)
            hits, dirty = hits + found, dirty + found * run.dirty
            if run.partition != partition and 2 * found > rows:
                partition = NONE
            _cut_out(c, bucket, run, low, high)
        if run.epoch < copy.oldest:
            spare = at
        at = run.next
    at = spare or _new_run(c, bucket)
    run = c.runs[at]
    run.line, run.low, run.high, run.epoch, run.partition = line, low, high, copy.epoch, partition
    run.row_bytes, run.dirty = row_bytes * room_taken(copy, partition), 1.0 if ledger.storing else dirty / (high - low)
    c.touched[ledger.touched] = at
    ledger.touched += 1
    take_in(c, copy, (high - low) * run.row_bytes)
    return dirty if ledger.storing else hits


@rule
def _reuse(c: Caches, copy: Copy, run: Run, rows: int) -> float:
    """How many of some rows of a run are there. They leave the age of their last touch."""
    at = copy.last_age
    while c.ages[at].epoch > run.epoch:
        at -= 1
    age, ledger = c.ages[at], c.ledger[0]
    age.bytes -= rows * run.row_bytes
    copy.held -= rows * run.row_bytes * age.left
    ledger.ready = max(ledger.ready, run.ready - ledger.origin)
    return rows * age.left


@rule
def _cut_out(c: Caches, bucket: int, run: Run, low: int, high: int) -> None:
    """Leave of a run what lies outside `low` to `high`."""
    if run.low < low and high < run.high:
        rest = c.runs[_new_run(c, bucket)]
        rest.line, rest.low, rest.high, rest.epoch, rest.ready = run.line, high, run.high, run.epoch, run.ready
        rest.row_bytes, rest.dirty, rest.partition = run.row_bytes, run.dirty, run.partition
    if run.low < low:
        run.high = low
    elif high < run.high:
        run.low = high
    else:
        run.epoch = NONE


@rule
def _new_run(c: Caches, bucket: int) -> int:
    ledger = c.ledger[0]
    ledger.runs += 1
    c.runs[ledger.runs].next = c.buckets[bucket]
    c.buckets[bucket] = ledger.runs
    return ledger.runs


@rule
def _evict(c: Caches, copy: Copy) -> None:
    """Take the excess evenly from all but the protected bytes."""
    if copy.held <= copy.capacity:
        return
    exposed = copy.held - copy.protected
    share, at = (copy.held - copy.capacity) / exposed, copy.first_age
    while exposed > 0 and at <= copy.last_age:
        age = c.ages[at]
        if age.bytes > 0:
            own = min(exposed, age.bytes * age.left)
            age.left, exposed = age.left - share * own / age.bytes, exposed - own
        at += 1
    copy.held = copy.capacity


@rule
def _next_epoch(c: Caches, copy: Copy) -> None:
    """The oldest ages are forgotten once little is left of them, and neighbours that have shrunk become one."""
    end = copy.first_age
    for at in range(copy.first_age, copy.last_age + 1):
        age, older = c.ages[at], c.ages[max(copy.first_age, end - 1)]
        if end == copy.first_age and (age.left < _FORGOTTEN or age.bytes < 1 or copy.last_age - at >= MOST_AGES - 2):
            copy.held -= age.bytes * age.left
        elif end > copy.first_age and (older.bytes + age.bytes) * EPOCHS_A_CAPACITY <= copy.capacity:
            older.bytes += age.bytes
            older.left += (age.left - older.left) * age.bytes / max(1.0, older.bytes)
        else:
            c.ages[end].epoch, c.ages[end].bytes, c.ages[end].left, end = age.epoch, age.bytes, age.left, end + 1
    copy.epoch, copy.last_age = copy.epoch + 1, end
    c.ages[end].epoch, c.ages[end].bytes, c.ages[end].left = copy.epoch, 0.0, 1.0
    copy.oldest = c.ages[copy.first_age].epoch
