"""Putting a launch on a chip: the arrays that the rules start from."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from hwspecs.interface import Chip
from perfsim._model.estimate import Estimate, miss_bandwidth
from perfsim._model.links import Wiring
from perfsim._model.pricing import Price
from perfsim._model.recording import LaunchRecording
from perfsim._model.replacement import left_dirty
from perfsim._model.rules.records import listed, rows
from perfsim._model.rules.state import Alarm, Caches, Core, Figures, Level, Machine, Note, Pending, Pipe, Totals
from perfsim._model.steps import Step

_PIPES_A_CORE = 4


def shared_level(chip: Chip) -> int:
    """The nearest level that all cores share."""
    return [*(cache.domains for cache in chip.caches.values()), 1].index(1)


def build(
    recording: LaunchRecording,
    chip: Chip,
    prices: Mapping[Step, Price],
    point: Estimate,
    wiring: Wiring,
    caches: Caches,
    *,
    dirty: float,
    by_item: bool,
    traced: Collection[int],
    notes: int,
) -> Machine:
    """Pipes are numbered through the links, the levels and then the cores. `by_item` keeps a tally for each item."""
    assembly, deal, launch = recording.assembly, recording.deal, recording.launch
    levels = _levels(chip, point, len(wiring.network.wires))
    first_pipe, seats, ring = levels["first_pipe"][-1] + 1, len(deal.seats), assembly.ring
    row = 1 + len(recording.buffers) * len(levels)
    sharers = max(unit.shared_by for unit in chip.units.values())
    figures = rows(
        Figures,
        port=chip.port.bandwidth,
        request=chip.port.request,
        lookup=chip.port.lookup,
        message_trips=chip.port.message_trips,
        shared_level=shared_level(chip),
        page_rows=chip.dram.page[0] if chip.dram.page else 0,
        page_columns=chip.dram.page[1] if chip.dram.page else 0,
        lockstep=chip.dram.lockstep,
        dirty_share=left_dirty(chip)[1],
        alone=seats == len(recording.cores) and sharers == 1,
        cluster=launch.cluster,
        coordinates=launch.coordinates.shape[1],
        depth=assembly.depth,
        ring=ring,
        tally_row=row * by_item,
        runs_a_turn=len(caches.touched),
        letters_a_turn=recording.channels.letters_a_turn,
    )
    instructions: Any = np.array(assembly.code.instructions)
    for name in ("burst", "stall", "shared", "reader"):
        instructions[name][list(assembly.steps)] = [getattr(prices[step], name) for step in assembly.steps.values()]
    arrays: dict[str, Any] = {
        "queued": deal.queued,
        "skipped": np.zeros(len(launch), np.int8),
        "frames": np.zeros(seats * (ring + 1) * assembly.depth, np.int64),
        "tally": np.zeros(row * (len(launch) if by_item else 1)),
    }
    return Machine(
        figures=figures,
        totals=rows(Totals, dirty=dirty),
        cores=_cores(recording.cores, first_pipe, sharers, wiring, traced),
        levels=levels,
        pipes=rows(Pipe, first_pipe + _PIPES_A_CORE * (recording.cores[-1] + 1)),
        network=wiring.network,
        caches=caches,
        code=assembly.code._replace(instructions=instructions),
        mail=recording.channels.mail(),
        queues=deal.queues.copy(),
        seats=deal.seats.copy(),
        pending=rows(Pending, seats * ring),
        agenda=_agenda(seats),
        notes=rows(Note, notes),
        **arrays,
    )


def _levels(chip: Chip, point: Estimate, first_pipe: int) -> Any:
    dram, port = chip.dram, 1 / chip.port.bandwidth
    loaded = dram.latency * point.clock * (1 + dram.latency_rise * point.dram_load)
    each = [(cache.domains, cache.bandwidth, cache.latency, port) for cache in chip.caches.values()]
    each.append((1, point.dram_rate, loaded, 1 / miss_bandwidth(chip)))
    levels, first = [], 0
    for copies, bandwidth, latency, on_port in each:
        places = {"copies": copies, "first_copy": first, "first_pipe": first_pipe + first}
        levels.append(places | {"latency": latency, "cycles": copies * point.clock / bandwidth, "port_cycles": on_port})
        first += copies
    return listed(Level, levels)


def _cores(active: list[int], first_pipe: int, sharers: int, wiring: Wiring, traced: Collection[int]) -> Any:
    number = np.arange(active[-1] + 1)
    own = first_pipe + _PIPES_A_CORE * number
    cores = rows(
        Core, len(own), reading=own, writing=own + 1, units=own + 2, shared_unit=own[number - number % sharers] + 3
    )
    cores["traced"][[core for core in traced if core < len(cores)]] = 1
    for name, values in wiring.cores.items():
        cores[name][active] = values
    return cores


def _agenda(seats: int) -> Any:
    """Every seat's alarm at time 0, in their order."""
    winners = [0] * seats + list(range(seats))
    for at in reversed(range(1, seats)):
        winners[at] = min(winners[2 * at], winners[2 * at + 1])
    return rows(Alarm, 2 * seats, seat=winners, ticket=[seats, *winners[1:]])
