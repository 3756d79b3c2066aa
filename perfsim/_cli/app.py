"""The commands, and how each ends."""

import functools
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from hwspecs.support.errors import InputError
from hwspecs.support.ledger import one_command
from kernels_ref.ir.errors import blaming
from perfsim._cli import accuracy, charts, claims, describe, explore, run, scripts, serving
from perfsim._cli.output import only_json
from perfsim._results.display import printable
from perfsim._tools import interrupts

BAD_INPUT = 2

app = typer.Typer(
    help="Run attention kernels tile by tile on modelled chips: outputs, counted bytes and predicted time.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"perfsim {version('perfsim')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_version, help="Print the version")] = False,
) -> None:
    pass


def _ending_cleanly(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        try:
            with one_command(), blaming(), only_json() if arguments.get("json") else nullcontext():
                command(**arguments)
        except (InputError, MemoryError) as error:
            interrupts.check()
            message = str(error) if isinstance(error, InputError) else "Out of memory. Use a smaller shape."
            print(f"Error: {printable(message)}", file=sys.stderr)
            raise typer.Exit(BAD_INPUT) from None

    return guarded


_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "exec": run.execute,
    "compare": serving.compare,
    "step": serving.step,
    "sweep": explore.sweep,
    "tune": explore.tune,
    "triton": scripts.triton,
    "plot": charts.plot,
    "report": charts.report,
    "claims": claims.claims,
    "validate": accuracy.validate,
    "calibrate": accuracy.calibrate,
    "measure": accuracy.measure,
    "hw": describe.hardware,
    "kernels": describe.kernels,
    "models": describe.models,
}
for _name, _command in _COMMANDS.items():
    app.command(_name)(_ending_cleanly(_command))
