"""What a reader has to know before trusting a call's numbers."""

from collections.abc import Iterator

from hwspecs.interface import Chip
from hwspecs.support.units import format_bytes
from kernels_ref.interface import Call
from perfsim._results.assemble import roofline
from perfsim._results.display import format_time


def call_notes(call: Call, footprint: int, seconds: float, cache: str) -> Iterator[str]:
    """`footprint` is the size of the call's tensors, and `seconds` its time."""
    kernel, chip = call.kernel, call.chip
    yield from (f"A loop was unrolled, which is slow to simulate, because {why}." for why in call.unrolled_because)
    yield from call.plan.notes
    if call.problem.workload.top_k_overlap and not call.problem.workload.top_k:
        yield "top_k_overlap has no effect here, because the call has no top_k."
    if call.foreign:
        theirs = f"is {chip.architecture}" if chip.architecture else "names no architecture"
        yield (
            f"This is a what-if: the real {kernel.name} runs this only on {' or '.join(call.runs_on or ())}, "
            f"and {chip.name} {theirs}."
        )
    yield from too_large(footprint, chip)
    yield from _against_the_floor(call, seconds, cache)


def too_large(footprint: int, chip: Chip) -> Iterator[str]:
    if footprint > chip.dram.capacity:
        yield (
            f"Warning: this call's tensors take {format_bytes(footprint)}, which exceeds the "
            f"{format_bytes(chip.dram.capacity)} of memory on {chip.name}."
        )


def _against_the_floor(call: Call, seconds: float, cache: str) -> Iterator[str]:
    computing, streaming = roofline(call)
    floor = f"the roofline floor of {format_time(1e6 * max(computing, streaming))}"
    remedy = (
        "If the kernel leaves work out on purpose, as a sparse one does, have its problem state its own `flops` and "
        "`compulsory_bytes`. Until then, the TFLOP/s and the floor are those of the full problem."
    )
    issued, useful = sum(counts.flops for counts in call.counts), call.problem.floor_flops
    if seconds < computing or (seconds < streaming and cache == "cold"):
        yield f"Warning: the time is under {floor}, so the kernel does less than its problem asks. {remedy}"
    elif 0 < issued < useful:
        yield f"Warning: the kernel issues {issued:,} FLOPs, and its problem counts {useful:,} as useful. {remedy}"
    elif seconds < streaming:
        yield f"The time is under {floor}, which is for a cold call: this warm one finds data in the cache."
