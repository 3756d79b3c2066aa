"""What each elementwise operation computes, on plain arrays."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from kernels_ref._frontends.triton.ttir.tree import Op
from kernels_ref._frontends.triton.ttir.types import Number
from kernels_ref.ir import Array

Function = Callable[..., Any]


def _special(name: str, *values: Array) -> Any:
    from scipy import special  # slow to import

    return getattr(special, name)(*values)


def _fma(a: Array, b: Array, c: Array) -> Any:
    return a.astype(np.float64) * b + c


def _quotient(a: Array, b: Array) -> Any:
    """Rounded towards zero, as in C."""
    return (a - np.fmod(a, b)) // b


def _round(x: Array) -> Any:
    return np.trunc(x + np.copysign(0.5, x.astype(np.float64)))


# Functions that take a GPU's special function unit, by their names in C.
TRANSCENDENTAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot")},
    **{"a" + name: getattr(np, "arc" + name) for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{name: partial(_special, name) for name in ("erf", "erfc", "erfcx", "erfinv", "erfcinv", "exp10")},
    "lgamma": partial(_special, "gammaln"),
    "tgamma": partial(_special, "gamma"),
    "normcdf": partial(_special, "ndtr"),
    "normcdfinv": partial(_special, "ndtri"),
    "sinpi": lambda x: np.sin(np.pi * x.astype(np.float64)),
    "cospi": lambda x: np.cos(np.pi * x.astype(np.float64)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    **dict.fromkeys(("rcp", "frcp", "drcp"), np.reciprocal),
    **dict.fromkeys(("fsqrt", "dsqrt"), np.sqrt),
    **dict.fromkeys(("pow", "powi", "pown"), np.power),
    **dict.fromkeys(("div", "divide", "fdiv", "ddiv"), np.divide),
}
_MATH: dict[str, Function] = TRANSCENDENTAL | {
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "fmod", "fmax", "fmin", "copysign", "signbit")},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "nextafter")},
    **dict.fromkeys(("abs", "absi", "fabs", "llabs", "iabs"), np.abs),
    **dict.fromkeys(("rint", "nearbyint", "llrint", "float2int"), np.rint),
    **dict.fromkeys(("round", "llround"), _round),
    **dict.fromkeys(("ldexp", "scalbn"), np.ldexp),
    "finite": np.isfinite,
    "saturate": lambda x: np.clip(x, 0, 1),
    "fma": _fma,
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
}
_ARITHMETIC: dict[str, Function] = {
    **dict.fromkeys(("addi", "addf"), np.add),
    **dict.fromkeys(("subi", "subf"), np.subtract),
    **dict.fromkeys(("muli", "mulf"), np.multiply),
    **dict.fromkeys(("remsi", "remui", "remf"), np.fmod),
    **dict.fromkeys(("maxsi", "maxui", "maximumf"), np.maximum),
    **dict.fromkeys(("minsi", "minui", "minimumf"), np.minimum),
    **dict.fromkeys(("shrsi", "shrui"), np.right_shift),
    **dict.fromkeys(("extsi", "extui", "trunci", "extf", "truncf", "sitofp", "uitofp"), np.asarray),
    "divf": np.divide,
    "divsi": _quotient,
    "divui": np.floor_divide,
    "negf": np.negative,
    "maxnumf": np.fmax,
    "minnumf": np.fmin,
    "andi": np.bitwise_and,
    "ori": np.bitwise_or,
    "xori": np.bitwise_xor,
    "shli": np.left_shift,
    "select": np.where,
}
_ORDERS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNSIGNED = ("divui", "remui", "maxui", "minui", "shrui", "extui", "uitofp", "mulhiui")


def math_name(op: Op) -> str:
    """The C name of the function that an operation calls, from `math` or a vendor's library; or nothing."""
    dialect, _, name = op.name.partition(".")
    if name == "extern_elementwise":
        name = re.sub(
            r"^(__nv_|__ocml_|__triton_hip_|llvm\.(amdgcn\.)?)(fast_)?|[_.](f\d\d|rn)$", "", op.attribute("symbol")
        )
    elif dialect != "math" and name not in ("divf", "precise_divf", "precise_sqrt"):
        return ""
    name = name.removeprefix("precise_")
    return next((own for own in (name, name[:-1] if name[-1] in "fd" else "") if own in _MATH), "")


def function_of(op: Op) -> Function | None:
    """An operation as a function from its operands to its result; None if it is not one of these."""
    name = op.name.partition(".")[2]
    if not (op.operands and op.results) or (function := _unrounded(op, name)) is None:
        return None
    source, target = op.operands[-1].type.own, op.type.own

    def rounded(*operands: Array) -> Array:
        if name in _UNSIGNED or (name == "cmpi" and op.word.startswith("u")):
            operands = tuple(map(source.unsigned, operands))
        elif source.bits == 1 and name not in ("select", "andi", "ori", "xori"):  # with a sign, true is -1
            operands = tuple(-own.astype(np.int64) for own in operands)
        return target.cast(np.asarray(function(*operands)))

    return rounded


def order_of(op: Op) -> Function:
    """What a comparison asks, apart from signs and NaNs."""
    return _ORDERS[op.word[-2:]]


def _unrounded(op: Op, name: str) -> Function | None:
    source, target = op.operands[0].type.own, op.type.own
    match name:
        case "cmpi":
            return order_of(op)
        case "cmpf":
            return partial(_compare_floats, op)
        case "bitcast":
            return lambda x: target.from_bits(source.to_bits(x))
        case "fp_to_fp":
            return partial(_towards_zero, target) if op.attribute("rounding") == "rtz" else np.asarray
        case "fptosi" | "fptoui":
            return partial(_to_integer, target.bits, name == "fptosi")
        case "mulhiui":
            return lambda a, b: (a.astype(object) * b >> 64).astype(np.uint64) if source.bits == 64 else a * b >> 32
        case "clampf":
            low, high = (np.maximum, np.minimum) if op.attribute("propagateNan") == "all" else (np.fmax, np.fmin)
            return lambda x, least, most: high(low(x, least), most)
    return _MATH.get(math_name(op)) or (_ARITHMETIC.get(name) if op.name.startswith("arith.") else None)


def _compare_floats(op: Op, a: Array, b: Array) -> Any:
    unordered = np.isnan(a) | np.isnan(b)
    if op.word in ("ord", "uno"):
        return unordered == (op.word == "uno")
    return np.where(unordered, op.word.startswith("u"), order_of(op)(a, b))


def _towards_zero(target: Number, values: Array) -> Any:
    nearest = target.cast(values)
    return np.where(np.abs(nearest) > np.abs(values), target.from_bits(target.to_bits(nearest) - 1), nearest)


def _to_integer(bits: int, signed: bool, values: Array) -> Any:
    """GPUs saturate, and take NaN for 0."""
    low, end = (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1)) if signed else (0.0, 2.0**bits)
    inside = np.clip(np.nan_to_num(values.astype(np.float64)), low, np.nextafter(end, 0))
    return inside.astype(np.int64 if signed else np.uint64)
