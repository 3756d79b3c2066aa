"""Simulating every point of a grid, saving rows as they finish."""

import hashlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from hwspecs.interface import ChipLike
from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, digest_of_files
from hwspecs.support.ledger import one_command
from kernels_ref.interface import ConfigLike, KernelLike, guarding
from kernels_ref.ir import KernelError
from kernels_ref.problems.workload import WorkloadLike, given_fields
from perfsim._pipeline import Progress
from perfsim._profiles.profile import Profile, ProfileLike, load_profile, sendable
from perfsim._request.case import read_case
from perfsim._tools import workers as _workers
from perfsim._tools.explore import cluster
from perfsim._tools.explore.caveats import COLUMNS, Caveats
from perfsim._tools.explore.grid import Grid, Point, Vary
from perfsim._tools.explore.resuming import BASELINE_COLUMNS, SweepFile
from perfsim._tools.explore.rows import Sweep, plain
from perfsim._tools.explore.saved import Row
from perfsim._tools.explore.tune import tuned_point

_OUTCOME = (
    *("time_us", "tokens_per_s", "tflops", "floor_us", "bound", "error", "basis", "typical_error_pct", "flops"),
    *("flops_issued", "reduction_rounds", "reduction_messages", "cores_active", "work_items", "scratch_bytes"),
    "compulsory_bytes",
)
_TUNED = ("tuned", "over_default", "rebuild_keys")
_CHIPS_TRIED = 200


@one_command()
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
    tune: bool = False,
    rebuild: bool = True,
    progress: Progress | None = None,
    **settings: Any,
) -> Sweep:
    """Simulate every combination of the values in `vary`, whose keys are workload, config or chip fields.

    A refused point is a row with its reason under `error`. `baseline` adds `speedup`: the time with those
    values, over the row's. Rows go to `out` as they finish, and a sweep that finds some there resumes.
    `chip_changes` apply to every chip. `settings` are those of `simulate`: `model`, `tp`, `layer`, `mla_form`,
    `cache` and `timing`. With `tune`, each point runs with its own best config, and `rebuild` is as for `perfsim.tune`.
    """
    if not (tune or rebuild):
        raise InputError("--no-rebuild narrows what the tuner tries, and this sweep does not tune. Add --tune.")
    grid = Grid(kernel, hardware, given_fields(workload) | given_fields(settings), config, vary, chip_changes)
    grid.refuse_set_and_varied()
    _check_fields(grid, grid.workload, grid.config, set(grid.axes))
    stamp = f"{version('perfsim')} {exact} {load_profile(profile).model_dump_json()}" + f" tuned {rebuild}" * tune
    stamp = hashlib.sha256(stamp.encode()).hexdigest()[:6]
    points = [grid.point(labels) for labels in grid.labels()]
    reference = grid.changes(baseline or {})
    bases = [grid.point(point.labels | reference) for point in points] if reference else []
    for group in filter(None, (points, bases)):
        _check_chips(group)
    if bases:
        _check_fields(grid, bases[0].workload, bases[0].config, set(grid.axes) - reference.keys())
    columns, varied = _columns(grid, bool(reference), tune), " ".join(k for k, own in grid.axes.items() if len(own) > 1)

    def labelled(point: Point, found: Row) -> Row:
        cells = found | {key: plain(value) for key, value in point.labels.items()}
        cells |= {"varied": varied or None, "point": f"p{point.identity}{stamp}", "schema": 1}
        return {column: None if column in BASELINE_COLUMNS else cells.get(column) for column in columns}

    wanted = {f"p{point.identity}{stamp}": point for point in points}
    file = None if out is None else SweepFile(out, columns, wanted, stamp, grid.kernels, overwrite)
    kept = file.done if file else {}
    rows = {wanted[name].identity: labelled(wanted[name], row) for name, row in kept.items()}
    # A baseline that is not on the grid is simulated too, but is not a row.
    needed = [point for pair in zip(points, bases, strict=True) for point in pair] if bases else points
    todo = list({point.identity: point for point in needed if point.identity not in rows}.values())
    work, check_inputs = partial(_row, sendable(profile), exact, tune, rebuild), _watching(grid.loose_files)
    answers = cluster.each(work, todo, scheduler) if scheduler else _workers.each(work, todo, jobs)
    with closing(answers), file.appending(rows.values()) if file else nullcontext() as append:
        for done, (index, found) in enumerate(answers, 1):
            check_inputs()
            point = wanted.get(f"p{todo[index].identity}{stamp}", todo[index])
            row = rows[point.identity] = labelled(point, found)
            if append and row["point"] in wanted:
                append(row)
            if progress:
                progress(len(kept) + done, len(kept) + len(todo))

    table = Sweep(labelled(point, rows[point.identity]) for point in points)
    for row, base in zip(table, (rows[point.identity] for point in bases), strict=False):
        row |= {name: base[name.removeprefix("baseline_")] for name in BASELINE_COLUMNS if name != "speedup"}
        row["speedup"] = base["time_us"] / row["time_us"] if base["time_us"] and row["time_us"] else None
    if file:
        file.write(table)
        table.file_remarks = file.remarks
    return table


def _check_fields(grid: Grid, workload: Row, config: Row, varied: set[str]) -> None:
    """A mistake that would spoil every point is an error, not a column of errors."""
    kernel = next(iter(grid.kernels.values()))
    fixed = {key: value for key, value in workload.items() if key not in varied}
    with guarding(kernel):
        kernel.problem.workload_type.parse(read_case(kernel, fixed | {"layer": None}).own, "workload")
        if len(grid.kernels) == 1:
            kernel.configure({key: value for key, value in config.items() if key not in varied})


def _check_chips(points: Sequence[Point]) -> None:
    """The same for chips. Of a large grid only some are built, and they have to fail alike."""
    tried, faults = points[:: len(points) // _CHIPS_TRIED + 1], set()
    for point in tried:
        if not (fault := point.fault):
            return
        faults.add(fault)
    if len(faults) == 1 or len(tried) == len(points):
        raise InputError(points[0].fault)


def _watching(files: Collection[Path]) -> Callable[[], None]:
    """A function that stops the sweep if one of these files has changed, before a row of the new content is kept."""
    before = {file: digest_of_files([file]) for file in files}

    def check() -> None:
        for file in (file for file in files if digest_of_files([file]) != before[file]):
            raise InputError(
                f"{file} changed while the sweep ran, so it stopped. The rows that are saved are from before. Undo the "
                "change and run it again to resume, or run it again with another --out."
            )

    return check


def _columns(grid: Grid, speedup: bool, tuned: bool) -> list[str]:
    levels = dict.fromkeys(["requested", *(name for chip in grid.all_chips for name in chip.caches), "dram"])
    levels |= {"noc": None} if any(chip.noc for chip in grid.all_chips) else {}
    traffic = [f"{level}_{part}" for level in levels for part in ("bytes", "read", "write")]
    tensors = ("read_q", "read_k", "read_v", "write_out")
    traffic += [f"{level}_{part}" for level in levels for part in tensors]
    traffic += [f"{name}_hit_pct" for chip in grid.all_chips for name in chip.caches]
    model = ["model", "model_total_us", "model_kv_cache_bytes"] if "model" in (*grid.workload, *grid.axes) else []
    inputs = [*grid.workload_fields, "cache", "timing"]
    inputs += [key for kernel in grid.kernels.values() for key in kernel.config.model_fields]
    first = ["kernel", "hardware", *grid.axes, _OUTCOME[0], *["speedup"] * speedup, *_TUNED * tuned, *_OUTCOME[1:]]
    last = [*BASELINE_COLUMNS * speedup, *COLUMNS, "error_kind"]
    last += ["config", "peak_tflops", "peak_dram_tb_per_s", "varied", "point", "schema"]
    return list(dict.fromkeys([*first, *model, *traffic, *inputs, *last]))


def _settings(config: Mapping[str, Any]) -> str | None:
    return ";".join(f"{key}={str(value).lower()}" for key, value in config.items() if value is not None) or None


def _row(profile: Profile | str | None, exact: bool, tune: bool, rebuild: bool, point: Point) -> Row:
    row: Row = {"hardware": point.base.name, "config": _settings(point.config)}
    try:
        with guarding(point.kernel()):
            if tune:
                point, about = tuned_point(point, profile, rebuild)
                row |= {"config": _settings(point.config), "tuned": _settings(about["config"])}
                row |= {"over_default": about["speedup"], "rebuild_keys": " ".join(about["rebuild_keys"]) or None}
            result = point.simulate(profile, exact=exact)
    except InputError as error:
        kind = "kernel" if isinstance(error, KernelError) else "refused"
        return row | {"error": " ".join(str(error).split()), "error_kind": kind}
    numbers = result.numbers()
    tensors = [
        f"{level}_{part}" for level in ("requested", *result.ceilings.bandwidth) for part in ("read_k", "read_v")
    ]
    row |= {"hardware": result.hardware} | dict.fromkeys(tensors, 0) | numbers
    row |= {k: plain(v) for k, v in (result.workload | result.config).items()}
    row |= {name: getattr(result, name) for name in ("bound", "cache", "timing")} | Caveats.of_result(result).cells()
    row |= {"peak_tflops": result.ceilings.tflops, "peak_dram_tb_per_s": result.ceilings.bandwidth["dram"]}
    return row | ({"model": result.model["name"]} if result.model else {})
