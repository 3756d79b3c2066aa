"""The one way from names to a recorded call."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from hwspecs.interface import Chip, ChipLike, load_chip
from hwspecs.support.errors import InputError, Refusal
from kernels_ref import ir
from kernels_ref._calls.arrays import Inputs, pose
from kernels_ref._calls.registry import KernelLike, is_built_in, load_kernel
from kernels_ref._calls.vetting import check_plan, check_problem, guarding, vet
from kernels_ref._frontends.tiles.layout import Layout, lay_out
from kernels_ref._frontends.tiles.lowering import lower
from kernels_ref._frontends.tiles.placing import Overflow, Placed
from kernels_ref._frontends.tiles.rounds import reduction_rounds
from kernels_ref._frontends.tiles.skeleton import Studio, source_of
from kernels_ref._frontends.tiles.work import Plan
from kernels_ref._kernel import Config, ConfigLike, Kernel
from kernels_ref.problems.problem import Arrays, Problem
from kernels_ref.problems.workload import WorkloadLike

_MOST_REMEDIES_TRIED = 40
_MOST_VERIFIED_OPS = 100_000


@dataclass(frozen=True, eq=False)
class Call:
    """All that follows from a kernel, a problem, a config and a chip before any time passes."""

    kernel: Kernel
    problem: Problem
    chip: Chip
    given: Config
    plan: Plan
    placed: list[Placed]
    arrays: Arrays | None
    """The inputs, if there are real ones. Their block table then says where pages lie."""
    input_notes: tuple[str, ...] = ()
    """What reading those inputs gave cause to say. The plan's notes include them."""

    @property
    def config(self) -> dict[str, Any]:
        """With every key resolved."""
        return self.given.model_dump() | dict(self.plan.config)

    @property
    def runs_on(self) -> Collection[str] | None:
        """The architectures that the real code of this call is written for. None is all."""
        return self.plan.runs_on or self.kernel.runs_on

    @property
    def what_if(self) -> bool:
        return self.foreign or self.plan.what_if

    @property
    def foreign(self) -> bool:
        """Whether the real kernel cannot run on this chip."""
        return self.runs_on is not None and self.chip.architecture not in self.runs_on

    @cached_property
    def memory(self) -> Arrays:
        """The inputs by tensor."""
        return {} if self.arrays is None else self.problem.memory(self.arrays)

    @cached_property
    def layouts(self) -> dict[str, Layout]:
        views = (view for launch in self.placed for view in launch.views)
        shapes = {name: tensor.shape for name, tensor in self.problem.outputs.items()}
        return lay_out(views, shapes, self.memory.get("block_table"))

    @cached_property
    def launches(self) -> list[ir.Launch]:
        with guarding(self.kernel):
            return [lower(launch, self.layouts) for launch in self.placed]

    @cached_property
    def counts(self) -> list[ir.Counts]:
        """For each launch."""
        return [ir.count(launch, chip=self.chip) for launch in self.launches]

    @property
    def operations(self) -> int:
        """The tile operations of all work items, with every loop written out."""
        return sum(counts.operations for counts in self.counts)

    @property
    def rounds(self) -> int:
        return reduction_rounds(self.placed)

    @property
    def scratch_bytes(self) -> int:
        return max((launch.footprint["scratch"].bytes for launch in self.placed), default=0)

    @property
    def unrolled_because(self) -> list[str]:
        reasons = (own.skeleton.unrolled_because for launch in self.placed for own in launch.samples)
        return list(filter(None, dict.fromkeys(reasons)))

    def check_stores(self) -> None:
        """Refuse a kernel that reads its inputs and leaves an output alone. Finding single elements takes values."""
        read = any(buffer.role == "input" for counts in self.counts for buffer in counts.buffers.values())
        for name in self.problem.outputs if read else ():
            if not any(counts.written[name] for counts in self.counts):
                body, what = source_of(self.placed[-1].tasks[0].task.body), "" if name == "out" else f" '{name}'"
                raise ir.KernelError(f"{body}: the output{what} is never written. Have the body store its result.")

    def alternatives(self) -> Iterator["Call"]:
        """The other calls that the plan offers, where the chip can run them."""
        for changes in self.plan.alternatives:
            with suppress(Refusal):
                yield self.changed(changes)

    def changed(self, changes: Mapping[str, Any], chip: Chip | None = None) -> "Call":
        """The same problem with some config keys changed, perhaps on another chip."""
        with guarding(self.kernel):
            config = self.kernel.configure(self.kernel.settings(self.given) | self.kernel.settings(changes))
            return _record(self.kernel, self.problem, config, chip or self.chip, self.arrays, self.input_notes)


def prepare(
    kernel: KernelLike,
    hardware: ChipLike | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    inputs: Inputs = None,
    thorough: bool = False,
    advise: bool = True,
    timing: str = "kernel",
) -> Call:
    """Plan and record a call. `inputs` give the shapes that the workload leaves out.

    The folded loops of a user's kernel are verified; `thorough` does so however long they are. If tiles do not
    fit, `advise` looks for a config that does. `timing` is how the call will be timed.
    """
    found = load_kernel(kernel)
    chip = load_chip(hardware or found.home)
    with guarding(found):
        problem, arrays, notes = (found.pose(workload), None, ()) if inputs is None else pose(found, workload, inputs)
        problem.in_graph = timing == "graph"
        given = found.configure(config)
        try:
            return _record(found, problem, given, chip, arrays, notes, thorough)
        except Overflow as overflow:
            remedy = _remedy(found, problem, given, chip) if advise else "Use smaller tiles."
            raise Overflow(f"{overflow} {remedy}") from None


def _record(
    kernel: Kernel,
    problem: Problem,
    config: Config,
    chip: Chip,
    arrays: Arrays | None = None,
    input_notes: tuple[str, ...] = (),
    thorough: bool = False,
) -> Call:
    users = not is_built_in(kernel)  # tests hold the built-in kernels to all that a user's is checked for
    plan, studio, placed = kernel.run_plan(problem, config, chip), Studio(chip), []
    if users:
        check_problem(kernel, problem)
        plan = check_plan(kernel, plan)
    for launch in plan.launches:
        if len(launch.items):
            tasks = [studio.record(task) for task in launch.items.tasks]
            if users:
                tasks = studio.verified(tasks, math.inf if thorough else _MOST_VERIFIED_OPS)
            placed.append(Placed(launch, tasks, chip, launch.generation or plan.generation or kernel.name))
            placed[-1].check(kernel.name)
    if notes := [*input_notes, *(vet(placed, problem, chip) if users else ())]:
        plan = replace(plan, notes=[*plan.notes, *notes])
    return Call(kernel, problem, chip, config, plan, placed, arrays, input_notes)


def _remedy(kernel: Kernel, problem: Problem, config: Config, chip: Chip) -> str:
    given = config.model_dump(exclude_unset=True)
    for change in islice(_smaller(kernel, problem, config, chip), _MOST_REMEDIES_TRIED):
        try:
            found = _record(kernel, problem, kernel.configure(given | change), chip)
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
