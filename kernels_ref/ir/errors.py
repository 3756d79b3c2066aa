"""Slips in a kernel, reported at the line that made them."""

import math
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from numbers import Real
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from hwspecs.support.errors import InputError, shown, suggestion
from hwspecs.support.ledger import is_own

_LIBRARY = str(Path(__file__).parent.parent) + os.sep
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


@cache
def is_users(file: str) -> bool:
    """Whether some code is the user's own: not Python's, not perfsim's, and not that of an installed package."""
    path = Path(os.path.realpath(file))
    installed = {"site-packages", "dist-packages"} & {*path.parts, *Path(file).parts}
    # Compiled extensions name source files that are not there.
    generated = file.startswith("<") or (path.suffix != ".py" and not path.exists())
    return not (generated or installed or is_own(path) or path.is_relative_to(Path(os.__file__).resolve().parent))


def source_of(function: Callable[..., Any]) -> str:
    """The file and line where a function is defined."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else repr(function)


def blamed(error: BaseException, otherwise: str = "") -> BaseException:
    """Whatever stopped a user's code, as a `KernelError` at its line. Any other error is returned as it is.

    `otherwise` starts the message of an error that passed through none of the user's lines.
    """
    if isinstance(error, InputError | KeyboardInterrupt):
        return error
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    lines = [f"{file}:{line}" for file, line in frames if is_users(file)]
    what = f"{type(error).__name__}: {error}".removesuffix(": ")
    if isinstance(error, SyntaxError) and error.filename and is_users(error.filename):
        lines, what = [f"{error.filename}:{error.lineno}"], f"SyntaxError: {error.msg}"
    if isinstance(error, SystemExit):
        what = f"the kernel calls sys.exit({shown(error.code)}). To turn a call down, raise Refusal with the reason."
    if lines or (otherwise and not isinstance(error, MemoryError)):
        return KernelError(f"{lines[-1] if lines else otherwise}: {what}")
    return error


@contextmanager
def blaming(otherwise: str = "") -> Iterator[None]:
    """Around anything that may run a user's code: what goes wrong inside is `blamed`."""
    try:
        with _staying() if otherwise and threading.current_thread() is threading.main_thread() else nullcontext():
            yield
    except BaseException as error:
        if (found := blamed(error, otherwise)) is error:
            raise
        raise found from error


@contextmanager
def _staying() -> Iterator[None]:
    """Left alone, os._exit would end a command with no word, and perhaps with a status of 0."""
    leave, process = os._exit, os.getpid()

    def stay(status: int) -> NoReturn:
        if os.getpid() != process:  # one that the kernel has forked
            leave(status)
        raise SystemExit(status)

    os._exit = stay
    try:
        yield
    finally:
        os._exit = leave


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
