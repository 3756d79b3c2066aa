"""What a step costs its core: the units' rates for its arithmetic, and a profile's prices for its marks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hwspecs.interface import Chip
from kernels_ref.ir import FORMATS, Launch, Mark, Matmul, Spill, Vector, native_products
from perfsim._model.steps import Section, Step

EXPOSED = "exposed"
POWER = "power"
STREAMING = "streaming"
SETUP = "setup"

Constants = Mapping[str, float]


class Price(NamedTuple):
    """A step's cycles, as in `Instruction`."""

    burst: float
    stall: float
    shared: float
    reader: float
    units: dict[str, float]
    """Busy cycles of each kind of unit: matrix, vector, scratchpad or handover."""
    marks: dict[str, float]
    """Their parts of the stall."""
    stages: dict[str, float]

    @property
    def cycles(self) -> float:
        return self.burst + self.stall


def price(sections: Iterable[Section], chip: Chip, constants: Constants, launch: Launch) -> dict[Step, Price]:
    """The price of each step. Overlap is judged over a whole iteration, as units take turns across its steps."""
    exposed = constants.get(EXPOSED, chip.exposed) if launch.overlap else 1.0
    tariff = _Tariff(chip, constants)
    prices: dict[Step, Price] = {}
    for section in sections:
        for steps in [section.steps] if section.scope else [[step] for step in section.steps]:
            serial = [tariff.serial(step) for step in steps]
            busy: dict[str, float] = defaultdict(float)
            for part in serial:
                for unit, cycles in part.units.items():
                    busy[unit] += cycles
            total, largest = sum(busy.values()), max(busy.values(), default=0)
            kept = (largest + exposed * (total - largest)) / total if total else 1.0
            # Even a lone strand reads a product's operands while it multiplies.
            in_turn = 1 - min(busy["matrix"], busy["scratchpad"]) / (total or 1)
            for step, part in zip(steps, serial, strict=True):
                # An item that cannot keep the units busy leaves them to others for the rest of its time.
                stall = part.stall + part.burst * max(0.0, in_turn / launch.strands - kept)
                scale = (part.burst * kept + stall) / (part.cycles or 1)
                stages = {name: cycles * scale for name, cycles in part.stages.items()}
                prices[step] = part._replace(burst=part.burst * kept, stall=stall, stages=stages)
    return prices


class _Tariff:
    def __init__(self, chip: Chip, constants: Constants) -> None:
        self._chip, self._constants = chip, constants
        widths = [memory.bandwidth for memory in chip.memories.values() if memory.holds == "scratch"]
        self._scratchpad = sum(width for width in widths if width) or math.inf
        self._handover = (chip.port.handover or chip.port.bandwidth) if chip.hands_over else math.inf
        if chip.accumulators and chip.accumulators.bandwidth:
            self._handover = chip.accumulators.bandwidth
        self._known: dict[Matmul | Vector, tuple[dict[str, float], float]] = {}

    def serial(self, step: Step) -> Price:
        """The price if nothing overlapped."""
        units: dict[str, float] = defaultdict(float)
        marks: dict[str, float] = defaultdict(float)
        stages: dict[str, float] = defaultdict(float)
        shared = reader = spilling = 0.0
        for op, times in step.work.items():
            if isinstance(op, Mark):
                cycles = times * op.amount * self._constants.get(op.name, 0.0)
                if op.reader:
                    reader += cycles
                else:
                    (units if op.busy else marks)["vector" if op.busy else op.name] += cycles
                    stages[op.stage] += cycles
                continue
            if isinstance(op, Spill):
                spilling += (cycles := times * op.bytes / self._chip.port.bandwidth)
                stages[op.stage] += cycles
                continue
            busy, on_shared_unit = self._known.get(op) or self._known.setdefault(op, self._arithmetic(op))
            shared += times * on_shared_unit
            for unit, cycles in busy.items():
                units[unit] += times * cycles
                stages[op.stage] += times * cycles
        return Price(sum(units.values()), sum(marks.values()) + spilling, shared, reader, units, marks, stages)

    def _arithmetic(self, op: Matmul | Vector) -> tuple[dict[str, float], float]:
        """The cycles of each kind of unit, and those on one that cores share."""
        if isinstance(op, Vector):
            rate, amount = self._chip.rate(op.kind, "", op.mode), op.amount
        else:
            rate, amount = self._chip.rate("matmul", op.format, op.mode), math.prod(native_products(op, self._chip))
        unit = self._chip.units[rate.unit]
        busy: dict[str, float] = {unit.kind: amount / rate.per_cycle}
        if isinstance(op, Matmul):
            # An instruction of another name is an older one, which keeps its products in registers.
            hands = unit.kind == "matrix" and op.mode not in unit.mode_instructions
            busy |= {"scratchpad": op.read / self._scratchpad, "handover": hands * op.handed / self._handover}
            if widening := self._widening(op):
                busy["vector"] = busy.get("vector", 0.0) + widening / self._chip.rate("alu").per_cycle
        return busy, busy[unit.kind] * (unit.shared_by > 1)

    def _widening(self, op: Matmul) -> float:
        """The instructions that convert operands which are narrower than the type that is multiplied."""
        (m, n, k), bits = op.shape, FORMATS[self._chip.multiplied_as(op.format)].bits
        formats = (FORMATS[name] for name in op.operands or ())
        return sum(size * own.widening for own, size in zip(formats, (m * k, k * n), strict=False) if own.bits < bits)
