"""How a plan stands to the vendor's real kernel: what that would not take, and how its caller asks for a config."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from hwspecs.interface import Chip
from kernels_ref.problems.workload import Workload


class Untaken(str):
    """A note that the real kernel would not take this workload."""


class Unragged(Untaken):
    """The same, because its sequences differ in length."""


class Rebuild(str):
    """A note that the real kernel has no argument for the values of some config `keys`."""

    keys: tuple[str, ...] = ()


def needs_rebuild(kernel: str, keys: Collection[str], chosen: Mapping[str, Any], shipped: Mapping[str, Any]) -> Rebuild:
    note = Rebuild(
        f"The real {kernel} needs a rebuild for {said(chosen, keys)}. "
        f"As shipped, it runs this call with {said(shipped, keys)}."
    )
    note.keys = tuple(keys)
    return note


def rebuild_keys(notes: Collection[str]) -> list[str]:
    return list(dict.fromkeys(key for note in notes if isinstance(note, Rebuild) for key in note.keys))


def said(values: Mapping[str, Any], keys: Collection[str]) -> str:
    """As they are written after --set."""
    return " and ".join(f"{key}={str(values[key]).lower()}" for key in keys)


class Choice(NamedTuple):
    """A call's config with every key resolved, and the other decisions of its plan."""

    workload: Workload
    chip: Chip
    config: Mapping[str, Any]
    facts: Mapping[str, Any]
    left_open: Collection[str]
    """The keys whose values should stay the real kernel's own choice."""

    def arguments(self, **keys: str) -> dict[str, Any]:
        """The values of config keys under the names of their arguments, less those that are left open."""
        return {name: self.config[key] for name, key in keys.items() if key not in self.left_open}


class Code(str):
    """Source text, which an assignment writes with no quotes."""

    def __repr__(self) -> str:
        return str(self)


def assignment(name: str, function: str, arguments: Mapping[str, Any]) -> str:
    """Python that calls a function with keywords."""
    lines = "".join(f"\n    {key}={_literal(value)}," for key, value in arguments.items())
    return f"{name} = {function}({lines}{chr(10) * bool(lines)})"


def _literal(value: object) -> str:
    return f'"{value}"' if type(value) is str else repr(value)
