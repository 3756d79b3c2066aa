"""One Triton launch, with all that follows from it before any time passes."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hwspecs.interface import Chip
from kernels_ref import ir
from kernels_ref._frontends.triton.compiled.assembly import OTHER, SPECIAL, VECTOR
from kernels_ref._frontends.triton.compiled.binary import Binary, target_of
from kernels_ref._frontends.triton.evaluator.run import Grid
from kernels_ref._frontends.triton.evaluator.trace import Trace
from kernels_ref._frontends.triton.lowering.program import lower
from kernels_ref._frontends.triton.lowering.traffic import Traffic
from kernels_ref._frontends.triton.lowering.work import operand_kind
from kernels_ref._frontends.triton.ttir.tree import ATOMICS, DOT, LOADS, Op


@dataclass(frozen=True, eq=False)
class TritonCall:
    binary: Binary
    chip: Chip
    grid: Grid
    arguments: dict[str, Any]
    """As a result shows them, but for the constexprs."""
    config: dict[str, Any]
    trace: Trace
    traffic: Traffic

    @cached_property
    def launches(self) -> list[ir.Launch]:
        return [lower(self.binary, self.grid, self.trace, self.traffic.transfers, self.chip)]

    @cached_property
    def counts(self) -> list[ir.Counts]:
        return [ir.count(*self.launches, chip=self.chip)]

    @cached_property
    def dots(self) -> Counter[Op]:
        """The FLOPs of each that ran."""
        runs = self.trace.runs
        found = ((op, times) for block, times in runs.items() for op in block.ops if op.name == DOT)
        return Counter({op: 2 * times * op.product[0] * op.product[1] * op.product[2] for op, times in found})

    @property
    def peak(self) -> float:
        """The FLOP/s of the whole chip, for the fastest type that the launch multiplies."""
        kinds = (operand_kind(op, self.binary.dot(op)) for op in self.dots)
        return max((self.chip.peak_flops(format) / cost for format, cost in kinds), default=self.chip.peak_flops())

    @property
    def facts(self) -> dict[str, Any]:
        """What the compiler decided, and what follows from that on this chip."""
        binary, (resident, limit) = self.binary, self.binary.occupancy(self.chip)
        loops = {loop: self.trace.runs[loop.blocks[0]] for loop in binary.mixes if loop}
        sizes = {loop: sum(binary.mixes[loop][kind] for kind in (VECTOR, SPECIAL, OTHER)) for loop in loops}
        main = max(loops, key=lambda loop: loops[loop] * sizes[loop], default=None)
        stages = [loop.stages for loop in self.launches[0].groups[0].program.loops[1:]]
        return {
            "target": target_of(self.chip).target,
            "grid": self.grid,
            "shared_bytes": binary.shared,
            "registers": binary.registers,
            "spills": binary.spills,
            "programs_per_core": resident,
            "occupancy_limit": limit,
            "pipeline_depth": max(stages, default=0),
            "instruction": "+".join(sorted({binary.dot(op).instruction for op in self.dots})) or None,
            "loop_instructions": sizes[main] if main else None,
        }

    @property
    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes()))

    def _notes(self) -> Iterator[str]:
        for stream in (own for own in self.trace.streams.values() if own.strays):
            does, outcome = ("reads", "reads as zeros") if stream.op.name in LOADS else ("writes", "is dropped")
            yield (
                f"Warning: {stream.op.where} {does} outside the memory of '{stream.pointer.name}'. Here that part "
                f"{outcome}; on a GPU it may be another tensor's, or a fault."
            )
        for stream in (own for own in self.trace.streams.values() if own.op.name in ATOMICS):
            if stream.requested > self.chip.cores * (self.traffic.distinct[stream.pointer.name] or math.inf):
                yield (
                    f"Warning: the atomics at {stream.op.where} go to few places in '{stream.pointer.name}'. On a GPU "
                    "they queue there, which is not modelled, so the time may be far too low."
                )
        if self.config.get("num_ctas", 1) > 1:
            yield "Warning: with num_ctas above 1 a program spans several cores, but it is timed as if it had one."
