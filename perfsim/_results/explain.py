"""What limits a call, and a sentence that says so."""

from hwspecs.interface import Chip
from hwspecs.support.units import format_bytes
from perfsim._engine.call import Call
from perfsim._engine.launch import Played
from perfsim._engine.recording import LaunchRecording, Recording
from perfsim._results.result import Bound

# A shared pipe that is busy for this share of a launch is its limit, whatever the cores do.
_SATURATED = 0.8
_HALF = 0.5


def explain(recording: Recording, call: Call, chip: Chip) -> tuple[Bound, str, dict[str, float]]:
    """The limiter of the longest launch, why, and how busy each resource is over the whole call."""
    if not call.launches:
        return "launch", "Every sequence is idle, so nothing is launched.", {}
    pairs = list(zip(recording.launches, call.launches, strict=True))
    busy = [_busy(launch, played, chip) for launch, played in pairs]
    utilization = {name: round(min(1, sum(part[name] for part in busy) / call.seconds), 4) for name in busy[0]}
    working = sum(played.seconds for played in call.launches)
    if (overhead := call.seconds - working) > working:
        launches = f"{len(pairs)} launch{'es' * (len(pairs) > 1)}"
        why = f"The fixed cost of {launches} is {overhead / call.seconds:.0%} of the time; there is little work."
        return "launch", why, utilization
    longest = max(range(len(pairs)), key=lambda number: pairs[number][1].seconds)
    bound, why = _limiter(*pairs[longest], busy[longest], chip)
    if len(pairs) > 1:
        why = f"In the '{pairs[longest][0].scheduled.launch.name}' launch, {why}"
    return bound, why[0].upper() + why[1:], utilization


def _busy(launch: LaunchRecording, played: Played, chip: Chip) -> dict[str, float]:
    """The seconds for which each resource works. Units are averaged over the whole chip."""
    rates = [*(cache.bandwidth for cache in chip.caches.values()), chip.dram.bandwidth * chip.dram.efficiency]
    pipes = [_moved(launch, played, level) / rate for level, rate in enumerate(rates)]
    busy = {"dram": pipes[-1]}
    busy |= {"cache": max(pipes[:-1])} if chip.caches else {}
    busy |= {"noc": max(played.links.values(), default=0.0)} if chip.noc else {}
    return busy | {unit: played.busy[unit] * played.cores / chip.cores for unit in ("matrix", "vector")}


def _moved(launch: LaunchRecording, played: Played, level: int) -> float:
    return sum(reach[level] for reach in played.reads.values()) + launch.counts.written.total()


def _limiter(launch: LaunchRecording, played: Played, busy: dict[str, float], chip: Chip) -> tuple[Bound, str]:
    seconds = played.seconds or 1.0
    pipes: list[Bound] = [name for name in ("dram", "cache", "noc") if name in busy]
    pipe = max(pipes, key=busy.__getitem__)
    pipe_share = min(1.0, busy[pipe] / seconds)
    seated = played.seated * seconds * chip.cores / played.cores  # how long the mean active core holds work
    core_share = min(1.0, played.busy["core"] / (seated or 1))
    sharers = max(unit.shared_by for unit in chip.units.values())
    matrix = played.busy["matrix"] * min(sharers, played.cores)
    core_share = max(core_share, min(1.0, matrix / seconds))

    if pipe_share >= _SATURATED or (pipe_share >= max(_HALF, core_share * played.seated)):
        return pipe, _pipe_sentence(pipe, pipe_share, launch, played, chip)
    if played.seated < _HALF:
        return "occupancy", (
            f"{len(launch.scheduled.launch.items):,} work items keep only {played.seated:.0%} of the chip's "
            f"{chip.cores} cores occupied; more or more even items would fill it."
        )
    parts = {"matrix": matrix, "vector": played.busy["vector"], "stall": played.busy["stall"]}
    parts |= {"handover": played.busy["handover"], "scratchpad": played.busy["scratchpad"]}
    largest = max(parts, key=parts.__getitem__)
    share = min(1.0, parts[largest] / (seated or 1))
    if core_share < _HALF or largest == "stall":
        return "latency", (
            f"nothing is saturated: cores wait for loads, messages and fixed costs, and compute for "
            f"{max(0.0, core_share - parts['stall'] / (seated or 1)):.0%} of the time."
        )
    if largest == "handover":
        return "cache", f"handing tiles between the matrix and vector units takes {share:.0%} of a core's time."
    if largest == "vector":
        return "vector", f"softmax and other vector work take {share:.0%} of a core's time."
    what = "reading operands from the scratchpad takes" if largest == "scratchpad" else "matrix products take"
    clock = f", at a clock of {played.clock / 1e6:,.0f} MHz" if played.clock < 0.97 * chip.clock else ""
    return "matrix", f"{what} {share:.0%} of a core's time{clock}."


def _pipe_sentence(pipe: Bound, share: float, launch: LaunchRecording, played: Played, chip: Chip) -> str:
    level = 0 if pipe == "cache" else -1
    moved = _moved(launch, played, level)
    times = moved / max(1, sum(launch.distinct.values()))
    again = f", which is {times:.1f} times the data, as tiles are read again" if times >= 1.5 else ""
    name = {"dram": "DRAM", "cache": "the cache", "noc": "the busiest NoC link"}[pipe]
    rate = moved / played.seconds / 1e9
    return f"{name} is busy for {share:.0%} of the time: {format_bytes(moved)} move at {rate:,.0f} GB/s{again}."
