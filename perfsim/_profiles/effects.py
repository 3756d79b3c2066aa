"""Which of a chip's figures a call leaves out of play, and why."""

from collections.abc import Iterator

from hwspecs.interface import Rate
from kernels_ref import ir
from kernels_ref.interface import Call


def idle_figures(call: Call, cache: str, timing: str) -> dict[str, str]:
    """By dotted path, which covers all that lies under it: why a figure cannot change this call's time."""
    chip, counts = call.chip, call.counts
    tables = any(op.access.table for op in _operations(call) if isinstance(op, ir.Load | ir.Store))
    clauses = {
        "overheads.next_launch": len(call.launches) < 2 and "the call has one launch",
        "overheads.host": timing != "host" and "it counts only with --timing host",
        "overheads.graph": timing != "graph" and "it counts only with --timing graph",
        "dram.capacity": "it only decides whether a result warns that the tensors do not fit",
        "dram.dirty": (cache != "cold" or not chip.caches) and "it counts only for a cold call, behind a cache",
        **{
            f"caches.{name}.left_dirty": (cache != "cold" or name != [*chip.caches][-1])
            and "it counts only for a cold call, in the last cache"
            for name in chip.caches
        },
        "dram.lockstep": not (chip.noc and chip.dram.page) and "it counts only on a chip with a noc and a dram.page",
        "port.request": not chip.dram.page and "it counts only on a chip with a dram.page",
        "port.handover": not chip.hands_over and "the chip's units share a memory, so they hand nothing over",
        "port.lookup": not tables and "it counts only with a paged cache",
        "port.message_trips": (chip.noc or not any(own.sent for own in counts)) and "no message goes through memory",
        "cluster": all(launch.cluster == 1 for launch in call.launches) and "the kernel starts no clusters",
        "exposed": not any(launch.overlap for launch in call.launches) and "the kernel overlaps no units",
    }
    idle = {path: why for path, why in clauses.items() if why}
    for name, memory in chip.memories.items():
        if memory.holds is None:
            idle[f"memories.{name}"] = 'the memory holds no tiles. Give it holds = "scratch" or "registers"'
    rates = list(_rates(call))
    used = {path for _, rate in rates for path in rate.paths}
    for name, unit in chip.units.items():
        for key in unit.rates:
            if (path := f"units.{name}.rates.{key}") not in used:
                winners = sorted({rate.paths[0] for operation, rate in rates if operation == key.split("/")[0]})
                idle[path] = f"the rate that applies is {' or '.join(winners)}" if winners else "it is never used"
    return idle


def ineffective(call: Call, cache: str, timing: str) -> list[str]:
    """A note for each change to the chip that this call cannot feel.

    A chip file serves many calls, so only what is likely to be a slip in one is named: a memory that holds nothing,
    or a rate that loses to one which the user did not set.
    """
    chip = call.chip
    if not (chip.pinned and call.launches):
        return []
    own_rates = {operation for operation, rate in _rates(call) if set(rate.paths) & set(chip.pinned)}
    notes = []
    for idle, why in idle_figures(call, cache, timing).items():
        operation = idle.partition(".rates.")[2].split("/")[0]
        slip = idle.startswith("memories.") or (operation and operation not in own_rates)
        for path in chip.pinned:
            if (path == idle or path.startswith(idle + ".")) and (slip or path in chip.overridden):
                notes.append(f"{path} does not change this call's time: {why}.")
    return notes


def _operations(call: Call) -> Iterator[ir.Op]:
    return (placed.op for launch in call.launches for tasks in launch.groups for placed in tasks.program.ops)


def _rates(call: Call) -> Iterator[tuple[str, Rate]]:
    """Each kind of operation in a call, with the rate that it runs at."""
    chip = call.chip
    kinds = {("matmul", *product) for counts in call.counts for product in counts.products}
    kinds |= {(op.kind, "", op.mode) for op in _operations(call) if isinstance(op, ir.Vector)}
    return ((kind[0], chip.rate(*kind)) for kind in kinds)
