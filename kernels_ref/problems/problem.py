"""What every problem provides: its tensors, its arrays, its oracle, and the figures behind the floor."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref.ir.formats import FORMATS, Array, quantize
from kernels_ref.problems.workload import Workload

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


class Problem(ABC):
    """One call's work, whatever kernel does it."""

    workload_type: ClassVar[type[Workload]] = Workload
    """A problem with fields of its own has a subclass here."""

    defaults: ClassVar[Mapping[str, Any]] = {}
    """Workload fields whose default differs for this problem."""

    workload: Workload
    """With every default resolved."""
    out: Tensor
    """The first output, which is named "out"."""
    in_graph: bool = False
    """The call is replayed from a recorded graph, which a vendor's host code may plan for."""

    @abstractmethod
    def __init__(self, workload: Workload) -> None: ...

    @property
    @abstractmethod
    def flops(self) -> int:
        """The useful matmul FLOPs."""

    @property
    @abstractmethod
    def compulsory_bytes(self) -> dict[str, int]:
        """The fewest bytes of each tensor that a cold call must move."""

    @property
    def floor_flops(self) -> int:
        """The fewest FLOPs that any kernel needs, where there is more than one way to the answer."""
        return self.flops

    @property
    def tokens(self) -> int:
        """The query tokens of the sequences that are not idle."""
        return sum(q for q, kv in zip(self.workload.queries, self.workload.keys_each, strict=True) if kv)

    @abstractmethod
    def arrays(self) -> dict[str, ArraySpec]:
        """The input arrays, in the user's layout."""

    @classmethod
    @abstractmethod
    def infer(cls, arrays: Arrays, given: Mapping[str, Any]) -> dict[str, Any]:
        """The workload fields that follow from a user's arrays, and from the fields that came with them."""

    def generate(self, seed: int) -> Arrays:
        """Random inputs: standard normal, and exactly representable in their formats."""
        random = np.random.default_rng(seed)
        return {
            name: normal(random, spec.shape, spec.format)
            for name, spec in self.arrays().items()
            if spec.format != "int"
        }

    def stand_ins(self, arrays: Arrays) -> dict[str, tuple[Array, str]]:
        """For the arrays that a user may leave out, and did: what takes their place, and a note that says so."""
        return {}

    def adopt(self, arrays: Arrays) -> None:  # noqa: B027
        """Take from a user's arrays what a plan needs beside the workload."""

    @abstractmethod
    def memory(self, arrays: Arrays) -> Arrays:
        """The inputs as the executor addresses them, by tensor name: [sequences, heads, rows, width].

        A paged tensor is [pages, heads, page_size, width], through "block_table". Shared rows are apart,
        as NAME_prefix.
        """

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The tensors that a kernel has to write, by name."""
        return {"out": self.out}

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

    @abstractmethod
    def output(self, out: Array) -> Array:
        """The tensor "out" in the user's layout."""

    @abstractmethod
    def check(self, arrays: Arrays, output: Array) -> Check:
        """Compare the first output with the oracle."""

    def check_outputs(self, arrays: Arrays, outputs: Arrays) -> Check:
        """Compare all outputs with the oracle. A problem that has several overrides this."""
        return self.check(arrays, outputs["out"])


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
