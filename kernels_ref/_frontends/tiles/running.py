"""Running a launch's bodies with values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kernels_ref import ir
from kernels_ref._executor.memory import Memory, Where, covered
from kernels_ref._executor.run import run_items
from kernels_ref._executor.teams import Team
from kernels_ref._frontends.tiles.layout import Layout
from kernels_ref._frontends.tiles.lowering import Addresses, head_shares
from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Index, Recorder
from kernels_ref._frontends.tiles.skeleton import Skeleton, run_body
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref.ir import Array

DIFFERS = "its operations with values differ from the folded ones"


@dataclass
class _Item:
    """Memory and messages as one work item sees them."""

    memory: Memory
    addresses: Addresses
    parameters: list[int]
    coordinates: list[int]
    rank: int
    team: Team

    def load(self, view: View) -> Array:
        access, where = self._address(view)
        if constant := view._place.tensor.constant:
            rows, columns = (np.arange(*covered(span, where)) for span in (access.rows, access.columns))
            tile = np.zeros(view.shape, np.float32)
            tile[: len(rows), : len(columns)] = constant(self.coordinates[0], rows, columns)
            return tile
        return self.memory.load(access, where)

    def store(self, view: View, value: Array) -> None:
        self.memory.store(*self._address(view), value)

    def notes(self) -> "_Item | None":
        return replace(self, memory=self.memory.notes) if self.memory.notes else None

    def send(self, rank: int, values: Sequence[Array]) -> None:
        self.team.send(self.rank, rank, values)

    def receive(self, rank: int) -> Sequence[Array]:
        return self.team.receive(rank, self.rank)

    def _address(self, view: View) -> tuple[ir.Access, Where]:
        """As if loop 0 moved the rows, and loop 1 the columns."""
        indices = tuple([Index(own._blocks._slot, axis) if own else None for axis, own in enumerate(view._blocks)])
        iterations = [block.index if block else 0 for block in view._blocks]
        return self.addresses.access(view._slot, indices), Where(self.parameters, self.coordinates, iterations)


def run(placed: Placed, lowered: ir.Launch, layouts: Mapping[str, Layout], memory: Memory, watch: bool) -> Placed:
    """Run every item. With `watch` the run is recorded, and the launch that comes back holds just what it did."""
    tasks, shares = list(placed.tasks), head_shares(placed)
    addresses = {own.skeleton: Addresses(own.slots, layouts, shares) for own in placed.samples}
    members, rows = placed.launch.items.members, [row for tasks in lowered.groups for row in tasks.parameters]

    def run_item(item: int, team: Team) -> None:
        number = placed.launch.items.task[item]
        recorded = placed.tasks[number]
        task, skeleton = recorded.task.member(int(members[item])), recorded.skeleton
        where = rows[lowered.task[item]].tolist(), lowered.coordinates[item].tolist()
        recorder = Recorder(False, placed.chip.spaces) if watch else None
        slots = run_body(task, recorder, _Item(memory, addresses[skeleton], *where, task.rank, team))
        if recorder and not recorded._replace(slots=slots).agrees_with(recorder):
            tasks[number] = recorded._replace(skeleton=Skeleton(recorder, placed.chip, DIFFERS))

    run_items(lowered, run_item)
    return replace(placed, tasks=tasks)
