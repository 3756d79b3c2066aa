"""Simulating every point of a grid, saving rows as they finish."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_writable
from kernels_ref.interface import ConfigLike, KernelLike
from kernels_ref.problems.workload import WorkloadLike, given_fields
from perfsim._pipeline import Progress
from perfsim._profiles.profile import Profile, ProfileLike, load_profile, sendable
from perfsim._request.case import read_case
from perfsim._tools import workers as _workers
from perfsim._tools.explore import cluster
from perfsim._tools.explore.grid import Grid, Point, Vary
from perfsim._tools.explore.rows import Row, Sweep, appending, check_suffix, plain, saved_rows

_OUTCOME = (
    *("time_us", "tokens_per_s", "tflops", "floor_us", "bound", "error", "basis", "typical_error_pct", "flops"),
    *("flops_issued", "reduction_rounds", "reduction_messages", "cores_active", "work_items", "scratch_bytes"),
    "compulsory_bytes",
)


def sweep(
    kernel: KernelLike | Sequence[KernelLike],
    hardware: ChipLike | Sequence[ChipLike] | None = None,
    workload: WorkloadLike = None,
    config: ConfigLike = None,
    *,
    vary: Vary | None = None,
    chip_changes: Mapping[str, Any] | None = None,
    baseline: Mapping[str, Any] | None = None,
    out: FilePath | None = None,
    overwrite: bool = False,
    jobs: int | None = None,
    scheduler: str | None = None,
    profile: ProfileLike = None,
    exact: bool = False,
    progress: Progress | None = None,
    **settings: Any,
) -> Sweep:
    """Simulate every combination of the values in `vary`, whose keys are workload, config or chip fields.

    A refused point is a row with its reason under `error`. `baseline` adds `speedup`: the time with those
    values, over the row's. Rows go to `out` as they finish, and a sweep that finds some there resumes.
    `chip_changes` apply to every chip. `settings` are `model`, `tp`, `layer`, `cache` and `timing`, as for `simulate`.
    """
    grid = Grid(kernel, hardware, given_fields(workload) | given_fields(settings), config, vary, chip_changes)
    grid.refuse_set_and_varied()
    _check_fields(grid, grid.workload, grid.config, set(grid.axes))
    stamp = f"{version('perfsim')} {exact} {load_profile(profile).model_dump_json()}"
    stamp = hashlib.sha256(stamp.encode()).hexdigest()[:6]
    points = [grid.point(labels) for labels in grid.labels()]
    reference = grid.changes(baseline or {})
    bases = [grid.point(point.labels | reference) for point in points] if reference else []
    for group in filter(None, (points, bases)):
        if all(point.fault for point in group):
            raise InputError(group[0].fault)
    if bases:
        _check_fields(grid, bases[0].workload, bases[0].config, set(grid.axes) - reference.keys())
    columns, varied = _columns(grid, bool(reference)), " ".join(k for k, own in grid.axes.items() if len(own) > 1)

    def labelled(point: Point, found: Row) -> Row:
        cells = found | {key: plain(value) for key, value in point.labels.items()}
        cells |= {"varied": varied or None, "point": f"p{point.identity}{stamp}", "schema": 1}
        return {column: cells.get(column) for column in columns}

    wanted = {f"p{point.identity}{stamp}": point for point in points}
    kept = _resumed(out, wanted, overwrite) if out is not None else {}
    rows = {wanted[name].identity: labelled(wanted[name], row) for name, row in kept.items()}
    # A baseline that is not on the grid is simulated too, but is not a row.
    todo = list({point.identity: point for point in (*bases, *points) if point.identity not in rows}.values())
    work = partial(_row, sendable(profile), exact)
    answers = cluster.each(work, todo, scheduler) if scheduler else _workers.each(work, todo, jobs)
    with appending(out, columns, rows.values()) as append:
        for done, (index, found) in enumerate(answers, 1):
            row = rows[todo[index].identity] = labelled(todo[index], found)
            if row["point"] in wanted:
                append(row)
            if progress:
                progress(len(kept) + done, len(kept) + len(todo))

    table = Sweep(labelled(point, rows[point.identity]) for point in points)
    for row, base in zip(table, bases, strict=False):
        slower, row["baseline_error"] = rows[base.identity]["time_us"], rows[base.identity]["error"]
        row["speedup"] = slower / row["time_us"] if slower and row["time_us"] else None
    if out is not None:
        table.save(out)
    return table


def _check_fields(grid: Grid, workload: Row, config: Row, varied: set[str]) -> None:
    """A mistake that would spoil every point is an error, not a column of errors."""
    kernel = next(iter(grid.kernels.values()))
    fixed = {key: value for key, value in workload.items() if key not in varied}
    kernel.problem.workload_type.parse(read_case(kernel, fixed | {"layer": None}).own, "workload")
    if len(grid.kernels) == 1:
        kernel.configure({key: value for key, value in config.items() if key not in varied})


def _resumed(out: FilePath, wanted: Mapping[str, Point], overwrite: bool) -> dict[str, Row]:
    check_suffix(out)
    check_writable(out)
    remedy = "Give another file, or --overwrite to replace it."
    try:
        found = {} if overwrite else {row["point"]: row for row in saved_rows(out)}
    except InputError as error:
        raise InputError(f"{error} {remedy}") from None
    if foreign := found.keys() - wanted.keys():
        raise InputError(f"{out} holds {len(foreign):,} rows of another sweep, or of other constants. {remedy}")
    return found


def _columns(grid: Grid, speedup: bool) -> list[str]:
    levels = dict.fromkeys(["requested", *(name for chip in grid.all_chips for name in chip.caches), "dram"])
    levels |= {"noc": None} if any(chip.noc for chip in grid.all_chips) else {}
    traffic = [f"{level}_{part}" for level in levels for part in ("bytes", "read", "write")]
    tensors = ("read_q", "read_k", "read_v", "write_out")
    traffic += [f"{level}_{part}" for level in levels for part in tensors]
    model = ["model", "model_total_us", "model_kv_cache_bytes"] if "model" in (*grid.workload, *grid.axes) else []
    inputs = [*grid.workload_fields, "cache", "timing"]
    inputs += [key for kernel in grid.kernels.values() for key in kernel.config.model_fields]
    first = ["kernel", "hardware", *grid.axes, _OUTCOME[0], *["speedup"] * speedup, *_OUTCOME[1:]]
    last = [*["baseline_error"] * speedup, "config", "peak_tflops", "peak_dram_tb_per_s", "varied", "point", "schema"]
    return list(dict.fromkeys([*first, *model, *traffic, *inputs, *last]))


def _row(profile: Profile | str | None, exact: bool, point: Point) -> Row:
    given = ";".join(f"{key}={str(value).lower()}" for key, value in point.config.items() if value is not None)
    row: Row = {"hardware": point.chip.name, "config": given or None}
    try:
        result = point.simulate(profile, exact=exact)
    except InputError as error:
        return row | {"error": " ".join(str(error).split())}
    numbers = result.numbers()
    tensors = [
        f"{level}_{part}" for level in ("requested", *result.ceilings.bandwidth) for part in ("read_k", "read_v")
    ]
    row |= dict.fromkeys(tensors, 0) | numbers | {k: plain(v) for k, v in (result.workload | result.config).items()}
    row |= {name: getattr(result, name) for name in ("bound", "basis", "typical_error_pct", "cache", "timing")}
    row |= {"peak_tflops": result.ceilings.tflops, "peak_dram_tb_per_s": result.ceilings.bandwidth["dram"]}
    return row | ({"model": result.model["name"]} if result.model else {})
