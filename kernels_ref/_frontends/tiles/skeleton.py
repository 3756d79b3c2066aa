"""Recording a task: its body's operations, with the arguments left as numbered slots."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from types import CoroutineType, GeneratorType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.core import Core, Values
from kernels_ref._frontends.tiles.footprint import Footprint, copies_that_fit, footprint
from kernels_ref._frontends.tiles.recorder import Enough, Recorder, actions, expanded, iterations
from kernels_ref._frontends.tiles.slots import between
from kernels_ref._frontends.tiles.tensors import Blocks, Mask, Peer, Unfoldable, View
from kernels_ref._frontends.tiles.work import Task
from kernels_ref.ir import Array
from kernels_ref.ir.errors import KernelError, blamed
from kernels_ref.ir.errors import source_of as source_of

MAX_UNROLLED_OPS = 3_000_000


@dataclass(eq=False)
class Skeleton:
    """What a body does. Tasks share one if all that the body can read of their arguments is equal."""

    recorder: Recorder
    chip: Chip
    unrolled_because: str = ""

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.recorder, self.chip)


class Recorded(NamedTuple):
    """A task, its skeleton, and what fills the skeleton's slots."""

    task: Task
    skeleton: Skeleton
    slots: list[Any]
    last: list[Any] | None = None
    """For a series: what fills the slots of its last task."""

    def parameter_rows(self) -> Array:
        return between(self.slots, self.last or self.slots, self.task.count)

    def agrees_with(self, unrolled: Recorder) -> bool:
        return unrolled.parts == expanded(self.skeleton.recorder.parts, self.slots)


class _MaskRead(BaseException):
    """The body depends on what is in a mask."""


class _SealedMask(Mask):
    """Stands for any mask, for as long as the body only passes it on."""

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, name) if name == "__class__" else _read()

    def __eq__(self, other: object) -> bool:
        return _read()

    __hash__ = Mask.__hash__


def _read() -> NoReturn:
    raise _MaskRead


class Studio:
    """Records tasks for a chip, each class of them once."""

    def __init__(self, chip: Chip) -> None:
        self._chip = chip
        self._skeletons: dict[Hashable, Skeleton | str | None] = {}
        self._unrolled_ops = 0

    def record(self, task: Task) -> Recorded:
        if task.count > 1:
            first, last = self.record(task.member(0)), self.record(task.member(task.count - 1))
            if first.skeleton is not last.skeleton:
                raise KernelError(f"{source_of(task.body)}: the tasks of a series do different things. Split it.")
            return first._replace(task=task, last=last.slots)
        slots: list[Any] = []
        masks: list[Mask] = []
        key = (task.body, *task.arguments, _signature(tuple(task.arguments.values()), slots, masks))
        found = self._folded(key, task, sealed=True) or self._folded((key, *masks), task, sealed=False)
        return Recorded(task, found, slots) if isinstance(found, Skeleton) else self._unrolled(task, str(found))

    def verified(self, tasks: Sequence[Recorded], most: float) -> list[Recorded]:
        """Three iterations cannot show everything, so each skeleton is compared with unrolled recordings.

        Those are of its shortest and its longest task, up to `most` operations. Where they differ, its tasks are
        unrolled.
        """
        by_length: dict[Skeleton, dict[int, Recorded]] = {}
        for own in tasks:
            if length := iterations(own.skeleton.recorder.parts, own.slots):
                by_length.setdefault(own.skeleton, {})[length] = own
        samples = (found[length] for found in by_length.values() for length in {min(found), max(found)})
        wrong = {own.skeleton for own in samples if not self._holds(own, most)}
        because = "its operations change in later iterations"
        return [self._unrolled(own.task, because) if own.skeleton in wrong else own for own in tasks]

    def _holds(self, folded: Recorded, most: float) -> bool:
        unrolled = Recorder(False, self._chip.spaces, most)
        try:
            run_body(folded.task, unrolled, None)
        except Enough:
            expected = islice(actions(folded.skeleton.recorder.parts, folded.slots), len(unrolled.flows))
            return [flow.op for flow in unrolled.flows] == list(expected)
        return folded.agrees_with(unrolled)

    def _folded(self, key: Hashable, task: Task, sealed: bool) -> Skeleton | str | None:
        """The folded recording; or the reason why there is none; or None if the body reads a sealed mask."""
        try:
            return self._skeletons[key]
        except KeyError:
            pass
        found: Skeleton | str | None
        recorder = Recorder(True, self._chip.spaces)
        try:
            run_body(task, recorder, None, sealed)
            found = recorder.fault or Skeleton(recorder, self._chip)
        except Unfoldable as reason:
            found = str(reason)
        except KernelError as error:  # if it is a slip, the unrolled recording will meet it too
            if not (recorder.passes or recorder.looping):
                raise
            found = f"the body fails on a loop that is cut short ({error})"
        except _MaskRead:
            found = None
        self._skeletons[key] = found
        return found

    def _unrolled(self, task: Task, because: str) -> Recorded:
        recorder = Recorder(False, self._chip.spaces, MAX_UNROLLED_OPS - self._unrolled_ops)
        try:
            slots = run_body(task, recorder, None)
        except Enough:
            raise Refusal(
                f"This kernel's loops cannot be folded, because {because}, and unrolled they exceed the limit of "
                f"{MAX_UNROLLED_OPS:,} operations. Make each iteration the same, or use a smaller shape."
            ) from None
        self._unrolled_ops += len(recorder.flows)
        return Recorded(task, Skeleton(recorder, self._chip, because), slots)


def needs(task: Task, chip: Chip) -> Footprint:
    """The room that one item of a task takes on a core."""
    return Studio(chip).record(task).skeleton.footprint


def occupancy(task: Task, chip: Chip) -> int:
    """How many items of a task fit on one core at once: 0 if none does. Plans use it to choose tiles."""
    return copies_that_fit(needs(task, chip), chip)


def run_body(task: Task, recorder: Recorder | None, values: Values | None, sealed: bool = False) -> list[Any]:
    """Run a task's body once, and return what filled its slots."""
    slots: list[Any] = []
    arguments = {name: _numbered(value, slots, sealed) for name, value in task.arguments.items()}
    try:
        with np.errstate(all="ignore"):  # NaN and infinity are results, and --check compares them
            returned = task.body(Core(recorder, values), **arguments)
    except (Exception, SystemExit) as error:
        if isinstance(error, TypeError) and error.__traceback__ and not error.__traceback__.tb_next:
            raise KernelError(f"{source_of(task.body)}: {error}. Match the Task's arguments to the body's.") from None
        raise blamed(error) from error
    if isinstance(returned, GeneratorType | CoroutineType):
        returned.close()
        raise KernelError(
            f"{source_of(task.body)}: a body with `yield` or `async` never runs. Make it a plain function."
        )
    if recorder:
        recorder.finish()
    return slots


def readable(task: Task) -> tuple[Hashable, list[Any]]:
    """All that a body can read of a task apart from its parameters, and what fills its slots."""
    slots: list[Any] = []
    masks: list[Mask] = []
    return (task.body, *task.arguments, _signature(tuple(task.arguments.values()), slots, masks), *masks), slots


def _signature(values: Sequence[Any], slots: list[Any], masks: list[Mask]) -> tuple[object, ...]:
    """All that a body, and the addresses of its program, depend on beside parameters and masks."""
    found: list[object] = [type(values)]
    for value in values:
        kind = type(value)
        if kind is View:
            slots.append(value)
            found.append((value._place, value._down.tile, value._across.tile))
        elif kind is Blocks:
            slots.append(value)
            found.append((kind, value.size, value._count > 0))
        elif kind is Peer or kind is Mask:
            (slots if kind is Peer else masks).append(value)
            found.append(kind)
        elif isinstance(value, tuple | list):
            found.append(_signature(value, slots, masks))
        else:
            found.append((kind, value) if kind.__hash__ is not None else id(value))
    return tuple(found)


def _numbered(value: Any, slots: list[Any], sealed: bool) -> Any:
    """A copy of an argument that knows its slot. It visits parts in the order of `_signature`."""
    copy: View | Blocks | Peer
    kind = type(value)
    if kind is View:
        copy = View(value._place, value._shift, value._down, value._across)
    elif kind is Blocks:
        copy = Blocks(value._start, value._stop, value.size, at_least=value._at_least)
    elif kind is Peer:
        copy = Peer(value._rank)
    elif isinstance(value, tuple | list):
        parts = [_numbered(part, slots, sealed) for part in value]
        return value._make(parts) if hasattr(value, "_make") else kind(parts)
    else:
        return _SealedMask(0) if sealed and kind is Mask else value
    copy._slot = len(slots)
    slots.append(value)
    return copy
