"""The options that commands share."""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from hwspecs.interface import Chip, load_chip
from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import check_writable
from kernels_ref.problems.workload import Workload, field_name
from perfsim._tools.tables import parse_settings

KernelName = Annotated[str, Argument(metavar="KERNEL", help="A name from `perfsim kernels`, or FILE.py:NAME")]
Hardware = Annotated[
    str | None,
    Option(
        "--hw", "--hardware", metavar="CHIP", help="A name from `perfsim hw`, or a file; default: the kernel's home"
    ),
]
Sets = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="A kernel config key; repeatable")]
ChipSets = Annotated[
    list[str] | None, Option("--hw-set", metavar="PATH=VALUE", help='Change the chip, as in dram.bandwidth="2 TB/s"')
]
Varies = Annotated[list[str] | None, Option("--vary", metavar="KEY=A,B,C", help="An axis of the grid; repeatable")]
ProfileFile = Annotated[
    str | None, Option("--profile", metavar="FILE", help="Fitted constants from `calibrate`, or `datasheet` for none")
]
Json = Annotated[bool, Option("--json", help="Print JSON")]
Jobs = Annotated[int | None, Option("--jobs", "-j", metavar="N", help="Processes; default: every core")]
Inputs = Annotated[
    str | None,
    Option("--inputs", metavar="FILE", help="Your own arrays, .npz or .safetensors, which also give the shapes"),
]
Seed = Annotated[int, Option(metavar="N", help="For what is drawn at random")]

_WORKLOAD = {name: field.description for name, field in Workload.model_fields.items()} | {
    "cur_pos": "Tenstorrent's spelling of seq_kv: one less, so -1 is idle",
    "own_tokens": "seq_kv less the shared prefix",
    "window": "A query sees at most this many latest keys; `off` drops a model's window",
    "top_k": "A query attends to at most this many selected keys; `off` makes a sparse model dense",
    "attention_chunk": "A query sees only the keys of its chunk of this length; `off` drops a model's chunks",
    "softcap": "A tanh cap on scores; `off` drops a model's cap",
}
_MODEL = {
    "model": "Fill in heads, widths and scale: a name from `perfsim models`, a config.json or its folder, or a hub id",
    "tp": "Take one of this many devices' share of the heads",
    "layer": "The model's layer, from 0; default: the first that can see all keys",
    "mla_form": "For an MLA model: absorbed (default), as servers decode, or expanded, as they prefill",
    "params": "The model's parameters, as in 70B; the built-in models know theirs",
    "weight_dtype": "The type of its weights; default: as a built-in model is released, or bf16",
}
_MEASUREMENT = {
    "cache": "cold (default), or warm: what an equal call left is still cached",
    "timing": "kernel (default); graph or host add the cost of a graph replay or a host call",
}
_OwnFields = Annotated[
    list[str] | None,
    Option(
        "--field",
        metavar="KEY=VALUE",
        help="Any workload field, such as one that a kernel file adds; repeatable",
        rich_help_panel="Workload",
    ),
]
Command = Callable[..., None]


def with_workload(*, measurement: bool = True) -> Callable[[Command], Command]:
    """Give a command a flag for each workload field. They reach it as one dict, `workload`."""
    panels: dict[str, Any] = {"Workload": _WORKLOAD, "Model": _MODEL} | (
        {"Measurement": _MEASUREMENT} if measurement else {}
    )
    flags = [_flag(name, text, panel) for panel, fields in panels.items() for name, text in fields.items()]
    by_name = inspect.Parameter("own_fields", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_OwnFields)

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def gathered(**arguments: Any) -> None:
            given = {flag.name: arguments.pop(flag.name) for flag in flags}
            for key, value in parse_settings(arguments.pop(by_name.name) or (), "--field").items():
                if given.get(name := field_name(key)) is not None:
                    raise InputError(f"{name} is given twice, once by --field. Keep one.")
                given[name] = value
            command(workload={name: value for name, value in given.items() if value is not None}, **arguments)

        own = [
            p.replace(kind=p.KEYWORD_ONLY)
            for p in inspect.signature(command).parameters.values()
            if p.name != "workload"
        ]
        gathered.__signature__ = inspect.Signature([*own, *flags, by_name])  # type: ignore[attr-defined]
        gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *flags, by_name)}
        return gathered

    return decorate


def _flag(name: str, text: str | None, panel: str) -> inspect.Parameter:
    dashed = name.replace("_", "-")
    annotation: Any
    if name in Workload.model_fields and Workload.model_fields[name].annotation is bool:
        annotation = Annotated[bool | None, Option(f"--{dashed}/--no-{dashed}", help=text, rich_help_panel=panel)]
    else:
        words = name.endswith("dtype") or name in ("layout", "model", "mla_form", "cache", "timing")
        annotation = Annotated[
            str | None, Option(f"--{dashed}", metavar="NAME" if words else "N", help=text, rich_help_panel=panel)
        ]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def chip_changes(texts: Iterable[str] | None) -> dict[str, Any]:
    return {path: value.strip("\"'") for path, value in parse_settings(texts or (), "--hw-set").items()}


def chip(name: str | None, home: str, changes: Iterable[str] | None) -> Chip:
    return load_chip(name or home, chip_changes(changes))


def axes(texts: Iterable[str] | None) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for text in texts or ():
        key, _, listed = text.partition("=")
        values = [value.strip().strip("\"'") for value in listed.split(",") if value.strip()]
        if not (key.strip() and values):
            raise InputError(f"--vary has {shown(text)}, but takes KEY=A,B,C.")
        found.setdefault(key.strip(), []).extend(values)
    return found


def check_result_path(path: str | None) -> None:
    if path is not None:
        if not path.lower().endswith(".json"):
            raise InputError(f"A result is saved as JSON, so {path} should end in .json. For a table, use `sweep`.")
        check_writable(path)


def fail() -> None:
    """End with the status of a failed check or claim."""
    raise typer.Exit(1)
