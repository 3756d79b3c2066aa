"""Users' own arrays: reading and writing .npz files, and turning arrays into a problem."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from hwspecs.support.errors import InputError, Refusal, shown, suggestion
from hwspecs.support.files import FilePath, check_version, writing
from hwspecs.support.ledger import note_input
from hwspecs.support.units import format_bytes
from kernels_ref._calls.narrowing import narrowed
from kernels_ref._kernel import Kernel
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.problem import Arrays, Problem
from kernels_ref.problems.workload import FEATURES, Workload, WorkloadLike, given_fields, merge_fields

MAX_ELEMENTS = 2**30
_MAX_ARRAYS = 64
_UNSHAPED = (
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

# NumPy's file format has no name for these types: it keeps their bytes, and they are told apart by size.
_UNNAMED = {2: FORMATS["bf16"], 1: FORMATS["fp8"]}

Inputs = Mapping[str, Any] | FilePath | None


def read_arrays(path: FilePath) -> Arrays:
    """The arrays of an .npz file. Pickled objects are refused, never loaded."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            note_input(path)
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if len(members) > _MAX_ARRAYS:
                raise InputError(f"{path} holds {len(members):,} arrays; the limit is {_MAX_ARRAYS}. Save fewer.")
            _check_headers(archive, members, path)
            arrays = {}
            for member in members:
                with archive.open(member) as file:
                    arrays[member.filename[:-4]] = _typed(np.lib.format.read_array(file, allow_pickle=False))
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        raise InputError(f"{path} is not a whole .npz file ({error}). Save it with numpy.savez.") from None
    return arrays


def _check_headers(archive: zipfile.ZipFile, members: list[zipfile.ZipInfo], path: FilePath) -> None:
    elements = 0
    for member in members:
        with archive.open(member) as file:
            old = np.lib.format.read_magic(file) == (1, 0)
            shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(
                file
            )
        if dtype.hasobject or dtype.itemsize > 8:
            raise InputError(
                f"{path}: '{member.filename[:-4]}' holds {dtype}, not plain numbers, and pickle is never loaded. "
                "Save it as a numeric array."
            )
        elements += math.prod(shape)
        if elements > MAX_ELEMENTS:
            raise InputError(f"{path} holds more than the limit of {MAX_ELEMENTS:,} elements. Save a smaller batch.")
        if math.prod(shape) * dtype.itemsize > member.file_size:
            raise ValueError(f"{member.filename} is cut short")


def _typed(array: Array) -> Array:
    return (
        array.view(_UNNAMED[array.itemsize].dtype) if array.dtype.kind == "V" and array.itemsize in _UNNAMED else array
    )


def write_arrays(path: FilePath, arrays: Mapping[str, Array], workload: Workload | None = None) -> None:
    """Write an .npz file, or one array as .npy, whole or not at all. Narrow floats are saved as float32.

    What arrays cannot say of their `workload` goes in the archive's comment, which NumPy ignores.
    """
    named: dict[str, Any] = {n: a.astype(np.float32) if _is_narrow(a) else a for n, a in arrays.items()}
    with writing(path) as draft, draft.open("wb") as file:
        if Path(path).suffix.lower() == ".npy" and len(named) == 1:
            np.save(file, next(iter(named.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in named.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            if workload is not None:
                fields = {name: value for name, value in workload.given().items() if name in _UNSHAPED}
                fields = {"dtype": workload.dtype} | fields
                archive.comment = json.dumps({"schema": 1, "workload": fields}).encode()


def _saved_fields(path: FilePath) -> dict[str, Any]:
    with zipfile.ZipFile(Path(path).expanduser()) as archive:
        comment = archive.comment
    try:
        about = json.loads(comment)
        fields = dict(about["workload"])
    except (ValueError, KeyError, TypeError, RecursionError):  # no comment, or another program's
        return {}
    check_version(about, 1, path)
    return fields


def pose(
    kernel: Kernel, workload: WorkloadLike, inputs: Mapping[str, Any] | FilePath
) -> tuple[Problem, Arrays, tuple[str, ...]]:
    """The problem that a user's arrays set, those arrays rounded to its formats, and notes on what that did."""
    found = inputs if isinstance(inputs, Mapping) else read_arrays(inputs)
    arrays = {str(name).strip().lower(): _numeric(name, array) for name, array in found.items() if array is not None}
    given = ({} if isinstance(inputs, Mapping) else _saved_fields(inputs)) | given_fields(workload)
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
    for name, spec in specs.items():
        if name in arrays and spec.format == "int" and arrays[name].dtype.kind not in "iu":
            raise InputError(f"'{name}' holds {arrays[name].dtype}, but should hold whole numbers.")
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


def _numeric(name: object, given: Any) -> Array:
    try:
        array = np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"'{name}' cannot be read as an array ({error}). Pass a NumPy array.") from None
    if array.dtype.kind not in "fiu" and not _is_narrow(array):
        raise InputError(f"'{name}' holds {array.dtype}, but should hold real numbers.")
    return array


def _is_narrow(array: Array) -> bool:
    return any(
        array.dtype.name == format.numpy_name for format in FORMATS.values() if not hasattr(np, format.numpy_name)
    )
