"""What a chip is. One schema serves every vendor: a peculiarity is a value, never a subclass."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import Field, model_validator

from hwspecs._schema.noc import Noc
from hwspecs.support.errors import Refusal, suggestion
from hwspecs.support.records import Model
from hwspecs.support.units import (
    Bytes,
    BytesPerCycle,
    BytesPerSecond,
    Cycles,
    Droop,
    Hertz,
    PerCycle,
    Seconds,
    Share,
    SpareBytes,
)

MAX_CORES = 16_384
OPERATIONS = ("matmul", "alu", "exp")
NUMBER_TYPES = ("fp64", "fp32", "fp16", "bf16", "fp8", "fp8-e5m2", "int8", "bfp8", "bfp4", "mxfp4", "nvfp4")
# A matrix unit needs a rate for each of these. With none, the type is multiplied as the one beside it.
_STAND_INS = {"fp8-e5m2": "fp8", "fp8": "bf16", "int8": "bf16", "mxfp4": "bf16", "nvfp4": "bf16"}

OVERRIDE = "set by the user as an override"
SPACES = ("scratch", "registers")
Feature = Literal["warps", "warpgroups", "outer-products", "circular-buffers", "reducing-loads"]
Count = Annotated[int, Field(ge=1, le=MAX_CORES)]
Shape = tuple[Count, Count, Count]


class Memory(Model):
    """A memory inside each core. Tiles of a space share all the memories that hold that space."""

    holds: str | None = Field(None, description="A memory space: scratch, registers, or one of the chip's own")
    capacity: Bytes
    reserved: SpareBytes = Field(0.0, description="Taken by firmware or the runtime")
    bandwidth: BytesPerCycle | None = Field(None, description="For reading matmul operands, or their products")

    @model_validator(mode="after")
    def _has_room(self) -> Self:
        if self.reserved >= self.capacity:
            raise ValueError("'reserved' takes the whole capacity. Lower it, or raise 'capacity'.")
        return self


class Unit(Model):
    """A compute unit in each core.

    A key of `rates` is an operation (matmul, alu or exp), then optionally a number format and a mode:
    "exp", "matmul/bf16", "matmul/hifi4", "matmul/bf16/mma".
    """

    kind: Literal["matrix", "vector"]
    rates: dict[str, PerCycle]
    shape: Shape = Field((1, 1, 1), description="The native M, N and K; a matmul is padded to them")
    mode_shapes: dict[str, Shape] = Field({}, description="Where a mode has another native shape")
    instruction: str = Field("matmul", description="The vendor's name for one native product")
    mode_instructions: dict[str, str] = Field({}, description="Where a mode has another name for it")
    reaches: tuple[str, ...] = Field((), description="The memories that it can address; empty for all")
    shared_by: Count = Field(1, description="Cores that share one such unit")

    @model_validator(mode="after")
    def _known_operations(self) -> Self:
        for key in self.rates:
            if (operation := key.split("/")[0]) not in OPERATIONS:
                raise ValueError(f"unknown operation '{operation}' in rates. {suggestion(operation, OPERATIONS)}")
            # Modes are free names, so only what is spelt like a number type can be told to be a slip.
            for part in key.split("/")[1:]:
                if part not in NUMBER_TYPES and re.fullmatch(r"(b|f|bf|fp|bfp|float|bfloat)\d+", part.lower()):
                    raise ValueError(f"unknown number type '{part}' in rates. {suggestion(part, NUMBER_TYPES)}")
        return self


class Port(Model):
    """A core's way to global memory."""

    bandwidth: BytesPerCycle
    miss_bandwidth: BytesPerCycle | None = Field(None, description="For loads from DRAM, if that is lower")
    request: Cycles = Field(0.0, description="To ask for one DRAM page")
    lookup: Cycles = Field(1.0, description="To follow one entry of an index table, such as a block table")
    message_trips: float = Field(2.0, ge=0, le=20, description="Latencies for a message through memory: data and flag")
    handover: BytesPerCycle | None = Field(None, description="Between units that share no memory")


class Cache(Model):
    """A level of cache. Core i uses copy i mod `domains`; capacity is that of one copy."""

    capacity: Bytes
    bandwidth: BytesPerSecond = Field(description="Of all copies together")
    latency: Cycles
    domains: Count = 1
    protected: float = Field(0.5, ge=0, le=1, description="The most recently used share, which is never evicted")
    partitions: int = Field(1, ge=1, le=64, description="Parts of one copy. Each is home to some addresses")
    mirrored: float = Field(1.0, ge=0, le=1, description="The share of far lines that a core's partition keeps too")
    left_dirty: SpareBytes = Field(0.0, description="What earlier calls leave unwritten in a copy of the last cache")
    flushed: bool = Field(False, description="Emptied between launches")
    usable: Share | None = Field(None, description="Older files' share that is protected, with no partitions")
    fade: float | None = Field(None, ge=1, le=100, description="With `usable`: reuse fades out at this many times that")


class Dram(Model):
    """Off-chip memory. Reads and writes share its bandwidth."""

    capacity: Bytes
    bandwidth: BytesPerSecond = Field(description="The data-sheet peak")
    efficiency: Share = Field(0.9, description="The share of the peak that streaming reaches")
    latency: Seconds
    latency_rise: float = Field(0.0, ge=0, le=20, description="Extra latency at full load, in idle latencies")
    page: tuple[Count, Count] | None = Field(None, description="The tile of elements that banks interleave")
    lockstep: float = Field(0.0, ge=0, le=64, description="Page columns read before cores drift apart")
    dirty: Share | None = Field(None, description="Older files' `left_dirty`, as a share of the last cache")


class Overheads(Model):
    """What a call costs beyond the work of its kernels."""

    launch: Seconds = Field(description="The first launch of a call")
    next_launch: Seconds | None = Field(None, description="Each later one, if that differs")
    graph: Seconds = Field(0.0, description="Added by replaying a graph")
    host: Seconds = Field(0.0, description="Added by a call from the host")


class Triton(Model):
    """What Triton compiles for, and what limits the programs on a core beside its scratchpad and registers."""

    target: str = Field(pattern=r"^(cuda:\d{2,3}|hip:gfx[0-9a-f]{3,4})$", description="Such as cuda:90 or hip:gfx942")
    warp_size: int = Field(32, ge=32, le=64, multiple_of=32, description="Threads in a warp")
    warps: int = Field(64, ge=1, le=256, description="The most warps on one core at once")
    programs: int = Field(32, ge=1, le=256, description="The most programs on one core at once")
    schedulers: int = Field(4, ge=1, le=16, description="Each runs one warp at a time, on its share of the units")

    @property
    def backend(self) -> str:
        return self.target.partition(":")[0]

    @property
    def arch(self) -> int | str:
        arch = self.target.partition(":")[2]
        return int(arch) if arch.isdigit() else arch


class Source(Model):
    """Where figures come from. `figures` are dotted paths; a path covers all that lies under it."""

    basis: Literal["published", "measured", "assumed", "fitted"]
    cite: str
    figures: tuple[str, ...]


class Rate(NamedTuple):
    """The unit that does an operation, how much of it a cycle, and its native shape."""

    unit: str
    per_cycle: float
    shape: Shape
    keys: tuple[str, ...] = ()
    """Those of the unit's rates that it follows from, the main one first."""

    @property
    def paths(self) -> list[str]:
        return [f"units.{self.unit}.rates.{key}" for key in self.keys]


class Chip(Model):
    """A chip. Quantities are held in bytes, seconds, hertz and cycles."""

    version: Literal[1] = Field(1, alias="schema")
    name: str = Field(min_length=1, max_length=100)
    description: str = ""
    architecture: str | None = Field(None, description="Its instruction set, such as sm90: whose kernels run on it")
    origin: str | None = Field(None, description="The built-in chip that this one is, or was made from")
    sibling: str | None = Field(None, description="The chip whose fitted constants stand in for its own")
    same_cores: str | None = Field(None, description="A chip whose kernels' constants serve here, but not its figures")
    features: tuple[Feature, ...] = Field((), description="What plans may ask for; by default, what the figures imply")
    cores: Count
    cluster: Count = Field(1, description="The most cores whose work items can start as one group")
    resident: int = Field(1, ge=1, le=32, description="The most work items on one core at once")
    dispatch_domains: Count = Field(1, description="Work item i may only run in domain i mod this")
    deal_within: float = Field(
        0.15, ge=0, description="Items whose lengths differ by at most this share are dealt round"
    )
    exposed: float = Field(0.5, ge=0, le=1, description="What overlap leaves of the less busy units' time, if unfitted")
    clock: Hertz = Field(description="The highest")
    clock_droop: Droop = Field(0.0, description="How the clock period grows with matrix load, in 16-bit FLOPs")
    clock_lag: Seconds = Field(0.0, description="The length of a launch that sees half of that droop")
    memories: dict[str, Memory]
    units: dict[str, Unit]
    port: Port
    caches: dict[str, Cache] = Field({}, description="Nearest the cores first", max_length=4)
    dram: Dram
    noc: Noc | None = None
    overheads: Overheads
    triton: Triton | None = None
    sources: tuple[Source, ...] = ()
    pinned: tuple[str, ...] = Field((), description="Figures that no profile of fitted constants replaces")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not any(memory.holds == "scratch" for memory in self.memories.values()):
            raise ValueError('no memory holds tiles. Give one of them holds = "scratch".')
        for operation in OPERATIONS:
            if not any(operation in unit.rates for unit in self.units.values()):
                raise ValueError(f"no unit has a general rate for '{operation}'. Add one under units.NAME.rates.")
        for name, unit in self.units.items():
            for memory in set(unit.reaches) - set(self.memories):
                raise ValueError(f"units.{name} reaches '{memory}'. {suggestion(memory, self.memories)}")
        if reserved := set(self.caches) & {"requested", "dram", "noc"}:
            raise ValueError(f"a cache may not be called '{reserved.pop()}', a level of traffic. Rename it.")
        if self.dispatch_domains > self.cores:
            raise ValueError(f"{self.dispatch_domains} dispatch_domains exceed {self.cores} cores. Lower them.")
        if self.noc and self.cores > (places := len(self.noc.columns) * len(self.noc.rows)):
            raise ValueError(f"{self.cores} cores exceed the NoC's {places} places. Add noc.columns or noc.rows.")
        return self

    def has(self, feature: Feature) -> bool:
        return feature in self.features

    @property
    def spaces(self) -> tuple[str, ...]:
        """The memory spaces that tiles may be put in."""
        return tuple(dict.fromkeys([*SPACES, *(memory.holds for memory in self.memories.values() if memory.holds)]))

    @property
    def overridden(self) -> set[str]:
        """The figures that were changed for one run, as opposed to in a file."""
        return {path for source in self.sources if source.cite == OVERRIDE for path in source.figures}

    @property
    def hands_over(self) -> bool:
        """Whether the matrix and vector units share no memory, so that tiles cross through global memory."""
        reach = {unit.kind: set(unit.reaches) for unit in self.units.values()}
        return len(reach) == 2 and all(reach.values()) and not set.intersection(*reach.values())

    @property
    def accumulators(self) -> Memory | None:
        """The memory in which the matrix unit leaves products, if vector work has to fetch them from there."""
        reach = {unit.kind: set(unit.reaches) for unit in self.units.values()}
        own = reach.get("matrix", set()) - (reach.get("vector") or set(self.memories))
        return next(
            (memory for name, memory in self.memories.items() if name in own and memory.holds not in SPACES), None
        )

    def multiplied_as(self, format: str) -> str:
        """The type in which operands of a type are multiplied. A rate that is just that of bf16 means widening."""
        if format not in _STAND_INS:
            return format
        rates = (unit.rates for unit in self.units.values())
        if any(own.get(f"matmul/{format}") not in (None, own.get("matmul/bf16")) for own in rates):
            return format
        return self.multiplied_as(_STAND_INS[format])

    def rate(self, operation: str, format: str = "", mode: str = "") -> Rate:
        """The most specific rate that any unit has for an operation on a number format in a mode.

        A rate for a mode alone is that of bf16. A type that the unit runs faster keeps its lead in the mode, one
        that it runs slower keeps its own limit, and one that it does not run goes to another unit.
        """
        format = self.multiplied_as(format)
        for key in (f"{operation}/{format}/{mode}", f"{operation}/{mode}", f"{operation}/{format}", operation):
            for name, unit in self.units.items():
                if key not in unit.rates:
                    continue
                rate, keys = unit.rates[key], [key]
                if key == f"{operation}/{mode}" and format:
                    typed = [k if (k := f"{operation}/{f}") in unit.rates else operation for f in (format, "bf16")]
                    own, usual = map(unit.rates.get, typed)
                    if usual and not own:
                        continue
                    if usual and own and own != usual:
                        rate = rate * own / usual if own > usual else min(rate, own)
                        keys += typed
                return Rate(name, rate, unit.mode_shapes.get(mode, unit.shape), tuple(keys))
        raise Refusal(f"{self.name} has no unit for '{operation}'. {suggestion(operation, OPERATIONS)}")

    def peak_flops(self, format: str = "bf16", mode: str = "") -> float:
        """Matmul FLOP/s of the whole chip at its highest clock."""
        rate = self.rate("matmul", format, mode)
        return rate.per_cycle * self.clock * -(-self.cores // self.units[rate.unit].shared_by)

    def home(self, space: str) -> str:
        """Where tiles of a space live: a chip with no register file for tiles keeps them in its scratchpad."""
        return space if any(memory.holds == space for memory in self.memories.values()) else "scratch"

    def capacity(self, space: str) -> float:
        """The bytes of one core that tiles of a space may use."""
        home = self.home(space)
        return sum(m.capacity - m.reserved for m in self.memories.values() if m.holds == home)

    def memory_name(self, space: str) -> str:
        """The vendor's name for a space, such as "LDS"."""
        home = self.home(space)
        return " + ".join(name for name, memory in self.memories.items() if memory.holds == home)

    def source(self, figure: str) -> Source | None:
        """The source of the figure at a dotted path; the most specific and then the latest entry wins."""
        covering = [
            (len(path), order, source)
            for order, source in enumerate(self.sources)
            for path in source.figures
            if figure == path or figure.startswith(path + ".")
        ]
        return max(covering, key=lambda entry: entry[:2])[2] if covering else None
