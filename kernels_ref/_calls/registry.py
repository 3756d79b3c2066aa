"""Finding a kernel by its name, or in a user's file."""

import hashlib
import importlib
import re
import sys
import types
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from hwspecs.support.errors import InputError, shown, suggestion, unknown
from hwspecs.support.files import read_text
from kernels_ref._kernel import Kernel
from kernels_ref._marks import SHARED_MARKS, Generation, Mark
from kernels_ref.ir.errors import KernelError, blamed

# The module of `_kernels` that holds each, as KERNEL. It is imported on first use.
_BUILT_IN = {
    "flash": "flash.plan",
    "unfused": "unfused.plan",
    "moa-decode": "moa.plan",
    "tt-decode": "tenstorrent.decode",
    "tt-prefill": "tenstorrent.prefill",
    "fa2": "nvidia.fa2",
    "fa3": "nvidia.fa3",
    "flashinfer": "nvidia.flashinfer",
    "flashmla": "nvidia.flashmla",
    "moonmath": "amd.moonmath",
    "aiter-v3": "amd.aiter_v3",
    "typhoon-mla": "typhoon.plan",
    "mqa-logits": "logits.plan",
}

KernelLike = Kernel | str

# The file, its text, and the name that each kernel from a file was asked for by.
_origins: WeakKeyDictionary[Kernel, tuple[str, str, str]] = WeakKeyDictionary()


def kernel_names() -> list[str]:
    """The names of the built-in kernels."""
    return list(_BUILT_IN)


def load_kernel(kernel: KernelLike) -> Kernel:
    """A built-in kernel by name, or "FILE.py:NAME". A kernel file is code, and loading it runs it."""
    if isinstance(kernel, Kernel):
        return kernel
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", str(kernel).strip()):
        path = Path(match[1]).expanduser()
        return _from_source(str(path.resolve()), read_text(path), match[2] or "")
    name = str(kernel).strip().lower().replace("_", "-")
    if name not in _BUILT_IN:
        raise unknown("kernel", kernel, _BUILT_IN)
    found: Kernel = importlib.import_module(f"kernels_ref._kernels.{_BUILT_IN[name]}").KERNEL
    return found


def is_built_in(kernel: Kernel) -> bool:
    return kernel.name in _BUILT_IN and load_kernel(kernel.name) is kernel


def declared_generation(name: str, kernel: Kernel) -> Generation:
    """What a kernel says of a generation; or else, as any kernel may run another's code, a built-in one."""
    return next((own.generations[name] for own in _declaring(kernel) if name in own.generations), Generation())


def declared_mark(name: str, kernel: Kernel | None = None) -> Mark:
    """The same for a mark."""
    if name in SHARED_MARKS:
        return SHARED_MARKS[name]
    return next((own.marks[name] for own in _declaring(kernel) if name in own.marks), Mark())


def _declaring(kernel: Kernel | None) -> Iterator[Kernel]:
    return chain([kernel] if kernel else [], map(load_kernel, _BUILT_IN))


def portable(kernel: Kernel) -> Callable[[], Kernel]:
    """A function that gives the kernel in another process, which need not see its file."""
    if kernel in _origins:
        return partial(_from_source, *_origins[kernel])
    return partial(load_kernel, kernel.name if is_built_in(kernel) else kernel)


def source_text(kernel: Kernel) -> str:
    """The text of the file that a kernel was loaded from, if it was."""
    return _origins[kernel][1] if kernel in _origins else ""


def _from_source(path: str, source: str, name: str) -> Kernel:
    kernel = _member(path, vars(_module(path, source)), name)
    _origins[kernel] = path, source, name
    return kernel


def _member(path: str, members: dict[str, Any], name: str) -> Kernel:
    kernels = {key: value for key, value in members.items() if isinstance(value, Kernel)}
    by_name = {kernel.name: kernel for kernel in kernels.values()} | kernels
    if name in by_name:
        return by_name[name]
    if not name and len(kernels) == 1:
        return next(iter(kernels.values()))
    if name in members:
        raise InputError(f"{path}: {name} is {shown(members[name])}, not a Kernel. {suggestion(name, kernels)}")
    raise InputError(f"{path} defines no Kernel called '{name}'. {suggestion(name, kernels)}")


def _module(file: str, source: str) -> types.ModuleType:
    # Named after its content, so that an edited file is run again and an unchanged one is not.
    name = "_perfsim_kernel_" + hashlib.sha256((file + source).encode()).hexdigest()[:16]
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        sys.path.append(folder := str(Path(file).parent))
        try:
            exec(compile(source, file, "exec"), vars(module))
        except BaseException as error:
            del sys.modules[name]
            if isinstance(error, SyntaxError):
                raise KernelError(f"{error.filename}:{error.lineno}: SyntaxError: {error.msg}") from None
            raise (blamed(error) if isinstance(error, Exception) else error) from None
        finally:
            sys.path.remove(folder)
    return sys.modules[name]
