"""What every problem provides: its tensors, its arrays, its oracle, and the figures behind the floor."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from hwspecs.support.errors import InputError, Refusal, shown
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.errors import KernelError, check_choice, slip, source_of
from kernels_ref.ir.formats import FORMATS, Array, format_name, quantize
from kernels_ref.problems.declared import Axes, Declared, declare
from kernels_ref.problems.workload import Workload, merge_fields

Arrays = dict[str, Array]
# The workload fields that every problem reads.
SHAPES = ("batch", "heads_q", "heads_kv", "seq_q", "seq_kv", "head_dim", "head_dim_v", "dtype", "kv_dtype", "layout")


class ArraySpec(NamedTuple):
    """An array as users pass it. `format` is a number format, or "int"."""

    shape: tuple[int, ...]
    format: str
    meaning: str


@dataclass(frozen=True)
class Check:
    """How an output compares with the float64 oracle."""

    passed: bool
    max_abs_error: float
    metrics: Mapping[str, float] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        """As JSON, where an error that is not a finite number becomes null."""
        numbers = {"max_abs_error": self.max_abs_error, **self.metrics}
        return {"passed": self.passed} | {k: v if np.isfinite(v) else None for k, v in numbers.items()}


class Problem:
    """One call's work, whatever kernel does it.

    A problem of your own calls `super().__init__`, declares its arrays with `add_input` and `add_output`, and gives
    its oracle as `expected_outputs`. It may also override `flops`, `compulsory_bytes`, `tokens` and `tolerance`.
    """

    workload_type: ClassVar[type[Workload]] = Workload
    """A problem with fields of its own has a subclass here."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Workload fields whose default differs for this problem."""

    reads: ClassVar[Collection[str] | None] = ("dtype",)
    """The fields of `Workload` itself that it takes, or None for all. The others are refused, so none is ignored."""

    unread: Collection[str] = ()
    in_graph: bool = False
    """The call is replayed from a recorded graph, which a vendor's host code may plan for."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        if self.reads is None:
            return
        for name in self.reads:
            check_choice("workload field in `reads`", name, type(workload).model_fields)
        self.unread = [name for name in Workload.model_fields if name not in {*self.reads, *workload.own_fields()}]
        implied = workload.parse({name: value for name, value in workload.given().items() if name not in self.unread})
        for name in self.unread:
            if (value := getattr(workload, name)) != getattr(implied, name):
                raise Refusal(f"{type(self).__name__} does not take {name}, which is {shown(value)}. Leave it out.")

    @cached_property
    def workload(self) -> Workload:
        """With every default resolved."""
        raise self._lacks("has no workload yet. Start its __init__ with super().__init__(workload).")

    @cached_property
    def out(self) -> Tensor:
        """The first output, which is named "out"."""
        raise self._lacks('has no output called "out". Declare it with self.add_output("out", axes).')

    def add_input(
        self, name: str, axes: Axes, format: str | None = None, *, default: ArrayLike | None = None
    ) -> Tensor:
        """Declare an input, and get the tensor for a plan: its axes, after as many of 1 as make four.

        Each of 1 to 4 `axes` is a size, or the name of a workload field, which a user's array then sets. `format` is a
        number type or "int"; by default, the workload's `dtype`. Where the user gives no array, it is the `default`,
        or else random.
        """
        self._declared[name] = declare(self.workload, self._names(), "input", name, axes, format, default)
        return self._declared[name].tensor

    def add_output(self, name: str, axes: Axes, format: str | None = None) -> Tensor:
        """The same for an output. One has to be called "out"."""
        self._declared[name] = own = declare(self.workload, self._names(), "output", name, axes, format)
        if name == "out":
            self.out = own.tensor
        return own.tensor

    def value_of(self, name: str) -> Array:
        """An input that has a default: the user's array, or that. A plan may read it in any run."""
        if (own := self._declared.get(name)) is None or own.values is None:
            raise slip(f"value_of takes an input that was declared with a default, and {shown(name)} is not one.")
        return own.values

    def expected_outputs(self, arrays: Arrays) -> Mapping[str, ArrayLike]:
        """The oracle: from the inputs by name, with floats in float64, each output by name."""
        return {}

    def tolerance(self, name: str, expected: Array) -> ArrayLike:
        """How far each element of an output may be from the oracle's: a few roundings of its row's largest."""
        format = FORMATS[self.outputs[name].format]
        size = np.where(np.isfinite(expected), np.abs(expected), 0)
        summing = 256 * FORMATS["fp64" if format.name == "fp64" else "fp32"].roundoff
        largest = np.maximum(size.max(axis=-1, keepdims=True), size.mean())
        exact = name in self._declared and self._declared[name].format == "int"
        return 0 if exact else np.asarray((4 * format.roundoff + summing) * largest + format.smallest)

    def declared(self, role: str) -> dict[str, Declared]:
        return {name: own for name, own in self._declared.items() if own.tensor.role == role}

    @property
    def flops(self) -> int:
        """The useful matmul FLOPs."""
        return 0

    @property
    def compulsory_bytes(self) -> dict[str, int]:
        """The fewest bytes of each tensor that a cold call must move."""
        return {name: own.tensor.size for name, own in self._declared.items()}

    @property
    def floor_flops(self) -> int:
        """The fewest FLOPs that any kernel needs, where there is more than one way to the answer."""
        return self.flops

    @property
    def tokens(self) -> int:
        """The query tokens of the sequences that are not idle."""
        return sum(q for q, kv in zip(self.workload.queries, self.workload.keys_each, strict=True) if kv)

    def arrays(self) -> dict[str, ArraySpec]:
        """The input arrays, in the user's layout."""
        return {name: ArraySpec(own.shape, own.format, own.meaning) for name, own in self.declared("input").items()}

    @classmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        """The workload fields that follow from a user's arrays, and from the fields that came with them."""
        fields: dict[str, Any] = {}
        for name, own in cls(cls.workload_type.parse(merge_fields(cls.defaults, given))).declared("input").items():
            if (array := arrays.get(name)) is None:
                continue
            if array.ndim != len(own.axes):
                raise InputError(f"'{name}' has shape {array.shape}, but needs {len(own.axes)} axes: {own.meaning}.")
            named = {axis: size for axis, size in zip(own.axes, array.shape, strict=True) if isinstance(axis, str)}
            typed = own.follows_dtype and "dtype" not in given and array.dtype.kind not in "iub"
            fields = named | ({"dtype": format_name(array.dtype.name)} if typed else {}) | fields
        return fields

    def generate(self, seed: int) -> Arrays:
        """Random inputs: standard normal, and exactly representable in their formats."""
        random = np.random.default_rng(seed)
        return {
            name: normal(random, spec.shape, spec.format)
            for name, spec in self.arrays().items()
            if spec.format != "int"
        } | self._defaults()

    def stand_ins(self, arrays: Arrays) -> dict[str, tuple[Array, str]]:
        """For the arrays that a user may leave out, and did: what takes their place, and a note that says so."""
        missing = {name: values for name, values in self._defaults().items() if name not in arrays}
        return {name: (own, f"There is no array '{name}', so it has its default.") for name, own in missing.items()}

    def adopt(self, arrays: Arrays) -> None:
        """Take from a user's arrays what a plan needs beside the workload."""
        for name in self._defaults():
            self._declared[name] = replace(self._declared[name], values=arrays[name])

    def memory(self, arrays: Arrays) -> Arrays:
        """The inputs as the executor addresses them, by tensor name: [sequences, heads, rows, width].

        A paged tensor is [pages, heads, page_size, width], through "block_table". Shared rows are apart,
        as NAME_prefix.
        """
        return {name: own.as_tensor(arrays.get(name)) for name, own in self.declared("input").items()}

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that a kernel has to write, by name."""
        return {"out": self.out} | {name: own.tensor for name, own in self.declared("output").items()}

    @property
    def output_shape(self) -> tuple[int, int, int, int]:
        return self.out.shape

    @property
    def output_format(self) -> str:
        return self.out.format

    def must_write(self) -> Array:
        """Which elements of "out" a kernel has to write, as an array that broadcasts to it."""
        return real_rows(self.out)

    def complete(self, out: Array, arrays: Arrays) -> Array:
        """The tensor "out", with any elements that follow from the inputs alone filled in."""
        return out

    def output(self, out: Array) -> Array:
        """The tensor "out" in the user's layout."""
        return out

    def check(self, arrays: Arrays, output: Array) -> Check:
        """Compare the first output with a built-in oracle."""
        raise self._lacks('has no oracle for "out". Define expected_outputs(self, arrays), and return it there.')

    def check_outputs(self, arrays: Arrays, outputs: Arrays) -> Check:
        """Compare each output with `expected_outputs`. Where that leaves out the first, `check` judges it."""
        if type(self).expected_outputs is Problem.expected_outputs and not self.declared("output"):
            return self.check(arrays, outputs["out"])
        wide = {name: array if array.dtype.kind in "iub" else array.astype("f8") for name, array in arrays.items()}
        expected, where = self.expected_outputs(wide), source_of(self.expected_outputs)
        if not (isinstance(expected, Mapping) and expected.keys() <= self.outputs.keys()):
            gave = f"has the keys {list(expected)}" if isinstance(expected, Mapping) else "is no dict"
            raise KernelError(f"{where}: the oracle's result {gave}. Return a dict with {list(self.outputs)}.")
        checks = {} if "out" in expected else {"out": self.check(arrays, outputs["out"])}
        for name in self.declared("output").keys() - expected.keys() - checks.keys():
            raise self._lacks(f"has no oracle for '{name}'. Return it from expected_outputs.")
        for name, given in expected.items():
            if (values := np.asarray(given, "f8")).shape != outputs[name].shape:
                shapes = f"shape {values.shape}, but the output has {outputs[name].shape}"
                raise KernelError(f"{where}: the oracle's '{name}' has {shapes}. Make them agree.")
            checks[name] = compare(outputs[name], values, np.asarray(self.tolerance(name, values)))
        metrics = {
            key if name == "out" else f"{name}_{key}": value
            for name, own in checks.items()
            for key, value in own.metrics.items()
        }
        return Check(all(c.passed for c in checks.values()), max(c.max_abs_error for c in checks.values()), metrics)

    @cached_property
    def _declared(self) -> dict[str, Declared]:
        return {}

    def _defaults(self) -> Arrays:
        return {name: own.values for name, own in self._declared.items() if own.values is not None}

    def _names(self) -> set[str]:
        tensors = (own.name for own in list(vars(self).values()) if isinstance(own, Tensor))
        return {*self._declared, *self.arrays(), *tensors}

    def _lacks(self, what: str) -> KernelError:
        return KernelError(f"{source_of(type(self).__init__)}: {type(self).__name__} {what}")


def real_rows(tensor: Tensor) -> Array:
    """Which rows of a tensor lie within their sequence's length, as an array that broadcasts to it."""
    return np.arange(tensor.shape[2])[:, None] < np.array(tensor.lengths or tensor.shape[2:3])[:, None, None, None]


def normal(random: np.random.Generator, shape: tuple[int, ...], format: str) -> Array:
    """Standard normal values on a format's grid."""
    return quantize(random.standard_normal(shape, np.float64 if format == "fp64" else np.float32), format)


def compare(output: Array, expected: Array, tolerance: Array, **metrics: float) -> Check:
    """Pass if NaN and infinity are in the same places, and each other element is within its tolerance."""
    output = np.asarray(output, np.float64)
    with np.errstate(invalid="ignore"):
        same = (output == expected) | (np.isnan(output) & np.isnan(expected))
        error = np.where(same, 0, np.nan_to_num(np.abs(output - expected), nan=np.inf, posinf=np.inf))
        used = np.where(same, 0, np.nan_to_num(error / np.maximum(tolerance, 1e-300), nan=np.inf, posinf=np.inf))
    worst = float(used.max(initial=0))
    return Check(worst <= 1, float(error.max(initial=0)), {"tolerance_used": worst, **metrics})


def refuse_others(workload: Workload, taken: Collection[str], who: str) -> None:
    """Refuse the fields that a problem does not read, so that none is ignored."""
    refuse_fields(workload.as_built_in(), [name for name in Workload.model_fields if name not in taken], who)


def refuse_fields(workload: Workload, names: Collection[str], who: str) -> None:
    """Refuse workload fields that `who` would otherwise ignore."""
    for name in names:
        if (value := getattr(workload, name)) not in (None, False, 0):
            raise Refusal(f"{who} does not take {name}, which is {value}. Leave it out, or use another kernel.")


def native(values: Array, format: str) -> Array:
    """Values as the NumPy type that holds a format. Indices stay as they are."""
    if values.dtype.kind == "i":
        return values
    if format == "bf16":  # a cast would rewrite the bits of a NaN
        bits: Array = (quantize(values, format).view(np.uint32) >> 16).astype(np.uint16)
        return bits.view(FORMATS[format].dtype)
    return values.astype(FORMATS[format].dtype)
