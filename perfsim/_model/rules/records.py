"""Arrays of records, which read the same in compiled rules (as NumPy arrays) and in plain ones (as lists)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import numpy as np

Record = TypeVar("Record")
Function = TypeVar("Function", bound=Callable[..., Any])

RULES: list[Callable[..., Any]] = []
_DTYPES: dict[type, np.dtype[Any]] = {}
_KINDS: dict[np.dtype[Any], type] = {}


def rule(function: Function) -> Function:
    """Mark a function that may be compiled. It can use numbers, the arrays of `state`, and other rules."""
    RULES.append(function)
    return function


@dataclass_transform()
def record(kind: type[Record]) -> type[Record]:
    """Make a class of int and float fields into the row of an array."""
    made = dataclass(slots=True)(kind)
    _DTYPES[made] = np.dtype([(name, "f8" if own is float else "i8") for name, own in kind.__annotations__.items()])
    _KINDS[_DTYPES[made]] = made
    return made


def rows(kind: type, count: int = 1, /, **columns: Any) -> Any:
    """An array of records. Fields that are not given are zero."""
    array = np.zeros(count, _DTYPES[kind])
    for name, values in columns.items():
        array[name] = values
    return array


def listed(kind: type, entries: Sequence[dict[str, Any]]) -> Any:
    """The same from a dict for each row."""
    return np.array([tuple([entry.get(name, 0) for name in kind.__annotations__]) for entry in entries], _DTYPES[kind])


def as_lists(state: Any) -> Any:
    """An array, or a named tuple of them, as the lists that plain Python is quickest on."""
    if isinstance(state, tuple):
        return type(state)(*map(as_lists, state))
    if not isinstance(state, np.ndarray):
        return state
    kind = _KINDS.get(state.dtype)
    return [kind(*row) for row in state.tolist()] if kind else state.tolist()


def column(table: Any, name: str) -> Any:
    """One field of all rows, as an array."""
    return np.array([getattr(row, name) for row in table]) if isinstance(table, list) else table[name]


def row(table: Sequence[Record], number: int = 0) -> Record:
    """A row whose fields can be read and set outside the rules."""
    return table.view(np.recarray)[number] if isinstance(table, np.ndarray) else table[number]


def only(table: Any, name: str) -> Any:
    """One field of a table's first row. This is quicker than `row`."""
    return getattr(table[0], name) if isinstance(table, list) else table[name][0].item()


def enlarged(table: Any, more: int) -> Any:
    """A table with that many more rows of zeros."""
    if isinstance(table, list):
        return table + as_lists(rows(type(table[0]), more))
    larger = np.zeros(len(table) + more, table.dtype)
    larger[: len(table)].view(np.uint8)[:] = table.view(np.uint8)  # NumPy copies records a field at a time
    return larger
