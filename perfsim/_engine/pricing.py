"""What a step costs its core: the units' rates for its arithmetic, and a profile's prices for its marks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from hwspecs.interface import Chip
from kernels_ref.ir.counts import native_products
from perfsim._engine.program import Section, Step

EXPOSED = "exposed"
POWER = "power"
# With no timing to say how well units overlap, the middle of the range is the least wrong.
_ASSUMED_EXPOSED = 0.5

Constants = Mapping[str, float]


class Price(NamedTuple):
    """A step's cycles. `burst` holds the core; `stall` leaves it to other work items."""

    burst: float
    stall: float
    cycles: float
    """Both together."""
    shared: float
    """On a unit that several cores share."""
    reader: float
    """For which the core issues no loads."""
    units: dict[str, float]
    """Busy cycles of each kind of unit: matrix, vector, scratchpad or handover."""
    stages: dict[str, float]


def hands_over(chip: Chip) -> bool:
    """Whether the matrix and vector units share no memory, so that tiles cross through global memory."""
    reach = {unit.kind: set(unit.reaches) for unit in chip.units.values()}
    return len(reach) == 2 and all(reach.values()) and not set.intersection(*reach.values())


def price(sections: Iterable[Section], chip: Chip, constants: Constants, overlap: bool) -> dict[Step, Price]:
    """The price of each step. Overlap is judged over a whole iteration, as units take turns across its steps."""
    exposed = constants.get(EXPOSED, _ASSUMED_EXPOSED) if overlap else 1.0
    tariff = _Tariff(chip, constants)
    prices: dict[Step, Price] = {}
    for section in sections:
        if section.steps[0] in prices:
            continue
        serial = [tariff.serial(step) for step in section.steps]
        busy: dict[str, float] = defaultdict(float)
        for part in serial:
            for unit, cycles in part.units.items():
                busy[unit] += cycles
        total, largest = sum(busy.values()), max(busy.values(), default=0)
        kept = (largest + exposed * (total - largest)) / total if total else 1.0
        for step, part in zip(section.steps, serial, strict=True):
            whole = part.burst * kept + part.stall
            stages = {name: cycles * whole / (part.cycles or 1) for name, cycles in part.stages.items()}
            prices[step] = Price(part.burst * kept, part.stall, whole, part.shared, part.reader, part.units, stages)
    return prices


class _Tariff:
    def __init__(self, chip: Chip, constants: Constants) -> None:
        self._chip, self._constants = chip, constants
        widths = [memory.bandwidth for memory in chip.memories.values() if memory.holds == "scratch"]
        self._scratchpad = sum(width for width in widths if width)
        self._handover = (chip.port.handover or chip.port.bandwidth) if hands_over(chip) else 0.0
        self._rates: dict[tuple[str, str, str], tuple[str, float, bool]] = {}

    def serial(self, step: Step) -> Price:
        """The price if nothing overlapped."""
        units: dict[str, float] = defaultdict(float)
        stages: dict[str, float] = defaultdict(float)
        stall = shared = reader = 0.0
        for op, times in step.work.items():
            if op.kind == "mark":
                cycles = times * op.amount * self._constants.get(op.name, 0.0)
                if op.reader:
                    reader += cycles
                    continue
                stall += cycles
            elif op.kind == "join":
                continue
            else:
                kind, rate, is_shared = self._rate(op.kind, op.format, op.name)
                amount = op.amount
                if op.kind == "matmul":
                    products, flops = native_products(op, self._chip)
                    amount = products * flops
                cycles = times * amount / rate
                units[kind] += cycles
                shared += cycles * is_shared
                if op.kind == "matmul":
                    for unit, size, width in (
                        ("scratchpad", op.amount, self._scratchpad),
                        ("handover", op.handed, self._handover if kind == "matrix" else 0),
                    ):
                        if size and width:
                            units[unit] += times * size / width
                            cycles += times * size / width
            stages[op.stage] += cycles
        burst = sum(units.values())
        return Price(burst, stall, burst + stall, shared, reader, units, stages)

    def _rate(self, *key: str) -> tuple[str, float, bool]:
        operation, format, mode = key
        if key not in self._rates:
            rate = self._chip.rate(operation, format, mode)
            unit = self._chip.units[rate.unit]
            self._rates[operation, format, mode] = unit.kind, rate.per_cycle, unit.shared_by > 1
        return self._rates[operation, format, mode]
