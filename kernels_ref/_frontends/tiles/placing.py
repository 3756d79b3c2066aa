"""A plan's launch with its tasks recorded, and fitted onto a chip's cores."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from hwspecs.support.units import format_bytes
from kernels_ref._frontends.tiles.footprint import Footprint, Peak, copies_that_fit, declared
from kernels_ref._frontends.tiles.skeleton import Recorded, source_of
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._frontends.tiles.work import Launch
from kernels_ref.ir import Array, KernelError


class Overflow(Refusal):
    """A work item's tiles do not fit a core."""


@dataclass(frozen=True, eq=False)
class Placed:
    """A launch, and the recording of each of its tasks."""

    launch: Launch
    tasks: list[Recorded]
    chip: Chip
    generation: str

    @cached_property
    def samples(self) -> list[Recorded]:
        """One task of each skeleton."""
        return list({recorded.skeleton: recorded for recorded in self.tasks}.values())

    @cached_property
    def views(self) -> list[View]:
        return [slot for recorded in self.samples for slot in recorded.slots if isinstance(slot, View)]

    @cached_property
    def tensors(self) -> list[Tensor]:
        return list(dict.fromkeys(view._place.tensor for view in self.views))

    @property
    def cores(self) -> int:
        fixed = self.launch.items.core
        return self.launch.cores or self.chip.cores if fixed is None else int(fixed.max()) + 1

    @cached_property
    def footprint(self) -> Footprint:
        """The most that any item needs of each memory space, with the core's share of tensors that stay on chip."""
        if self.launch.buffers is None:
            each = [recorded.skeleton.footprint for recorded in self.samples]
            needs = {space: max((own[space] for own in each), key=lambda peak: peak.bytes) for space in each[0]}
        else:
            needs = declared(self.launch.buffers)
        shards = {f"{t.name} (sharded)": -(-t.size // self.chip.cores) for t in self.tensors if t.on_chip}
        scratch = needs["scratch"]
        return needs | {"scratch": Peak(scratch.bytes + sum(shards.values()), {**scratch.buffers, **shards})}

    @property
    def resident(self) -> int:
        if self.launch.items.core is not None:
            return 1
        return min(self.launch.resident or self.chip.resident, copies_that_fit(self.footprint, self.chip))

    @cached_property
    def reach(self) -> Array:
        """[4, tasks]: the lowest and highest sequence of a task's items, and the same of heads. Highs start at -1."""
        items = self.launch.items
        reach = np.tile(np.array([[np.iinfo(np.int32).max], [-1]]), (2, len(self.tasks)))
        for row, values in enumerate((items.sequence, items.head)):
            np.minimum.at(reach[2 * row], items.task, values.astype(np.int64))
            np.maximum.at(reach[2 * row + 1], items.task, values.astype(np.int64))
        return reach

    def check(self, kernel: str) -> None:
        """Refuse what the chip cannot hold."""
        launch, items, chip = self.launch, self.launch.items, self.chip
        if self.cores > chip.cores or (items.core is not None and items.core.min() < 0):
            raise Refusal(f"{kernel} asks for {self.cores} cores, but {chip.name} has {chip.cores}. Lower 'cores'.")
        if launch.cluster > (most := min(chip.cluster, max(1, self.cores // chip.dispatch_domains))):
            raise Refusal(
                f"{kernel} asks for clusters of {launch.cluster} cores, but on {self.cores} cores of {chip.name} they "
                f"have at most {most}. Use smaller ones."
            )
        if self.reach[::2].min() < 0:
            body = source_of(items.tasks[0].body)
            raise KernelError(f"{body}: launch '{launch.name}' has a negative sequence or head.")
        for space, peak in self.footprint.items():
            if peak.bytes > (room := chip.capacity(space)):
                largest = sorted(peak.buffers.items(), key=lambda buffer: -buffer[1])[:3]
                reserved = int(sum(m.reserved for m in chip.memories.values() if m.holds == chip.home(space)))
                raise Overflow(
                    f"{kernel} needs {peak.bytes:,} bytes ({format_bytes(peak.bytes)}) of {chip.memory_name(space)} on "
                    f"a core, but {chip.name} has {int(room):,} ({format_bytes(room)}) to use. The largest buffers: "
                    f"{', '.join(f'{name} {format_bytes(size)}' for name, size in largest)}."
                    + (f" With the {reserved:,} reserved, that is {peak.bytes + reserved:,} bytes." if reserved else "")
                )
