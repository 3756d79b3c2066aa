"""Arithmetic over names. A formula is parsed and walked here, and never run as Python."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from hwspecs.support.errors import InputError, shown, suggestion

MAX_LENGTH = 2_000
MAX_DEPTH = 100
_LARGEST = 1e100

_FUNCTIONS: dict[str, Callable[..., float]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "min": min,
    "max": max,
    "log2": math.log2,
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: math.pow,  # in floating point, so a runaway power overflows at once
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_ALLOWED = "Use numbers, names, + - * / // % **, and ceil, floor, min, max and log2."


class Formula:
    """`names` are those that it reads."""

    def __init__(self, source: str | float) -> None:
        self.text = " ".join(str(source).split())
        if len(self.text) > MAX_LENGTH:
            raise InputError(
                f"A formula of {len(self.text):,} characters is over the limit of {MAX_LENGTH:,}. Shorten it."
            )
        try:
            with warnings.catch_warnings(action="ignore"):
                self._tree = ast.parse(self.text, mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise InputError(f"The formula {shown(self.text)} cannot be read. {_ALLOWED}") from None
        self.names: set[str] = set()
        self._admit(self._tree, 0)

    def __call__(self, values: Mapping[str, float]) -> float:
        for name in sorted(self.names - values.keys()):
            raise InputError(
                f"The formula {shown(self.text)} has an unknown name, {shown(name)}. {suggestion(name, values)}"
            )
        return self._value(self._tree, values)

    def _admit(self, node: ast.expr, depth: int) -> None:
        parts: list[ast.expr] = []
        if depth > MAX_DEPTH:
            raise InputError(f"The formula {shown(self.text)} is nested more than {MAX_DEPTH} deep. Simplify it.")
        if isinstance(node, ast.Name):
            self.names.add(node.id)
        elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            parts = [node.left, node.right]
        elif isinstance(node, ast.UnaryOp) and type(node.op) in _OPERATORS:
            parts = [node.operand]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id in _FUNCTIONS:
            parts, several = node.args, node.func.id in ("min", "max")
            if node.keywords or (len(parts) < 2 if several else len(parts) != 1):
                wanted = "two or more values" if several else "one value"
                raise InputError(f"In the formula {shown(self.text)}, {node.func.id} takes {wanted}.")
        elif not (isinstance(node, ast.Constant) and type(node.value) in (int, float)):
            piece = ast.get_source_segment(self.text, node.func if isinstance(node, ast.Call) else node)
            hint = "A power is written **." if isinstance(getattr(node, "op", None), ast.BitXor) else _ALLOWED
            verb = "calls" if isinstance(node, ast.Call) else "holds"
            raise InputError(f"The formula {shown(self.text)} {verb} {shown(piece)}, which is not allowed. {hint}")
        before = set(self.names)
        self.names.clear()
        for part in parts:
            self._admit(part, depth + 1)
        if parts and not self.names:  # a constant part can be refused before any kernel runs
            self._value(node, {})
        self.names |= before

    def _value(self, node: Any, values: Mapping[str, float]) -> float:
        try:
            if isinstance(node, ast.Name):
                value = values[node.id]
            elif isinstance(node, ast.BinOp):
                value = _OPERATORS[type(node.op)](self._value(node.left, values), self._value(node.right, values))
            elif isinstance(node, ast.UnaryOp):
                value = _OPERATORS[type(node.op)](self._value(node.operand, values))
            elif isinstance(node, ast.Call):
                value = _FUNCTIONS[ast.unparse(node.func)](*(self._value(part, values) for part in node.args))
            else:
                value = node.value
            if not abs(value) <= _LARGEST:
                raise OverflowError
        except InputError:
            raise
        except (ArithmeticError, ValueError) as error:
            reasons: dict[type, str] = {
                OverflowError: f"is larger than the limit of {_LARGEST:g}",
                ZeroDivisionError: "divides by zero",
            }
            piece, reason = ast.get_source_segment(self.text, node), reasons.get(type(error), "has no real value")
            raise InputError(f"In the formula {shown(self.text)}, {shown(piece)} {reason}. Correct it.") from None
        return value
