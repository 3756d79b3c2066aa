"""Timelines: playing a call step by step while noting what each core does, and writing that for Perfetto."""

import json
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain, zip_longest
from typing import Any

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, write_text
from perfsim._folding.budget import DEFAULT
from perfsim._folding.fold import Folder
from perfsim._model.call import Conditions, play
from perfsim._model.recording import Recording
from perfsim._model.run import Process, Run
from perfsim._model.timeline import Full, Timeline, core_ends
from perfsim._results.result import Trace

MOST_SPANS = 100_000
# By a result that cannot play its call again.
KEPT_SPANS = 3_000
_MOST_STEPS = 200_000
_SPANS_A_STEP = 7
_LEAST_CORES = 8
_CORES_A_LATE_ONE = 4


def trace(
    recording: Recording,
    conditions: Conditions,
    cores: Collection[int] | None = None,
    most_spans: int = MOST_SPANS,
    most_cores: int | None = None,
) -> Trace:
    """A timeline of `cores`; by default, of as many as stay useful, up to `most_cores`, with those that end last."""
    chip = conditions.chip
    for core in cores or ():
        if not 0 <= core < chip.cores:
            raise InputError(f"{chip.name} has cores 0 to {chip.cores - 1}, and no core {core} to trace.")
    active = {core for launch in recording.launches for core in launch.cores}
    if cores is None:
        spans = _SPANS_A_STEP * max(1, min(recording.steps, _MOST_STEPS))
        count = min(most_cores or chip.cores, max(_LEAST_CORES, len(active) * most_spans // spans))
        cores = active if len(active) <= count else choose_cores(_ends(recording, conditions), count)
    timeline, whole = Timeline(set(cores), most_spans, _MOST_STEPS), False
    with suppress(Full):
        play(recording, conditions, Folder(DEFAULT), timeline)
        whole = True
    notes = []
    if active.difference(timeline.cores):
        notes.append(f"is cut to {len(timeline.cores)} of {chip.cores} cores (choose them with --trace-cores)")
    if not whole:
        notes.append(f"stops after the first {max((span.end_us for span in timeline.spans), default=0):,.1f} us")
    return Trace(
        spans=[(*span[:3], round(span.start_us, 5), round(span.end_us, 5), span.label) for span in timeline.spans],
        messages=[(*hop[:2], round(hop.start_us, 5), round(hop.end_us, 5)) for hop in timeline.hops],
        note=f"The timeline {' and '.join(notes)}." if notes else "",
    )


def choose_cores(launches: Sequence[Mapping[int, float]], count: int) -> list[int]:
    """A quarter are those that end a launch last, and the rest are the first by number, as neighbours work together.

    Each launch has the time from its start to the end of each of its cores. The longest launch chooses first.
    """
    longest_first = sorted(launches, key=lambda ends: -max(ends.values()))
    ranks = zip_longest(*(sorted(ends, key=ends.__getitem__, reverse=True) for ends in longest_first))
    late = list(dict.fromkeys(core for rank in ranks for core in rank if core is not None))
    wanted = chain(late[: max(len(launches), count // _CORES_A_LATE_ONE)], sorted(late))
    return sorted(list(dict.fromkeys(wanted))[:count])


def _ends(recording: Recording, conditions: Conditions) -> list[dict[int, float]]:
    """From playing the whole call, as a timeline may stop long before its end."""
    runs: list[Run] = []

    def keep(run: Run) -> Process:
        runs.append(run)
        yield from ()

    play(recording, conditions, Folder(DEFAULT), watcher=keep)
    return [core_ends(run) for run in runs if not run.rehearsal]


def write_trace(timeline: Trace, name: str, path: FilePath) -> None:
    """Write Chrome trace JSON: a process for each core, with a thread for each unit, slot and load in flight."""
    events: list[dict[str, Any]] = []
    threads: dict[tuple[int, str], int] = {}
    lanes: dict[tuple[int, str], list[int]] = {}

    def add(
        core: int, track: str, label: str, kind: str, start_us: float, end_us: float, nests: bool
    ) -> dict[str, Any]:
        # Whole nanoseconds, which is what Perfetto keeps: otherwise rounding makes neighbours overlap.
        start, end = round(start_us * 1e3), round(end_us * 1e3)
        if not nests:
            ends = lanes.setdefault((core, track), [])
            lane = next((n for n, free in enumerate(ends) if free <= start), len(ends))
            ends[lane : lane + 1] = [end]
            track = f"{track} {lane}"
        where = {"pid": core + 1, "tid": threads.setdefault((core, track), len(threads) + 1), "ts": start / 1e3}
        if end > start:
            events.append({"name": label, "cat": kind, "ph": "X", **where, "dur": (end - start) / 1e3})
        return where

    for core, slot, kind, start, end, label in sorted(timeline.spans, key=lambda span: (span[3], -span[4])):
        if kind == "load":
            add(core, "loads", f"load {label}", kind, start, end, nests=False)
        elif kind == "item":
            add(core, f"slot {slot}: items", label, kind, start, end, nests=True)
        else:
            track = f"slot {slot}: stalls" if kind in ("wait", "stall") else kind
            add(core, track, f"{kind}: {label}" if label else kind, kind, start, end, nests=True)
    for number, (source, target, start, end) in enumerate(sorted(timeline.messages, key=lambda hop: hop[2])):
        out = add(source, "sends", f"to core {target}", "message", start, end, nests=False)
        back = add(target, "receives", f"from core {source}", "message", end, end + 0.002, nests=False)
        flow = {"name": "message", "cat": "message", "id": number + 1}
        events += [flow | out | {"ph": "s"}, flow | back | {"ph": "f", "bp": "e"}]
    names = [
        {"name": "thread_name", "ph": "M", "pid": core + 1, "tid": thread, "args": {"name": track}}
        for (core, track), thread in threads.items()
    ] + [
        {"name": "process_name", "ph": "M", "pid": core + 1, "args": {"name": f"core {core}"}}
        for core in sorted({core for core, _ in threads})
    ]
    about = {"schema": 1, "call": name, "note": timeline.note}
    write_text(path, json.dumps({"traceEvents": names + events, "displayTimeUnit": "ns", "otherData": about}) + "\n")
