"""The way between a core and DRAM: its port, the NoC, the caches and DRAM itself."""

import math

from kernels_ref.ir import row_bytes
from perfsim._model.rules import cache, network
from perfsim._model.rules.addresses import Rectangle, missing, origin, rectangle
from perfsim._model.rules.records import rule
from perfsim._model.rules.state import LOADED, Copy, Core, Figures, Machine, Move, Seat
from perfsim._model.rules.waiting import note, reserve

rule(row_bytes)


@rule
def load(m: Machine, seat: Seat, move: Move, frame: int, now: float) -> float:
    """When a load that is issued now has arrived: after its slowest pipe, and the latency of what serves it."""
    figures, core, covered = m.figures[0], m.cores[seat.core], rectangle(m, move, seat.values, frame)
    size, pages = _extent(figures, move, covered)
    if not size:
        return now
    base, entry = origin(m, move, seat.values, seat.item)
    tally = seat.tally + 1 + move.buffer * len(m.levels)
    left, served_by, port, latency = size, now, 0.0, 0.0
    for number in range(len(m.levels)):
        level, onward, wasted = m.levels[number], 0.0, 0.0
        if number + 1 < len(m.levels):
            onward = min(left, size * missing(m, _cache_of(m, number, seat.core, 0), move, base, entry, covered))
        elif move.by_columns and pages and not core.camped:
            wasted = _camping(m, core, covered) * size
        m.tally[tally + number] += left
        served_by = max(served_by, _through(m, number, seat.core, now, left, wasted))
        share = (left - onward) / size
        port += share * port_cycles(size * level.port_cycles, pages, figures.request, move.max_open, level.latency)
        latency += share * level.latency
        left = onward
        if left <= 0:
            break
    served_by = max(served_by, network.cross(m, core.read_hops, core.write_hops, now, size, pages))
    lookups = _entries(move, covered) * figures.lookup
    ready = max(m.caches.ledger[0].ready, served_by + lookups + latency)
    cache.arrive(m.caches, ready)
    # A reader that waits for its open requests has spent the latency on its port already.
    taken = reserve(m.pipes[core.reading], now, lookups + port) + (0.0 if move.max_open and pages else latency)
    note(m, LOADED, seat.core, seat.slot, move.buffer, now, now, max(ready, taken))
    return max(ready, taken)


@rule
def store(m: Machine, seat: Seat, move: Move, frame: int, now: float) -> None:
    """It holds nothing up but the end of the launch. Each write-back that it causes is paid for now."""
    figures, core, covered = m.figures[0], m.cores[seat.core], rectangle(m, move, seat.values, frame)
    size, pages = _extent(figures, move, covered)
    if not size:
        return
    base, entry = origin(m, move, seat.values, seat.item)
    left, totals = size, m.totals[0]
    done = max(
        reserve(m.pipes[core.writing], now, size / figures.port + _entries(move, covered) * figures.lookup),
        network.cross(m, core.write_hops, core.end_hops, now, size, pages),
    )
    for number in range(len(m.levels)):
        if left > 0:
            done = max(done, _through(m, number, seat.core, now, left, 0.0))
        if number + 1 < len(m.levels):
            left = min(left, size * missing(m, _cache_of(m, number, seat.core, 1), move, base, entry, covered))
    cache.arrive(m.caches, now)
    totals.stored, totals.absorbed = totals.stored + size, totals.absorbed + size - left
    totals.drained = max(totals.drained, done + m.levels[0].latency)


@rule
def relay(m: Machine, last: int, core: int, now: float, size: float) -> float:
    """When bytes have passed through each level up to `last`."""
    done = now
    for number in range(last + 1):
        done = max(done, _through(m, number, core, now, size, 0.0))
    return done


@rule
def port_cycles(streaming: float, pages: int, request: float, max_open: int, latency: float) -> float:
    """A port streams bytes or asks for pages, whichever is slower, and waits after each `max_open` of them."""
    waits = (pages + max_open - 1) // max_open if max_open else 0
    return max(streaming, pages * request) + waits * latency


@rule
def page_count(rows: int, columns: int, page_rows: int, page_columns: int) -> int:
    """The DRAM pages of a tile, on a chip whose banks interleave them."""
    return -(-rows // page_rows) * -(-columns // page_columns) if page_rows else 0


@rule
def _cache_of(m: Machine, number: int, core: int, storing: int) -> Copy:
    """The copy of a level that a core uses, made ready for its access."""
    level = m.levels[number]
    copy = m.caches.copies[level.first_copy + core % level.copies]
    cache.begin(m.caches, core // level.copies % copy.partitions, storing)
    return copy


@rule
def _extent(figures: Figures, move: Move, covered: Rectangle) -> tuple[float, int]:
    """A move's bytes and DRAM pages."""
    top, bottom, left, right = covered
    rows, columns = (move.rows, move.columns) if move.padded else (bottom - top, right - left)
    size = rows * row_bytes(columns, move.bits, move.block, move.scale, move.extra)
    return float(size), page_count(rows, columns, figures.page_rows, figures.page_columns)


@rule
def _entries(move: Move, covered: Rectangle) -> int:
    """The entries of an index table that a move has to follow."""
    if not move.page:
        return 0
    return (covered[1] - 1) // (move.ways * move.page) - covered[0] // (move.ways * move.page) + 1


@rule
def _through(m: Machine, number: int, core: int, now: float, size: float, wasted: float) -> float:
    """Take one level's pipe. Each byte that DRAM moves pushes out one of an earlier call, which may be dirty."""
    level, totals = m.levels[number], m.totals[0]
    if number + 1 == len(m.levels):
        evicted = min(totals.dirty, size * m.figures[0].dirty_share)
        totals.dirty -= evicted
        size += evicted
    return reserve(m.pipes[level.first_pipe + core % level.copies], now, (size + wasted) * level.cycles)


@rule
def _camping(m: Machine, core: Core, covered: Rectangle) -> float:
    """The bytes that idle banks could have moved, for each one of a core's first tile that it reads by columns.

    Going down a column of pages visits only every gcd-th bank, and cores start in step.
    """
    figures, banks = m.figures[0], m.network.grid[0].banks
    across = max(1, page_count(1, covered[3] - covered[2], figures.page_rows, figures.page_columns))
    core.camped = 1
    return min(1.0, figures.lockstep / across) * (math.gcd(banks, across) - 1) if banks else 0.0
