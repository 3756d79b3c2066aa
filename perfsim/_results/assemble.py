"""From a recording and its timing to a result."""

from collections import Counter
from typing import Any

from hwspecs.interface import Chip
from perfsim._engine.call import Call
from perfsim._engine.machine import Machine
from perfsim._engine.memory import shared_level
from perfsim._engine.pricing import hands_over
from perfsim._engine.recording import Recording
from perfsim._profiles.basis import Fitted
from perfsim._results.explain import explain
from perfsim._results.result import Ceilings, NocLoad, Result, Stage, Traffic


def assemble(recording: Recording, call: Call, fit: Fitted, **settings: Any) -> Result:
    """`settings` are the fields that say how the call was run."""
    schedule = recording.schedule
    problem, chip, seconds = schedule.problem, schedule.chip, call.seconds
    counts = [launch.counts for launch in recording.launches]
    ceilings = _ceilings(recording)
    bound, why, utilization = explain(recording, call, fit.chip)
    longest = max(call.launches, key=lambda launch: launch.seconds, default=None)
    return Result(
        kernel=schedule.kernel.name,
        hardware=chip.name,
        workload=problem.workload.model_dump(mode="json"),
        config=_plain(schedule.config),
        time_us=seconds * 1e6,
        tokens_per_s=problem.tokens / seconds if seconds else 0.0,
        tflops=problem.flops / seconds / 1e12 if seconds else 0.0,
        flops=problem.flops,
        flops_issued=sum(part.flops for part in counts),
        floor_us=floor_seconds(recording) * 1e6,
        bound=bound,
        why=why,
        traffic=_traffic(recording, call, chip),
        compulsory_bytes=problem.compulsory_bytes,
        reduction_rounds=recording.rounds,
        reduction_messages=sum(part.marks["partial"] for part in counts),
        cores_active=max((launch.cores for launch in _main(recording, call)), default=0),
        work_items=sum(len(launch.launch.items) for launch in schedule.launches),
        scratch_bytes=max((launch.footprint["scratch"].bytes for launch in schedule.launches), default=0),
        instructions=sum((part.instructions for part in counts), Counter()),
        utilization=utilization,
        clock_mhz=(longest.clock if longest else chip.clock) / 1e6,
        stages=_stages(recording, call),
        plan=_plain(dict(schedule.plan.facts)),
        basis=fit.basis,
        basis_detail=fit.origin,
        typical_error_pct=fit.typical_error_pct,
        ceilings=ceilings,
        noc=_noc(call, chip),
        **settings,
    )


def floor_seconds(recording: Recording) -> float:
    """The roofline: useful FLOPs at the peak rate, or compulsory bytes at data-sheet bandwidth."""
    problem, chip = recording.schedule.problem, recording.schedule.chip
    return max(problem.floor_flops / _peak(recording), sum(problem.compulsory_bytes.values()) / chip.dram.bandwidth)


def _main(recording: Recording, call: Call) -> list[Any]:
    """The launches that multiply; helpers that copy or merge may spread wider than the kernel itself."""
    pairs = list(zip(recording.launches, call.launches, strict=True))
    return [played for launch, played in pairs if launch.counts.flops] or call.launches


def _peak(recording: Recording) -> float:
    """For the workload's type, or for any faster mode that the kernel uses."""
    steps = {step for launch in recording.launches for section in launch.runs for step in section.steps}
    modes = {(op.format, op.name) for step in steps for op in step.work if op.kind == "matmul"}
    chip = recording.schedule.chip
    return max(chip.peak_flops(*mode) for mode in {*modes, (recording.schedule.problem.workload.dtype, "")})


def _ceilings(recording: Recording) -> Ceilings:
    chip = recording.schedule.chip
    bandwidth = {name: cache.bandwidth for name, cache in chip.caches.items()} | {"dram": chip.dram.bandwidth}
    return Ceilings(tflops=_peak(recording) / 1e12, bandwidth={name: rate / 1e12 for name, rate in bandwidth.items()})


def _traffic(recording: Recording, call: Call, chip: Chip) -> list[Traffic]:
    memories = [*chip.caches, "dram"]
    # Messages without a NoC, and tiles that are handed over, go out to shared memory and come back.
    relayed = ["requested", *memories[: shared_level(Machine(chip)) + 1]]
    read: Counter[tuple[str, str]] = Counter()
    written: Counter[tuple[str, str]] = Counter()
    for launch, played in zip(recording.launches, call.launches, strict=True):
        counts = launch.counts
        for name, tensor in counts.tensors.items():
            reached = dict(zip(memories, played.reads[name], strict=True))
            for level in ("requested", *memories, *(["noc"] if chip.noc else [])):
                read[level, tensor.label or name] += round(reached.get(level, counts.read[name]))
                written[level, tensor.label or name] += counts.written[name]
        handed = counts.handed if hands_over(chip) else 0
        for name, levels, back, out in (
            ("message", ["noc"] if chip.noc else relayed, counts.received, counts.sent),
            ("handover", relayed, handed, handed),
        ):
            for level in levels if out else ():
                read[level, name] += back
                written[level, name] += out
    order = {name: place for place, name in enumerate(("requested", *memories, "noc"))}
    first = {name: place for place, name in enumerate(("q", "k", "v", "out"))}
    return [
        Traffic(level=level, tensor=name, read_bytes=read[level, name], write_bytes=written[level, name])
        for level, name in sorted(read, key=lambda key: (order[key[0]], first.get(key[1], len(first)), key[1]))
    ]


def _stages(recording: Recording, call: Call) -> list[Stage]:
    stages = []
    for launch, played, overhead in zip(recording.launches, call.launches, call.overheads, strict=True):
        name = launch.scheduled.launch.name
        stages.append(Stage(kind="launch", name=name, launch=name, time_us=(overhead + played.seconds) * 1e6))
        if named := {stage: time for stage, time in played.stages.items() if stage}:
            # Stalls of items that share a core overlap, so their sum can exceed the launch.
            scale = min(1.0, played.seconds / (sum(played.stages.values()) or 1))
            named = {stage: time * scale for stage, time in named.items()}
            named["waiting and other"] = overhead + played.seconds - sum(named.values())
            stages += [Stage(kind="stage", name=n, launch=name, time_us=time * 1e6) for n, time in named.items()]
    return stages


def _noc(call: Call, chip: Chip) -> NocLoad | None:
    if chip.noc is None:
        return None
    busy: dict[Any, float] = {}
    for launch in call.launches:
        busy |= {link: busy.get(link, 0.0) + seconds for link, seconds in launch.links.items()}
    active = sorted({position for launch in call.launches for position in launch.positions.values()})
    return NocLoad(
        size=chip.noc.size,
        cores=active,
        idle_cores=sorted({(x, y) for x in chip.noc.columns for y in chip.noc.rows} - set(active)),
        banks=list(chip.noc.banks),
        links=[
            (net, a[0], a[1], b[0], b[1], round(time / call.seconds, 4)) for (net, a, b), time in sorted(busy.items())
        ],
    )


def _plain(value: Any) -> Any:
    """As JSON would give it back, so that a saved result equals the one that it was saved from."""
    if isinstance(value, dict):
        return {str(key): _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float | str) else str(value)
