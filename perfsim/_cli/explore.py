"""`perfsim sweep` and `perfsim tune`."""

from typing import Annotated, Any

from typer import Argument, Option

from hwspecs.support.errors import InputError
from hwspecs.support.files import write_text
from kernels_ref.interface import guarding, load_kernel
from perfsim._cli import options
from perfsim._cli.options import ChipSets, Hardware, Jobs, Json, KernelName, ProfileFile, Sets, Varies
from perfsim._cli.output import progress_bar, remark, show, show_config, show_json
from perfsim._results.result import to_json
from perfsim._tools.tables import parse_settings

NoRebuild = Annotated[bool, Option("--no-rebuild", help="Tune only what the real kernel takes as arguments")]


@options.with_workload()
def sweep(
    kernels: Annotated[list[str], Argument(metavar="KERNEL...", help="One or more names, or FILE.py:NAME")],
    workload: dict[str, Any],
    hardware: Annotated[list[str] | None, Option("--hw", "--hardware", metavar="A,B", help="One or more chips")] = None,
    vary: Varies = None,
    sets: Sets = None,
    chip_sets: ChipSets = None,
    baseline: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="Add the speed-up over this value")] = None,
    out: Annotated[
        str | None, Option(metavar="FILE.csv", help="CSV or .jsonl; a stopped sweep resumes from it")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Start afresh; what the file held besides is kept as FILE.bak")
    ] = False,
    jobs: Jobs = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster")] = None,
    profile: ProfileFile = None,
    exact: Annotated[bool, Option("--exact", help="Play every tile operation")] = False,
    tune: Annotated[bool, Option("--tune", help="Run each point with its own best config")] = False,
    no_rebuild: NoRebuild = False,
    json: Json = False,
) -> None:
    """Simulate a grid over workload, config and chip fields, kernels and chips."""
    from perfsim._tools.explore.sweep import sweep

    with progress_bar("Sweeping") as progress:
        rows = sweep(
            ",".join(kernels),
            ",".join(hardware) if hardware else None,
            workload,
            parse_settings(sets or ()),
            vary=options.axes(vary),
            chip_changes=options.chip_changes(chip_sets),
            baseline={k: v.strip("\"'") for k, v in parse_settings(baseline or (), "--baseline").items()},
            out=out,
            overwrite=overwrite,
            jobs=jobs,
            scheduler=scheduler,
            profile=profile,
            exact=exact,
            tune=tune,
            rebuild=not no_rebuild,
            progress=progress,
        )
    refused = [row["error"] for row in rows if row["error_kind"] == "refused"]
    if json:
        show_json(list(rows))
        if summary := rows.summary():
            remark(summary)
    else:
        tally = f"{len(rows):,} points, {len(refused):,} refused" + (f"; saved in {out}." if out else ".")
        show(rows.table(), rows.summary(), tally + (f"\nThe first refusal: {refused[0]}" if refused else ""))
    slips = [row[name] for row in rows for name in ("error", "baseline_error") if row.get(f"{name}_kind") == "kernel"]
    if slips:
        raise InputError(f"{slips[0]}\nThe kernel failed in {len(slips):,} of the sweep's runs. The others are done.")


@options.with_workload()
def tune(
    kernel: KernelName,
    workload: dict[str, Any],
    hardware: Hardware = None,
    sets: Sets = None,
    vary: Varies = None,
    include: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Also tune a key that changes the numbers, or that the vendor does not ship"),
    ] = None,
    top: Annotated[int, Option(metavar="N", help="How many configs to show")] = 5,
    no_rebuild: NoRebuild = False,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Try every config, however long that takes")] = False,
    emit: Annotated[bool, Option("--emit", help="Print the best config in the vendor's own terms")] = False,
    chip_sets: ChipSets = None,
    profile: ProfileFile = None,
    jobs: Jobs = None,
    out: Annotated[str | None, Option(metavar="FILE.json", help="Save the results, for `plot` and `report`")] = None,
    json: Json = False,
) -> None:
    """Find the fastest configs. Keys given with --set stay fixed; with --vary, one config serves all those shapes."""
    from perfsim._tools.explore.caveats import Caveats, label
    from perfsim._tools.explore.tune import tune

    found = load_kernel(kernel)
    options.check_result_path(out)
    with progress_bar("Tuning") as progress, guarding(found):
        best = tune(
            found,
            options.chip(hardware, found.home, chip_sets),
            workload,
            parse_settings(sets or ()),
            vary=options.axes(vary),
            include=[key for keys in include or () for key in keys.split(",")],
            rebuild=not no_rebuild,
            exhaustive=exhaustive,
            top=top,
            jobs=jobs,
            profile=profile,
            progress=progress,
        )
    listed = [result.to_dict() for result in best]
    if out is not None:
        write_text(out, to_json(listed) + "\n")
    if json:
        show_json(listed)
        remark(best.summary())
    else:
        first = best.best
        show(
            f"{first.kernel} on {first.hardware} ({label(map(Caveats.of_result, best))})",
            best.table(),
            f"{best.summary()}\nIn the best: {first.why}",
        )
    if emit:
        show_config(best.best, found, json)
