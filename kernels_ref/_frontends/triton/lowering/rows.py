"""A storage's sectors as the rows of one IR buffer, and each walk through them as a stretch of an index table.

A tile of a wide matrix has a run of sectors in each of its rows, and the cache model would look each of them up. So the
storage is cut into strips, and rows are numbered down one strip after another, which makes such a tile a single run.
No sector has two numbers, so accesses overlap exactly where their sectors do.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from kernels_ref import ir
from kernels_ref._frontends.triton.evaluator.catalog import Catalog
from kernels_ref._frontends.triton.evaluator.trace import Stream, Trace
from kernels_ref._frontends.triton.ragged import edges_of, factorize, select, spread, union
from kernels_ref.ir import Array

# Where ranges of rows begin, and where they end.
Ranges = tuple[Array, Array]


class Route(NamedTuple):
    """The walks of one stream, in rows. Walks that differ only in where they start are one path."""

    path: Array
    """Each program's."""
    base: Array
    """What each program adds to its path's rows."""
    tiles: Array
    """The edges of each path's tiles."""
    positions: Array
    """The edges of each tile's positions in the table."""
    runs: Array
    """The edges of each tile's runs."""
    rows: Array
    lengths: Array

    @property
    def table(self) -> ir.Table:
        return ir.Table.of(edges_of(self.lengths)[:-1], self.rows)

    @property
    def touched(self) -> Ranges:
        """All rows that any program touches. Programs with one base come together first, as many bases share paths."""
        pairs = factorize(self.base, self.path)[1]
        alike, samples = factorize(self.base[pairs])
        sets = Catalog(1)
        chosen = sets.add(np.bincount(alike), self.path[pairs])
        member, at = select(self.runs[self.tiles], sets.columns[0])
        owner, low, high = union(
            spread(np.diff(sets.edges))[0][member], self.rows[at], self.rows[at] + self.lengths[at]
        )
        which, at = select(np.searchsorted(owner, np.arange(len(sets.edges))), chosen)
        bases = self.base[pairs[samples]][which]
        return joined((bases + low[at], bases + high[at]))


def joined(*ranges: Ranges) -> Ranges:
    low, high = (np.concatenate(side) for side in zip(*ranges, strict=True))
    return union(0 * low, low, high)[1:]


class _Use(NamedTuple):
    """A stream's programs, and the tiles and runs of the walks that they take."""

    walk: Array
    start: Array
    offsets: Array
    starts: Array
    lengths: Array
    weights: Array
    """For each run, about how often it is touched."""
    last: int


class Strips:
    """How one storage is numbered. A row is `unit` sectors, and a strip has one in every `pitch` sectors."""

    def __init__(self, trace: Trace, streams: Sequence[Stream]) -> None:
        self._trace, self._uses = trace, {stream: _use(trace, stream) for stream in streams}
        uses = self._uses.values()
        self._origin = min(int(use.start[use.walk > 0].min()) for use in uses)
        aligned = ((use.start[use.walk > 0] - self._origin, use.offsets, use.starts, use.lengths) for use in uses)
        self.unit = int(np.gcd.reduce([np.gcd.reduce(own) for arrays in aligned for own in arrays]))
        self._pitch = _pitch(uses, self.unit)
        self._height = (max(use.last for use in uses) - self._origin) // self._pitch + 1
        self.rows = self._height * self._pitch // self.unit

    def route(self, stream: Stream) -> Route:
        walk = self._uses[stream].walk
        start = np.where(walk > 0, self._uses[stream].start - self._origin, 0)
        route, fits = self._route(walk, start, *factorize(walk))
        if not fits.all():  # moved sideways, those walks would pass the last strip and go on in the next row
            route = self._route(walk, start, *factorize(walk, np.where(fits, -1, start % self._pitch)))[0]
        return route

    def _route(self, walk: Array, start: Array, path: Array, samples: Array) -> tuple[Route, Array]:
        """Each path is laid out as its sample takes it. Also returns which programs can follow theirs."""
        walks, pitch = self._trace.walks, self._pitch
        owner, at = select(walks.edges, walk[samples])
        down, across = np.divmod(start[samples][owner] + walks.columns[0][at], pitch)
        shape = walks.columns[1][at]
        kind, kinds = factorize(shape, across)
        edges, low, high = self._runs(shape[kinds], across[kinds])
        tile, at = select(edges, kind)
        rows, lengths = low[at] + down[tile], (high - low)[at]

        tiles, runs = edges_of(np.diff(walks.edges)[walk[samples]]), edges_of(np.diff(edges)[kind])
        sideways = (start % pitch - (start[samples] % pitch)[path]) // self.unit
        base = sideways * self._height + start // pitch - (start[samples] // pitch)[path]
        fits = sideways == 0
        if not fits.all():
            strip, firsts = rows // self._height, runs[tiles[:-1]]
            left, right = (own.reduceat(np.append(strip, strip[-1]), firsts)[path] for own in (np.minimum, np.maximum))
            fits |= (left + sideways >= 0) & (right + sideways < pitch // self.unit)
        return Route(path, base, tiles, edges_of(lengths)[runs], runs, rows, lengths), fits

    def _runs(self, shapes: Array, across: Array) -> tuple[Array, Array, Array]:
        """Shapes that begin so far across the first row, as runs of rows: their edges, their starts and their ends."""
        catalog = self._trace.shapes
        owner, at = select(catalog.edges, shapes)
        first, count = (catalog.columns[0][at] + across[owner]) // self.unit, catalog.columns[1][at] // self.unit
        strips = self._pitch // self.unit
        run, step = spread(np.minimum(count, strips))
        down, strip = np.divmod(first[run] + step, strips)
        # Strips are kept apart, so that a run's first row tells its strip.
        owner, low, high = union(owner[run] * strips + strip, down, down - (step - count[run]) // strips)
        owner, strip = np.divmod(owner, strips)
        return (
            np.searchsorted(owner, np.arange(len(shapes) + 1)),
            strip * self._height + low,
            strip * self._height + high,
        )


def _use(trace: Trace, stream: Stream) -> _Use:
    walk, start = stream.walk.of(trace.programs), stream.start.of(trace.programs)
    takers = np.bincount(walk)
    owner, at = select(trace.walks.edges, walks := np.flatnonzero(takers))
    offsets, shape = (column[at] for column in trace.walks.columns)
    times = np.bincount(shape, takers[walks][owner])
    which, at = select(trace.shapes.edges, shapes := np.flatnonzero(times))
    starts, lengths = (column[at] for column in trace.shapes.columns)
    last = int(start[walk > 0].max() + offsets.max() + (starts + lengths).max())
    return _Use(walk, start, offsets, starts, lengths, times[shapes][which].astype(np.int64), last)


def _pitch(uses: Iterable[_Use], unit: int) -> int:
    """The commonest step from one run of a tile to the next, if strips leave fewer runs than there are without."""
    starts, lengths, weights = np.concatenate([(use.starts, use.lengths, use.weights) for use in uses], axis=1)
    steps = np.append(0, np.diff(starts)) * (starts > 0)
    if not steps.any():
        return unit
    alike, samples = factorize(steps)
    pitch = int(steps[samples[np.bincount(alike, weights * (steps > 0)).argmax()]])
    with_strips = weights @ ((steps != pitch) * np.minimum(lengths, pitch) / unit)
    return pitch if with_strips < weights.sum() else unit
