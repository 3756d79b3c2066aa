"""Users' own arrays: turning them into a problem, and a problem into a template of them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from hwspecs.support.errors import InputError, Refusal, shown, suggestion
from hwspecs.support.files import FilePath
from hwspecs.support.units import format_bytes
from kernels_ref._calls.array_files import MAX_ELEMENTS, is_safetensors, read_arrays, write_arrays
from kernels_ref._calls.narrowing import narrowed
from kernels_ref._calls.tensors import as_array
from kernels_ref._kernel import Kernel
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Arrays, Problem, native
from kernels_ref.problems.workload import FEATURES, Workload, WorkloadLike, given_fields, merge_fields

_UNSHAPED = (
    "dtype",
    "kv_dtype",
    "causal",
    "window",
    "scale",
    "softcap",
    "layout",
    "latent",
    "max_model_len",
    "attention_chunk",
    "top_k",
)

Inputs = Mapping[str, Any] | FilePath | None


def write_inputs(path: FilePath, kernel: Kernel, workload: Workload, arrays: Arrays, asked: Mapping[str, Any]) -> None:
    """Save a call's inputs, with its types and those of the fields `asked` for that the arrays cannot show."""
    problem = kernel.pose(workload)
    own = workload.own_fields()
    resolved = {name: getattr(workload, name) for name in ("dtype", "kv_dtype", "layout", "latent", *own)}
    given = workload.parse(resolved | dict(asked)).model_dump(mode="json", exclude_unset=True)
    shown_by_arrays = problem.infer(arrays, given).keys()
    kept = {*_UNSHAPED, *(own if issubclass(kernel.problem, Attention) else given) - shown_by_arrays}
    if is_safetensors(path):
        formats = {name: spec.format for name, spec in problem.arrays().items()}
        arrays = {name: a if formats[name] == "int" else native(a, formats[name]) for name, a in arrays.items()}
    write_arrays(path, arrays, {name: value for name, value in given.items() if name in kept - set(problem.unread)})


def pose(
    kernel: Kernel, workload: WorkloadLike, inputs: Mapping[str, Any] | FilePath
) -> tuple[Problem, Arrays, tuple[str, ...]]:
    """The problem that a user's arrays set, those arrays rounded to its formats, and notes on what that did."""
    found, saved = (inputs, {}) if isinstance(inputs, Mapping) else read_arrays(inputs)
    arrays = {str(name).strip().lower(): as_array(name, array) for name, array in found.items() if array is not None}
    given = saved | given_fields(workload)
    typed = kernel.problem.workload_type.parse(given, "workload").given()
    notes = [] if isinstance(inputs, Mapping) else _drop_features(kernel, given_fields(workload), typed, arrays)
    if "indices" in arrays and (top_k := typed.pop("top_k", None)) not in (None, *arrays["indices"].shape[-1:]):
        notes.append(f"top_k is {top_k}, but the array 'indices' has lists of another length, which are used.")
    # Plain float32 is how files usually carry a narrower type, so a kernel's own type comes first.
    carried = {f: kernel.defaults[f] for f in ("dtype", "kv_dtype") if f in kernel.defaults}
    if not isinstance(inputs, Mapping) and "dtype" not in typed:
        typed = carried | typed
    if "dtype" in typed and "q" in arrays and "k" in arrays and arrays["q"].dtype == arrays["k"].dtype:
        typed.setdefault("kv_dtype", typed["dtype"])
    inferred = kernel.problem.infer(arrays, typed)
    problem = kernel.pose(merge_fields(typed, inferred))
    for name in typed.keys() & inferred.keys():
        theirs, ours = typed[name], getattr(problem.workload, name)
        if (np.shape(theirs) not in ((), np.shape(ours)) and np.shape(ours)) or np.any(np.not_equal(theirs, ours)):
            raise InputError(f"{name} is given as {shown(theirs)}, but the arrays say {shown(ours)}. Leave it out.")
    specs = problem.arrays()
    for name in arrays.keys() - specs.keys() - problem.outputs.keys():
        raise InputError(f"{kernel.name} takes no array called {shown(name)} here. {suggestion(name, specs)}")
    for name in (name for name in specs if name in arrays):
        whole, dtype = specs[name].format == "int", arrays[name].dtype
        # A user's problem may take a mask. Elsewhere, booleans in place of indices are a mistake.
        integers = "iub" if name in problem.declared("input") else "iu"
        if (whole and dtype.kind not in integers) or (not whole and dtype.kind == "b"):
            raise InputError(f"'{name}' holds {dtype}, but should hold {'whole' if whole else 'real'} numbers.")
    rounded = {}
    for name in (name for name in arrays if name in specs):
        format = specs[name].format
        rounded[name], own = (arrays[name], []) if format == "int" else narrowed(name, arrays[name], format)
        notes += own
    for name, (array, note) in problem.stand_ins(rounded).items():
        rounded[name], notes = array, [*notes, *filter(None, [note])]
    problem.memory(rounded)  # for its checks of the shapes
    problem.adopt(rounded)
    return problem, rounded, tuple(notes)


def _drop_features(kernel: Kernel, asked: Mapping[str, Any], fields: dict[str, Any], arrays: Arrays) -> list[str]:
    """A file may have been saved from another kernel. Take from it the features that this one lacks, and say so."""
    notes = []
    for name in kernel.lacks(bool(fields.get("latent"))) + [name for name in FEATURES if fields.get(name) is False]:
        if not asked.get(name) and issubclass(kernel.problem, Attention):
            saved, array = fields.pop(name, None), arrays.pop({"top_k": "indices"}.get(name, name), None)
            if (saved or array is not None) and name not in asked:
                notes.append(f"Warning: the inputs have {name}, which {kernel.name} lacks, so it runs without.")
    return notes


def generate(problem: Problem, seed: int) -> Arrays:
    """Random inputs for a problem, if they fit in memory."""
    if not isinstance(seed, int) or seed < 0:
        raise InputError(f"The seed is {shown(seed)}, but should be a whole number from 0 up.")
    shapes = [spec.shape for spec in problem.arrays().values()] + [out.shape for out in problem.outputs.values()]
    elements = sum(map(math.prod, shapes))
    if elements > MAX_ELEMENTS:
        raise Refusal(
            f"The arrays would take {format_bytes(4 * elements)}; the limit for computing values is "
            f"{format_bytes(4 * MAX_ELEMENTS)}. Compute a smaller batch or length. Timing alone needs no arrays."
        )
    return problem.generate(seed)
