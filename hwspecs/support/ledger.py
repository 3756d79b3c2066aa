"""The files of one command, kept so that no output replaces an input, another output, or another command's work."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path

from hwspecs.support.errors import InputError

FilePath = str | os.PathLike[str]

PACKAGES = ("hwspecs", "kernels_ref", "perfsim")
_OWN_FOLDERS = tuple(Path(__file__).resolve().parents[2] / package for package in PACKAGES)


@dataclass
class _Ledger:
    inputs: dict[Path, str] = field(default_factory=dict)
    """By real path, each with its name as it was given."""
    outputs: dict[Path, str] = field(default_factory=dict)
    written: set[Path] = field(default_factory=set)
    locks: ExitStack = field(default_factory=ExitStack)


_ledger: ContextVar[_Ledger | None] = ContextVar("ledger", default=None)
_listeners: ContextVar[tuple[set[Path], ...]] = ContextVar("listeners", default=())


@contextmanager
def one_command() -> Iterator[None]:
    """All that is read and written inside is one command's. Inside another, it is part of that one."""
    if _ledger.get() is not None:
        yield
        return
    token = _ledger.set(ledger := _Ledger())
    try:
        with ledger.locks:
            yield
    finally:
        _ledger.reset(token)


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """A set that gains the real path of each of the user's files that is read inside."""
    found: set[Path] = set()
    token = _listeners.set((*_listeners.get(), found))
    try:
        yield found
    finally:
        _listeners.reset(token)


def note_input(path: FilePath) -> None:
    if (real := _real(path)) is None or is_own(real):
        return
    for listener in _listeners.get():
        listener.add(real)
    if (ledger := _ledger.get()) and real not in ledger.written:
        ledger.inputs.setdefault(real, str(path))
        if output := _among(real, ledger.outputs):
            raise _overwrites(output, path)


def claim_outputs(*paths: FilePath) -> None:
    """Each of these is a different output. They are this command's until it ends."""
    if (ledger := _ledger.get()) is None:
        with one_command():
            return claim_outputs(*paths)
    together: dict[Path, str] = {}
    for path in paths:
        if (real := _real(path)) is None:
            continue
        if given := _among(real, ledger.inputs):
            raise _overwrites(path, given)
        others = {own: name for own, name in ledger.outputs.items() if Path(name) != Path(path)} | together
        if other := _among(real, others):
            raise InputError(f"The outputs {other} and {path} are the same file. Give each a file of its own.")
        together[real] = str(path)
        if real not in ledger.outputs:
            ledger.locks.enter_context(_locked(real, path))
            ledger.outputs[real] = str(path)


def note_written(path: FilePath) -> None:
    """A command may read back what it has written."""
    if (ledger := _ledger.get()) and (real := _real(path)):
        ledger.written.add(real)


def is_own(file: Path) -> bool:
    """Whether a file ships with these packages."""
    return any(file.is_relative_to(folder) for folder in _OWN_FOLDERS)


def unused_name(path: FilePath, pattern: str = "{stem}-{n}{suffix}") -> Path:
    """The first name beside `path` that is free. `pattern` takes its stem and suffix, and a number from 2 up."""
    given = Path(path)
    names = (given.with_name(pattern.format(stem=given.stem, suffix=given.suffix, n=n)) for n in itertools.count(2))
    return next(name for name in names if not os.path.lexists(name.expanduser()))


def _real(path: FilePath) -> Path | None:
    """None for a pipe or a device, which holds nothing that could be lost."""
    given = Path(path).expanduser()
    return None if given.exists() and not given.is_file() else Path(os.path.realpath(given))


def _among(real: Path, files: dict[Path, str]) -> str:
    for other, name in files.items():
        with suppress(OSError):  # one of them is yet to be written
            if other == real or other.samefile(real):
                return name
    return ""


def _overwrites(output: FilePath, given: FilePath) -> InputError:
    return InputError(
        f"The output {output} would overwrite the input {given}. Give the output another name, such as "
        f"{unused_name(output)}."
    )


@contextmanager
def _locked(real: Path, path: FilePath) -> Iterator[None]:
    from filelock import FileLock, Timeout

    # An output is replaced as a whole, so the lock is on a file beside it. The system frees it if we are killed.
    marker = real.with_name(f".{real.name[:200]}.lock")
    lock = FileLock(marker, timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another command is writing {path}. Wait until it ends, or give another name, such as {unused_name(path)}."
        ) from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            marker.unlink()
        lock.release()
