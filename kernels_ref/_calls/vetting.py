"""The slips in a user's kernel that show without computing a value."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from numbers import Real

from hwspecs.interface import Chip, chip_names, load_chip
from hwspecs.support.errors import shown, suggestion
from kernels_ref._calls.registry import is_built_in
from kernels_ref._frontends.tiles.messages import check_messages
from kernels_ref._frontends.tiles.placing import Placed
from kernels_ref._frontends.tiles.recorder import Transfer
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task
from kernels_ref._kernel import Kernel
from kernels_ref.ir import Matmul, Vector
from kernels_ref.ir.errors import KernelError, blaming, source_of
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.problem import Problem


def guarding(kernel: Kernel) -> AbstractContextManager[None]:
    """Whatever a user's kernel does inside is an error at its line, or else at its plan's."""
    if is_built_in(kernel):
        return blaming()
    return blaming(f"{source_of(kernel.plan)}: something that {kernel.name} declares or returns cannot be used")


def check_problem(kernel: Kernel, problem: Problem) -> None:
    """Ask for the figures that a result will need, while a slip in one can still be traced to its kernel."""

    def where(name: str) -> str:
        own = getattr(type(problem), name.partition("[")[0], None)
        found = getattr(own, "fget", None) or getattr(own, "func", own)
        return source_of(found if callable(found) else kernel.plan)

    figures = {name: getattr(problem, name) for name in ("flops", "floor_flops", "tokens")}
    for name, value in (figures | {"compulsory_bytes": problem.compulsory_bytes}).items():
        if callable(value):
            raise KernelError(f"{where(name)}: {name} is a method, but should be a property. Put @property above it.")
    if not isinstance(sizes := problem.compulsory_bytes, Mapping):
        remedy = "but should be a dict of bytes by tensor."
        raise KernelError(f"{where('compulsory_bytes')}: compulsory_bytes is {shown(sizes)}, {remedy}")
    figures |= {f"compulsory_bytes[{name!r}]": size for name, size in sizes.items()}
    for name, value in figures.items():
        counted = name not in ("floor_flops", "tokens")
        if not (isinstance(value, Real) and 0 <= float(value) < math.inf and not (counted and float(value) % 1)):
            raise KernelError(f"{where(name)}: {name} is {shown(value)}, but should be a whole number from 0 up.")


def check_plan(kernel: Kernel, plan: Plan) -> Plan:
    """The plan, once its parts are of the right kinds."""

    def expect(right: bool, what: str, value: object, remedy: str) -> None:
        if not right:
            raise KernelError(f"{source_of(kernel.plan)}: the plan gives {shown(value)} as {what}. {remedy}")

    expect(not isinstance(plan.launches, Launch), "its launches", plan.launches, "Put it in a list.")
    notes = [plan.notes] if isinstance(plan.notes, str) else list(map(str, plan.notes))
    # JSON has no word for infinity.
    facts = {k: str(v) if isinstance(v, Real) and not math.isfinite(v) else v for k, v in dict(plan.facts).items()}
    plan = replace(
        plan,
        launches=list(plan.launches),
        config=dict(plan.config),
        facts=facts,
        notes=notes,
        alternatives=list(plan.alternatives),
    )
    for launch in plan.launches:
        expect(isinstance(launch, Launch), "a launch", launch, "Give Launch(name, items).")
        expect(isinstance(launch.name, str), "a launch's name", launch.name, "Give some text.")
        expect(isinstance(launch.items, Items), "items", launch.items, "Make them with Items.grid or Items.of.")
        for task in launch.items.tasks:
            expect(isinstance(task, Task) and callable(task.body), "a task", task, "Give Task(body, ...).")
    for changes in plan.alternatives:
        expect(isinstance(changes, Mapping), "an alternative", changes, "Give a dict of config keys and values.")
    return plan


def vet(launches: Sequence[Placed], problem: Problem, chip: Chip) -> list[str]:
    """Refuse what no chip could do, and return notes on what is probably not meant."""
    _check_stores(launches, problem)
    notes = [note for launch in launches for note in check_messages(launch)]
    return list(dict.fromkeys([*notes, *_unknown_modes(launches, chip)]))


def _check_stores(launches: Sequence[Placed], problem: Problem) -> None:
    # A cache takes the new tokens that come with it.
    names = {tensor.name for launch in launches for tensor in launch.tensors}
    for own in (own for launch in launches for own in launch.samples):
        for op, *_ in own.skeleton.recorder.flows:
            if isinstance(op, Transfer) and not op.loads:
                tensor = own.slots[op.slot]._place.tensor
                if (
                    tensor.role == "input"
                    and (new := f"{tensor.name}_new") not in names
                    and new not in problem.arrays()
                ):
                    raise KernelError(
                        f"{op.line}: '{tensor.name}' is an input, and may not be written. Store to the output or a "
                        "new Tensor."
                    )


def _unknown_modes(launches: Sequence[Placed], chip: Chip) -> Iterator[str]:
    """A mode that only other chips have is how a kernel stays portable. One that no chip has is a slip."""
    here = _modes(chip)
    for own in (own for launch in launches for own in launch.samples):
        ops = (flow.op for flow in own.skeleton.recorder.flows)
        used = (
            ("matmul" if isinstance(op, Matmul) else op.kind, op.mode)
            for op in ops
            if isinstance(op, Matmul | Vector) and op.mode
        )
        for operation, mode in dict.fromkeys(used):
            if (operation, mode) not in here and (operation, mode) not in _built_in_modes():
                known = sorted(name for kind, name in here | _built_in_modes() if kind == operation)
                yield (
                    f"Warning: {source_of(own.task.body)}: no chip has the {operation} mode {shown(mode)}, so the "
                    f"usual rate is used. {suggestion(mode, known)}"
                )


def _modes(chip: Chip) -> set[tuple[str, str]]:
    keys = [key.split("/") for unit in chip.units.values() for key in unit.rates]
    shaped = {("matmul", mode) for unit in chip.units.values() for mode in unit.mode_shapes}
    return shaped | {(key[0], key[-1]) for key in keys if len(key) > 1 and key[-1] not in FORMATS}


@cache
def _built_in_modes() -> set[tuple[str, str]]:
    return {mode for name in chip_names() for mode in _modes(load_chip(name))}
