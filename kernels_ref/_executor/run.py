"""Running a launch's work items: alike ones as a batch, and those that send to each other side by side."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from kernels_ref._executor.memory import Memory
from kernels_ref._executor.teams import Team
from kernels_ref.ir import Launch, Load

# A batch's tiles should stay in a CPU's cache from one operation to the next.
BATCH_BYTES = 6 * 2**20

Run = Callable[[Sequence[int], Team], None]


class Kind(NamedTuple):
    """Items of one kind do the same, at different addresses."""

    key: Hashable
    bytes: int
    """The room that one item's tiles take."""


class _Crew(NamedTuple):
    """The items of one team, or an item that runs alone."""

    items: list[int]
    ranks: tuple[int, ...] = ()


def run_in_turn(launch: Launch, run: Run) -> None:
    """Call `run` with each item by itself, and its team."""
    for crew in _crews(launch):
        _run_together(launch, [crew], run)


def run_in_batches(launch: Launch, memory: Memory, run: Run, kind: Callable[[int], Kind]) -> None:
    """Leave in memory what `run_in_turn` would, but call `run` with many items of a kind at once."""
    transfers = [op for tasks in launch.groups for op, _ in tasks.program.transfers]
    loaded = {op.access.buffer.name for op in transfers if isinstance(op, Load)}
    buffers = {op.access.buffer.name: op.access.buffer for op in transfers if not isinstance(op, Load)}
    if loaded & buffers.keys():  # an item may read what an earlier one wrote
        return run_in_turn(launch, run)
    targets = [memory[buffer] for buffer in buffers.values()]
    earlier = [contents.written for contents in targets]
    marks = [np.zeros(contents.values.shape, bool) for contents in targets]
    for contents, written in zip(targets, marks, strict=True):
        contents.written, contents.stored = written, 0
    for batch in _batches(launch, kind):
        _run_together(launch, batch, run)
    # Where stores overlap, the last item's must stay. No input has changed, so the launch can simply run again.
    if any(contents.stored > np.count_nonzero(written) for contents, written in zip(targets, marks, strict=True)):
        run_in_turn(launch, run)
    for contents, before, written in zip(targets, earlier, marks, strict=True):
        contents.written = None if before is None else np.logical_or(before, written, out=before)


def _crews(launch: Launch) -> Iterator[_Crew]:
    if launch.teams is None:
        yield from (_Crew([item]) for item in range(len(launch)))
        return
    teams: dict[int, dict[int, int]] = {}
    for item in np.argsort(~launch.talks, kind="stable").tolist():  # a silent item yields its rank
        members = teams.setdefault(int(launch.teams.team[item]), {})
        if members.setdefault(int(launch.teams.rank[item]), item) != item:
            yield _Crew([item])
    yield from (_Crew(list(members.values()), tuple(members)) for members in teams.values())


def _batches(launch: Launch, kind: Callable[[int], Kind]) -> Iterator[list[_Crew]]:
    waiting: dict[Hashable, list[_Crew]] = {}
    for crew in _crews(launch):
        kinds = tuple(map(kind, crew.items))
        batch = waiting.setdefault(key := (crew.ranks, kinds), [])
        batch.append(crew)
        # Grids tend to have powers of two for sides, so such batches line up with them and share their loads.
        fitting = max(1, BATCH_BYTES // max(1, *[own.bytes for own in kinds]))
        if len(batch) == 1 << (fitting.bit_length() - 1):
            yield waiting.pop(key)
    yield from waiting.values()


def _run_together(launch: Launch, crews: Sequence[_Crew], run: Run) -> None:
    members = list(zip(*[crew.items for crew in crews], strict=True))
    if not crews[0].ranks:
        return run(members[0], Team("no team"))
    team = Team(f"the team of {launch.label(crews[0].items[0])}")
    team.run({rank: partial(run, items, team) for rank, items in zip(crews[0].ranks, members, strict=True)})
