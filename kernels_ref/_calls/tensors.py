"""Arrays from whatever a user passes. PyTorch is only used if the user has imported it."""

import sys
from typing import Any

import numpy as np

from hwspecs.support.errors import InputError
from kernels_ref.ir.formats import FORMATS, Array

# The types that NumPy lacks, by the name that ml_dtypes and PyTorch share.
NARROW = {format.numpy_name: format for format in FORMATS.values() if not hasattr(np, format.numpy_name)}


def as_array(name: object, given: Any) -> Array:
    """Real numbers or booleans, in their own type."""
    torch = sys.modules.get("torch")
    try:
        array = _from_torch(torch, given) if torch and isinstance(given, torch.Tensor) else np.asarray(given)
    except (TypeError, ValueError, RuntimeError) as error:
        remedy = "Pass a NumPy array or a dense tensor, of a type that perfsim knows."
        raise InputError(f"'{name}' cannot be read as an array ({error}). {remedy}") from None
    if array.dtype.kind not in "fiub" and array.dtype.name not in NARROW:
        raise InputError(f"'{name}' holds {array.dtype}, but should hold real numbers.")
    return array


def as_torch(torch: Any, array: Array) -> Any:
    """A tensor of the array's own type."""
    if array.dtype.name in NARROW:
        return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, array.dtype.name))
    return torch.from_numpy(array)


def _from_torch(torch: Any, tensor: Any) -> Array:
    if format := NARROW.get(str(tensor.dtype).removeprefix("torch.")):
        bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{format.bits}"))
        return np.asarray(bits.numpy(force=True)).view(format.dtype)
    return np.asarray(tensor.numpy(force=True))
