"""Cutting a program into steps: some arithmetic, with the transfers and messages around it."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import NamedTuple

from kernels_ref.ir import Load, Loop, Mark, Op, Program, Receive, Send, Store, Work


@dataclass(eq=False)
class Step:
    """Wait for `loads` and `receives`, do `work`, then issue `stores` and `sends`.

    Loads and stores are by their number in `Program.transfers`.
    """

    scope: int
    loads: list[int] = field(default_factory=list)
    receives: list[Receive] = field(default_factory=list)
    work: Counter[Work] = field(default_factory=Counter)
    stores: list[int] = field(default_factory=list)
    sends: list[Send] = field(default_factory=list)


class Section(NamedTuple):
    """The body of a loop, or of the whole program."""

    scope: int
    stages: int
    parts: "list[Step | Section]"

    @property
    def steps(self) -> list[Step]:
        return [part for part in self.parts if isinstance(part, Step)]

    @property
    def depth(self) -> int:
        """How many of its steps may have their loads in flight. A single buffer stays in use under an inner loop."""
        steps = len(self.steps)
        return 0 if not self.scope or (self.stages == 1 and steps < len(self.parts)) else self.stages * steps

    def walk(self) -> Iterator["Section"]:
        """Itself, and all loops inside it."""
        yield self
        for part in self.parts:
            if isinstance(part, Section):
                yield from part.walk()


def cut(program: Program) -> Section:
    scopes, transfers = count(), count()

    def section(loop: Loop) -> Section:
        made = Section(next(scopes), loop.stages, [])
        for nested, run in groupby(loop.body, lambda part: isinstance(part, Loop)):
            parts = list(run)
            if nested:
                made.parts.extend([section(part) for part in parts if isinstance(part, Loop)])
            else:
                made.parts.extend(_steps([op for op in parts if not isinstance(op, Loop)], made.scope, transfers))
        return made

    return section(program.loops[0])


def _steps(ops: Sequence[Op], scope: int, transfers: Iterator[int]) -> list[Step]:
    """Cut wherever input follows work, or work follows output. In a loop, a mark alone holds no load back."""
    steps: list[Step] = []
    worked = finished = False
    for op in ops:
        incoming, outgoing = isinstance(op, Load | Receive), isinstance(op, Store | Send)
        if not steps or (incoming and worked) or (finished and not outgoing):
            steps.append(Step(scope))
            worked = False
        step, finished = steps[-1], outgoing
        match op:
            case Load() | Store():
                number = next(transfers)
                if not op.access.buffer.on_chip:
                    (step.loads if incoming else step.stores).append(number)
            case Receive():
                step.receives.append(op)
            case Send():
                step.sends.append(op)
            case _:
                step.work[op] += 1
                worked |= not (scope and isinstance(op, Mark))
    return steps
