"""A digest of what a user's kernel is made of, for a kernel that has no file or takes constants from elsewhere."""

import dataclasses
import hashlib
import sys
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from numbers import Number
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from pydantic import BaseModel

from kernels_ref.ir.errors import is_users


def code_digest(root: object) -> str:
    """Of the code and the values that `root` reaches. It is the same in every process, wherever the code lies."""
    digest, pending = hashlib.sha256(), [root]
    seen: dict[int, object] = {}  # it keeps each alive, so that no id is used twice
    while pending:
        value = pending.pop()
        if value is None or isinstance(value, str | bytes | Number):
            digest.update(repr(value).encode(errors="replace"))
        elif isinstance(value, tuple) or id(value) not in seen:
            seen[id(value)] = value
            pending += _parts(value)
    return digest.hexdigest()


def _parts(value: Any) -> list[Any]:
    match value:
        case tuple() | list():
            return ["(", *value]
        case Mapping():
            return list(value.items())
        case set() | frozenset():
            return sorted(map(code_digest, value))
        case np.ndarray() | np.generic():
            return [value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()]
        case range() | PurePath():
            return [str(value)]
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names]
        case FunctionType():
            return [value.__qualname__, *_used_by(value)]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType() | staticmethod() | classmethod():
            return [value.__func__, getattr(value, "__self__", None)]
        case property():
            return [value.fget]
        case cached_property():
            return [value.func]
        case type():
            return [value.__qualname__, *_members(value)]
        case BaseModel():
            return [type(value), dict(value)]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, field.name, None) for field in dataclasses.fields(value))]
    plain = type(value).__module__ == "types" or not _is_library(type(value).__module__)
    return [type(value), getattr(value, "__dict__", None) if plain else getattr(value, "__name__", None)]


def _used_by(function: FunctionType) -> Iterator[Any]:
    yield getattr(function, "__wrapped__", None)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # a variable that has no value yet
            continue
    if _is_library(function.__globals__.get("__name__", "")):
        return
    yield function.__code__, function.__defaults__, function.__kwdefaults__
    names = list(dict.fromkeys(_names(function.__code__)))
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if isinstance(value, ModuleType) and not _is_library(value.__name__):
            yield [vars(value)[name] for name in names if name in vars(value)]
        yield getattr(value, "__wrapped__", value) if callable(value) and not isinstance(value, type) else value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _members(kind: type) -> Iterator[Any]:
    if _is_library(kind.__module__):
        return
    yield kind.__bases__
    if issubclass(kind, BaseModel):
        yield [(name, field.default, field.default_factory) for name, field in kind.model_fields.items()]
    for name, member in vars(kind).items():
        # What Python and Pydantic keep in a class changes as it is used.
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_", "model_")):
            yield name, member


def _is_library(module: str) -> bool:
    """A script's or a notebook's own code is in __main__, which need not have a file."""
    if module == "__main__":
        return False
    file = getattr(sys.modules.get(module), "__file__", None)
    return not is_users(file) if file else module.partition(".")[0] in sys.stdlib_module_names
