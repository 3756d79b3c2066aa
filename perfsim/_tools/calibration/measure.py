"""Timing PyTorch's attention on the local device, as a table that `validate` and `calibrate` read."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hwspecs.interface import Chip, load_chip
from hwspecs.support.errors import InputError, Refusal
from hwspecs.support.files import FilePath, check_writable, write_text
from hwspecs.support.ledger import one_command
from kernels_ref.problems.problem import refuse_fields
from kernels_ref.problems.workload import Workload, WorkloadLike, given_fields
from perfsim._pipeline import Progress
from perfsim._request.case import read_case
from perfsim._tools.calibration.counters import COUNTERS
from perfsim._tools.calibration.local_chip import write_local_chip
from perfsim._tools.calibration.local_gpu import LocalGpu
from perfsim._tools.calibration.nsight import Nsight
from perfsim._tools.calibration.torch_call import TYPES, attention_call
from perfsim._tools.explore.grid import Grid, Vary
from perfsim._tools.tables import csv_text

_COLUMNS = (
    *("suite", "hardware", "kernel", "batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim", "head_dim_v"),
    *("dtype", "kv_dtype", "causal", "timing", "cache", "time_us", "device", "error", "note"),
)
_PASS_S = 0.02


@one_command()
def measure(
    workload: WorkloadLike = None,
    *,
    out: FilePath,
    vary: Vary | None = None,
    hardware: str | None = None,
    kernel: str | None = None,
    device: str | None = None,
    repeats: int = 5,
    counters: bool = False,
    progress: Progress | None = None,
) -> list[dict[str, Any]]:
    """Time scaled_dot_product_attention over a grid (default: some decode and prefill shapes), and write `out`.

    `hardware` and `kernel` are what the table says was timed. A device that is no built-in chip gets a
    starting chip file beside the table. The column `note` says what to know before relying on the rows.
    `counters` adds each call's DRAM bytes and L2 hit rate, through Nsight Compute. That has never run on a GPU.
    """
    try:
        import torch
    except ImportError:
        raise InputError("Measuring needs PyTorch, an extra: pip install 'perfsim[measure]'.") from None
    check_writable(out)
    if repeats < 1:
        raise InputError(f"repeats is {repeats}, but should be 1 or more.")
    device = (device or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    on_gpu = device.startswith("cuda")
    if not (device == "cpu" or (on_gpu and torch.cuda.is_available())):
        raise InputError(
            f"The device '{device}' is not available to PyTorch here. Use cpu, or cuda where there is one."
        )
    if on_gpu and device not in ["cuda", *(f"cuda:{n}" for n in range(torch.cuda.device_count()))]:
        raise InputError(f"There is no device '{device}'. Use cuda:N, with N below {torch.cuda.device_count()}.")
    gpu = LocalGpu(torch, device) if on_gpu else None
    kernel, name = kernel or (gpu.kernel if gpu else "flash"), gpu.card.name if gpu else "cpu"
    shapes = _shapes(kernel, {"dtype": "bf16" if on_gpu else "fp32"} | given_fields(workload), vary, on_gpu)
    nsight = Nsight.tried_on(gpu) if counters else None
    hardware, notes = _hardware(torch, gpu, hardware, Path(out))
    note = " ".join([*(gpu.kernel_notes() if gpu else ()), *notes]) or None

    columns, steps = ((*_COLUMNS, *COUNTERS), 2 * len(shapes)) if nsight else (_COLUMNS, len(shapes))
    rows: list[dict[str, Any]] = []
    try:
        for shape in shapes:
            row = shape.model_dump() | {"hardware": hardware, "kernel": kernel, "timing": "host", "cache": "warm"}
            row |= {"suite": "measured-" + ("decode" if shape.seq_q == 1 else "prefill"), "device": name, "note": note}
            try:
                row["time_us"] = round(1e6 * _seconds(torch, shape, device, repeats), 3)
            except (RuntimeError, Refusal) as error:  # out of memory, or a shape that the kernel does not take
                row["error"] = str(error).strip().partition("\n")[0]
            rows.append({column: row.get(column) for column in columns})
            if progress:
                progress(len(rows), steps)
        if nsight:
            write_text(out, csv_text(columns, rows))  # the times are safe even if profiling gets us killed
            torch.cuda.empty_cache()  # the profiled process needs the memory
            for step, (shape, row) in enumerate(zip(shapes, rows, strict=True), len(rows) + 1):
                try:
                    row |= {} if row["error"] else nsight.count(shape, row["cache"])
                except InputError as error:
                    row["error"] = f"No counters. {error}"
                if progress:
                    progress(step, steps)
    finally:  # an interrupt keeps what was measured
        if rows:
            write_text(out, csv_text(columns, rows))
    return rows


def _hardware(torch: Any, gpu: LocalGpu | None, given: str | None, out: Path) -> tuple[str, list[str]]:
    """The chip that the table names, and notes on how the device differs from it."""
    if given is not None:
        return given, _unlike(gpu, load_chip(given))
    notes = []
    if gpu is not None:
        if gpu.is_a(nearest := gpu.nearest_chip()):
            return nearest.name, []
        notes = _unlike(gpu, nearest)
    path = write_local_chip(torch, gpu, out.with_name(f"{out.stem}-chip.toml"))
    notes.append(f"The table names {path.name}, a rough description of this device for you to correct.")
    # The file may be left from another card.
    return path.name, notes + _unlike(gpu, load_chip(path))


def _unlike(gpu: LocalGpu | None, chip: Chip) -> list[str]:
    differences = gpu.differences(chip) if gpu else []
    return [f"This device is not {chip.name}: {'; '.join(differences)}."] if differences else []


def _shapes(kernel: str, fields: dict[str, Any], vary: Vary | None, on_gpu: bool) -> list[Workload]:
    grids = [Grid(kernel, None, fields, None, vary)]
    if not vary and not fields.keys() & {"seq_q", "seq_kv"}:
        heads = (
            {}
            if fields.keys() & {"heads_q", "heads_kv", "model"}
            else {"heads_q": 32 if on_gpu else 4, "heads_kv": 8 if on_gpu else 2}
        )
        lengths, batches = ([512, 2048, 8192], [1, 4, 16, 64]) if on_gpu else ([128, 256, 512], [1, 4])
        decode = {"batch": batches, "seq_kv": [4 * length for length in lengths]}
        prefill = {"batch": batches[:2], "causal": [False, True], "seq_q": lengths}
        free = [{key: own for key, own in axes.items() if key not in fields} for axes in (decode, prefill)]
        grids = [Grid(kernel, None, heads | fields, None, axes) for axes in free]
    shapes = []
    for grid in grids:
        for key in (key for key in grid.axes if grid.kinds[key] in ("config", "chip", "hardware")):
            raise InputError(f"Only workload fields can vary in a measurement, and '{key}' is not one.")
        for labels in grid.labels():
            point = grid.point(labels)
            shape = Workload.parse(read_case(point.kernel(), point.workload).fields(), "workload")
            shape.check()
            refuse_fields(shape, ("window", "softcap", "page_size", "latent", "shared_prefix", "kv_append"), "measure")
            if not all(isinstance(n, int) and n for n in (shape.seq_q, shape.seq_kv)):
                raise Refusal("measure takes one length above 0 for each of seq_q and seq_kv. Use --vary for several.")
            if shape.dtype != shape.kv_dtype or shape.dtype not in TYPES:
                raise Refusal(f"measure needs dtype and kv_dtype equal, and one of {', '.join(TYPES)}.")
            shapes.append(shape)
    return shapes


def _seconds(torch: Any, w: Workload, device: str, repeats: int) -> float:
    """The median over passes of back-to-back calls."""
    wait: Callable[[], None] = (lambda: None) if device == "cpu" else lambda: torch.cuda.synchronize(device)

    def run(call: Callable[[], object], calls: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        wait()
        return (time.perf_counter() - start) / calls

    with attention_call(torch, w, device) as call:
        run(call, 1)
        calls = max(1, int(_PASS_S / run(call, 2)))
        return statistics.median(run(call, calls) for _ in range(repeats))
