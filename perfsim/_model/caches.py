"""A call's caches as the arrays that the rules read, with a way to find each buffer's bytes in them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hwspecs.interface import Cache, Chip
from kernels_ref import ir
from kernels_ref.ir import LEFT, RIGHT, Array
from perfsim._model.rules.cache import MOST_AGES
from perfsim._model.rules.records import listed, row, rows
from perfsim._model.rules.state import Age, Caches, Copy, Ledger, Region, Run

_MOST_BUCKETS = 2**21


def fading(cache: Cache) -> tuple[float, float]:
    """The distances in bytes up to which reuse always hits, and from which it never does."""
    return cache.usable * cache.capacity, min(1, cache.fade * cache.usable) * cache.capacity


def end_launch(caches: Caches, chip: Chip, cycles: float) -> None:
    """Move the caches' clock past all that the launch had in flight, and empty those that are flushed."""
    row(caches.ledger, 0).origin += cycles
    flushed = [cache.flushed for cache in chip.caches.values() for _ in range(cache.domains)]
    for copy in (row(caches.copies, number) for number, empties in enumerate(flushed) if empties):
        present = row(caches.ages, copy.first_age)
        copy.epoch = copy.oldest = present.epoch = copy.epoch + 1
        copy.last_age, copy.held, present.bytes = copy.first_age, 0.0, 0.0


class Geometry:
    """Strips and lines for each buffer, chosen from all of a call's accesses so that a look-up is quick."""

    def __init__(self, launches: Sequence[ir.Launch], buffers: Mapping[str, int]) -> None:
        cuts: dict[str, set[int]] = defaultdict(set)
        heaviest: dict[str, tuple[int, ir.Access]] = {}
        moved: dict[str, int] = defaultdict(int)
        sample: dict[str, ir.Buffer] = {}
        for launch in launches:
            for tasks, numbers in launch.each_group():
                sizes = (launch.repeats[numbers] @ tasks.moved).tolist()
                spans = tasks.places[..., LEFT : RIGHT + 1]
                alike = (spans == spans[:1]).all(axis=(0, 2)).tolist()
                for number, (op, _) in enumerate(tasks.program.transfers):
                    if (buffer := op.access.buffer).on_chip:
                        continue
                    sample[buffer.name] = buffer
                    cuts[buffer.memory] |= _edges(op.access.columns, spans[: 1 if alike[number] else None, number])
                    moved[buffer.memory] += sizes[number]
                    if isinstance(op, ir.Load) and sizes[number] >= heaviest.get(buffer.memory, (0,))[0]:
                        heaviest[buffer.memory] = sizes[number], op.access

        self._cuts: list[int] = []
        self._strips = {name: len(own) - 1 for name, own in cuts.items()}
        self._runs: list[tuple[float, float]] = []
        """For each buffer that is read: the bytes of a typical run, and the most runs that it can have."""
        regions = {}
        for name, buffer in {sample[name].memory: sample[name] for name in buffers}.items():
            first = len(self._cuts)
            self._cuts += sorted(cuts[name])
            pitch = ir.row_bytes(buffer.width, *buffer.encoding)
            region = {
                "first_cut": first,
                "last_cut": len(self._cuts) - 1,
                "element_bytes": pitch / max(1, buffer.width),
            }
            if name in heaviest:
                height = _height(heaviest[name][1])
                region |= {"reread": 1, "shift": (height - 1).bit_length()}
                size = max(1, height * pitch / max(1, self._strips[name]))
                self._runs.append((size, min(moved[name], buffer.size) / size))
            regions[name] = region
        self._regions = listed(Region, [regions[sample[name].memory] for name in buffers])

    def most_runs(self, access: ir.Access) -> int:
        """How many runs one access can add to one copy of a cache."""
        return 2 * access.rows.size * min(access.columns.size, self._strips[access.buffer.memory])

    def empty(self, chip: Chip, runs_a_turn: int) -> Caches:
        copies: list[dict[str, Any]] = []
        buckets = 0
        for cache in chip.caches.values():
            live = sum(min(cache.capacity / size, most) for size, most in self._runs)
            own = 1 << int(min(2 * live, _MOST_BUCKETS / cache.domains)).bit_length()
            figures = dict(zip(("sure", "gone"), fading(cache), strict=True)) | {"capacity": cache.capacity}
            for _ in range(cache.domains):
                places = {"first_age": len(copies) * MOST_AGES, "last_age": len(copies) * MOST_AGES}
                copies.append(figures | places | {"first_bucket": buckets, "buckets": own})
                buckets += own
        arrays: list[Any] = [rows(Age, len(copies) * MOST_AGES), self._regions, np.array(self._cuts, np.int64)]
        arrays += [np.zeros(buckets, np.int64), rows(Run), np.zeros(runs_a_turn, np.int64)]
        return Caches(rows(Ledger), listed(Copy, copies), *arrays)


def _edges(span: ir.Span, ends: Array) -> set[int]:
    """Every column at which an access begins or ends, given its first and its stop for some tasks."""
    edges: set[int] = set()
    for first, stop in set(map(tuple, ends.tolist())):
        stop = max(first, stop if span.loop is not None else min(stop, first + span.size))
        edges.update(range(first, stop, max(1, span.size)), [stop])
    return edges


def _height(access: ir.Access) -> int:
    """How many of an access's rows usually lie together."""
    height = max(1, access.rows.size // access.ways)
    if access.table is None or len(access.table.starts) < 2:
        return height
    lengths = np.diff(access.table.starts)
    return int(max(1, min(height, lengths @ lengths / lengths.sum())))
