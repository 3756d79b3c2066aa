"""A call's caches as the arrays that the rules read, with a way to find each buffer's bytes in them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref import ir
from kernels_ref.ir import LEFT, RIGHT, Array
from perfsim._model.replacement import Replacement
from perfsim._model.rules.cache import MOST_AGES
from perfsim._model.rules.records import listed, row, rows
from perfsim._model.rules.state import Age, Caches, Copy, Ledger, Region, Run
from perfsim._model.streams import touched_once

_MOST_BUCKETS = 2**21


def end_launch(caches: Caches, chip: Chip, cycles: float) -> None:
    """Move the caches' clock past all that the launch had in flight, and empty those that are flushed."""
    row(caches.ledger, 0).origin += cycles
    flushed = [cache.flushed for cache in chip.caches.values() for _ in range(cache.domains)]
    for copy in (row(caches.copies, number) for number, empties in enumerate(flushed) if empties):
        present = row(caches.ages, copy.first_age)
        copy.epoch = copy.oldest = present.epoch = copy.epoch + 1
        copy.last_age, copy.held, present.bytes, present.left = copy.first_age, 0.0, 0.0, 1.0


class _Use(NamedTuple):
    """What a call does with a buffer."""

    loaded: bool
    once: bool
    """No byte of it is touched twice."""
    size: float
    """The most different bytes that it can touch."""
    run: float
    """The bytes that usually lie together."""


class Geometry:
    """Strips and lines for each buffer, chosen from all of a call's accesses so that a look-up is quick."""

    def __init__(self, launches: Sequence[ir.Launch], buffers: Mapping[str, int]) -> None:
        cuts: dict[str, set[int]] = defaultdict(set)
        heaviest: dict[str, tuple[int, ir.Access]] = {}
        moved: dict[str, int] = defaultdict(int)
        sample: dict[str, ir.Buffer] = {}
        loaded: set[str] = set()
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
                    loaded.update([buffer.memory] if isinstance(op, ir.Load) else ())
                    if sizes[number] >= heaviest.get(buffer.memory, (0,))[0]:
                        heaviest[buffer.memory] = sizes[number], op.access

        self._cuts: list[int] = []
        self._strips = {name: len(own) - 1 for name, own in cuts.items()}
        regions, uses = {}, {}
        for name, buffer in {sample[name].memory: sample[name] for name in buffers}.items():
            first = len(self._cuts)
            self._cuts += sorted(cuts[name])
            pitch = ir.row_bytes(buffer.width, *buffer.encoding)
            height = _height(heaviest[name][1])
            regions[name] = {
                "first_cut": first,
                "last_cut": len(self._cuts) - 1,
                "shift": (height - 1).bit_length(),
                "element_bytes": pitch / max(1, buffer.width),
            }
            run = max(1, height * pitch / max(1, self._strips[name]))
            once = name in loaded and moved[name] <= buffer.size and touched_once(launches, name)
            uses[name] = _Use(name in loaded, once, min(moved[name], buffer.size), run)
        self._regions = listed(Region, [regions[sample[name].memory] for name in buffers])
        self._uses = [uses[sample[name].memory] for name in buffers]

    def most_runs(self, access: ir.Access) -> int:
        """How many runs one access can add to one copy of a cache."""
        return 2 * access.rows.size * min(access.columns.size, self._strips[access.buffer.memory])

    def empty(self, chip: Chip, runs_a_turn: int, twice: bool) -> Caches:
        """A buffer is followed if its bytes come up again, as all do in a call that is played `twice`.

        One that is only stored to is followed if it could stay until it is stored to again.
        """
        room, regions = (
            max((own.capacity * own.domains for own in chip.caches.values()), default=0),
            self._regions.copy(),
        )
        regions["revisited"] = [(twice or not use.once) and (use.loaded or use.size <= room) for use in self._uses]
        followed = [use for use, revisited in zip(self._uses, regions["revisited"], strict=True) if revisited]
        copies: list[dict[str, Any]] = []
        buckets = 0
        for cache in chip.caches.values():
            replacement = Replacement.of(cache)
            live = sum(min(replacement.memory, use.size) / use.run for use in followed)
            own = 1 << int(min(2 * live, _MOST_BUCKETS / cache.domains)).bit_length()
            for _ in range(cache.domains):
                places = {"first_age": len(copies) * MOST_AGES, "last_age": len(copies) * MOST_AGES}
                copies.append(replacement._asdict() | places | {"first_bucket": buckets, "buckets": own})
                buckets += own
        arrays: list[Any] = [rows(Age, len(copies) * MOST_AGES, left=1), regions, np.array(self._cuts, np.int64)]
        arrays += [np.zeros(buckets, np.int64), rows(Run), np.zeros(runs_a_turn, np.int64)]
        return Caches(rows(Ledger), listed(Copy, copies), *arrays)


def _edges(span: ir.Span, ends: Array) -> set[int]:
    """Every column at which an access begins or ends, given its first and its stop for some tasks."""
    edges: set[int] = set()
    furthest: dict[int, int] = {}
    for first, stop in set(map(tuple, ends.tolist())):
        edges.add(stop := max(first, stop if span.loop is not None else min(stop, first + span.size)))
        furthest[first] = max(stop, furthest.get(first, stop))
    return edges.union(*(range(first, stop, max(1, span.size)) for first, stop in furthest.items()))


def _height(access: ir.Access) -> int:
    """How many of an access's rows usually lie together."""
    height = max(1, access.rows.size // access.ways)
    if access.table is None or len(access.table.starts) < 2:
        return height
    lengths = np.diff(access.table.starts)
    return int(max(1, min(height, lengths @ lengths / lengths.sum())))
