"""Reading and writing arrays as .npz and .safetensors files, with the workload fields that arrays cannot show."""

import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from hwspecs.support.errors import InputError
from hwspecs.support.files import FilePath, check_version, writing
from hwspecs.support.ledger import note_input
from kernels_ref._calls.tensors import NARROW
from kernels_ref.ir.formats import FORMATS, Array
from kernels_ref.problems.problem import Arrays

MAX_ELEMENTS = 2**30
_MAX_ARRAYS = 64
_MAX_HEADER = 10_000

# NumPy's file format has no name for these types: it keeps their bytes, and they are told apart by size.
_UNNAMED = {2: FORMATS["bf16"], 1: FORMATS["fp8"]}
# It writes fp8-e5m2 under a name that it cannot read.
_E5M2 = re.compile(rb"'[<|>]f1'")

_SAFE_FLOATS = {"F64": "fp64", "F32": "fp32", "F16": "fp16", "BF16": "bf16", "F8_E4M3": "fp8", "F8_E5M2": "fp8-e5m2"}
_SAFE_OTHERS = {f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)} | {"BOOL": "?"}
_SAFE_KEY = "perfsim"


def is_safetensors(path: FilePath) -> bool:
    return Path(path).suffix.lower() == ".safetensors"


def read_arrays(path: FilePath) -> tuple[Arrays, dict[str, Any]]:
    """A file's arrays, and the workload fields that were saved with them. Pickled objects are refused, never loaded."""
    try:
        arrays, text = _read_safetensors(path) if is_safetensors(path) else _read_npz(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    note_input(path)
    try:
        about = json.loads(text)
        fields = dict(about["workload"])
    except (ValueError, KeyError, TypeError, RecursionError):  # no text, or another program's
        return arrays, {}
    check_version(about, 1, path)
    return arrays, fields


def write_arrays(path: FilePath, arrays: Mapping[str, Array], fields: Mapping[str, Any] | None = None) -> None:
    """Write a file, by its suffix, whole or not at all. In NumPy's formats, narrow floats become float32.

    Workload `fields` go in the metadata or in the archive's comment, which other programs ignore.
    """
    about = "" if fields is None else json.dumps({"schema": 1, "workload": dict(fields)})
    with writing(path) as draft, draft.open("wb") as file:
        if is_safetensors(path):
            from safetensors.numpy import save

            # The library writes an array's memory as it lies.
            dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
            file.write(save(dense, {_SAFE_KEY: about} if about else None))
            return
        named = {name: a.astype(np.float32) if a.dtype.name in NARROW else a for name, a in arrays.items()}
        if Path(path).suffix.lower() == ".npy" and len(named) == 1:
            np.save(file, next(iter(named.values())), allow_pickle=False)
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in named.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            archive.comment = about.encode()


def _check_sizes(path: FilePath, count: int, shapes: Sequence[Sequence[int]] = ()) -> None:
    if count > _MAX_ARRAYS:
        raise InputError(f"{path} holds {count:,} arrays; the limit is {_MAX_ARRAYS}. Save fewer.")
    if sum(map(math.prod, shapes)) > MAX_ELEMENTS:
        raise InputError(f"{path} holds more than the limit of {MAX_ELEMENTS:,} elements. Save a smaller batch.")


def _read_safetensors(path: FilePath) -> tuple[Arrays, str]:
    from safetensors import SafetensorError, deserialize, safe_open

    file = Path(path).expanduser()
    try:
        with file.open("rb") as raw, safe_open(file, "numpy") as opened:
            names = opened.keys()
            _check_sizes(path, len(names), [opened.get_slice(name).get_shape() for name in names])
            # The library's own NumPy reader lacks fp8.
            stored = deserialize(raw.read())  # type: ignore[no-untyped-call]
            about = (opened.metadata() or {}).get(_SAFE_KEY, "")
    except SafetensorError as error:
        raise InputError(f"{path} is not a whole .safetensors file ({error}). Save it with safetensors.") from None
    arrays = {}
    for name, own in sorted(stored, key=lambda entry: entry[0]):
        if (kind := own["dtype"]) not in _SAFE_FLOATS | _SAFE_OTHERS:
            known = ", ".join(_SAFE_FLOATS)
            raise InputError(f"{path}: '{name}' holds {kind}, which perfsim lacks. Save it as one of {known}.")
        dtype = FORMATS[_SAFE_FLOATS[kind]].dtype if kind in _SAFE_FLOATS else np.dtype(_SAFE_OTHERS[kind])
        arrays[name] = np.frombuffer(own["data"], dtype).reshape(own["shape"])
    return arrays, about


def _read_npz(path: FilePath) -> tuple[Arrays, bytes]:
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
            if archive.namelist() and not members:  # such as what torch.save writes
                raise ValueError("it is an archive of other files")
            _check_sizes(path, len(members))
            arrays: Arrays = {}
            for member in members:
                with archive.open(member) as file:
                    name, (shape, by_columns, dtype) = member.filename[:-4], _header(file)
                    if dtype.hasobject or dtype.itemsize > 8:
                        raise InputError(
                            f"{path}: '{name}' holds {dtype}, not plain numbers, and pickle is never loaded. "
                            "Save it as a numeric array."
                        )
                    _check_sizes(path, len(members), [shape, *(array.shape for array in arrays.values())])
                    size = math.prod(shape) * dtype.itemsize
                    if min(shape, default=0) < 0 or len(data := bytearray(file.read(size))) < size:
                        raise ValueError(f"{member.filename} is cut short")
                    arrays[name] = np.frombuffer(data, dtype).reshape(shape, order="F" if by_columns else "C")
            return arrays, archive.comment
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, RuntimeError) as error:
        remedy = "Save it with numpy.savez, or with safetensors under a name that ends in .safetensors."
        raise InputError(f"{path} is not a whole .npz file ({error}). {remedy}") from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """An .npy file's shape, whether it lies column by column, and its type."""
    old = np.lib.format.read_magic(file) == (1, 0)
    length = file.read(2 if old else 4)
    text, e5m2 = _E5M2.subn(b"'|u1'", file.read(min(int.from_bytes(length, "little"), _MAX_HEADER)))
    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
    shape, by_columns, dtype = read(io.BytesIO(length + text))
    if e5m2 and dtype == np.uint8:
        dtype = FORMATS["fp8-e5m2"].dtype
    elif dtype.kind == "V" and not dtype.hasobject and dtype.itemsize in _UNNAMED:
        dtype = _UNNAMED[dtype.itemsize].dtype
    return shape, by_columns, dtype
