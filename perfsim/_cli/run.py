"""`perfsim run` and `perfsim exec`."""

from typing import Annotated, Any

from typer import Option

from hwspecs.support.errors import InputError
from hwspecs.support.files import check_writable
from kernels_ref.interface import execute as compute
from kernels_ref.interface import guarding, is_built_in, load_kernel, write_arrays, write_inputs
from kernels_ref.problems.workload import how_read, parse_lengths
from perfsim._cli import options
from perfsim._cli.options import ChipSets, Hardware, Inputs, Json, KernelName, ProfileFile, Seed, Sets
from perfsim._cli.output import progress_bar, remark, show, show_config, show_json
from perfsim._request.case import read_case
from perfsim._request.remarks import model_notes
from perfsim._results import display
from perfsim._tools.tables import parse_settings

Check = Annotated[bool, Option("--check", help="Compute the output too, and compare it with the float64 oracle")]


@options.with_workload()
def run(
    kernel: KernelName,
    workload: dict[str, Any],
    hardware: Hardware = None,
    sets: Sets = None,
    chip_sets: ChipSets = None,
    profile: ProfileFile = None,
    exact: Annotated[bool, Option("--exact", help="Play every tile operation")] = False,
    check: Check = False,
    inputs: Inputs = None,
    seed: Seed = 0,
    trace: Annotated[str | None, Option(metavar="FILE.json", help="Write a timeline that Perfetto opens")] = None,
    trace_cores: Annotated[str | None, Option(metavar="A,B,C", help="The cores to trace")] = None,
    timeline: Annotated[bool, Option("--timeline", help="Keep the timeline in the saved result")] = False,
    out: Annotated[str | None, Option(metavar="FILE.json", help="Save the result, for `plot` and `report`")] = None,
    emit: Annotated[bool, Option("--emit", help="Print the config in the vendor's own terms")] = False,
    json: Json = False,
) -> None:
    """Simulate one call: time, traffic, and what limits it."""
    from perfsim._pipeline import simulate, timeline_of
    from perfsim._results.trace import KEPT_SPANS
    from perfsim._tools.unfelt import unfelt

    found = load_kernel(kernel)
    chip = options.chip(hardware, found.home, chip_sets)
    options.check_result_path(out)
    check_writable(out, trace)
    if trace_cores and not (trace or timeline):
        raise InputError("--trace-cores chooses the cores of a timeline. Add --trace FILE.json.")
    cores = parse_lengths(trace_cores.replace(",", "|") + "|" + trace_cores.split(",")[0]) if trace_cores else None
    config, changes = parse_settings(sets or ()), options.chip_changes(chip_sets)
    with progress_bar("Simulating") as progress, guarding(found):
        result = simulate(
            found,
            chip,
            workload,
            config,
            profile=profile,
            exact=exact,
            check=check,
            inputs=inputs,
            seed=seed,
            timeline=cores if isinstance(cores, tuple) else timeline,
            trace=trace,
            progress=progress,
        )
        idle = unfelt(
            found, hardware or found.home, workload, config, changes, profile=profile, inputs=inputs, notes=result.notes
        )
    result = result.model_copy(update={"notes": [*result.notes, *idle]})
    if not timeline:
        # A saved result never runs a kernel file, so it takes the start of its timeline along.
        kept = None if is_built_in(found) or not (out or json) else timeline_of(result, found, KEPT_SPANS)
        result = result.model_copy(update={"timeline": kept})
    if out is not None:
        result.save(out)
    if json:
        show_json(result.to_dict())
        for note in result.notes:
            remark(note)
    else:
        show(f"{display.title(result)}\n{result.why}", *display.tables(result))
    if emit:
        show_config(result, found, json)
    if result.check and not result.check["passed"]:
        options.fail()


@options.with_workload(measurement=False)
def execute(
    kernel: KernelName,
    workload: dict[str, Any],
    hardware: Hardware = None,
    sets: Sets = None,
    chip_sets: ChipSets = None,
    check: Check = False,
    inputs: Inputs = None,
    seed: Seed = 0,
    out: Annotated[
        str | None, Option(metavar="FILE", help="Save `out`, and any other outputs, as .npz or .safetensors")
    ] = None,
    save_inputs: Annotated[str | None, Option(metavar="FILE", help="Save the inputs likewise, as a template")] = None,
    backend: Annotated[str, Option(metavar="NAME", help="numpy, or another that the kernel has")] = "numpy",
    json: Json = False,
) -> None:
    """Run a kernel's numbers on the CPU, with the tiles that it would use on the chip."""
    found = load_kernel(kernel)
    check_writable(out, save_inputs)
    case = read_case(found, workload)
    fields = case.fields()
    chip = options.chip(hardware, found.home, chip_sets) if hardware or chip_sets else None
    config = parse_settings(sets or ())
    done = compute(found, fields, config=config, hardware=chip, inputs=inputs, check=check, backend=backend, seed=seed)
    if save_inputs is not None:
        with guarding(found):
            write_inputs(save_inputs, found, done.workload, done.inputs, fields)
    if out is not None:
        write_arrays(out, done.outputs)
    verdict, gflops = done.check and done.check.to_dict(), done.flops / max(done.seconds, 1e-9) / 1e9
    shapes = done.workload.model_dump(mode="json")
    notes = [*how_read(case.own), *done.notes, *model_notes(case)]
    if json:
        about = {"schema": 1, "kernel": done.kernel, "hardware": done.hardware, "backend": done.backend}
        about |= {"workload": shapes, "config": done.config, "output_shape": list(done.output.shape)}
        about |= {"wall_time_s": done.seconds, "flops": done.flops, "gflops": gflops}
        show_json(about | {"check": verdict, "notes": notes})
        for note in notes:
            remark(note)
    else:
        rows = [
            ("workload", display.describe_workload(shapes)),
            ("config", f"{display.format_settings(done.config)} (as on {done.hardware})"),
            ("output", f"{list(done.output.shape)}" + (f", saved in {out}" if out else "")),
            *([("check", display.describe_check(verdict))] if verdict else []),
            *(("note", note) for note in notes),
        ]
        wall = display.format_time(1e6 * done.seconds)
        show(
            f"{done.kernel} on this CPU ({done.backend}): {wall} of wall time, {gflops:,.3g} GFLOP/s",
            display.Table(rows),
        )
    if verdict and not verdict["passed"]:
        options.fail()
