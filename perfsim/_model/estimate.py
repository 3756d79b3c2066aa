"""A launch's clock and DRAM load, which have to be set before it is played. They follow from a bound on its time."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from hwspecs.interface import Chip
from kernels_ref.ir import FORMATS, Array, Tasks
from perfsim._model.pricing import POWER, STREAMING, Constants, Price
from perfsim._model.recording import LaunchRecording
from perfsim._model.rules.memory import page_count, port_cycles
from perfsim._model.steps import Section, Step


class Estimate(NamedTuple):
    clock: float
    dram_load: float
    """The share of the launch for which DRAM is busy."""
    cycles: Array
    """For each task: the least that an item takes, if it loads from DRAM."""
    unlooped: Array
    """The part of that which lies outside loops."""
    bursts: float
    """The cycles for which the mean core's units are held."""
    dram_rate: float
    """The bytes a second that DRAM can stream for this launch."""


def miss_bandwidth(chip: Chip) -> float:
    return min(chip.port.bandwidth, chip.port.miss_bandwidth or math.inf)


def dram_rate(chip: Chip, constants: Constants) -> float:
    return chip.dram.bandwidth * chip.dram.efficiency * constants.get(STREAMING, 1.0)


def estimate(
    recording: LaunchRecording,
    chip: Chip,
    constants: Constants,
    prices: Mapping[Step, Price],
    cached: Mapping[str, float],
    overhead: float,
) -> Estimate:
    """`cached` is the share of each buffer that should still be in a cache, and `overhead` the launch's own."""
    launch, counts = recording.launch, recording.counts
    periods = []
    for (tasks, numbers), program in zip(launch.each_group(), recording.assembly.sections, strict=True):
        moved, runs = ((launch.repeats[numbers] @ own).tolist() for own in (tasks.moved, tasks.runs))
        periods.append([_period(own, tasks, moved, runs[own.scope], prices, chip) for own in program.walk()])
    each = recording.by_task(periods)
    bursts = sum(prices[step].burst * times for section, times in recording.sections() for step in section.steps)
    shared_out = float(each @ launch.repeats) / len(recording.deal.seats)
    cycles = max(float(each[launch.repeats > 0].max()), shared_out, bursts / len(recording.cores))

    size = sum(written * (1 - cached.get(name, 0.0)) for name, written in counts.written.items())
    for name, read in counts.read.items():
        size += min(read, counts.buffers[name].size) * (1 - cached.get(name, 0.0)) if chip.caches else read
    streaming = size / (rate := dram_rate(chip, constants))
    # The droop is given for 16-bit FLOPs, and narrower ones draw power in proportion.
    bits = max((FORMATS[chip.multiplied_as(format)].bits for format, _ in counts.products), default=16)
    heat = chip.clock_droop * constants.get(POWER, 1.0) * counts.flops * min(1, bits / 16) / 1e15
    # The period is 1 + heat / time, and time is at least cycles x period: a quadratic.
    cool = cycles / chip.clock
    base = cool + overhead
    heat *= base / (base + chip.clock_lag or 1)  # power is limited on average, so a short launch gets away with more
    time = max((base + (base**2 + 4 * cool * heat) ** 0.5) / 2, streaming + overhead, 1e-12)
    unlooped = np.repeat([own[0] for own in periods], [len(tasks) for tasks in launch.groups])
    return Estimate(
        chip.clock / (1 + heat / time), streaming / time, each, unlooped, bursts / len(recording.cores), rate
    )


def _period(
    section: Section, tasks: Tasks, moved: list[int], runs: int, prices: Mapping[Step, Price], chip: Chip
) -> float:
    """One run of a section. A loop is bound by the core, by its port, or by a buffer's round trip."""
    latency = chip.dram.latency * chip.clock
    core, port, trips = 0.0, 0.0, []
    for step in section.steps:
        moving = waiting = 0.0
        for number in step.loads:
            load = tasks.program.transfers[number][0]
            pages = page_count(load.access.rows.size, load.access.columns.size, *chip.dram.page or (0, 0))
            limit, streaming = getattr(load, "max_open", 0), moved[number] / max(1, runs) / miss_bandwidth(chip)
            moving += port_cycles(streaming, pages, chip.port.request, limit, latency)
            waiting = 0.0 if limit and pages else latency
        core, port = core + prices[step].cycles, port + moving + prices[step].reader
        trips.append(waiting + moving + prices[step].cycles)
    return max(core, port, max(trips) / section.stages) if section.depth else sum(trips)
