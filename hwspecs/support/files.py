"""Reading the files that people bring, and writing files whole or not at all."""

import codecs
import hashlib
import json
import os
import re
import stat
import tomllib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from hwspecs.support.errors import InputError, shown
from hwspecs.support.ledger import FilePath as FilePath
from hwspecs.support.ledger import claim_outputs, note_input, note_written, one_command
from hwspecs.support.units import format_bytes

MAX_DOCUMENT_BYTES = 4 * 2**20
MAX_NESTING = 32
MAX_VALUES = 500_000

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: FilePath, limit: int = MAX_DOCUMENT_BYTES, *, to_update: bool = False) -> str:
    """A file's text with plain newlines, whether it was saved as UTF-8, UTF-16, UTF-32 or Windows-1252.

    The file is an input, which this command may not write, unless it is read `to_update` it.
    """
    try:
        with Path(path).expanduser().open("rb") as file:
            raw = file.read(limit + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {path}: {reason}. Check the path.") from None
    if not to_update:
        note_input(path)
    if len(raw) > limit:
        raise InputError(f"{path} is larger than the limit of {format_bytes(limit)}. Split or trim it.")
    for encoding in _encodings(raw):
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{path} is not a text file. Save it as UTF-8 text.")


def _encodings(raw: bytes) -> tuple[str, ...]:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return (encoding,)
    if b"\0" in raw[:2]:  # UTF-16 with no mark
        return ("utf-16-be" if raw[0] == 0 else "utf-16-le",)
    return ("utf-8", "cp1252")


def read_document(path: FilePath, default: str = ".toml", limit: int = MAX_DOCUMENT_BYTES) -> Any:
    """The content of a TOML, YAML or JSON file. Its suffix gives the format, or else `default`."""
    suffix = Path(path).suffix.lower()
    parse = _PARSERS.get(suffix, _PARSERS[default])
    text = read_text(path, limit)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    try:
        content = parse(text)
        _check_size(content, max(MAX_VALUES, limit // 8))
    except RecursionError:
        raise InputError(f"{path} is nested more than {MAX_NESTING} deep. Flatten it.") from None
    except ValueError as error:
        raise InputError(f"{path} cannot be read: {str(error)[:400]}") from None
    return content


def read_table(path: FilePath, default: str = ".toml") -> dict[str, Any]:
    """As `read_document`, for a file whose top level must be keys and values."""
    content = read_document(path, default)
    if not isinstance(content, dict):
        raise InputError(f"{path} holds {shown(content)}, but should hold keys and values.")
    return content


def beside(document: Path, name: str) -> str:
    """A chip's or kernel's file may lie beside the document that names it. Any other name comes back as it is."""
    file = name.partition(".py:")[0] + ".py" if ".py:" in name else name
    with suppress(OSError):
        if "." in file and (document.parent / file).is_file():
            return str(document.parent / name)
    return name


def digest_of_files(files: Iterable[Path]) -> str:
    """Of their contents alone, so that a folder may move."""
    digests = set()
    for file in files:
        with suppress(OSError):
            digests.add(hashlib.sha256(file.read_bytes()).hexdigest())
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()


def check_version(data: dict[str, Any], newest: int, where: object) -> None:
    """Refuse a file that a later release wrote. A file with no `schema` is taken as version 1."""
    version = data.get("schema", 1)
    if re.fullmatch(r"[1-9]\d{0,3}(\.0)?", shown(version).strip("'")):  # as a spreadsheet or another tool may write it
        version = data["schema"] = int(float(version))
    if type(version) is not int or version < 1:
        raise InputError(f"{where} has schema {shown(version)}, but that should be a plain number, such as 1.")
    if version > newest:
        raise InputError(
            f"{where} has schema {shown(version)}, but this perfsim reads up to {newest}. Upgrade perfsim."
        )


def _unique(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    table: dict[Any, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {shown(key)} appears twice. Keep one.")
        table[key] = value
    return table


def _parse_yaml(text: str) -> Any:
    import yaml

    try:
        # Checked as events, before anything is built: aliases can expand without bound.
        depth = aliases = 0
        for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            aliases += isinstance(event, yaml.AliasEvent)
            if depth > MAX_NESTING:
                raise RecursionError
            if aliases > 24:
                raise ValueError("it has more than 24 aliases. Write the values out.")

        class Loader(yaml.SafeLoader):
            def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
                _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
                return super().construct_mapping(node, deep)

        return yaml.load(text, Loader)
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).replace('in "<unicode string>",', "at").split())) from None


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
}


def _check_size(content: object, most: int) -> None:
    pending, seen = [(content, 0)], 0
    while pending:
        value, depth = pending.pop()
        seen += 1
        if depth > MAX_NESTING:
            raise RecursionError
        if seen > most:
            raise ValueError(f"it holds more than {most:,} values. Split or trim it.")
        if isinstance(value, dict | list):
            pending.extend((part, depth + 1) for part in (value.values() if isinstance(value, dict) else value))


def check_writable(*paths: FilePath | None) -> None:
    """Refuse any of a command's outputs that cannot or may not be written, before long work is spent on them."""
    given = [path for path in paths if path is not None]
    for path in given:
        try:
            if (target := Path(path).expanduser()).is_dir():
                raise InputError(f"Cannot write {path}: it is a folder. Give a file name.")
            if not target.parent.is_dir():
                raise InputError(f"Cannot write {path}: the folder {target.parent} does not exist. Create it first.")
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror or error}. Give another name.") from None
    claim_outputs(*given)


@contextmanager
def writing(path: FilePath) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` only if the block finishes."""
    with one_command():
        check_writable(path)
        given = Path(path).expanduser()
        target = Path(os.path.realpath(given))
        draft = target.with_name(f".{target.stem[:100]}.{os.getpid()}.part{target.suffix}")
        try:
            if given.exists() and not given.is_file():  # a pipe or a device cannot be replaced
                yield given
                return
            yield draft
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            draft.replace(target)
            note_written(path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None
        finally:
            if draft.exists():
                draft.unlink()


def write_text(path: FilePath, text: str) -> None:
    """Write UTF-8 text, whole or not at all."""
    with writing(path) as draft:
        draft.write_text(text, encoding="utf-8", newline="")
