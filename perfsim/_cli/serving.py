"""`perfsim compare` and `perfsim step`."""

import os
from typing import Annotated, Any

from typer import Option

from hwspecs.support.files import check_writable, write_text
from kernels_ref.interface import load_kernel
from perfsim._cli import options
from perfsim._cli.options import ChipSets, Hardware, Jobs, Json, KernelName, ProfileFile, Seed, Sets, Varies
from perfsim._cli.output import progress_bar, remark, show, show_json
from perfsim._results.result import to_json
from perfsim._tools.tables import parse_settings

Names = list[str] | None


@options.with_workload()
def compare(
    workload: dict[str, Any],
    hardware: Annotated[Names, Option("--hw", "--hardware", metavar="A,B", help="Chips; default: all")] = None,
    kernels: Annotated[Names, Option("--kernel", metavar="A,B", help="Kernels; default: the vendors'")] = None,
    price: Annotated[Names, Option(metavar="CHIP=DOLLARS", help="What one chip costs an hour; repeatable")] = None,
    vary: Varies = None,
    tune: Annotated[bool, Option("--tune", help="Tune each kernel, as far as that needs no rebuild")] = False,
    out: Annotated[
        str | None, Option(metavar="FILE.png", help="Draw it as PNG, SVG or PDF, or save it as .json")
    ] = None,
    jobs: Jobs = None,
    profile: ProfileFile = None,
    json: Json = False,
) -> None:
    """For a model and a load, each chip's best kernel, and whether the model fits. Only attention is timed."""
    from perfsim._tools.serving.compare import compare

    if drawn := out is not None and not out.lower().endswith(".json"):
        os.environ["MPLBACKEND"] = "agg"
        from perfsim._tools.charts import canvas, winners

        canvas.check_chart_path(out)
    check_writable(out)
    with progress_bar("Comparing") as progress:
        found = compare(
            None,
            workload,
            ",".join(hardware) if hardware else None,
            kernels=",".join(kernels) if kernels else None,
            price=parse_settings(price or (), "--price"),
            vary=options.axes(vary),
            tune=tune,
            jobs=jobs,
            profile=profile,
            progress=progress,
        )
    if out and drawn:
        canvas.save(winners.winners(found), out)
    elif out:
        write_text(out, to_json(list(found)) + "\n")
    if json:
        show_json(list(found))
        remark(f"{found.verdict()}\n{found.summary()}")
    else:
        hint = "Add --out FILE.png to draw it." * bool(found.varied and not out)
        show(found.verdict(), found.table(), found.summary(), f"Wrote {out}." if out else hint)


@options.with_workload()
def step(
    kernel: KernelName,
    workload: dict[str, Any],
    hardware: Hardware = None,
    requests: Annotated[str | None, Option(metavar="FILE.csv", help="Draw from these: seq_q and seq_kv")] = None,
    lengths: Annotated[
        str | None, Option(metavar="TEXT", help="Or from `lognormal:MEDIAN:SIGMA`, `uniform:LEAST:MOST` or `fixed:N`")
    ] = None,
    prefill_tokens: Annotated[str, Option(metavar="N", help="The tokens of prompts that a step prefills")] = "0",
    partner: Annotated[
        str | None, Option(metavar="KERNEL", help="For the decodes or the prefills that KERNEL does not take")
    ] = None,
    draws: Annotated[int, Option(metavar="N", help="How many steps to draw")] = 100,
    seed: Seed = 0,
    sets: Sets = None,
    chip_sets: ChipSets = None,
    jobs: Jobs = None,
    profile: ProfileFile = None,
    json: Json = False,
) -> None:
    """Time the attention of a serving step of --batch requests, with decodes and chunks of prefill, over many draws."""
    from perfsim._tools.serving.step import step

    found = load_kernel(kernel)
    with progress_bar("Drawing steps") as progress:
        timed = step(
            found,
            options.chip(hardware, found.home, chip_sets),
            workload,
            parse_settings(sets or ()),
            requests=requests,
            lengths=lengths,
            prefill_tokens=prefill_tokens,
            partner=partner,
            draws=draws,
            seed=seed,
            jobs=jobs,
            profile=profile,
            progress=progress,
        )
    if json:
        show_json(dict(timed))
        remark(timed.summary())
    else:
        show(timed.verdict(), timed.table(), timed.summary())
