"""Catching a script's launches: each goes through the evaluator, and then to a listener that says how long it takes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import triton

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.triton.call import TritonCall
from kernels_ref._frontends.triton.compiled.binary import Binary, target_of
from kernels_ref._frontends.triton.evaluator.launch import Effects, evaluate
from kernels_ref._frontends.triton.evaluator.memory import Memory
from kernels_ref._frontends.triton.evaluator.run import Grid
from kernels_ref._frontends.triton.evaluator.trace import Trace
from kernels_ref._frontends.triton.host.binding import Binding, bind
from kernels_ref._frontends.triton.host.driver import driving
from kernels_ref._frontends.triton.host.status import Status
from kernels_ref._frontends.triton.host.tensors import Host, pretending
from kernels_ref._frontends.triton.host.tuning import tuning
from kernels_ref._frontends.triton.listener import Listener, Trial
from kernels_ref._frontends.triton.lowering.traffic import Traffic

_MOST_IN_Y_OR_Z = 65_535


class _Session:
    def __init__(self, chip: Chip, values: bool, listener: Listener) -> None:
        self._chip, self._values, self._listener = chip, values, listener
        self.host: Host
        self.status, self._seconds = Status(), 0.0
        self._trials: list[Trial] = []
        self._trial: Trial | None = None
        self._counted: dict[object, tuple[Trace, Traffic]] = {}
        """Configs that differ only in warps or stages have one TTIR."""

    def clock(self) -> float:
        return self._seconds

    def compiling(self, fn: Any, **_: object) -> None:
        self.status.doing = f"Compiling {fn.name}{self._which()}"

    def compiled(self, **_: object) -> None:
        self.status.doing = self.status.doing if self._trial else ""

    @contextmanager
    def trying(self, config: Any) -> Iterator[None]:
        """Around one call by an autotuner, which takes no time and changes no tensor."""
        settings = {name: value for name, value in config.all_kwargs().items() if (name, value) != ("num_ctas", 1)}
        self._trials.append(trial := Trial(settings))
        self._trial, before = trial, self._seconds
        try:
            with self.host.unseen():
                yield
        except Exception as error:
            trial.refusal = str(error).strip().splitlines()[-1] if str(error).strip() else type(error).__name__
            raise
        finally:
            self._trial, self._seconds, self.status.doing = None, before, ""

    def launch(self, kernel: Any, binary: Binary, grid: Grid, given: tuple[Any, ...]) -> None:
        if min(grid) <= 0:
            return
        if target_of(self._chip).backend == "cuda" and max(grid[1:]) > _MOST_IN_Y_OR_Z:
            raise Refusal(
                f"{binary.name} has the grid {grid}, but CUDA allows at most {_MOST_IN_Y_OR_Z:,} along its second and "
                "third axes. Put the long axis first."
            )
        binding = bind(kernel, given, self.host)
        try:
            call = TritonCall(
                binary, self._chip, grid, binding.shown, binding.config, *self._count(binary, grid, binding)
            )
            self.status.doing = f"Timing {binary.name}{self._which()}"
            if self._trial:
                self._seconds += self._listener.tried(call, self._trial)
            else:
                trials, self._trials = self._trials, []
                self._seconds += self._listener.launched(call, trials, self.host.uncounted())
        finally:
            self.status.doing = self.status.doing if self._trial else ""

    def _count(self, binary: Binary, grid: Grid, binding: Binding) -> tuple[Trace, Traffic]:
        key = binary.ttir, grid, *binding.arguments.values()
        if not self._trial:
            self._counted.clear()
        elif key in self._counted:
            return self._counted[key]
        effects: Effects = "none" if self._trial else "all" if self._values else "tables"
        verb, hint = ("Computing", ". Without values it is far quicker") if effects == "all" else ("Counting", "")

        def progress(done: int, total: int) -> None:
            self.status.doing = f"{verb} {binary.name}{self._which()}: {done:,} of {total:,} programs{hint}"

        memory = Memory(self.host.addressed, floats=self._values, rehearsal=bool(self._trial))
        trace, skipped = evaluate(binary.kernel, grid, binding.arguments, memory, effects, progress)
        if self._trial:
            return self._counted.setdefault(key, (trace, Traffic(trace)))
        for storage in skipped:
            self.host.forget(storage)
        return trace, Traffic(trace)

    def _which(self) -> str:
        return f" (the autotuner's config {len(self._trials)})" if self._trial else ""


@contextmanager
def catching(chip: Chip, values: bool, listener: Listener) -> Iterator[None]:
    """Inside, PyTorch and Triton take `chip` for their GPU."""
    session, hooks = _Session(chip, values, listener), triton.knobs.runtime
    with (
        pretending(chip, values, session.clock) as session.host,
        driving(chip, values, session.launch),
        tuning(session.clock, session.trying),
        session.status.shown(),
    ):
        # `driving` restores these.
        hooks.jit_cache_hook, hooks.jit_post_compile_hook = session.compiling, session.compiled
        try:
            yield
        finally:
            listener.ended(session.host.uncounted())
