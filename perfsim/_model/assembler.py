"""A launch's programs as the flat arrays that the rules read. No rate or price is in them yet."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kernels_ref import ir
from kernels_ref.ir import Array
from perfsim._model.rules.records import listed, rows
from perfsim._model.rules.state import AGAIN, END, ENTER, NONE, STEP, Code, Instruction, Message, Move, Task
from perfsim._model.steps import Section, Step, cut

Entry = dict[str, Any]
# Whether it sends, and the ranks.
Peers = tuple[bool, tuple[ir.Affine, ...]]


class Assembly:
    """`buffers` number the buffers of the whole call."""

    def __init__(self, launch: ir.Launch, buffers: Mapping[str, int]) -> None:
        self._launch, self._buffers = launch, buffers
        self.sections = [cut(tasks.program) for tasks in launch.groups]
        """For each group of tasks."""
        self.peers: list[dict[Peers, int]] = []
        """For each group: its different sends and receives, and where each begins among an item's channels."""
        self.steps: dict[int, Step] = {}
        """By instruction."""
        self.accesses: list[ir.Access] = []
        """By move."""
        self.depth = 0
        self._instructions: list[Entry] = []
        self._moves: list[Entry] = []
        self._messages: list[Entry] = []
        self._tables: dict[ir.Table, int] = {}
        self._uneven: list[ir.Affine] = []
        """Where each of a group's uneven loops and spans has its edges."""

        starts, values = [], []
        for tasks, section in zip(launch.groups, self.sections, strict=True):
            starts.append(len(self._instructions))
            self.peers.append({})
            self._uneven.clear()
            self._section(section, tasks.program, 0)
            listed_at = ir.for_tasks(self._uneven, tasks.parameters)
            values.append(np.hstack([tasks.places.reshape(len(tasks), -1), tasks.trips, listed_at]))
            self._instructions.append({"kind": END})
        sizes = [len(tasks) for tasks in launch.groups]
        widths = np.repeat([own.shape[1] for own in values], sizes)
        origins = [value for access in self.accesses for value in (access.base, access.entry)]
        self.code = Code(
            instructions=listed(Instruction, self._instructions),
            moves=listed(Move, self._moves),
            messages=listed(Message, self._messages),
            tasks=rows(Task, sum(sizes), start=np.repeat(starts, sizes), values=np.cumsum(widths) - widths),
            values=_joined(values),
            slopes=_joined([ir.slopes(origins, launch.coordinates.shape[1]).T]),
            starts=_joined([table.starts for table in self._tables]),
            rows=_joined([table.rows for table in self._tables]),
            edges=_joined([] if launch.edges is None else [launch.edges]),
            item_tasks=_joined([launch.task]),
            coordinates=_joined([launch.coordinates], np.int32),
        )

    @property
    def ring(self) -> int:
        """The most steps that a seat may have issued and not retired, as a power of two."""
        depth = max(own.depth for section in self.sections for own in section.walk())
        most = 1
        for section in self.sections:  # a step with no depth and no loads is issued at once, behind any others
            most = max(most, depth + sum(len(own.steps) for own in section.walk() if not own.depth))
        return 1 << most.bit_length()

    def _section(self, section: Section, program: ir.Program, level: int) -> None:
        self.depth, depth = max(self.depth, level), section.depth
        for part in section.parts:
            if isinstance(part, Step):
                self._step(part, program, {"depth": depth, "laps": bool(section.scope) and part is section.parts[-1]})
                continue
            loop = {"level": level, "trips": 6 * len(program.transfers) + part.scope}
            loop["edges"] = self._edges(program.loops[part.scope].edges, program)
            entry, first = {"kind": ENTER, **loop}, len(self._instructions) + 1
            self._instructions.append(entry)
            self._section(part, program, level + 1)
            self._instructions.append({"kind": AGAIN, "jump": first, **loop})
            entry["jump"] = len(self._instructions)

    def _step(self, step: Step, program: ir.Program, entry: Entry) -> None:
        for name, transfers in (("loads", step.loads), ("stores", step.stores), ("end_moves", [])):
            entry[name] = len(self._moves)
            for number in transfers:
                self._move(program, number)
        for name, messages in (("receives", step.receives), ("sends", step.sends), ("end_messages", [])):
            entry[name] = len(self._messages)
            for message in messages:
                self._message(message)
        self.steps[len(self._instructions)] = step
        self._instructions.append({"kind": STEP, **entry})

    def _edges(self, edges: ir.Affine | None, program: ir.Program) -> int:
        """Give it a place among a task's values, after those of the transfers and the trips."""
        if edges is None:
            return 0
        self._uneven.append(edges)
        return 6 * len(program.transfers) + len(program.loops) + len(self._uneven) - 1

    def _move(self, program: ir.Program, number: int) -> None:
        op = program.transfers[number][0]
        access = op.access
        entry: Entry = {
            "buffer": self._buffers[access.buffer.name],
            "values": 6 * number,
            "slopes": 2 * len(self._moves) * self._launch.coordinates.shape[1],
            "rows": access.rows.size,
            "columns": access.columns.size,
            "row_loop": NONE if access.rows.loop is None else access.rows.loop,
            "column_loop": NONE if access.columns.loop is None else access.columns.loop,
            "edges": self._edges(access.rows.edges, program),
            "padded": access.padded,
            "ways": access.ways,
            "way_stride": access.way_stride,
        } | dict(zip(("bits", "block", "scale", "extra"), access.buffer.encoding, strict=True))
        if table := access.table:
            first = self._tables.setdefault(table, sum(len(own.starts) for own in self._tables))
            entry |= {"first_run": first, "end_runs": first + len(table.starts), "page": table.page}
        if isinstance(op, ir.Load):
            entry |= {"by_columns": op.by_columns, "max_open": op.max_open}
        self._moves.append(entry)
        self.accesses.append(access)

    def _message(self, op: ir.Send | ir.Receive) -> None:
        known, peers = self.peers[-1], (True, op.ranks) if isinstance(op, ir.Send) else (False, (op.rank,))
        first = known.setdefault(peers, sum(len(ranks) for _, ranks in known))
        room = op.room if isinstance(op, ir.Send) else 0
        self._messages.append({"first": first, "end": first + len(peers[1]), "bytes": op.bytes, "room": room})


def _joined(arrays: list[Array], dtype: type = np.int64) -> Any:
    return np.concatenate([np.zeros(0, dtype), *(array.ravel() for array in arrays)], dtype=dtype)
