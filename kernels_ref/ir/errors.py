"""Slips in a kernel, reported at the line that made them."""

import math
import sys
from collections.abc import Collection
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any

from hwspecs.support.errors import InputError, shown, suggestion

_LIBRARY = str(Path(__file__).parent.parent)
_MACHINERY = tuple(str(Path(_LIBRARY, folder)) for folder in ("ir", "_frontends", "_executor", "_calls"))


class KernelError(InputError):
    """A slip in a kernel's body or plan. The message starts with the file and line."""


class Deadlock(KernelError):
    """Work items wait for messages that never come. The message says who waits for whom."""


def caller() -> str:
    """The kernel's own line: the nearest one outside the library, or else outside its machinery."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame and frame.f_code.co_name not in ("run_body", "run_plan"):
        file = frame.f_code.co_filename
        if not file.startswith(_LIBRARY) and not file.endswith(("contextlib.py", "dataclasses.py", "<string>")):
            return f"{file}:{frame.f_lineno}"
        if found is None and file.startswith(_LIBRARY) and not file.startswith(_MACHINERY):
            found = f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return found or "the kernel"


def slip(message: str) -> KernelError:
    """An error at the kernel's current line."""
    return KernelError(f"{caller()}: {message}")


def blamed(error: Exception) -> Exception:
    """A Python error inside a user's kernel as a `KernelError`; any other is returned as it is."""
    trace, line = error.__traceback__, None
    while trace:
        file = trace.tb_frame.f_code.co_filename
        if not file.startswith((_LIBRARY, sys.prefix, sys.base_prefix, "<")):
            line = f"{file}:{trace.tb_lineno}"
        trace = trace.tb_next
    if line is None or isinstance(error, InputError):
        return error
    return KernelError(f"{line}: {type(error).__name__}: {error}")


def check_choice(what: str, value: object, known: Collection[str]) -> None:
    if not isinstance(value, str) or value not in known:
        raise slip(f"unknown {what} {shown(value)}. {suggestion(value, known)}")


def integer(name: str, value: Any, least: float = 0) -> int:
    """A count as an int. NumPy's integers serve too, and so does the 32.0 of 64 / 2."""
    if type(value) is not int:
        if not (isinstance(value, Real) and float(value).is_integer()):
            raise slip(f"{name} is {shown(value)}, but should be a whole number.")
        value = int(value)  # type: ignore[call-overload]
    if value < least:
        raise slip(f"{name} is {value}, but should be {least} or more.")
    return int(value)


def check_at_least(least: int, **values: float) -> None:
    for name, value in values.items():
        if not least <= value < math.inf:
            raise slip(f"{name} is {shown(value)}, but should be {least} or more.")
