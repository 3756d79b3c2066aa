"""What each core did when."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from perfsim._model.recording import LaunchRecording
from perfsim._model.rules.records import as_lists, column, only
from perfsim._model.rules.state import LOADED, RAN, SENT, Note
from perfsim._model.run import Process, Run

_STEPS_BETWEEN_LOOKS = 2_000


class Span(NamedTuple):
    """`kind` is item, load, wait, stall, or a kind of unit. Times are in microseconds from the call's start."""

    core: int
    slot: int
    kind: str
    start_us: float
    end_us: float
    label: str


class Hop(NamedTuple):
    """A message from one core to another."""

    source: int
    target: int
    start_us: float
    end_us: float


class Full(Exception):
    """The timeline has all that it may hold, so the run need not go on."""


@dataclass
class Timeline:
    """The spans and messages of some cores. It ends the call when it has `most_spans`, or after `steps` steps."""

    cores: Collection[int]
    most_spans: int
    steps: int
    spans: list[Span] = field(default_factory=list)
    hops: list[Hop] = field(default_factory=list)

    def room(self, launch: LaunchRecording) -> int:
        """For the notes of a launch: one for each item, step, load and letter."""
        each = 1 + max((len(step.loads) for step in launch.assembly.steps.values()), default=0)
        return min(self.most_spans, len(launch.launch) + launch.steps * (each + launch.channels.letters_a_turn))

    def watch(self, run: Run) -> Process:
        while run.steps < self.steps and only(run.machine.totals, "notes") < self.most_spans:
            yield run.after(_STEPS_BETWEEN_LOOKS)
        self.read(run)
        raise Full

    def read(self, run: Run) -> None:
        """Take over a launch's notes."""
        self.steps -= run.steps

        def at(cycle: float) -> float:
            return 1e6 * (run.start + cycle / run.point.clock)

        free: dict[tuple[int, str], float] = {}
        for note in as_lists(run.machine.notes[: only(run.machine.totals, "notes")]):
            if note.kind == SENT and note.what in self.cores:
                self.hops.append(Hop(note.core, note.what, at(note.start), at(note.end)))
            for kind, start, end, label in () if note.kind == SENT else _spans(note, run, free):
                if len(self.spans) >= self.most_spans:
                    raise Full
                if end > start:
                    self.spans.append(Span(note.core, note.slot, kind, at(start), at(end), label))
        if only(run.machine.totals, "notes") == self.most_spans:
            raise Full


def core_ends(run: Run) -> dict[int, float]:
    """The cycle at which each active core of a finished launch ended its last step, with no need for notes."""
    m, ring = run.machine, only(run.machine.figures, "ring")
    number, core, queue, retired = (column(m.seats, name) for name in ("number", "core", "queue", "retired"))
    last = number * ring + (retired - 1) % ring
    ready = np.maximum(column(m.seats, "waiting_since"), column(m.pending, "ready")[last])
    worked = np.maximum(ready, column(m.pipes, "free")[column(m.cores, "units")[core]])
    stall = column(m.code.instructions, "stall")[column(m.pending, "step")[last]]
    ends = np.zeros(core.max() + 1)
    np.maximum.at(ends, core, (worked + stall + run.skipped.cycles[queue]) * (retired > 0))
    return {own: float(ends[own]) for own in run.recording.cores}


def _spans(note: Note, run: Run, free: dict[tuple[int, str], float]) -> Iterator[tuple[str, float, float, str]]:
    """`free` has the end of the last span of each core's units."""
    launch = run.recording.launch
    if note.kind == LOADED:
        yield "load", note.start, note.end, list(run.recording.buffers)[note.what]
        return
    if note.kind == RAN:
        yield "item", note.start, note.end, f"{launch.name}: {launch.label(note.what)}"
        return
    step = run.recording.assembly.steps[note.what]
    price = run.prices[step]
    start, total = note.end - price.burst, sum(price.units.values())
    yield "wait", note.start, note.ready, "message" if step.receives else "memory"
    yield "wait", note.ready + 1e-6, start, "another item"
    label = max(price.stages, key=price.stages.__getitem__, default="")
    # Units start in turn and stay busy for their own cycles, so they overlap where the burst is less than their sum.
    for unit, cycles in price.units.items() if total else ():
        begin = max(start, free.get((note.core, unit), 0.0))
        free[note.core, unit] = begin + cycles
        yield unit, begin, begin + cycles, label
        start += price.burst * cycles / total
    yield "stall", note.end, note.end + price.stall, label
