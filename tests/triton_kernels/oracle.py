"""What Triton launches compute, move and multiply, by brute force: Triton's own interpreter, with its memory hooked.

The interpreter rewrites `triton.language` for good, so it lives in a process of its own, which `ask` starts.
It runs the source and not the optimised IR: a load that the compiler removes counts here, unless it is named.
"""

import atexit
import copy
import functools
import inspect
import linecache
import multiprocessing
import os
import runpy
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import ml_dtypes
import numpy as np

SECTOR = 32
TAG_SHIFT = 52  # no address reaches this bit, so the ones above can say which argument a pointer came from
NARROW_FLOATS = {"bf16": ml_dtypes.bfloat16, "fp8e4nv": ml_dtypes.float8_e4m3fn, "fp8e5": ml_dtypes.float8_e5m2}
LIBDEVICE = {
    "tanh": np.tanh,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "atan": np.arctan,
    "rint": np.rint,
    "pow": np.power,
}


@dataclass
class Counts:
    """One launch. `moved` maps (level, argument, "read" or "write") to bytes, and holds no zeros."""

    kernel: str
    flops: int = 0
    moved: Counter = field(default_factory=Counter)


def counts_of(result):
    """The same figures from one of perfsim's results."""
    moved = Counter()
    for row in result.traffic:
        if row.level in ("requested", "sectors"):
            moved[row.level, row.tensor, "read"] += row.read_bytes
            moved[row.level, row.tensor, "write"] += row.write_bytes
    return Counts(result.kernel, result.flops_issued, +moved)


def assert_same_counts(results, expected):
    assert expected, "nothing was launched"
    assert [result.kernel for result in results] == [counts.kernel for counts in expected]
    for got, want in zip(map(counts_of, results), expected, strict=True):
        keys = sorted(got.moved | want.moved)
        wrong = {key: (got.moved[key], want.moved[key]) for key in keys if got.moved[key] != want.moved[key]}
        assert not wrong, f"{want.kernel}: bytes as (perfsim's, the oracle's): {wrong}"
        assert got.flops == want.flops, f"{want.kernel}: {got.flops} FLOPs, where the oracle has {want.flops}"


def ask(function, *args, **kwargs):
    """Call a module's function under the interpreter. Returns what it returned, and the `Counts` of its launches."""
    return _process().submit(_answer, function, args, kwargs).result()


def run_script(path, arguments=(), configs=(), removed=()):
    """For `ask`: run a GPU script on the CPU, as if on an H100.

    An autotuned kernel takes its config from `configs`, by name. Loads on source lines that hold any text of
    `removed` are not counted.
    """
    import torch
    import triton

    class OnCpu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func == torch.Tensor.device.__get__:
                return torch.device("cpu", 0)  # packages look a device's properties up by its index
            return func(*map(to_cpu, args), **{name: to_cpu(value) for name, value in (kwargs or {}).items()})

    def to_cpu(value):
        return "cpu" if isinstance(value, str) and value == "cuda" else value

    def run_chosen(tuner, *args, **kwargs):
        chosen = configs[tuner.base_fn.__name__]
        config = next(config for config in tuner.configs if config.kwargs.items() <= chosen.items())
        if config.pre_hook:
            config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.kwargs)
        return tuner.fn.run(*args, **kwargs, **config.kwargs)

    h100 = SimpleNamespace(get_device_properties=lambda _: {"max_shared_mem": 232448})
    with (
        OnCpu(),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)),
        mock.patch.object(triton.runtime.driver, "_active", SimpleNamespace(utils=h100)),
        warnings.catch_warnings(action="ignore", category=UserWarning),  # that there is no GPU
        mock.patch.object(triton.runtime.Autotuner, "run", run_chosen),
        mock.patch.object(_Ledger, "removed", removed),
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [str(Path(path).parent), *sys.path]),
    ):
        runpy.run_path(str(path), run_name="__main__")


@functools.cache
def _process():
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    atexit.register(pool.shutdown)
    pool.submit(_install).result()
    return pool


def _answer(function, args, kwargs):
    _Ledger.launches = []
    with np.errstate(all="ignore"):
        return function(*args, **kwargs), _Ledger.launches


class _Pointer:
    """Stands in for a tensor argument, and marks its address as that argument's."""

    def __init__(self, name, tensor):
        _Ledger.arguments.append(self)
        storage = tensor.untyped_storage()
        self.name, self.dtype = name, tensor.dtype
        self.start, self.end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        self.marked = tensor.data_ptr() + (len(_Ledger.arguments) << TAG_SHIFT)

    def data_ptr(self):
        return self.marked


class _Ledger:
    launches = []
    arguments = []
    removed = ()

    @classmethod
    def access(cls, pointers, mask, *ways):
        """Count one access. Returns its real addresses, and its mask less whatever lies outside the tensor's memory."""
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        tags, addresses = np.divmod(pointers.data, np.uint64(1 << TAG_SHIFT))
        mask = np.broadcast_to(mask, addresses.shape).astype(bool)
        inside, moved = np.zeros_like(mask), cls.launches[-1].moved
        for tag in set(tags[mask].tolist()):
            argument, its = cls.arguments[tag - 1], mask & (tags == tag)
            inside |= its & (argument.start <= addresses) & (addresses < argument.end)
            touched = addresses[its].tolist()
            for way in ways:
                moved["requested", argument.name, way] += width * len(touched)
                moved["sectors", argument.name, way] += SECTOR * len({address // SECTOR for address in touched})
        return type(pointers)(addresses, pointers.dtype), inside

    @classmethod
    def load_is_removed(cls):
        frame = inspect.currentframe()
        while cls.removed and frame:
            line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
            if "tl.load" in line:
                return any(text in line for text in cls.removed)
            frame = frame.f_back
        return False


def _install():
    os.environ["TRITON_INTERPRET"] = "1"
    assert "triton" not in sys.modules, "Triton chooses the interpreter as it is imported"
    from triton.runtime import interpreter

    _hook_launches(interpreter)
    _hook_memory(interpreter)
    _hook_arithmetic(interpreter)
    _fill_gaps(interpreter)


def _around(owner, name):
    """Replace a function by one that is handed the original first."""

    def replace(hook):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: hook(original, *args, **kwargs))

    return replace


def _hook_launches(interpreter):
    def mark(name, value):
        if isinstance(value, interpreter.TensorDescriptor):
            value = copy.copy(value)
            value.base = _Pointer(name, value.base)
        return _Pointer(name, value) if hasattr(value, "data_ptr") else value

    def begin(executor, args, kwargs):
        _Ledger.launches.append(Counts(executor.fn.__name__))
        _Ledger.arguments = []
        return list(map(mark, executor.arg_names, args)), {name: mark(name, value) for name, value in kwargs.items()}

    # These two copy tensors to the host and back, where ours already are.
    interpreter.GridExecutor._init_args_hst = begin
    interpreter.GridExecutor._restore_args_dev = lambda *_: None


def _hook_memory(interpreter):
    """Unmasked accesses, block pointers and descriptors all end in these four."""
    builder = interpreter.InterpreterBuilder

    def access(pointers, mask, *ways):
        pointers, inside = _Ledger.access(pointers, mask if isinstance(mask, np.ndarray) else mask.data, *ways)
        return pointers, interpreter.TensorHandle(inside, interpreter.tl.int1)

    @_around(builder, "create_masked_load")
    def load(original, self, pointers, mask, *rest, **options):
        ways = () if _Ledger.load_is_removed() else ("read",)
        return original(self, *access(pointers, mask, *ways), *rest, **options)

    @_around(builder, "create_masked_store")
    def store(original, self, pointers, value, mask, *rest):
        pointers, mask = access(pointers, mask, "write")
        return original(self, pointers, value, mask, *rest)

    @_around(builder, "create_atomic_rmw")
    def update(original, self, operation, pointers, value, mask, *rest):
        pointers, mask = access(pointers, mask, "read", "write")
        return original(self, operation, pointers, value, mask, *rest)

    @_around(builder, "create_atomic_cas")
    def compare_and_swap(original, self, pointers, *rest):
        return original(self, _Ledger.access(pointers, True, "read", "write")[0], *rest)


def _hook_arithmetic(interpreter):
    """Count dots. The interpreter holds narrow floats as bits, and would multiply or truncate those."""
    builder, tl = interpreter.InterpreterBuilder, interpreter.tl

    def widen(value):
        narrow = NARROW_FLOATS.get(value.dtype.scalar.name)
        return interpreter.TensorHandle(value.data.view(narrow).astype(np.float32), tl.float32) if narrow else value

    @_around(builder, "create_dot")
    def dot(original, self, a, b, *rest):
        _Ledger.launches[-1].flops += 2 * a.data.size * b.data.shape[-1]
        return original(self, widen(a), widen(b), *rest)

    @_around(builder, "cast_impl")
    def cast(original, self, value, to):
        if narrow := NARROW_FLOATS.get(to.scalar.name):
            rounded = widen(value).data.astype(narrow)
            return interpreter.TensorHandle(rounded.view(f"u{rounded.itemsize}"), to.scalar)
        return original(self, widen(value), to)

    builder.create_fp_to_fp = lambda self, value, to, rounding: self.cast_impl(value, to)


def _fill_gaps(interpreter):
    from triton.language.extra import libdevice

    @_around(interpreter, "_patch_lang_tensor")
    def index_by_item(original, tensor, *scope):  # Triton 3.4 has no scope
        """NumPy 2.4 no longer takes int() of an array of one element."""
        original(tensor, *scope)
        (scope[0].set_attr if scope else setattr)(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def elementwise(function, first, *others):
        data = function(first.handle.data, *(other.handle.data for other in others))
        return interpreter.tl.tensor(interpreter.TensorHandle(data, first.dtype), first.type)

    for name, function in LIBDEVICE.items():
        setattr(libdevice, name, functools.partial(elementwise, function))
