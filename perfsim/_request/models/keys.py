"""A config's keys. Each remembers whether a rule has read it, so that none is ignored without a word."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from hwspecs.support.errors import InputError, shown
from hwspecs.support.files import read_table

_LONGEST_PATH = 200


class Entry(NamedTuple):
    """`path` is the key as the file spells it, after the tables that hold it. A family's default has none."""

    path: str
    value: Any


@dataclass(frozen=True)
class Keys:
    """Values under their usual names, with a dot after a table's name. Null is not the same as absent."""

    entries: Mapping[str, Entry]
    where: str
    read: set[str] = field(default_factory=set)
    """The paths that have been read, shared by all views of one config."""

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def peek(self, key: str) -> Any:
        """A value, without taking it as read."""
        return self.entries[key].value if key in self.entries else None

    def get(self, key: str) -> Any:
        self.accept(key)
        return self.peek(key)

    def accept(self, *keys: str) -> None:
        """Take keys as read: a rule has used them, or knows that they do not matter here."""
        self.read.update(self.entries[key].path for key in keys if key in self.entries)

    def in_file(self, key: str) -> bool:
        return self.peek(key) is not None and bool(self.entries[key].path)

    def spelt(self, key: str) -> str:
        return (self.entries[key].path if key in self.entries else "") or key

    def bad(self, key: str, wanted: str) -> InputError:
        return InputError(f"{self.where}: {self.spelt(key)} is {shown(self.peek(key))}, but should {wanted}.")

    def missing(self, key: str, why: str = "") -> InputError:
        return InputError(
            f"{self.where}: '{key}' is missing{why}. Add it to the file, or drop --model and give the shape as flags."
        )

    def optional(self, key: str, least: int = 1, most: int = 2**31) -> int | None:
        value = self.get(key)
        if value is not None and not is_whole(value, least, most):
            raise self.bad(key, f"be a whole number, {least} to {most:,}")
        return None if value is None else int(value)

    def needed(self, key: str, least: int = 1, most: int = 2**31) -> int:
        value = self.optional(key, least, most)
        if value is None:
            raise self.missing(key)
        return value

    def number(self, key: str) -> float | None:
        value = self.get(key)
        if value is not None and (type(value) not in (int, float) or not 0 <= value < 1e9):
            raise self.bad(key, "be a positive number")
        return None if value is None else float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key)
        if value not in (None, False, True):
            raise self.bad(key, "be true or false")
        return default if key not in self else bool(value)

    def listed(self, key: str) -> list[Any]:
        values = self.get(key)
        if not isinstance(values, list | str):
            raise self.bad(key, "be a list")
        return list(values)

    def each(self, key: str, count: int) -> list[Any]:
        """An entry for each layer. The list may go on to the layers that draft tokens, which are not counted."""
        values = self.listed(key)
        if len(values) != count and len(values) - count != self.optional("num_nextn_predict_layers", 0):
            raise self.bad(key, f"have one entry for each of the {count} layers, not {len(values)}")
        return values[:count]

    def under(self, key: str) -> "Keys":
        """The keys of a table, which may be absent."""
        table = self.peek(key)
        if table is not None and not isinstance(table, dict):
            raise self.bad(key, "be a table of keys and values")
        return self.of(table or {}, f"{self.spelt(key)}.")

    def of(self, table: Mapping[str, Any], prefix: str = "") -> "Keys":
        entries = {name: Entry(prefix + name, value) for name, value in _walk(table)}
        for key, others in _known()["spellings"].items():
            if found := [entries[name] for name in (key, *others) if name in entries]:
                entries[key] = found[0]
                # A second spelling stays unread if it says something else.
                self.read.update(entry.path for entry in found[1:] if entry.value == found[0].value)
        return replace(self, entries=entries)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Keys":
        return replace(self, entries={name: Entry("", value) for name, value in _walk(defaults)} | dict(self.entries))

    def replaced(self, entries: Mapping[str, Entry]) -> "Keys":
        """These keys as one layer sees them."""
        self.accept(*entries)
        return replace(self, entries=ChainMap(entries, self.entries)) if entries else self  # type: ignore[arg-type]


def is_whole(value: object, least: int, most: int) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most and not value % 1


def unread(config: Mapping[str, Any], read: set[str]) -> dict[str, Any]:
    """The keys that no rule read and that may change attention. A layer's number in a path becomes a star."""
    found: dict[str, Any] = {}
    for path, value in _walk(config):
        if path not in read and not _holds_keys(value) and _may_matter(path, value):
            found.setdefault(re.sub(r"\.\d+\.", ".*.", path)[:_LONGEST_PATH], value)
    return found


def _may_matter(path: str, value: Any) -> bool:
    known = _known()
    path = re.sub(rf"^(({'|'.join(known['plain_tables'])})\.)*", "", path.lower())
    if value in (None, [], {}) or _harmless().fullmatch(path[:_LONGEST_PATH]):
        return False
    for pattern, idle in known["idle"].items():
        if re.fullmatch(pattern, path):
            return (value.lower() if isinstance(value, str) else value) not in idle
    words = set(re.split(r"[^a-z]+", path))
    return words.isdisjoint(known["other_words"]) or any(stem in path for stem in known["attention_stems"])


def _holds_keys(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and any(isinstance(part, dict) for part in value))


def _walk(table: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items() if isinstance(table, Mapping) else enumerate(table):
        yield f"{prefix}{key}", value
        if _holds_keys(value):
            yield from _walk(value, f"{prefix}{key}.")


@cache
def _known() -> dict[str, Any]:
    return read_table(Path(__file__).with_name("keys.toml"))


@cache
def _harmless() -> re.Pattern[str]:
    patterns = [pattern for group in _known()["harmless"].values() for pattern in group.split()]
    return re.compile(rf"({'|'.join(patterns)})(\..*)?")
