"""Running a user's kernel file, and keeping track of the user's own modules that it imports."""

import ast
import hashlib
import importlib
import itertools
import sys
import types
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hwspecs.support.files import digest_of_files
from hwspecs.support.ledger import PACKAGES, note_input
from kernels_ref.ir.errors import blaming, is_users


@dataclass(frozen=True, eq=False)
class KernelFile:
    """A file that has been run. `imports` had the digest `imports_digest` then."""

    path: str
    source: str
    module: types.ModuleType
    imports: frozenset[Path]
    imports_digest: str

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.source + self.imports_digest).encode()).hexdigest()


_files: dict[str, KernelFile] = {}
# The user's modules that the last file brought in. The next one may have others of the same names, or edited ones.
_brought: list[str] = []


def run_file(path: str, source: str, afresh: bool) -> KernelFile:
    """A file is run once for each text that it has had; `afresh`, also when a module that it imports has changed."""
    name = "_perfsim_kernel_" + hashlib.sha256((path + source).encode()).hexdigest()[:16]
    file = _files.get(name)
    if file is None or (afresh and digest_of_files(file.imports) != file.imports_digest):
        file = _files[name] = _run(name, path, source)
    for imported in file.imports:
        note_input(imported)
    return file


def _run(name: str, path: str, source: str) -> KernelFile:
    while _brought:
        sys.modules.pop(_brought.pop(), None)
    importlib.invalidate_caches()
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    before, folder = set(sys.modules), str(Path(path).parent)
    sys.path.append(folder)
    # Python trusts cached bytecode while its source keeps its size and second, as it may after a quick edit.
    cached, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with blaming(path):
            exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.dont_write_bytecode = cached
        with suppress(ValueError):
            sys.path.remove(folder)
        files = {
            key: str(getattr(sys.modules[key], "__dict__", {}).get("__file__")) for key in set(sys.modules) - before
        }
        own = {key: Path(file) for key, file in files.items() if file.endswith(".py") and is_users(file)}
        # A folder with no __init__.py has no file, but holds on to the modules in it.
        _brought.extend({*own, *(key for key in files if any(inner.startswith(f"{key}.") for inner in own))})
    imports = frozenset({*own.values(), *imported_files(Path(path))})
    return KernelFile(path, source, module, imports, digest_of_files(imports))


def imported_files(file: Path) -> set[Path]:
    """The user's files that a file's import statements lead to, wherever they stand in it, and so on from those."""
    roots = [file.parent, *(Path(folder) for folder in sys.path if is_users(str(Path(folder, "any.py"))))]
    found, pending = {file.resolve()}, [file.resolve()]
    while pending:
        fresh = {
            own.resolve() for own in set(_named(pending.pop(), roots)) if own.is_file() and is_users(str(own))
        } - found
        found |= fresh
        pending += fresh
    return found - {file.resolve()}


def _named(file: Path, roots: list[Path]) -> Iterator[Path]:
    """Each place where a module that a file imports could be."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # a notebook's cell has no file, and a broken module fails when it runs
        return
    for node in ast.walk(tree):
        if not isinstance(node, ast.Import | ast.ImportFrom):
            continue
        package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
        for alias in node.names:
            parts = f"{package}.{alias.name}".strip(".").split(".")
            for folder in file.parents[level - 1 : level] if level else roots * (parts[0] not in PACKAGES):
                for name in itertools.accumulate(parts, "{}/{}".format):
                    yield from (folder / f"{name}.py", folder / name / "__init__.py")
