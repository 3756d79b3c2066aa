"""From a Triton launch and its timing to a result. With no problem behind it, its floor is that of its own work."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from kernels_ref.triton_interface import Trial, TritonCall, triton_version
from perfsim._model.call import Timed
from perfsim._profiles.basis import Fitted
from perfsim._results.assemble import ceilings, plain, played_fields, traffic_rows
from perfsim._results.result import NEAR_TIE, SECTORS, Replay, Result, Traffic


def assemble_launch(call: TritonCall, timed: Timed, fit: Fitted, replay: Replay, **settings: Any) -> Result:
    """`settings` are the fields that say how the launch was run."""
    chip, flops, distinct = call.chip, call.dots.total(), call.traffic.distinct
    return Result(
        kernel=call.binary.name,
        workload=call.arguments,
        config=call.config,
        tokens_per_s=0.0,
        tflops=flops / timed.seconds / 1e12,
        flops=flops,
        flops_issued=flops,
        floor_us=1e6 * max(flops / call.peak, distinct.total() / chip.dram.bandwidth),
        traffic=_traffic(call, timed),
        compulsory_bytes=distinct,
        reduction_rounds=0,
        scratch_bytes=call.binary.shared,
        plan=plain(call.facts),
        ceilings=ceilings(chip, call.peak),
        triton_version=triton_version(),
        replay=replay,
        **played_fields(call, timed, fit),
        **settings,
    )


def ranking(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """An autotuner's configs, the fastest first and the refused ones last."""
    timed = sorted((trial for trial in trials if trial.found), key=lambda trial: trial.found["time_us"])
    rows = [{"config": plain(trial.config), **trial.found} for trial in timed]
    for row in rows:
        row["near_tie"] = row is not rows[0] and row["time_us"] <= (1 + NEAR_TIE) * rows[0]["time_us"]
    return rows + [{"config": plain(trial.config), "refusal": trial.refusal} for trial in trials if not trial.found]


def not_counted(operations: Counter[str], when: str) -> list[str]:
    listed = ", ".join(name + f" ({times} times)" * (times > 1) for name, times in operations.items())
    return [f"Not counted: PyTorch's operations {when} this launch: {listed}."] if operations else []


def _traffic(call: TritonCall, timed: Timed) -> list[Traffic]:
    """The IR asks for whole sectors, so what it requests is one level down from what the kernel does."""
    rows = traffic_rows(call, timed, call.arguments)
    asked = [
        Traffic(
            level=row.level,
            tensor=row.tensor,
            read_bytes=call.traffic.read[row.tensor],
            write_bytes=call.traffic.written[row.tensor],
        )
        for row in rows
        if row.level == "requested"
    ]
    return asked + [row.model_copy(update={"level": SECTORS}) if row.level == "requested" else row for row in rows]
