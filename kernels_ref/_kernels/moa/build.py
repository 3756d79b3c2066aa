"""Compiling the C kernel on first use, into the user's cache folder."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from hwspecs.support.errors import InputError, Refusal

# A fused multiply-add rounds once where the sequential reference rounds twice.
DEFAULT_FLAGS = "-O2 -fopenacc -ffp-contract=off"
_SECONDS_TO_COMPILE = 300
_LINES_OF_ERROR = 8


def library(flags: Sequence[str] | None = None) -> ctypes.CDLL:
    """The kernel as a loaded library, built with `flags`; by default, with those of PERFSIM_CFLAGS."""
    source = resources.files(__package__).joinpath("decode.c").read_bytes()
    command = [*_compiler(), *(_words("PERFSIM_CFLAGS", DEFAULT_FLAGS) if flags is None else flags)]
    # A new source, compiler or flag gives a new name, so a library is never stale and never rewritten.
    recipe = repr((source, command, Path(command[0]).stat().st_mtime_ns, platform.machine()))
    path = cache_folder() / f"moa-decode-{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    try:
        if not path.exists():
            _compile(source, command, path)
    except OSError as error:
        raise Refusal(
            f"Cannot build the OpenACC kernel in {path.parent}: {error.strerror or error}. "
            "Set PERFSIM_CACHE_DIR to a folder that you can write to."
        ) from None
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise Refusal(f"Cannot load the OpenACC kernel: {error}. Delete {path} to have it built again.") from None


def cache_folder() -> Path:
    """Where built libraries are kept."""
    if folder := os.environ.get("PERFSIM_CACHE_DIR"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser().absolute() / "perfsim"


def _compiler() -> list[str]:
    name, *arguments = _words("PERFSIM_CC", "") or _words("CC", "") or ["gcc"]
    if not (found := shutil.which(name)):
        raise Refusal(
            f"The openacc backend needs a C compiler, but '{name}' was not found. Install gcc, name another "
            "compiler in PERFSIM_CC, or use the numpy backend."
        )
    return [str(Path(found).absolute()), *arguments]


def _words(variable: str, default: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, default))
    except ValueError as error:
        raise InputError(f"{variable} cannot be split into words ({error}). Quote it as for a shell.") from None


def _compile(source: bytes, command: list[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Built aside and renamed, so that a process beside this one sees a whole library or none.
    with tempfile.TemporaryDirectory(prefix=".build-", dir=path.parent) as folder:
        code, draft = Path(folder, "decode.c"), Path(folder, path.name)
        code.write_bytes(source)
        line = [*command, "-shared", "-fPIC", "-o", str(draft), str(code), "-lm"]
        try:
            done = subprocess.run(line, capture_output=True, text=True, errors="replace", timeout=_SECONDS_TO_COMPILE)
            failed, said = done.returncode != 0 or not draft.exists(), done.stderr
        except (subprocess.TimeoutExpired, OSError) as error:
            failed, said = True, str(error)
        if failed:
            raise Refusal(
                f"`{shlex.join(command)}` could not build the OpenACC kernel. Set PERFSIM_CC and PERFSIM_CFLAGS to "
                "a compiler with OpenACC and its flags, or use the numpy backend.\n"
                + "\n".join(said.splitlines()[:_LINES_OF_ERROR])
            )
        draft.replace(path)
