"""`perfsim validate`, `perfsim calibrate` and `perfsim measure`."""

import os
from typing import Annotated, Any

from typer import Argument, Option

from hwspecs.support.errors import InputError
from hwspecs.support.files import check_writable
from perfsim._cli import options
from perfsim._cli.options import Jobs, Json, ProfileFile, Seed, Varies
from perfsim._cli.output import progress_bar, remark, show, show_json
from perfsim._results.display import Table, format_value

Tables = Annotated[
    list[str], Argument(metavar="CASES.csv...", help="Tables of cases, or `example` for the shipped one")
]
RowKernel = Annotated[str | None, Option("--kernel", metavar="KERNEL", help="For rows that name none")]
RowChip = Annotated[str | None, Option("--hw", "--hardware", metavar="CHIP", help="For rows that name none")]
_FAULTS_SHOWN = 10


def validate(
    tables: Tables,
    out: Annotated[str | None, Option(metavar="FILE.csv", help="The input, with each row's prediction")] = None,
    plot: Annotated[str | None, Option(metavar="FILE.png", help="Draw predicted against measured")] = None,
    kernel: RowKernel = None,
    hardware: RowChip = None,
    profile: ProfileFile = None,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Predict a table of cases, and compare with its timings and counters."""
    from perfsim._tools.calibration.validate import validate

    check_writable(out, plot)
    if plot is not None:
        os.environ["MPLBACKEND"] = "agg"
        from perfsim._tools.charts import canvas

        canvas.check_chart_path(plot)
    with progress_bar("Predicting") as progress:
        done = validate(tables, kernel=kernel, hardware=hardware, profile=profile, jobs=jobs, progress=progress)
    if out is not None:
        done.save(out)
    faults = [prediction.error for prediction in done.predictions if prediction.error]
    if done.unread_columns:
        remark(f"These columns are kept but not read: {', '.join(done.unread_columns)}.")
    listed = "\n".join(
        faults[:_FAULTS_SHOWN] + [f"and {len(faults) - _FAULTS_SHOWN:,} more"] * (len(faults) > _FAULTS_SHOWN)
    )
    if len(faults) == len(done.predictions):
        raise InputError(f"No row could be predicted.\n{listed}")
    if faults:
        remark(listed)
    if json:
        show_json(done.to_dict())
    else:
        saved = f"; saved in {out}" if out else ""
        show(*done.tables(), f"{len(done.predictions) - len(faults):,} rows predicted, {len(faults):,} not{saved}.")
    if plot is not None:
        from perfsim._tools.charts.validation import validation

        canvas.save(validation(done), plot)


def calibrate(
    tables: Tables,
    out: Annotated[str | None, Option(metavar="FILE.toml", help="Write the profile, for --profile")] = None,
    kernel: RowKernel = None,
    hardware: RowChip = None,
    profile: Annotated[str | None, Option(metavar="FILE", help="Start from these constants, or `datasheet`")] = None,
    rows: Annotated[int, Option(metavar="N", help="Rows of each suite to fit; the rest are the test")] = 40,
    seed: Seed = 0,
    jobs: Jobs = None,
    json: Json = False,
) -> None:
    """Fit constants to measured cases, and test them on rows that were left out."""
    from perfsim._tools.calibration.calibrate import calibrate

    check_writable(out)
    with progress_bar("Fitting") as progress:
        done = calibrate(
            tables,
            kernel=kernel,
            hardware=hardware,
            profile=profile,
            rows=rows,
            seed=seed,
            jobs=jobs,
            progress=progress,
        )
    if out is not None:
        done.profile.save(out)
    if json:
        show_json(done.to_dict())
    else:
        ending = f"Wrote {out}. Use it with --profile {out}." if out else "Add --out FILE.toml to keep these constants."
        show(*done.tables(), "\n".join(f"Warning: {warning}" for warning in done.warnings), ending)


@options.with_workload(measurement=False)
def measure(
    workload: dict[str, Any],
    out: Annotated[str, Option(metavar="FILE.csv", help="The table of timings")] = "measured.csv",
    vary: Varies = None,
    hardware: Annotated[
        str | None, Option("--hw", "--hardware", metavar="CHIP", help="The chip that this device is")
    ] = None,
    kernel: Annotated[
        str | None, Option(metavar="NAME", help="What the table names; default: fa2 on NVIDIA, else flash")
    ] = None,
    device: Annotated[
        str | None, Option(metavar="NAME", help="cuda, cuda:N or cpu; default: cuda if there is one")
    ] = None,
    repeats: Annotated[int, Option(metavar="N", help="Passes to take the median of")] = 5,
    counters: Annotated[
        bool, Option("--counters", help="Also DRAM bytes and the L2's hit rate, through Nsight Compute")
    ] = False,
    json: Json = False,
) -> None:
    """Time PyTorch's attention on the local device, for `validate` and `calibrate`."""
    from perfsim._tools.calibration.counters import COUNTERS
    from perfsim._tools.calibration.measure import measure

    with progress_bar("Measuring") as progress:
        settings: dict[str, Any] = {"hardware": hardware, "kernel": kernel, "device": device, "counters": counters}
        rows = measure(workload, out=out, vary=options.axes(vary), repeats=repeats, progress=progress, **settings)
    if json:
        show_json(rows)
        return
    columns = ["batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "causal", "time_us", *COUNTERS * counters]
    # With counters, the table has no room for a reason.
    columns += [] if counters else ["error"]
    table = Table([[format_value(row[column]) for column in columns] for row in rows], columns, 0)
    faults = [f"Case {number}: {row['error']}" for number, row in enumerate(rows, 1) if counters and row["error"]]
    ending = f"Wrote {out}, for {rows[0]['kernel']} on {rows[0]['hardware']}. {rows[0]['note'] or ''}"
    show(table, "\n".join(faults), ending.strip())
