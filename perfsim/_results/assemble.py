"""From a call and its timing to a result."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from hwspecs.interface import Chip
from kernels_ref.interface import Call, Kernel, rebuild_keys
from kernels_ref.ir import PARTIAL, Lowered
from perfsim._model.call import Timed
from perfsim._model.machine import shared_level
from perfsim._model.outcome import Played
from perfsim._profiles.basis import Fitted
from perfsim._results.explain import explain
from perfsim._results.result import WRITE_BACK, Ceilings, NocLoad, Result, Shortcut, Stage, Traffic


def assemble(call: Call, timed: Timed, fit: Fitted, **settings: Any) -> Result:
    """`settings` are the fields that say how the call was run."""
    problem, seconds, rebuilt = call.problem, timed.seconds, rebuild_keys(call.plan.notes)
    return Result(
        kernel=call.kernel.name,
        workload=problem.workload.model_dump(mode="json"),
        config=plain(call.config),
        tokens_per_s=problem.tokens / seconds if seconds else 0.0,
        tflops=problem.flops / seconds / 1e12 if seconds else 0.0,
        flops=problem.flops,
        flops_issued=sum(part.flops for part in call.counts),
        floor_us=max(roofline(call)) * 1e6,
        traffic=traffic_rows(call, timed, ("q", "k", "v", "out")),
        compulsory_bytes=problem.compulsory_bytes,
        reduction_rounds=call.rounds,
        scratch_bytes=call.scratch_bytes,
        plan=plain(dict(call.plan.facts)) | ({"rebuild_keys": rebuilt} if rebuilt else {}),
        what_if=call.what_if,
        ceilings=ceilings(call.chip, _peak(call)),
        **played_fields(call, timed, fit, call.kernel),
        **settings,
    )


def played_fields(call: Lowered, timed: Timed, fit: Fitted, kernel: Kernel | None = None) -> dict[str, Any]:
    """The fields that follow from the IR and its timing, whichever front end wrote it."""
    bound, why, utilization = explain(call, timed, fit.chip, kernel)
    longest = max(timed.launches, key=lambda launch: launch.seconds, default=None)
    return {
        "hardware": call.chip.name,
        "time_us": timed.seconds * 1e6,
        "bound": bound,
        "why": why,
        "reduction_messages": sum(part.marks[PARTIAL] for part in call.counts),
        "cores_active": max((launch.cores for launch in _main(call, timed)), default=0),
        "work_items": sum(map(len, call.launches)),
        "instructions": sum((part.instructions for part in call.counts), Counter()),
        "utilization": utilization,
        "clock_mhz": (longest.clock if longest else call.chip.clock) / 1e6,
        "stages": _stages(call, timed),
        "basis": fit.basis,
        "basis_detail": fit.origin,
        "typical_error_pct": fit.typical_error_pct,
        "shortcut": Shortcut(skipped_share=timed.skipped_share, error_pct=100 * timed.error),
        "noc": _noc(timed, call.chip),
    }


def roofline(call: Call) -> tuple[float, float]:
    """The seconds of the useful FLOPs at the peak rate, and of the compulsory bytes at data-sheet bandwidth."""
    problem = call.problem
    return problem.floor_flops / _peak(call), sum(problem.compulsory_bytes.values()) / call.chip.dram.bandwidth


def _main(call: Lowered, timed: Timed) -> list[Played]:
    """The launches that multiply; helpers that copy or merge may spread wider than the kernel itself."""
    return [
        played for counts, played in zip(call.counts, timed.launches, strict=True) if counts.flops
    ] or timed.launches


def _peak(call: Call) -> float:
    """For the workload's type, or for any faster mode that the kernel uses."""
    modes = {(call.problem.workload.dtype, "")}.union(*(counts.products for counts in call.counts))
    return max(call.chip.peak_flops(*mode) for mode in modes)


def ceilings(chip: Chip, peak: float) -> Ceilings:
    bandwidth = {name: cache.bandwidth for name, cache in chip.caches.items()} | {"dram": chip.dram.bandwidth}
    return Ceilings(tflops=peak / 1e12, bandwidth={name: rate / 1e12 for name, rate in bandwidth.items()})


def traffic_rows(call: Lowered, timed: Timed, leading: Iterable[str]) -> list[Traffic]:
    """By level, and within one with the `leading` tensors first."""
    chip = call.chip
    memories = [*chip.caches, "dram"]
    # Messages without a NoC, and tiles that are handed over, go out to shared memory and come back.
    relayed = ["requested", *memories[: shared_level(chip) + 1]]
    read: Counter[tuple[str, str]] = Counter()
    written: Counter[tuple[str, str]] = Counter()
    for counts, played in zip(call.counts, timed.launches, strict=True):
        for name, tensor in counts.buffers.items():
            reached = dict(zip(memories, played.reads[name], strict=True))
            for level in ("requested", *memories, *(["noc"] if chip.noc else [])):
                read[level, tensor.label or name] += round(reached.get(level, counts.read[name]))
                written[level, tensor.label or name] += counts.written[name]
        handed = counts.handed if chip.hands_over else 0
        for name, levels, back, out in (
            ("message", ["noc"] if chip.noc else relayed, counts.received, counts.sent),
            ("handover", relayed, handed, handed),
        ):
            for level in levels if out else ():
                read[level, name] += back
                written[level, name] += out
    if pushed_out := round(sum(played.written_back for played in timed.launches)):
        read["dram", WRITE_BACK], written["dram", WRITE_BACK] = 0, pushed_out
    order = {name: place for place, name in enumerate(("requested", *memories, "noc"))}
    first = {name: place for place, name in enumerate(leading)}
    return [
        Traffic(level=level, tensor=name, read_bytes=read[level, name], write_bytes=written[level, name])
        for level, name in sorted(read, key=lambda key: (order[key[0]], first.get(key[1], len(first)), key[1]))
    ]


def _stages(call: Lowered, timed: Timed) -> list[Stage]:
    stages = []
    for launch, played in zip(call.launches, timed.launches, strict=True):
        name, overhead = launch.name, played.overhead
        stages.append(Stage(kind="launch", name=name, launch=name, time_us=(overhead + played.seconds) * 1e6))
        if named := {stage: time for stage, time in played.stages.items() if stage}:
            # Stalls of items that share a core overlap, so their sum can exceed the launch.
            scale = min(1.0, played.seconds / (sum(played.stages.values()) or 1))
            named = {stage: time * scale for stage, time in named.items()}
            named["waiting and other"] = overhead + played.seconds - sum(named.values())
            stages += [Stage(kind="stage", name=n, launch=name, time_us=time * 1e6) for n, time in named.items()]
    return stages


def _noc(timed: Timed, chip: Chip) -> NocLoad | None:
    if chip.noc is None:
        return None
    busy: dict[Any, float] = {}
    for launch in timed.launches:
        busy |= {link: busy.get(link, 0.0) + seconds for link, seconds in launch.links.items()}
    active = sorted({position for launch in timed.launches for position in launch.positions})
    return NocLoad(
        size=chip.noc.size,
        cores=active,
        idle_cores=sorted({(x, y) for x in chip.noc.columns for y in chip.noc.rows} - set(active)),
        banks=list(chip.noc.banks),
        links=[
            (net, a[0], a[1], b[0], b[1], round(time / timed.seconds, 4)) for (net, a, b), time in sorted(busy.items())
        ],
    )


def plain(value: Any) -> Any:
    """As JSON would give it back, so that a saved result equals the one that it was saved from."""
    if isinstance(value, dict):
        return {str(key): plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float | str) else str(value)
