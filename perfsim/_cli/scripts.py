"""`perfsim triton`."""

import os
import runpy
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from hwspecs.support.errors import shown
from hwspecs.support.files import read_text, write_text
from kernels_ref.ir.errors import KernelError, blamed
from perfsim._cli import options
from perfsim._cli.options import ChipSets, Json, ProfileFile
from perfsim._cli.output import remark, show, show_json
from perfsim._results import display
from perfsim._results.result import Result, to_json


def triton(
    script: Annotated[str, Argument(metavar="SCRIPT.py", help="What you would run on a GPU")],
    arguments: Annotated[list[str] | None, Argument(metavar="[-- ARGS]", help="The script's own arguments")] = None,
    hardware: Annotated[str, Option("--hw", metavar="CHIP", help="A name from `perfsim hw`, or a chip file")] = "h100",
    values: Annotated[bool, Option(help="Compute the floats too. Production shapes need --no-values")] = True,
    cache: Annotated[str, Option(metavar="cold|warm", help="What each launch finds in the caches")] = "cold",
    chip_sets: ChipSets = None,
    profile: ProfileFile = None,
    exact: Annotated[bool, Option("--exact", help="Play every operation")] = False,
    emit: Annotated[bool, Option("--emit", help="Print each autotuner's best config as a triton.Config")] = False,
    out: Annotated[str | None, Option(metavar="FILE.json", help="Save the results, for `plot` and `report`")] = None,
    json: Json = False,
) -> None:
    """Run a script with no GPU, and report each Triton launch: bytes, occupancy and time."""
    from perfsim._tools.capture import capture

    read_text(script)  # so that no output replaces it
    chip, results = options.chip(hardware, hardware, chip_sets), list[Result]()
    options.check_result_path(out)
    try:
        with capture(chip, values, cache, profile=profile, exact=exact) as results, _as_main(script, arguments or []):
            failure = _run(script)
    except Exception:
        if results:  # what was launched before the script stopped still holds
            _report(results, emit, out, json)
        raise
    if results or not failure:
        _report(results, emit, out, json)
    if failure:
        remark(f"The script failed: {failure}")
        options.fail()


@contextmanager
def _as_main(script: str, arguments: list[str]) -> Iterator[None]:
    argv, path, folder = sys.argv, sys.path.copy(), Path.cwd()
    sys.argv = [script, *arguments]
    sys.path.insert(0, str(Path(script).expanduser().resolve().parent))
    try:
        yield
    finally:
        sys.argv, sys.path[:] = argv, path
        os.chdir(folder)


def _run(script: str) -> str:
    """Returns how a check of the script's own failed, if one did."""
    try:
        runpy.run_path(str(Path(script).expanduser().absolute()), run_name="__main__")
    except SystemExit as stop:
        return "" if stop.code in (None, 0) else f"it called sys.exit({shown(stop.code)})."
    except AssertionError as error:
        return str(blamed(error, script))
    except Exception as error:
        found, root = blamed(error, script), _root(error)
        # Triton gives the reason for a slip in an inner function only at the end of a chain of errors.
        if isinstance(found, KernelError) and str(root) not in str(found):
            found = KernelError(f"{found}\nIts cause is {type(root).__name__}: {root}")
        raise found from None
    return ""


def _root(error: BaseException) -> BaseException:
    return _root(error.__cause__) if error.__cause__ else error


def _report(results: list[Result], emit: bool, out: str | None, json: bool) -> None:
    listed = [result.to_dict() for result in results]
    if out is not None:
        write_text(out, to_json(listed) + "\n")
    if not results:
        remark("The script launched no Triton kernel.")
    if json:
        show_json(listed)
        for note in dict.fromkeys(note for result in results for note in result.notes):
            remark(note)
    elif results:
        show(*_described(results))
    if emit:
        (remark if json else show)("\n" + "\n".join(dict.fromkeys(_emitted(results))))


def _described(results: Sequence[Result]) -> Iterator[Any]:
    """Each launch in full, but those that repeat only once; and then all of them in one table."""
    firsts: dict[str, Result] = {}
    times: Counter[str] = Counter()
    for result in results:
        firsts.setdefault(key := result.model_dump_json(exclude={"notes", "tuning", "timeline"}), result)
        times[key] += 1
    for result in firsts.values():
        yield from (f"{display.title(result)}\n{result.why}", *display.tables(result))
    if len(results) > 1:
        rows = [
            [
                own.kernel,
                own.bound,
                str(times[key]),
                display.format_time(own.time_us),
                f"{own.numbers()['dram_bytes']:,}",
            ]
            for key, own in firsts.items()
        ]
        yield display.Table(rows, ["kernel", "bound by", "launches", "time of each", "DRAM bytes of each"], left=2)
        yield f"{len(results):,} launches take {display.format_time(sum(own.time_us for own in results))} in all."


def _emitted(results: Sequence[Result]) -> Iterator[str]:
    tuned = [(own.kernel, own.tuning["ranking"][0]["config"]) for own in results if own.tuning]
    for kernel, config in tuned or [(own.kernel, own.config) for own in results]:
        given = {name: config[name] for name in ("num_warps", "num_stages", "num_ctas", "maxnreg") if name in config}
        constants = {name: value for name, value in config.items() if name not in given}
        yield f"triton.Config({', '.join([repr(constants), *(f'{k}={v}' for k, v in given.items())])})  # {kernel}"
