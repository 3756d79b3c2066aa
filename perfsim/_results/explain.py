"""What limits a call, and a sentence that says so."""

from dataclasses import replace

from hwspecs.interface import Chip
from hwspecs.support.units import format_bytes
from kernels_ref.interface import Kernel, declared_mark
from kernels_ref.ir import Counts, Lowered
from perfsim._model.call import Timed
from perfsim._model.outcome import Played
from perfsim._results.result import Bound

# A shared pipe that is busy for this share of a launch is its limit, whatever the cores do.
_SATURATED = 0.75
_HALF = 0.5
_PIPES = {"dram": "DRAM", "cache": "the cache", "noc": "the busiest NoC link"}


def explain(call: Lowered, timed: Timed, chip: Chip, kernel: Kernel | None) -> tuple[Bound, str, dict[str, float]]:
    """The limiter of the longest launch, why, and how busy each resource is over the whole call."""
    if not timed.seconds:
        return "launch", "There is no work." if call.launches else "Every sequence is idle, so nothing is launched.", {}
    pairs = [(counts, _with_vector_marks(own, kernel)) for counts, own in zip(call.counts, timed.launches, strict=True)]
    busy = [_busy(counts, played, chip) for counts, played in pairs]
    utilization = {name: round(min(1, sum(part[name] for part in busy) / timed.seconds), 4) for name in busy[0]}
    working = sum(played.seconds for played in timed.launches)
    if (overhead := timed.seconds - working) > working:
        launches = f"{len(pairs)} launch{'es' * (len(pairs) > 1)}"
        why = f"The fixed cost of {launches} is {overhead / timed.seconds:.0%} of the time; there is little work."
        return "launch", why, utilization
    longest = max(range(len(pairs)), key=lambda number: pairs[number][1].seconds)
    bound, why = _limiter(*pairs[longest], len(call.launches[longest]), busy[longest], chip)
    if len(pairs) > 1:
        why = f"In the '{call.launches[longest].name}' launch, {why}"
    if utilization.get(bound, 1) < _SATURATED and bound in _PIPES:
        why += f" Over the whole call, with its fixed costs, {_PIPES[bound]} is busy for {utilization[bound]:.0%}."
    return bound, why[0].upper() + why[1:], utilization


def _with_vector_marks(played: Played, kernel: Kernel | None) -> Played:
    """Some marks stand for vector work, and so count as that and not as stalls."""
    work = sum(seconds for name, seconds in played.marks.items() if seconds and declared_mark(name, kernel).vector)
    busy = {"vector": played.busy["vector"] + work, "stall": played.busy["stall"] - work}
    return replace(played, busy=played.busy | busy)


def _busy(counts: Counts, played: Played, chip: Chip) -> dict[str, float]:
    """The seconds for which each resource works. Units are averaged over the whole chip."""
    rates = [*(cache.bandwidth for cache in chip.caches.values()), chip.dram.bandwidth * chip.dram.efficiency]
    pipes = [_moved(counts, played, level) / rate for level, rate in enumerate(rates)]
    busy = {"dram": pipes[-1] + played.written_back / rates[-1]}
    busy |= {"cache": max(pipes[:-1])} if chip.caches else {}
    busy |= {"noc": max(played.links.values(), default=0.0)} if chip.noc else {}
    return busy | {unit: played.busy[unit] * played.cores / chip.cores for unit in ("matrix", "vector")}


def _moved(counts: Counts, played: Played, level: int) -> float:
    reaches = list(played.reads.values())
    in_dram = level == -1 or all(level == len(reach) - 1 for reach in reaches)
    return sum(reach[level] for reach in reaches) + counts.written.total() * (1 - played.absorbed * in_dram)


def _limiter(counts: Counts, played: Played, items: int, busy: dict[str, float], chip: Chip) -> tuple[Bound, str]:
    seconds = played.seconds or 1.0
    pipes: list[Bound] = [name for name in ("dram", "cache", "noc") if name in busy]
    pipe = max(pipes, key=busy.__getitem__)
    pipe_share = min(1.0, busy[pipe] / seconds)
    seated = played.seated * seconds * chip.cores / played.cores  # how long the mean active core holds work
    core_share = min(1.0, played.busy["core"] / (seated or 1))
    sharers = max(unit.shared_by for unit in chip.units.values())
    matrix = played.busy["matrix"] * min(sharers, played.cores)
    core_share = max(core_share, min(1.0, matrix / seconds))

    if pipe_share >= _SATURATED:
        return pipe, _pipe_sentence(pipe, pipe_share, counts, played, chip)
    if played.seated < _HALF:
        return "occupancy", (
            f"{items:,} work items keep only {played.seated:.0%} of the chip's "
            f"{chip.cores} cores occupied; more or more even items would fill it."
        )
    parts = {"matrix": matrix, "vector": played.busy["vector"], "stall": played.busy["stall"]}
    parts |= {"handover": played.busy["handover"], "scratchpad": played.busy["scratchpad"]}
    largest = max(parts, key=parts.__getitem__)
    share = min(1.0, parts[largest] / (seated or 1))
    if core_share < _HALF or largest == "stall":
        return "latency", (
            f"nothing is saturated: cores wait for loads, messages and fixed costs, and compute for "
            f"{max(0.0, core_share - parts['stall'] / (seated or 1)):.0%} of the time; {_PIPES[pipe]} is busy for "
            f"{pipe_share:.0%}."
        )
    if largest == "handover":
        return "cache", f"handing tiles between the matrix and vector units takes {share:.0%} of a core's time."
    if largest == "vector":
        return "vector", f"vector work, as of a softmax or of addresses, takes {share:.0%} of a core's time."
    what = "reading operands from the scratchpad takes" if largest == "scratchpad" else "matrix products take"
    clock = f", at a clock of {played.clock / 1e6:,.0f} MHz" if played.clock < 0.97 * chip.clock else ""
    return "matrix", f"{what} {share:.0%} of a core's time{clock}."


def _pipe_sentence(pipe: Bound, share: float, counts: Counts, played: Played, chip: Chip) -> str:
    level = 0 if pipe == "cache" else -1
    moved = _moved(counts, played, level)
    times = moved / max(1, sum(counts.distinct.values()))
    again = f", which is {times:.1f} times the data, as tiles are read again" if times >= 1.5 else ""
    rate = moved / played.seconds / 1e9
    flow = f"{format_bytes(moved)} move at {rate:,.0f} GB/s{again}"
    return f"{_PIPES[pipe]} is busy for {share:.0%} of the time: {flow}."
