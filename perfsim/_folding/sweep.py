"""Passing skipped iterations through the caches, by the cache's own rule but with no time."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from kernels_ref.ir import BASE, ENTRY, LEFT, TOP, Array, row_bytes
from perfsim._model.compiling import compiled
from perfsim._model.replacement import Replacement
from perfsim._model.rules.addresses import missing
from perfsim._model.rules.cache import arrive, begin
from perfsim._model.rules.records import only, record, rows
from perfsim._model.rules.seats import has_room
from perfsim._model.rules.state import NONE, Machine
from perfsim._model.run import Run

# Each edge of a track's tile, and the step by which it moves.
_EDGES = {"top": "down", "bottom": "down", "left": "across", "right": "across"}


@record
class Track:
    """The tiles that one move of a seat goes through: `count` of them, each `down` and `across` from the last."""

    seat: int
    move: int
    buffer: int
    loads: int
    bytes: float
    """Of one tile."""
    base: int
    entry: int
    top: int
    bottom: int
    left: int
    right: int
    down: int
    across: int
    count: int
    copy: int
    partition: int
    done: int
    missed: float


class Sweep:
    """The loops that some seats are in, to be gone through in one or more parts."""

    def __init__(self, run: Run, seats: Any) -> None:
        self._run, self._seats, self._tracks = run, seats, _tracks(run, seats)
        self._loops = np.asarray(run.machine.code.instructions)[seats["loop"]]

    def laps_left(self) -> Array:
        """For each seat, the iterations until its loop ends, or a track leaves its run of a table for other data."""
        m, seats, tracks = self._run.machine, self._seats, self._tracks
        trips = np.asarray(m.code.values)[seats["values"] + self._loops["trips"]]
        found = (trips - _frames(m)[len(m.pending) + seats["number"], self._loops["level"]]).astype(float)
        for number in np.unique(tracks["move"][tracks["down"] > 0]):
            move, own = np.asarray(m.code.moves)[number], tracks[tracks["move"] == number]
            starts = np.append(m.code.starts[move["first_run"] : move["end_runs"]], np.inf)
            position = own["entry"] + own["top"] // move["ways"]
            rows_left = (starts[np.searchsorted(starts, position, side="right")] - position) * move["ways"]
            np.minimum.at(found, own["seat"], rows_left / own["down"])
        return np.asarray(found)

    def advance(self, laps: Array) -> Array:
        """Move each seat on by its `laps`. Returns what they read in those: [seats, buffers, levels]."""
        run, seats, tracks = self._run, self._seats, self._tracks
        tracks["count"] = count = laps[tracks["seat"]]
        reads = self._reads()
        run.tally[seats["item"], 1:] += reads.reshape(len(seats), -1)
        for edge, step in _EDGES.items():
            tracks[edge] += count * tracks[step]
        m, ring, numbers = run.machine, run.recording.assembly.ring, seats["number"]
        frames = np.column_stack([numbers[:, None] * ring + np.arange(ring), len(m.pending) + numbers])
        _frames(m)[frames, self._loops["level"][:, None]] += laps[:, None]
        return reads

    def _reads(self) -> Array:
        run, tracks = self._run, self._tracks
        reads = np.zeros((len(self._seats), *run.skipped.reads.shape))
        asked = tracks["loads"] * tracks["bytes"] * tracks["count"]
        np.add.at(reads[..., 0], (tracks["seat"], tracks["buffer"]), asked)
        first = 0
        for level, cache in enumerate(run.chip.caches.values() if len(tracks) else (), 1):
            replacement, cores = Replacement.of(cache), self._seats["core"][tracks["seat"]]
            tracks["copy"] = first + cores % cache.domains
            tracks["partition"] = cores // cache.domains % replacement.partitions
            first += cache.domains
            own = _merged(tracks, self._ways, replacement.sure)
            missed = _misses(run, own, replacement.memory)
            np.add.at(reads[..., level], (own["seat"], own["buffer"]), own["loads"] * own["bytes"] * missed)
            # A level sees only what the one before it has missed.
            before, found = reads[..., level - 1 : level + 1].sum(axis=0).T
            reads[..., level] *= np.minimum(1, before / np.maximum(found, 1))
        return reads

    @cached_property
    def _ways(self) -> Array:
        """A number for each track, the same for those that go through the same tiles."""
        tracks = self._tracks
        way = [tracks[edge] - _along(tracks) * tracks[step] for edge, step in _EDGES.items()]
        way += [tracks[name] for name in ("buffer", "loads", "down", "base", "entry")]
        order, numbers = np.lexsort(way), np.zeros(len(tracks), np.int64)
        numbers[order[1:]] = np.cumsum(np.diff(np.array(way)[:, order]).any(axis=0))
        return numbers


def _tracks(run: Run, seats: Any) -> Any:
    """A `Track` for each move in each seat's loop, from where its cursor is."""
    m, code = run.machine, np.asarray(run.machine.code.instructions)
    found = []
    for loop in np.unique(seats["loop"]).tolist():
        chosen = np.flatnonzero(seats["loop"] == loop)
        for step in code[loop + 1 : code["jump"][loop] - 1]:
            for move in range(step["loads"], step["end_moves"]):
                fields = _first_tiles(m, move, seats[chosen], code["level"][loop])
                found.append(rows(Track, len(chosen), seat=chosen, loads=move < step["stores"], **fields))
    return np.concatenate(found) if found else rows(Track, 0)


def _frames(m: Machine) -> Array:
    """The loop indices of each pending step, and then of each seat's cursor."""
    return np.asarray(m.frames).reshape(-1, only(m.figures, "depth"))


def _first_tiles(m: Machine, number: int, seats: Any, level: int) -> dict[str, Any]:
    """Where a move of the loop at `level` stands for each of some seats, and how it goes on."""
    move, figures = np.asarray(m.code.moves)[number], np.asarray(m.figures)[0]
    values = np.asarray(m.code.values)[(seats["values"] + move["values"])[:, None] + np.arange(6)]
    coordinates = np.asarray(m.code.coordinates).reshape(-1, figures["coordinates"])[seats["item"]]
    slopes = np.asarray(m.code.slopes)[move["slopes"] :][: 2 * figures["coordinates"]].reshape(2, -1)
    frames = _frames(m)[len(m.pending) + seats["number"]]
    fields: dict[str, Any] = {"move": number, "buffer": move["buffer"]}
    fields["base"], fields["entry"] = values[:, [BASE, ENTRY]].T + slopes @ coordinates.T
    sides = []
    for at, names, size, loop in (
        (TOP, ("top", "bottom", "down"), move["rows"], move["row_loop"]),
        (LEFT, ("left", "right", "across"), move["columns"], move["column_loop"]),
    ):
        first = values[:, at] + (0 if loop == NONE else frames[:, loop] * size)
        stop = np.clip(values[:, at + 1], first, first + size)
        fields |= dict(zip(names, (first, stop, size * (loop == level)), strict=True))
        sides.append(size if move["padded"] else stop - first)
    return fields | {"bytes": sides[0] * row_bytes(sides[1], move["bits"], move["block"], move["scale"], move["extra"])}


def _along(tracks: Any) -> Array:
    """How many tiles each track is from the start of its way."""
    place = np.where(tracks["down"], tracks["top"], tracks["left"] * (tracks["across"] > 0))
    return np.asarray(place // np.maximum(tracks["down"] + tracks["across"], 1))


def _merged(tracks: Any, ways: Array, sure: float) -> Any:
    """Tracks that follow each other so closely that the one behind is sure to hit are gone through as one."""
    along, ways = _along(tracks), ways + tracks["copy"] * len(tracks)
    order = np.lexsort((along, ways))
    along, lap_bytes = along[order], np.bincount(tracks["copy"], tracks["bytes"])[tracks["copy"][order]]
    follows = (np.diff(ways[order]) == 0) & ((np.diff(along) + 1) * lap_bytes[1:] <= sure)
    starts = np.flatnonzero(np.append(True, ~follows))
    merged = tracks[order[starts]]
    merged["count"] = np.maximum.reduceat(along + tracks["count"][order], starts) - along[starts]
    mixed = np.logical_or.reduceat(np.append(False, follows & (np.diff(tracks["partition"][order]) != 0)), starts)
    merged["partition"][mixed] = NONE
    return merged


def _misses(run: Run, tracks: Any, memory: float) -> Array:
    """How many tiles of each track miss.

    A cache forgets all but its last filling, of `memory` bytes. So a long sweep is made only at its two ends, each for
    two fillings, and what lies between misses as often as the last filling does.
    """
    laps, count = int(tracks["count"].max()), tracks["count"]

    def visit(lap: int, stop: int) -> tuple[Array, Array]:
        tracks["done"], tracks["missed"] = (first := -(-lap * count // max(1, laps))), 0
        while lap < stop:
            run.make_room()
            lap = compiled(_visit, run.machine, tracks, 0, 0, 0)(run.machine, tracks, lap, stop, laps)
        return tracks["missed"].copy(), tracks["done"] - first

    passing = np.bincount(tracks["copy"], tracks["bytes"] * count * (tracks["down"] + tracks["across"] > 0))
    # The share of the sweep that fills every copy, and takes every track a tile on.
    share = max(memory / max(1, passing[tracks["copy"]].min()), 1 / max(1, count.min()))
    if 4 * (filling := math.ceil(share * laps)) >= laps:
        return visit(0, laps)[0]
    opening, seen = visit(0, 2 * filling)
    visit(laps - 2 * filling, laps - filling)
    closing, tiles = visit(laps - filling, laps)
    return np.asarray(opening + closing / np.maximum(tiles, 1) * (count - seen))


def _visit(m: Machine, tracks: Sequence[Track], lap: int, stop: int, laps: int) -> int:
    """Take all tracks side by side from one of `laps` equal parts to another. Returns the lap, if the pool fills."""
    while lap < stop:
        for number in range(len(tracks)):
            track = tracks[number]
            while track.done * laps < (lap + 1) * track.count:
                if not has_room(m):
                    return lap
                down, across = track.done * track.down, track.done * track.across
                covered = track.top + down, track.bottom + down, track.left + across, track.right + across
                copy, move = m.caches.copies[track.copy], m.code.moves[track.move]
                begin(m.caches, track.partition, 1 - track.loads)
                track.missed += missing(m, copy, move, track.base, track.entry, covered)
                arrive(m.caches, 0.0)
                track.done += 1
        lap += 1
    return lap
