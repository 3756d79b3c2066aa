"""The shapes of PyTorch's results without their values. A hollow tensor is one on the meta device.

PyTorch's own meta kernels are the last resort: the first call of most of them imports SymPy and torch._dynamo, which
takes seconds. The operations that scripts make their inputs with are worked out on miniatures instead.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

LARGEST_REAL = 2**20
"""Bytes of the largest float tensor that is given values in a run without them."""
_AFFORDABLE = 2**24
_FACTORIES = {"empty", "zeros", "ones", "full", "rand", "randn", "randint", "normal"}
_FILLS = {"zero_", "fill_", "copy_", "normal_", "uniform_", "random_"}


class Operation(NamedTuple):
    """What matters here of one of ATen's operations."""

    name: str
    composite: bool
    view: bool
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it changes."""
    blind: bool
    """Whether it takes only the shape and type of its first argument."""
    size: int | None
    """The position of a factory's shape."""
    pointwise: bool
    reads: bool
    """Whether values may decide a Python number, or the shape of the result."""


@cache
def operation(func: Any) -> Operation:
    name, arguments, tags = func.overloadpacket.__name__, func._schema.arguments, {tag.name for tag in func.tags}
    like, new = name.endswith("_like"), name.startswith("new_")
    sizes = (i for i, a in enumerate(arguments) if a.name == "size" and name.removeprefix("new_") in _FACTORIES)
    return Operation(
        name,
        composite=func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd),
        view=func.is_view or "inplace_view" in tags or name == "_unsafe_view",
        written=tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write),
        blind=like or new or name in _FILLS,
        size=next(sizes, None),
        pointwise=like or "pointwise" in tags or name in ("_to_copy", "clone"),
        reads=bool(tags & {"data_dependent_output", "dynamic_output_shape"}),
    )


def leaves(value: Any, kind: Any = torch.Tensor) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item, kind)


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """Nested arguments or results, with each tensor changed."""
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)([mapped(change, item) for item in value])
    return change(value) if isinstance(value, torch.Tensor) else value


def is_large(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() and tensor.numel() * tensor.element_size() > LARGEST_REAL)


def blank(tensor: Any, device: str = "meta") -> Any:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def _laid_out(like: Any, shape: Any, device: str) -> Any:
    """A dense tensor of another shape, with its axes in the same order in memory."""
    strides, step = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda axis: (like.stride(axis), -axis)):
        strides[axis], step = step, step * max(shape[axis], 1)
    return torch.empty_strided(shape, strides, dtype=like.dtype, device=device)


def _miniature(tensor: Any) -> Any:
    shape = [min(n, 2) for n in tensor.shape]
    held = [n if stride else min(n, 1) for n, stride in zip(shape, tensor.stride(), strict=True)]
    return _laid_out(tensor, held, "cpu").fill_(1).expand(shape)


def may_be_large(op: Operation, args: Any, kwargs: Any) -> bool:
    """False if an operation is cheap enough to run, and see. No result outgrows the product of its arguments' sizes."""
    tensors = list(leaves((args, kwargs)))
    if op.size is not None:
        return math.prod(args[op.size]) * 8 > LARGEST_REAL
    if op.pointwise:
        return math.prod(tensor.numel() for tensor in tensors) * 8 > LARGEST_REAL
    dtype = kwargs.get("dtype")
    if not (dtype.is_floating_point if dtype else not tensors or any(t.is_floating_point() for t in tensors)):
        return False
    sizes = [tensor.numel() for tensor in tensors] + list(leaves(args, int if tensors else int | float))
    return bool(math.prod(max(abs(size), 1) for size in sizes) > _AFFORDABLE)


def shaped(func: Any, args: Any, kwargs: Any) -> Any:
    """The result of an operation, hollow."""
    op = operation(func)
    if op.size is None and not op.pointwise:
        # Indices stay as they are, since a mask that is known gives a shape.
        args = (blank(args[0]), *args[1:]) if op.name == "index" else mapped(blank, args)
        return func(*args, **mapped(blank, kwargs) | ({"device": "meta"} if "device" in kwargs else {}))
    small, options = mapped(_miniature, [list(args), kwargs])
    if op.size is None:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in leaves((args, kwargs))))
    else:
        shape = args[op.size]
        small[op.size] = [min(n, 2) for n in shape]
    return mapped(lambda result: _laid_out(result, shape, "meta"), func(*small, **options))


class Gradient(torch.Tensor):  # type: ignore[misc]
    """Autograd wants a gradient on its tensor's device, unless it is of such a class. Only one may be hollow."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C._DisableTorchDispatch():
            return func(*args, **kwargs or {})


def recast(tensor: Any, kind: type = Gradient) -> Any:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return tensor.as_subclass(kind) if tensor.is_floating_point() else tensor
