"""A plan with its tasks recorded, checked against its tensors, and fitted onto a chip."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwspecs.interface import Chip, Space
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.units import format_bytes
from kernels_ref._frontends.tiles.footprint import Footprint, Peak, copies_that_fit, declared
from kernels_ref._frontends.tiles.skeleton import Recorded, Studio, source_of
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref._frontends.tiles.work import Launch, Plan
from kernels_ref._kernel import Config, ConfigLike, Kernel
from kernels_ref.ir.errors import KernelError
from kernels_ref.problems.problem import Problem

_MOST_REMEDIES_TRIED = 40


@dataclass(frozen=True, eq=False)
class Scheduled:
    """A launch, the recording of each of its tasks, and how many of them share a core."""

    launch: Launch
    tasks: list[Recorded]
    footprint: Footprint
    cores: int
    resident: int


@dataclass(frozen=True, eq=False)
class Schedule:
    """All that follows from a kernel, a problem, a config and a chip before any time passes."""

    kernel: Kernel
    problem: Problem
    chip: Chip
    plan: Plan
    config: dict[str, Any]
    launches: list[Scheduled]


class Overflow(Refusal):
    """A work item's tiles do not fit a core."""


def schedule(kernel: Kernel, problem: Problem, config: ConfigLike, chip: Chip, *, advise: bool = True) -> Schedule:
    """Plan and record a call. If its tiles do not fit, `advise` looks for a config that does."""
    settings = kernel.configure(config)
    try:
        return _schedule(kernel, problem, settings, chip)
    except Overflow as overflow:
        remedy = _remedy(kernel, problem, settings, chip) if advise else "Use smaller tiles."
        raise Overflow(f"{overflow} {remedy}") from None


def _schedule(kernel: Kernel, problem: Problem, config: Config, chip: Chip) -> Schedule:
    plan, studio = kernel.run_plan(problem, config, chip), Studio()
    launches = [_place(launch, studio, kernel, chip) for launch in plan.launches if len(launch.items)]
    return Schedule(kernel, problem, chip, plan, config.model_dump() | dict(plan.config), launches)


def _place(launch: Launch, studio: Studio, kernel: Kernel, chip: Chip) -> Scheduled:
    items = launch.items
    tasks = [studio.record(task) for task in items.tasks]
    cores = launch.cores or chip.cores if items.core is None else int(items.core.max()) + 1
    if cores > chip.cores or (items.core is not None and items.core.min() < 0):
        raise Refusal(f"{kernel.name} asks for {cores} cores, but {chip.name} has {chip.cores}. Lower 'cores'.")
    _check_bounds(launch, tasks)
    skeletons = {id(task.skeleton): task for task in tasks}.values()
    needs = _largest([task.skeleton.footprint(chip) for task in skeletons])
    if launch.buffers is not None:
        needs = declared(launch.buffers)
    tensors = {slot._place.tensor for task in skeletons for slot in task.slots if isinstance(slot, View)}
    shards = {f"{t.name} (sharded)": -(-t.size // chip.cores) for t in tensors if t.on_chip}
    scratch = needs["scratch"]
    needs = needs | {"scratch": Peak(scratch.bytes + sum(shards.values()), {**scratch.buffers, **shards})}
    for space, peak in needs.items():
        if peak.bytes > chip.capacity(space):
            raise Overflow(_too_large(kernel, chip, space, peak))
    resident = min(launch.resident or chip.resident, copies_that_fit(needs, chip))
    return Scheduled(launch, tasks, needs, cores, resident if items.core is None else 1)


def _largest(footprints: list[Footprint]) -> Footprint:
    return {space: max((f[space] for f in footprints), key=lambda peak: peak.bytes) for space in footprints[0]}


def _too_large(kernel: Kernel, chip: Chip, space: Space, peak: Peak) -> str:
    largest = sorted(peak.buffers.items(), key=lambda buffer: -buffer[1])[:3]
    return (
        f"{kernel.name} needs {peak.bytes:,} bytes ({format_bytes(peak.bytes)}) of {chip.memory_name(space)} on a "
        f"core, but {chip.name} has {int(chip.capacity(space)):,} ({format_bytes(chip.capacity(space))}) to use. "
        f"The largest buffers: {', '.join(f'{name} {format_bytes(size)}' for name, size in largest)}."
    )


def _remedy(kernel: Kernel, problem: Problem, config: Config, chip: Chip) -> str:
    given = config.model_dump(exclude_unset=True)
    for change, _ in zip(_smaller(kernel, problem, config, chip), range(_MOST_REMEDIES_TRIED), strict=False):
        try:
            found = _schedule(kernel, problem, kernel.configure(given | change), chip)
        except InputError:
            continue
        return "It fits with " + " and ".join(f"{key}={found.config[key]}" for key in change) + "."
    return "No nearby config fits: try narrower heads, a smaller type, or another kernel."


def _smaller(kernel: Kernel, problem: Problem, config: Config, chip: Chip) -> Iterator[dict[str, Any]]:
    """Changes that may save room, the mildest first."""
    now = config.model_dump() | dict(kernel.run_plan(problem, config, chip).config)
    lower = {
        key: sorted((value for value in values if type(value) is int and value < now[key]), reverse=True)
        for key, values in kernel.choices(problem, chip).items()
        if type(now.get(key)) is int
    }
    lower = dict(sorted(lower.items(), key=lambda entry: not entry[0].startswith("tile")))
    for step in range(max(map(len, lower.values()), default=0)):
        yield from ({key: values[step]} for key, values in lower.items() if step < len(values))
    yield {key: values[-1] for key, values in lower.items() if values}


def _check_bounds(launch: Launch, tasks: list[Recorded]) -> None:
    """Refuse a task that would reach outside a tensor, at the line that would do it."""
    items = launch.items
    if items.sequence.min() < 0 or items.head.min() < 0:
        raise KernelError(f"{source_of(items.tasks[0].body)}: launch '{launch.name}' has a negative sequence or head.")
    reach = np.zeros((2, len(tasks)), np.int64)
    np.maximum.at(reach[0], items.task, items.sequence)
    np.maximum.at(reach[1], items.task, items.head)
    accesses: dict[int, dict[Any, str]] = {}
    for (_, skeleton, slots), sequence, head in zip(tasks, *reach.tolist(), strict=True):
        if id(skeleton) not in accesses:
            flows = (flow for flow in skeleton.recorder.flows if flow.op.kind in ("load", "store"))
            accesses[id(skeleton)] = {(flow.op.slots[0], flow.op.block): flow.line for flow in flows}
        for (slot, block), line in accesses[id(skeleton)].items():
            view = slots[slot]
            place = view._place
            if block and slots[block[0]]._stop > (extent := view._across if block[2] else view._down).real:
                raise KernelError(
                    f"{line}: out of bounds: blocks run to {slots[block[0]]._stop}, but this view of "
                    f"'{view.name}' has {extent.real} {'columns' if block[2] else 'rows'}. End them there."
                )
            last = place.slab(sequence, head)
            if last[0] >= place.tensor.shape[0] or last[1] + place.pack > place.tensor.shape[1]:
                raise KernelError(
                    f"{line}: out of bounds: an item reaches sequence {last[0]}, head {last[1] + place.pack - 1} of "
                    f"'{view.name}', whose shape is {place.tensor.shape}. Check the items, and the view's `at`."
                )
