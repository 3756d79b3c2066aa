"""Running a launch's bodies with values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from kernels_ref import ir
from kernels_ref._executor.memory import Memory, Where, Window, covered, ends
from kernels_ref._executor.run import Kind, run_in_batches, run_in_turn
from kernels_ref._executor.teams import Team
from kernels_ref._frontends.tiles.layout import Layout
from kernels_ref._frontends.tiles.lowering import Addresses, head_shares
from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Index, Recorder
from kernels_ref._frontends.tiles.skeleton import Skeleton, readable, run_body
from kernels_ref._frontends.tiles.slots import parameters, unplaced
from kernels_ref._frontends.tiles.tensors import View
from kernels_ref.ir import Array

DIFFERS = "its operations with values differ from the folded ones"


@dataclass
class _Batch:
    """Memory and messages as some work items see them, for which a body runs once."""

    memory: Memory
    addresses: Addresses
    items: list[Where]
    rank: int
    team: Team
    _windows: dict[tuple[int, ...], Window] = field(default_factory=dict, init=False)

    def load(self, view: View) -> Array:
        if not (constant := view._place.tensor.constant):
            return self._window(view).load(_iterations(view))
        access, tiles = self._access(view), np.zeros((len(self.items), *view.shape), np.float32)
        for tile, where in zip(tiles, self.items, strict=True):
            spans = (covered(span, *ends(span, where), _iterations(view)) for span in (access.rows, access.columns))
            rows, columns = (np.arange(span.start, span.stop) for span in spans)
            tile[: len(rows), : len(columns)] = constant(where.coordinates[0], rows, columns)
        return tiles

    def store(self, view: View, value: Array) -> None:
        self._window(view).store(_iterations(view), value)

    def notes(self) -> "_Batch | None":
        return replace(self, memory=self.memory.notes) if self.memory.notes else None

    def send(self, rank: int, values: Sequence[Array]) -> None:
        self.team.send(self.rank, rank, values)

    def receive(self, rank: int) -> Sequence[Array]:
        return self.team.receive(rank, self.rank)

    def _window(self, view: View) -> Window:
        down, across = view._blocks
        key = view._slot, down._blocks._slot if down else -1, across._blocks._slot if across else -1
        if key not in self._windows:
            self._windows[key] = Window(self.memory, self._access(view), self.items)
        return self._windows[key]

    def _access(self, view: View) -> ir.Access:
        """As if loop 0 moved the rows, and loop 1 the columns."""
        indices = tuple([Index(own._blocks._slot, axis) if own else None for axis, own in enumerate(view._blocks)])
        return self.addresses.access(view._slot, indices)


def _iterations(view: View) -> tuple[int, int]:
    down, across = view._blocks
    return down.index if down else 0, across.index if across else 0


def run(placed: Placed, lowered: ir.Launch, layouts: Mapping[str, Layout], memory: Memory, watch: bool) -> Placed:
    """Run every item. With `watch` each runs by itself, and the launch that comes back holds just what they did."""
    tasks, shares = list(placed.tasks), head_shares(placed)
    addresses = {own.skeleton: Addresses(own.slots, layouts, shares) for own in placed.samples}
    members, rows = placed.launch.items.members, [row for tasks in lowered.groups for row in tasks.parameters]
    numbers = placed.launch.items.task
    kinds: dict[Hashable, Kind] = {}
    known: dict[int, Kind] = {}

    def kind(item: int) -> Kind:
        if (row := int(lowered.task[item])) not in known:
            recorded = placed.tasks[numbers[item]]
            task, skeleton = recorded.task.member(int(members[item])), recorded.skeleton
            seen, slots = readable(task)
            # The body reads the task's own numbers, and the accesses those of the row, which a series interpolates.
            sizes = unplaced(slots, parameters(slots)), unplaced(recorded.slots, rows[row].tolist())
            room = sum(peak.bytes for peak in skeleton.footprint.values())
            known[row] = kinds.setdefault((skeleton, task.rank, seen, sizes), Kind(len(kinds), room))
        return known[row]

    def run_batch(items: Sequence[int], team: Team) -> None:
        number = numbers[items[0]]
        recorded = placed.tasks[number]
        task, skeleton = recorded.task.member(int(members[items[0]])), recorded.skeleton
        where = [Where(rows[lowered.task[item]].tolist(), lowered.coordinates[item].tolist()) for item in items]
        recorder = Recorder(False, placed.chip.spaces) if watch else None
        slots = run_body(task, recorder, _Batch(memory, addresses[skeleton], where, task.rank, team))
        if recorder and not recorded._replace(slots=slots).agrees_with(recorder):
            tasks[number] = recorded._replace(skeleton=Skeleton(recorder, placed.chip, DIFFERS))

    if watch:
        run_in_turn(lowered, run_batch)
    else:
        run_in_batches(lowered, memory, run_batch, kind)
    return replace(placed, tasks=tasks)
