"""What a finished launch came to."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np

from hwspecs.interface import Link, Position
from kernels_ref.ir import Array
from perfsim._model.links import link_named
from perfsim._model.rules.records import column, only
from perfsim._model.run import Run


@dataclass(frozen=True)
class Played:
    """Times are in seconds."""

    seconds: float
    overhead: float
    """Before it."""
    clock: float
    reads: dict[str, list[float]]
    """By buffer: the bytes that reach each level."""
    written_back: float
    """The dirty bytes of earlier calls that it pushed out to DRAM."""
    absorbed: float
    """The share of its stores that cost DRAM nothing, as their lines were dirty already."""
    cores: int
    busy: dict[str, float]
    """On the mean active core: the time of each kind of unit, of stalls, and of all (`core`)."""
    marks: dict[str, float]
    """What those stalls are made of."""
    stages: dict[str, float]
    seated: float
    """The share of the chip's core time in which a core holds work."""
    links: dict[Link, float]
    positions: list[Position]
    steps: int
    """Those that were really played."""
    doubt: float
    byte_doubt: float


def outcome(run: Run, overhead: float, positions: list[Position], dirty: float) -> Played:
    """`dirty` is what the caches held of such bytes before the launch."""
    recording, clock, cores = run.recording, run.point.clock, len(run.recording.cores)
    busy: dict[str, float] = defaultdict(float)
    marks: dict[str, float] = defaultdict(float)
    stages: dict[str, float] = defaultdict(float)
    for section, times in recording.sections():
        for cost in map(run.prices.__getitem__, section.steps):
            whole = {"stall": cost.stall, "core": cost.cycles}
            for total, own in ((busy, cost.units), (busy, whole), (marks, cost.marks), (stages, cost.stages)):
                for name, cycles in own.items():
                    total[name] += cycles * times / (cores * clock)
    links = {}
    if noc := run.chip.noc:
        loads = column(run.machine.pipes[: len(run.machine.network.wires)], "busy")
        scale = recording.steps / max(1, run.steps) / clock
        links = {link_named(noc, number): loads[number].item() * scale for number in np.flatnonzero(loads).tolist()}
    return Played(
        seconds=run.cycles / clock,
        overhead=overhead,
        clock=clock,
        reads=_reads(run, recording.counts.read),
        written_back=dirty - float(only(run.machine.totals, "dirty")),
        absorbed=only(run.machine.totals, "absorbed") / (only(run.machine.totals, "stored") or 1),
        cores=cores,
        busy=busy,
        marks=marks,
        stages=stages,
        seated=_seated(run) * cores / run.chip.cores,
        links=links,
        positions=positions,
        steps=run.steps,
        doubt=float(run.skipped.doubt / clock),
        byte_doubt=float(run.skipped.byte_doubt),
    )


def _reads(run: Run, requested: Counter[str]) -> dict[str, list[float]]:
    tally = run.tally if len(run.tally) == 1 else run.tally[np.asarray(run.machine.skipped) == 0]
    reached: Array = tally[:, 1:].sum(axis=0).reshape(run.skipped.reads.shape) + run.skipped.reads
    return {
        name: [requested[name], *np.clip(reached[number, 1:], 0, requested[name]).tolist()]
        for name, number in run.recording.buffers.items()
    }


def _seated(run: Run) -> float:
    """The share of the launch for which the mean active core holds work."""
    seats, repeats = run.recording.deal.seats, run.recording.launch.repeats
    last = np.zeros(seats["core"].max() + 1)
    np.maximum.at(last, seats["core"], run.ends[seats["queue"]])
    work, longest, cores = run.point.cycles @ repeats, run.point.cycles[repeats > 0].max(), len(run.recording.cores)
    # A queue's cores run dry one by one, if a few items are much longer than the rest.
    return float(min(work / longest, last.sum() / run.cycles) / cores) if run.cycles and work else 1.0
