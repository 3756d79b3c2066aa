"""Recording a task: its body's operations, with the arguments left as numbered slots."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.core import Core, Values
from kernels_ref._frontends.tiles.footprint import Footprint, copies_that_fit, footprint
from kernels_ref._frontends.tiles.recorder import Loop, Op, Recorder
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Peer, Unfoldable, View
from kernels_ref._frontends.tiles.work import Task
from kernels_ref.ir.errors import KernelError, blamed

MAX_UNROLLED_OPS = 3_000_000


@dataclass(eq=False)
class Skeleton:
    """What a body does. Tasks whose arguments have equal shapes share one."""

    recorder: Recorder
    unrolled_because: str = ""
    _footprints: dict[int, Footprint] = field(default_factory=dict)

    @property
    def parts(self) -> list[Op | Loop]:
        return self.recorder.parts

    def footprint(self, chip: Chip) -> Footprint:
        if id(chip) not in self._footprints:
            self._footprints[id(chip)] = footprint(self.recorder, chip)
        return self._footprints[id(chip)]


class Recorded(NamedTuple):
    """A task, its skeleton, and what fills the skeleton's slots."""

    task: Task
    skeleton: Skeleton
    slots: list[Any]

    def expanded(self) -> list[Op | Loop]:
        """The operations with every loop written out, as a run with values records them."""
        parts: list[Op | Loop] = []
        for part in self.skeleton.parts:
            if isinstance(part, Loop) and part.iteration is None:
                parts += [part._replace(iteration=index) for index in range(self.slots[part.slot]._count)]
            else:
                parts.append(part)
        return parts


class Studio:
    """Records tasks, each class of them once."""

    def __init__(self) -> None:
        self._skeletons: dict[Hashable, Skeleton | str] = {}
        self._unrolled_ops = 0

    def record(self, task: Task) -> Recorded:
        slots: list[Any] = []
        key = (task.body, *task.arguments, *[_signature(value, slots) for value in task.arguments.values()])
        found = self._skeletons.get(key)
        if found is None:
            found = self._skeletons[key] = _folded(task)
        if isinstance(found, str):
            return self.unrolled(task, found)
        return Recorded(task, found, slots)

    def unrolled(self, task: Task, because: str) -> Recorded:
        recorder = Recorder(folding=False)
        slots = run_body(task, recorder, None)
        self._unrolled_ops += len(recorder.flows)
        if because and self._unrolled_ops > MAX_UNROLLED_OPS:
            raise Refusal(
                f"This kernel's loops cannot be folded, because {because}, and unrolled they exceed the limit of "
                f"{MAX_UNROLLED_OPS:,} operations. Make each iteration the same, or use a smaller shape."
            )
        return Recorded(task, Skeleton(recorder, because), slots)


def occupancy(task: Task, chip: Chip) -> int:
    """How many items of a task fit on one core at once: 0 if none does. Plans use it to choose tiles."""
    return copies_that_fit(Studio().record(task).skeleton.footprint(chip), chip)


def run_body(task: Task, recorder: Recorder | None, values: Values | None) -> list[Any]:
    """Run a task's body once, and return what filled its slots."""
    slots: list[Any] = []
    arguments = {name: _numbered(value, slots) for name, value in task.arguments.items()}
    try:
        with np.errstate(all="ignore"):  # NaN and infinity are results, and --check compares them
            task.body(Core(recorder, values), **arguments)
    except Exception as error:
        if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
            raise KernelError(f"{source_of(task.body)}: {error}. Match the Task's arguments to the body's.") from None
        raise blamed(error) from error
    return slots


def source_of(function: Callable[..., Any]) -> str:
    """The file and line where a function is defined."""
    code = getattr(function, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def _folded(task: Task) -> Skeleton | str:
    """The folded recording, or the reason why there is none."""
    recorder = Recorder(folding=True)
    try:
        run_body(task, recorder, None)
    except Unfoldable as reason:
        return str(reason)
    if recorder.block is not None:
        return "the body leaves a loop unfinished"
    return recorder.fault or Skeleton(recorder)


def _signature(value: Any, slots: list[Any]) -> object:
    """All that a body may know of an argument."""
    kind = type(value)
    if kind is View:
        slots.append(value)
        tensor = value._place.tensor
        return tensor.name, tensor.format, value._down.tile, value._across.tile
    if kind is Blocks:
        slots.append(value)
        return Blocks, value.size, value._count > 0
    if kind is Peer:
        slots.append(value)
        return Peer
    if isinstance(value, tuple | list):
        return tuple([_signature(part, slots) for part in value])
    if isinstance(value, Mask):
        return kind, value.causal, value.window
    return (kind, value) if kind.__hash__ is not None else id(value)


def _numbered(value: Any, slots: list[Any]) -> Any:
    """A copy of an argument that knows its slot. It visits parts in the order of `_signature`."""
    copy: View | Blocks | Peer
    if isinstance(value, View):
        copy = View(value._place, value._down, value._across)
    elif isinstance(value, Blocks):
        copy = Blocks(value._start, value._stop, value.size)
    elif isinstance(value, Peer):
        copy = Peer(value._rank)
    elif isinstance(value, tuple | list):
        parts = [_numbered(part, slots) for part in value]
        return value._make(parts) if hasattr(value, "_make") else type(value)(parts)
    else:
        return value
    copy._slot = len(slots)
    slots.append(value)
    return copy
