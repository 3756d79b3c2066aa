"""One copy of a cache: which bytes it has seen, and how much has passed through it since.

It is fully associative and keeps exact ranges, so a line is only a way to find them. Replacement is LRU with
a soft edge, and distances are known to within an epoch.
"""

from perfsim._model.rules.records import rule
from perfsim._model.rules.state import NONE, Caches, Copy, Run

EPOCHS_A_CAPACITY = 32
# Any two neighbours hold more than an epoch does, and all but the oldest less than the capacity.
MOST_AGES = 2 * EPOCHS_A_CAPACITY + 4
_GOLDEN_RATIO = 0x9E3779B1


@rule
def survival(sure: float, gone: float, distance: float) -> float:
    """The share of some data that is still there after `distance` other bytes."""
    return 1.0 if distance <= sure else 0.0 if distance >= gone else (gone - distance) / (gone - sure)


@rule
def touch(c: Caches, copy: Copy, strip: int, shift: int, low: int, high: int, row_bytes: float) -> float:
    """Touch rows `low` to `high` of a strip. Returns how many of them hit."""
    hits = 0.0
    while low < high:
        line = low >> shift
        stop = min(high, line + 1 << shift)
        hits += _touch_line(c, copy, line * len(c.cuts) + strip, low, stop, row_bytes)
        low = stop
    return hits


@rule
def take_in(c: Caches, copy: Copy, size: float) -> None:
    """Bytes enter as the newest, and push older ones out."""
    if c.ages[copy.last_age].bytes * EPOCHS_A_CAPACITY >= copy.capacity:
        _next_epoch(c, copy)
    c.ages[copy.last_age].bytes += size
    copy.held += size


@rule
def arrive(c: Caches, time: float) -> None:
    """What the present load has touched is there at `time`. A hit before then waits for it."""
    ledger = c.ledger[0]
    for n in range(ledger.touched):
        c.runs[c.touched[n]].ready = ledger.origin + time
    ledger.touched, ledger.ready = 0, 0.0


@rule
def _touch_line(c: Caches, copy: Copy, line: int, low: int, high: int, row_bytes: float) -> float:
    bucket = copy.first_bucket + (line * _GOLDEN_RATIO >> 20 & copy.buckets - 1)
    hits, spare, at = 0.0, 0, c.buckets[bucket]
    while at:
        run = c.runs[at]
        if run.line == line and run.epoch >= copy.oldest and run.low < high and low < run.high:
            hits += _reuse(c, copy, run, min(high, run.high) - max(low, run.low))
            _cut_out(c, bucket, run, low, high)
        if run.epoch < copy.oldest:
            spare = at
        at = run.next
    take_in(c, copy, (high - low) * row_bytes)
    at = spare or _new_run(c, bucket)
    run, ledger = c.runs[at], c.ledger[0]
    run.line, run.low, run.high, run.row_bytes, run.epoch = line, low, high, row_bytes, copy.epoch
    c.touched[ledger.touched] = at
    ledger.touched += 1
    return hits


@rule
def _reuse(c: Caches, copy: Copy, run: Run, rows: int) -> float:
    """How many of some rows of a run hit. They leave the age of their last touch."""
    at, newer = copy.last_age, 0.0
    while c.ages[at].epoch > run.epoch:
        at, newer = at - 1, newer + c.ages[at].bytes
    # On average, a run lies in the middle of its age.
    share = survival(copy.sure, copy.gone, newer + (c.ages[at].bytes + (run.high - run.low) * run.row_bytes) / 2)
    c.ages[at].bytes -= rows * run.row_bytes
    copy.held -= rows * run.row_bytes
    if share:
        ledger = c.ledger[0]
        ledger.ready = max(ledger.ready, run.ready - ledger.origin)
    return rows * share


@rule
def _cut_out(c: Caches, bucket: int, run: Run, low: int, high: int) -> None:
    """Leave of a run what lies outside `low` to `high`."""
    if run.low < low and high < run.high:
        rest = c.runs[_new_run(c, bucket)]
        rest.line, rest.low, rest.high = run.line, high, run.high
        rest.row_bytes, rest.epoch, rest.ready = run.row_bytes, run.epoch, run.ready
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
def _next_epoch(c: Caches, copy: Copy) -> None:
    """Ages that lie a whole capacity back leave the cache, and neighbours that have shrunk become one."""
    end = copy.first_age
    for at in range(copy.first_age, copy.last_age + 1):
        age = c.ages[at]
        if end == copy.first_age and copy.held - age.bytes >= copy.capacity:
            copy.held -= age.bytes
        elif end > copy.first_age and (c.ages[end - 1].bytes + age.bytes) * EPOCHS_A_CAPACITY <= copy.capacity:
            c.ages[end - 1].bytes += age.bytes
        else:
            c.ages[end].epoch, c.ages[end].bytes, end = age.epoch, age.bytes, end + 1
    copy.epoch, copy.last_age = copy.epoch + 1, end
    c.ages[end].epoch, c.ages[end].bytes = copy.epoch, 0.0
    copy.oldest = c.ages[copy.first_age].epoch
