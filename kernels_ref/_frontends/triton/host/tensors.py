"""Tensors that say they are on a GPU, and are on the CPU or nowhere.

Two of PyTorch's modes do it. The outer one sees calls as the script spells them, and takes the GPU out of them. The
inner one sees the ATen operations that they come to, autograd's too, and follows which values are known.
"""

import sys
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.testing import _comparison
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError
from kernels_ref._frontends.triton.arguments import Pointer, Storage
from kernels_ref._frontends.triton.host.cuda import GPU, answering, replaced
from kernels_ref._frontends.triton.host.hollow import (
    Gradient,
    blank,
    is_large,
    leaves,
    mapped,
    may_be_large,
    operation,
    recast,
    shaped,
)
from kernels_ref.ir.errors import is_users

_CPU = torch.device("cpu")
_ANSWERS = {"device": GPU, "is_cuda": True, "is_cpu": False, "get_device": 0, "record_stream": None}
_READS = {"tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__"}
_PRINTS = {"__repr__", "__format__"}
_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "einsum"}
_ATTENTION = "scaled_dot_product_attention"


class NoValues(InputError):
    """The script reads a value that was not computed."""


def _no_values() -> NoValues:
    lines = (f"{f.f_code.co_filename}:{n}: " for f, n in traceback.walk_stack(None) if is_users(f.f_code.co_filename))
    return NoValues(
        f"{next(lines, '')}this reads a tensor whose values were not computed. "
        "Run with values: drop --no-values, or values=False."
    )


@dataclass
class _Allocation:
    """What is known of one of PyTorch's storages."""

    known: bool
    on_gpu: bool | None = None
    """Where the script believes it to be. None if it was made before the block."""
    address: int | None = None
    storage: Callable[[], Storage | None] = lambda: None
    """A weak reference, as a Storage's data keeps the allocation alive."""


class Host:
    """The tensors of a script, as its launches need them."""

    def __init__(self, values: bool) -> None:
        self._values = values
        self._allocations: weakref.WeakKeyDictionary[Any, _Allocation] = weakref.WeakKeyDictionary()
        self._given: weakref.WeakKeyDictionary[Storage, _Allocation] = weakref.WeakKeyDictionary()
        self._free = 1 << 60  # above every real address
        self._uncounted: Counter[str] = Counter()
        self._seen = True
        self._in_backward = False
        self._call: _Call | None = None

    def pointer(self, name: str, tensor: Any) -> Pointer:
        """A tensor, or Triton's wrapper of one, as an argument of a kernel."""
        tensor = tensor if isinstance(tensor, torch.Tensor) else tensor.base
        with torch._C.DisableTorchFunction():
            self._of(tensor).on_gpu = True
            return Pointer(name, self._storage(tensor.untyped_storage()), tensor.storage_offset() * tensor.itemsize)

    def forget(self, storage: Storage) -> None:
        """Notes that a launch has written a storage without computing the values."""
        self._given[storage].known, storage.data = False, None

    def addressed(self) -> dict[int, Pointer]:
        """The live allocations whose `data_ptr()` has been taken, by the address of their first byte."""
        live = list(self._allocations.items())
        return {own.address: Pointer("", self._storage(raw), 0) for raw, own in live if own.address}

    def uncounted(self) -> Counter[str]:
        """PyTorch's operations that would have launched a kernel of their own, since the last call."""
        counts, self._uncounted = self._uncounted, Counter()
        return counts

    def unseen(self) -> AbstractContextManager[None]:
        """Inside, operations are left out of `uncounted`."""
        return replaced(self, _seen=False)

    def _of(self, tensor: Any) -> _Allocation:
        if tensor.layout != torch.strided:
            return _Allocation(known=True)
        if (own := self._allocations.get(raw := tensor.untyped_storage())) is None:
            own = self._allocations[raw] = _Allocation(known=not tensor.is_meta)
        return own

    def _storage(self, raw: Any) -> Storage:
        own = self._allocations[raw]
        if (storage := own.storage()) is None:
            storage = Storage(raw.nbytes(), None)
            own.storage, self._given[storage] = weakref.ref(storage), own
        if own.known and storage.data is None:
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                storage.data = torch.empty(0, dtype=torch.uint8).set_(raw).numpy()
        return storage

    def _learn(self, tensor: Any, known: bool) -> None:
        own = self._of(tensor)
        own.known = known
        if storage := own.storage():
            storage.data = None
            self._storage(tensor.untyped_storage())

    def _address(self, tensor: Any) -> int:
        own, raw = self._of(tensor), tensor.untyped_storage()
        if not tensor.is_meta:
            own.address = raw.data_ptr()
        elif own.address is None:
            own.address, self._free = self._free, self._free + (raw.nbytes() // 256 + 2) * 256
        return int(own.address + tensor.storage_offset() * tensor.itemsize)

    def _require(self, value: Any) -> None:
        with torch._C.DisableTorchFunction():
            if not all(self._of(tensor).known for tensor in leaves(value)):
                raise _no_values()

    def _count(self, name: str) -> None:
        """Counts a call of the script's once, by its own name, however many operations it comes to."""
        call = self._call or _Call(name)
        if self._seen and not call.counted:
            self._uncounted[call.name[2:-2] if call.name.startswith("__") else call.name] += 1
            call.counted = True


@dataclass
class _Call:
    """The call of PyTorch that the script is in."""

    name: str
    on_gpu: bool | None = None
    """Where it asks for its result, if it does."""
    counted: bool = False


def _named(device: Any) -> Any:
    return GPU if isinstance(device, int) else torch.device(device)


class _Calls(TorchFunctionMode):  # type: ignore[misc]
    """Takes the GPU out of the script's calls."""

    def __init__(self, host: Host) -> None:
        super().__init__()
        self.host = host

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        host, name, kwargs = self.host, getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if func is torch.device or name == "_parse_to":
            return func(*(f"cuda:{a}" if type(a) is int and not i else a for i, a in enumerate(args)), **kwargs)
        if name in _ANSWERS:
            return _ANSWERS[name]
        if name == "data_ptr":
            return host._address(args[0])
        if name == "pin_memory":
            return args[0]
        if args and type(args[0]) is Gradient and name in _READS | _PRINTS:
            args = (recast(args[0], torch.Tensor), *args[1:])
        if name in _READS:
            host._require(args[0])
        if name in _PRINTS and not host._of(args[0]).known:
            if any(args[1:]):
                raise _no_values()
            return f"tensor(<not computed>, size={tuple(args[0].shape)}, dtype={args[0].dtype})"
        outer, host._call = host._call, _Call(name)
        try:
            if name in ("to", "cuda", "cpu", "type_as"):
                return self._move(host._call, args[0], args[1:], kwargs)
            return self._run(host._call, func, args, kwargs)
        finally:
            host._call = outer

    def _run(self, call: _Call, func: Any, args: Any, kwargs: Any) -> Any:
        kwargs.pop("pin_memory", None)
        device = kwargs.get("device")
        if call.name in ("new", "new_tensor"):  # these take their device before any operation is seen
            call.on_gpu, args = self.host._of(args[0]).on_gpu, (torch.empty(0, dtype=args[0].dtype), *args[1:])
        if device is None and func in _device._device_constructors():
            device = _device.CURRENT_DEVICE
        if device is not None and (kind := _named(device).type) != "meta":
            if call.name in ("as_tensor", "asarray") and args and isinstance(args[0], torch.Tensor):
                return self._move(call, args[0], (device, kwargs.get("dtype")), {"copy": bool(kwargs.get("copy"))})
            call.on_gpu, kwargs["device"] = kind == "cuda", _CPU
        if (call.name in _PRODUCTS or call.name == _ATTENTION) and torch.is_autocast_enabled("cuda"):
            dtype = torch.get_autocast_dtype("cuda")  # autocast itself skips hollow tensors
            args = mapped(lambda t: t.to(dtype) if t.is_meta and t.is_floating_point() else t, args)
        if call.name != _ATTENTION:
            return func(*args, **kwargs)
        if any(tensor.is_meta for tensor in leaves((args, kwargs))):  # it insists on one device
            args, kwargs = mapped(
                lambda t: t if t.is_meta else t * torch.empty((), dtype=t.dtype, device="meta"), (args, kwargs)
            )
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # the CPU has no others
            return func(*args, **kwargs)

    def _move(self, call: _Call, tensor: Any, args: Any, kwargs: Any) -> Any:
        """`Tensor.to` and its kin. Crossing to or from the GPU copies, or a kernel would change the original too."""
        device, dtype = kwargs.get("device"), kwargs.get("dtype")
        for given in (*args, kwargs.get("other")):
            if isinstance(given, torch.Tensor):
                device, dtype = {True: GPU, False: _CPU, None: None}[self.host._of(given).on_gpu], given.dtype
            elif isinstance(given, torch.dtype):
                dtype = given
            elif type(given) in (str, int, torch.device):
                device = given
        device = call.name if call.name in ("cuda", "cpu") else device
        options = {"dtype": dtype or tensor.dtype, "memory_format": kwargs.get("memory_format", torch.preserve_format)}
        copy = kwargs.get("copy", [given for given in args if isinstance(given, bool)][1:] == [True])
        if device is not None:
            if (kind := _named(device).type) == "meta":
                return blank(tensor).to(**options)
            call.on_gpu = kind == "cuda"
            if call.on_gpu != self.host._of(tensor).on_gpu:
                call.counted = options["dtype"] == tensor.dtype  # a transfer is no kernel
                # A copy would be hollow, and a module that is moved would lose its weights.
                copy = copy or self.host._values or tensor.is_meta or not is_large(tensor)
        return tensor.to(**options, copy=copy)


class _Operations(TorchDispatchMode):  # type: ignore[misc]
    """Runs ATen's operations where their values are known and wanted, and otherwise finds only their shapes."""

    def __init__(self, host: Host, calls: _Calls) -> None:
        super().__init__()
        self.host, self.calls = host, calls

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or the first operation imports it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        host, op, kwargs = self.host, operation(func), kwargs or {}
        if func.namespace not in ("aten", "prim", "prims"):
            return self._enter(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            if op.composite:  # these arrive whole in inference mode
                with self:
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            asked = host._call.on_gpu if host._call else None
            if op.name == "lift_fresh":  # torch.tensor has made it
                host._of(args[0]).on_gpu = bool(asked)
            if op.view:
                result = func(*args, **kwargs)
            else:
                places = {host._of(tensor).on_gpu for tensor in leaves((args, kwargs))}
                on_gpu = asked if asked is not None else True in places or (None if None in places else False)
                result = self._run(func, args, kwargs)
                for tensor in () if op.written else leaves(result):
                    host._of(tensor).on_gpu = on_gpu
                if on_gpu is not False and "empty" not in op.name and op.name != "_local_scalar_dense":
                    host._count(op.name)
            return mapped(recast, result) if host._in_backward and not host._values and not op.written else result

    def _enter(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operation of `torch.library` is more of the script, and may launch kernels."""
        keys = torch._C.DispatchKey
        key = keys.CUDA if func.has_kernel_for_dispatch_key(keys.CUDA) else keys.CPU
        calls = nullcontext() if self.calls in _get_current_function_mode_stack() else self.calls
        with calls, self, replaced(self.host, _call=None):
            return func.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        host, op = self.host, operation(func)
        known = all(host._of(tensor).known for tensor in leaves((args[op.blind :], kwargs)))
        if op.written:
            return self._write(func, args, kwargs, known)
        if args and isinstance(args[0], torch.Tensor) and "device" in kwargs:
            kwargs = kwargs | {"device": _CPU}  # a hollow tensor hands on its device
        if not known:
            if op.name == "equal":  # its meta kernel has a short cut
                raise _no_values()
            if op.name == "index":
                host._require([index for index in leaves(args[1]) if index.dtype == torch.bool])
            try:
                return shaped(func, args, kwargs)
            except RuntimeError as error:
                if op.reads or isinstance(error, NotImplementedError):
                    raise _no_values() from None
                raise
        if op.blind and args[0].is_meta:  # it lends only its shape and type
            if is_large(result := shaped(func, args, kwargs)) and not host._values:
                return result
            args = (blank(result, "cpu"), *args[1:])
        if host._values:
            return func(*args, **kwargs)
        if (not op.reads or op.name == "index") and may_be_large(op, args, kwargs):
            with suppress(RuntimeError, ValueError):  # the real operation will work, or say why not
                if any(map(is_large, leaves(result := shaped(func, args, kwargs)))):
                    return result
        return mapped(lambda tensor: blank(tensor) if is_large(tensor) else tensor, func(*args, **kwargs))

    def _write(self, func: Any, args: Any, kwargs: Any, known: bool) -> Any:
        """An operation in place, or with `out`."""
        host, op = self.host, operation(func)
        written = [args[i] if i < len(args) else kwargs.get(name) for i, name in op.written]
        targets = list(leaves(written))
        if known and not any(tensor.is_meta for tensor in targets):
            result = func(*args, **kwargs)
            for tensor in targets:
                whole = tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
                if whole and not host._of(tensor).known:
                    host._learn(tensor, True)
            return result
        if (out := kwargs.get("out")) is not None and not out.numel():
            out.resize_(func(*mapped(blank, args), **mapped(blank, kwargs)).shape)
        for tensor in targets:
            host._learn(tensor, False)
        if len(func._schema.returns) not in (0, len(written)):
            return shaped(func, args, kwargs)
        return None if not func._schema.returns else written[0] if len(written) == 1 else tuple(written)


@contextmanager
def pretending(chip: Chip, values: bool, clock: Callable[[], float]) -> Iterator[Host]:
    """Inside, and on this thread, PyTorch code that was written for a GPU runs as if `chip` were there.

    Without `values`, large float tensors are hollow, and reading what follows from them raises `NoValues`.
    `clock` gives the simulated time in seconds, for events.
    """
    host = Host(values)
    calls = _Calls(host)
    run_backward, compare = torch.autograd._engine_run_backward, _comparison.not_close_error_metas

    def backward(outputs: Any, gradients: Any, *args: Any, **kwargs: Any) -> Any:
        with calls, replaced(host, _call=None, _in_backward=True):  # a mode is off inside the call that it handles
            return run_backward(outputs, gradients if values else mapped(recast, gradients), *args, **kwargs)

    def checked(actual: Any, expected: Any, **kwargs: Any) -> Any:
        host._require((actual, expected))  # assert_close lets meta tensors pass
        with replaced(host, _call=_Call("assert_close")), torch._C.DisableTorchFunction():
            return compare(actual, expected, **kwargs)

    with ExitStack() as undo:
        undo.enter_context(answering(chip, clock))
        undo.enter_context(replaced(torch.autograd, _engine_run_backward=backward))
        undo.enter_context(replaced(_comparison, not_close_error_metas=checked))
        # An optimizer's batched operations insist that hollow and real tensors do not mix.
        undo.enter_context(replaced(sys.modules["torch.optim.optimizer"], _foreach_supported_types=[]))
        default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        undo.callback(_restore_default_device, default)
        with calls, _Operations(host, calls):
            yield host


def _restore_default_device(context: Any) -> None:
    if getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None) is not context:
        torch.set_default_device(context and context.device)
