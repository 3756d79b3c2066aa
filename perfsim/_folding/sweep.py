"""Passing skipped iterations through the caches, by the cache's own rule but with no time."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kernels_ref.ir import BASE, ENTRY, LEFT, TOP, Array, row_bytes
from perfsim._model.caches import fading
from perfsim._model.compiling import compiled
from perfsim._model.rules.addresses import missing
from perfsim._model.rules.cache import arrive
from perfsim._model.rules.records import only, record, rows
from perfsim._model.rules.seats import has_room
from perfsim._model.rules.state import NONE, Machine
from perfsim._model.run import Run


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
    done: int
    missed: float


def laps_left(run: Run, seats: Any) -> Array:
    """For each seat, the iterations until its loop ends, or a track leaves its run of a table for other data."""
    m, code, tracks = run.machine, run.machine.code, _tracks(run, seats)
    loops = np.asarray(code.instructions)[seats["loop"]]
    trips = np.asarray(code.values)[seats["values"] + loops["trips"]]
    found = (trips - _frames(m)[len(m.pending) + seats["number"], loops["level"]]).astype(float)
    for number in np.unique(tracks["move"][tracks["down"] > 0]):
        move, own = np.asarray(code.moves)[number], tracks[tracks["move"] == number]
        starts = np.append(code.starts[move["first_run"] : move["end_runs"]], np.inf)
        position = own["entry"] + own["top"] // move["ways"]
        rows_left = (starts[np.searchsorted(starts, position, side="right")] - position) * move["ways"]
        np.minimum.at(found, own["seat"], rows_left / own["down"])
    return np.asarray(found)


def sweep(run: Run, seats: Any, laps: Array) -> Array:
    """Move some seats on by `laps` iterations. Returns what they read in those: [seats, buffers, levels]."""
    m, tracks, ring = run.machine, _tracks(run, seats), run.recording.assembly.ring
    tracks["count"], reads = laps[tracks["seat"]], np.zeros((len(seats), *run.skipped.reads.shape))
    np.add.at(reads[..., 0], (tracks["seat"], tracks["buffer"]), tracks["loads"] * tracks["bytes"] * tracks["count"])
    first = 0
    for level, cache in enumerate(run.chip.caches.values() if len(tracks) else (), 1):
        tracks["copy"] = first + seats["core"][tracks["seat"]] % cache.domains
        first += cache.domains
        own = _merged(tracks, fading(cache)[0])
        missed = _misses(run, own, cache.capacity)
        np.add.at(reads[..., level], (own["seat"], own["buffer"]), own["loads"] * own["bytes"] * missed)
        # A level sees only what the one before it has missed.
        before, found = reads[..., level - 1 : level + 1].sum(axis=0).T
        reads[..., level] *= np.minimum(1, before / np.maximum(found, 1))
    run.tally[seats["item"], 1:] += reads.reshape(len(seats), -1)
    frames = np.column_stack([seats["number"][:, None] * ring + np.arange(ring), len(m.pending) + seats["number"]])
    _frames(m)[frames, np.asarray(m.code.instructions)["level"][seats["loop"]][:, None]] += laps[:, None]
    return reads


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
    return fields | {"bytes": sides[0] * row_bytes(sides[1], move["bits"], move["blocked"], move["extra"])}


def _merged(tracks: Any, sure: float) -> Any:
    """Tracks that follow each other so closely that the one behind is sure to hit are gone through as one."""
    step = np.maximum(tracks["down"] + tracks["across"], 1)
    along = np.where(tracks["down"], tracks["top"], tracks["left"] * (tracks["across"] > 0)) // step
    moved = {"top": "down", "bottom": "down", "left": "across", "right": "across"}
    way = [tracks[name] - along * tracks[by] for name, by in moved.items()]
    way += [tracks[name] for name in ("buffer", "loads", "down", "base", "entry", "copy")]
    order = np.lexsort((along, *way))
    tracks, along, way = tracks[order], along[order], list(np.array(way)[:, order])
    lap_bytes = np.bincount(tracks["copy"], tracks["bytes"])[tracks["copy"]]
    follows = ~np.diff(way).any(axis=0) & ((np.diff(along) + 1) * lap_bytes[1:] <= sure)
    starts = np.flatnonzero(np.append(True, ~follows))
    merged = tracks[starts]
    merged["count"] = np.maximum.reduceat(along + tracks["count"], starts) - along[starts]
    return merged


def _misses(run: Run, tracks: Any, capacity: float) -> Array:
    """How many tiles of each track miss.

    A cache forgets all that came before its last filling. So a long sweep is made only at its two ends, each for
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
    share = max(capacity / max(1, passing[tracks["copy"]].min()), 1 / max(1, count.min()))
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
                track.missed += missing(m, copy, move, track.base, track.entry, covered)
                arrive(m.caches, 0.0)
                track.done += 1
        lap += 1
    return lap
