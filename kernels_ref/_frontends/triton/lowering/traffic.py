"""A trace's accesses as IR buffers and routes through them, and what they add up to."""

from collections import Counter, defaultdict
from typing import NamedTuple

from kernels_ref import ir
from kernels_ref._frontends.triton.arguments import Pointer, Storage
from kernels_ref._frontends.triton.evaluator.sectors import SECTOR
from kernels_ref._frontends.triton.evaluator.trace import Stream, Trace
from kernels_ref._frontends.triton.lowering.rows import Ranges, Route, Strips, joined
from kernels_ref._frontends.triton.ttir.tree import LOADS, STORES, Op


class Transfer(NamedTuple):
    buffer: ir.Buffer
    route: Route
    table: ir.Table


class Traffic:
    """Bytes are by the name of the argument. The IR moves whole sectors."""

    def __init__(self, trace: Trace) -> None:
        self.transfers: dict[Op, list[Transfer]] = defaultdict(list)
        self.read: Counter[str] = Counter()
        """The bytes of the elements themselves, as is the next."""
        self.written: Counter[str] = Counter()
        self.distinct: Counter[str] = Counter()
        """Those of the different sectors. What two arguments share counts for the first."""
        self._buffers = 0
        sharing: dict[Storage, list[Stream]] = defaultdict(list)
        for stream in (own for own in trace.streams.values() if own.requested):
            sharing[stream.pointer.storage].append(stream)
            self.read[stream.pointer.name] += stream.requested * (stream.op.name not in STORES)
            self.written[stream.pointer.name] += stream.requested * (stream.op.name not in LOADS)
        for streams in sharing.values():
            self._add(Strips(trace, streams), streams)

    def _add(self, strips: Strips, streams: list[Stream]) -> None:
        routes: dict[Pointer, dict[Op, Route]] = defaultdict(dict)
        for stream in streams:
            routes[stream.pointer][stream.op] = strips.route(stream)

        def size(ranges: Ranges) -> int:
            return int((ranges[1] - ranges[0]).sum()) * strips.unit * SECTOR

        first, earlier = str(self._buffers), list[Ranges]()
        for pointer, own in routes.items():
            touched = joined(*(route.touched for route in own.values()))
            self.distinct[pointer.name] += size(together := joined(touched, *earlier)) - sum(map(size, earlier))
            earlier = [together]
            # A row is plain bytes, which any format of whole bytes can stand for.
            shape = strips.rows, strips.unit * SECTOR // 4, "fp32"
            buffer = ir.Buffer(f"{self._buffers}", *shape, size(touched), label=pointer.name, alias_of=first)
            self._buffers += 1
            for op, route in own.items():
                self.transfers[op].append(Transfer(buffer, route, route.table))
