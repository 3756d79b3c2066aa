"""Finding a kernel by its name, or in a user's file."""

import importlib
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from hwspecs.support.errors import InputError, shown, suggestion, unknown
from hwspecs.support.files import digest_of_files, read_text
from kernels_ref._calls.fingerprint import code_digest
from kernels_ref._calls.kernel_files import KernelFile, imported_files, run_file
from kernels_ref._kernel import Kernel
from kernels_ref._marks import SHARED_MARKS, Generation, Mark

# The module of `_kernels` that holds each, as KERNEL. It is imported on first use.
_BUILT_IN = {
    "flash": "flash.plan",
    "unfused": "unfused.plan",
    "moa-decode": "moa.plan",
    "tt-decode": "tenstorrent.decode",
    "tt-prefill": "tenstorrent.prefill",
    "fa2": "nvidia.fa2",
    "fa3": "nvidia.fa3",
    "fa4": "nvidia.fa4",
    "trtllm-gen": "nvidia.trtllm",
    "flashinfer": "nvidia.flashinfer",
    "flashmla": "nvidia.flashmla",
    "moonmath": "amd.moonmath",
    "aiter-v3": "amd.aiter_v3",
    "amd-decode": "amd.decode",
    "typhoon-mla": "typhoon.plan",
    "mqa-logits": "logits.plan",
    "top-k": "top_k.plan",
}

KernelLike = Kernel | str


class _Origin(NamedTuple):
    """A kernel's file, the name that it was asked for by, and its `code_digest` before it first ran."""

    file: KernelFile
    name: str
    digest: str


_origins: WeakKeyDictionary[Kernel, _Origin] = WeakKeyDictionary()


def kernel_names() -> list[str]:
    """The names of the built-in kernels."""
    return list(_BUILT_IN)


def load_kernel(kernel: KernelLike) -> Kernel:
    """A built-in kernel by name, or "FILE.py:NAME". A kernel file is code, and loading it runs it."""
    if isinstance(kernel, Kernel):
        return kernel
    if match := re.fullmatch(r"(.+\.py)(?::(.*))?", str(kernel).strip()):
        path = Path(match[1]).expanduser()
        return _from_source(str(path.resolve()), read_text(path), match[2] or "", afresh=True)
    name = str(kernel).strip().lower().replace("_", "-")
    if name not in _BUILT_IN:
        raise unknown("kernel", kernel, _BUILT_IN)
    found: Kernel = importlib.import_module(f"kernels_ref._kernels.{_BUILT_IN[name]}").KERNEL
    return found


def is_built_in(kernel: Kernel) -> bool:
    return kernel.name in _BUILT_IN and load_kernel(kernel.name) is kernel


def declared_generation(name: str, kernel: Kernel | None = None) -> Generation:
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
    if origin := _origins.get(kernel):
        return partial(_from_source, origin.file.path, origin.file.source, origin.name)
    return partial(load_kernel, kernel.name if is_built_in(kernel) else kernel)


def fingerprint(kernel: Kernel) -> str:
    """Text that changes when a user's kernel does: its code, its constants, its file, or a module that it imports."""
    if origin := _origins.get(kernel):
        return origin.digest + origin.file.digest
    if is_built_in(kernel):
        return ""
    # The file that defines it is left out: that is often the script that sweeps it, whose grid may grow.
    return code_digest(kernel) + digest_of_files(imports_of(kernel))


def imports_of(kernel: Kernel) -> set[Path]:
    """The files of the user's own modules that a kernel's file imports."""
    if origin := _origins.get(kernel):
        return set(origin.file.imports)
    code = getattr(kernel.plan, "__code__", None)
    return imported_files(Path(code.co_filename)) if code and not is_built_in(kernel) else set()


def _from_source(path: str, source: str, name: str, afresh: bool = False) -> Kernel:
    file = run_file(path, source, afresh)
    kernel = _member(path, vars(file.module), name)
    if kernel not in _origins or _origins[kernel].file is not file:
        _origins[kernel] = _Origin(file, name, code_digest(kernel))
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
