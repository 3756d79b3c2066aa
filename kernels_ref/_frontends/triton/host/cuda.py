"""`torch.cuda` and its neighbours, answering for a chip that is not there."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import torch

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError, Refusal

GPU = torch.device("cuda", 0)
_IDLE = "init set_device set_stream synchronize empty_cache ipc_collect reset_peak_memory_stats"
_IDLE += " reset_max_memory_allocated reset_accumulated_memory_stats set_per_process_memory_fraction"
_ZERO = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved"


def replaced(owner: object, **attributes: Any) -> AbstractContextManager[Any]:
    patch: AbstractContextManager[Any] = mock.patch.multiple(owner, **attributes)
    return patch


def _giving(value: object) -> Callable[..., Any]:
    """A new function each time, since torch._dynamo asserts that no two names share one."""
    return lambda *args, **kwargs: value


def _refusing(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise InputError(message)

    return refuse


class _Scope(nullcontext[None]):
    """Selects a device or a stream. There is one of each."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()


class _Stream(_Scope):
    device, device_index, cuda_stream = GPU, 0, 0
    synchronize = wait_event = wait_stream = _giving(None)
    query = _giving(True)

    def __enter__(self) -> Any:
        return self

    def record_event(self, event: Any = None) -> Any:
        event = event or torch.cuda.Event()
        event.record()
        return event


def _event(clock: Callable[[], float]) -> type:
    class Event:
        synchronize = wait = _giving(None)
        query = _giving(True)

        def __init__(self, *args: object, **kwargs: object) -> None:
            self.time: float | None = None

        def record(self, stream: object = None) -> None:
            self.time = clock()

        def elapsed_time(self, end_event: "Event") -> float:
            if self.time is None or end_event.time is None:
                raise ValueError("Both events must be recorded before calculating elapsed time.")
            return (end_event.time - self.time) * 1e3

    return Event


class _OnTheCpu(type):
    """Stands in for `torch.Generator`, which is a class to `isinstance` and in annotations."""

    real = torch.Generator

    def __call__(cls, device: object = None) -> Any:
        return cls.real()

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, cls.real)


def _mirrored(setter: Callable[..., None]) -> Callable[..., None]:
    """Autocast for "cuda" has to reach tensors that are really on the CPU."""

    def both(*args: object) -> None:
        setter(*args)
        if args[0] == "cuda":
            setter("cpu", *args[1:])

    return both


def _properties(chip: Chip) -> SimpleNamespace:
    if not (target := chip.triton):
        raise Refusal(f"{chip.name} has no Triton target. Give it one under triton.target.")
    arch, shared = str(target.arch), int(chip.capacity("scratch"))
    name = re.split(r":| \(", chip.description)[0] or chip.name
    major, minor = (int(arch[3:-2]), int(arch[-2], 16)) if target.backend == "hip" else divmod(int(arch), 10)
    return SimpleNamespace(
        name=name,
        major=major,
        minor=minor,
        gcnArchName=arch if target.backend == "hip" else name,
        multi_processor_count=chip.cores,
        total_memory=int(chip.dram.capacity),
        L2_cache_size=int(next((cache.capacity for cache in chip.caches.values()), 0)),
        clock_rate=int(chip.clock / 1e3),
        warp_size=target.warp_size,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=target.warps * target.warp_size,
        regs_per_multiprocessor=int(chip.capacity("registers")) // 4,
        shared_memory_per_block=shared if target.backend == "hip" else min(shared, 48 * 1024),
        shared_memory_per_block_optin=shared,
        shared_memory_per_multiprocessor=int(sum(m.capacity for m in chip.memories.values() if m.holds == "scratch")),
        is_integrated=0,
        is_multi_gpu_board=0,
    )


@contextmanager
def answering(chip: Chip, clock: Callable[[], float]) -> Iterator[None]:
    """Inside, PyTorch reports one GPU, `chip`, whose events read `clock`. No real GPU is touched."""
    gpu, random = _properties(chip), torch.default_generator
    amd = chip.triton is not None and chip.triton.backend == "hip"
    answers: dict[str, object] = {
        **dict.fromkeys(_IDLE.split()),
        **dict.fromkeys(_ZERO.split(), 0),
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], True),
        **dict.fromkeys(["current_stream", "default_stream"], _Stream()),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "get_device_properties": gpu,
        "get_device_name": gpu.name,
        "get_device_capability": (gpu.major, gpu.minor),
        "get_arch_list": [gpu.gcnArchName if amd else f"sm_{gpu.major}{gpu.minor}"],
        "mem_get_info": (gpu.total_memory, gpu.total_memory),
        "memory_stats": Counter(),
        "memory_summary": "",
    }
    graphs = "CUDA graphs are not simulated. Call the function directly, or time it with triton.testing.do_bench."
    with ExitStack() as undo:

        def replace(owner: object, **attributes: object) -> None:
            undo.enter_context(replaced(owner, **attributes))

        cuda = partial(replace, torch.cuda)
        cuda(**{name: _giving(answer) for name, answer in answers.items()})
        cuda(**{name: type(name, (_Scope,), {}) for name in ("device", "device_of", "stream", "StreamContext")})
        cuda(**{name: _refusing(graphs) for name in ("graph", "graph_pool_handle", "make_graphed_callables")})
        cuda(Stream=_Stream, Event=_event(clock), default_generators=(random,))
        cuda(manual_seed=lambda seed: random.manual_seed(seed), manual_seed_all=lambda seed: random.manual_seed(seed))
        cuda(get_rng_state=lambda device=0: random.get_state(), initial_seed=lambda: random.initial_seed())
        cuda(set_rng_state=lambda new_state, device=0: random.set_state(new_state))
        # Whatever else would reach a real GPU passes through here first.
        cuda(_lazy_init=_refusing("This call needs a real GPU, and the chip is simulated. Take it out of the script."))
        replace(torch.cuda.CUDAGraph, __new__=_refusing(graphs))
        replace(torch.cuda.nvtx, **{name: _giving(0) for name in ("range_push", "range_pop", "mark")})
        replace(torch.cuda.nvtx, range_start=_giving(0), range_end=_giving(None))
        replace(torch.cuda.profiler, start=_giving(None), stop=_giving(None))
        replace(torch.accelerator, synchronize=_giving(None))
        replace(torch.version, cuda=None if amd else "12.8", hip="7.0.0" if amd else None)
        replace(torch, Generator=_OnTheCpu("Generator", (), {}))
        # Its own kernels would be for the CPU, and it would trace this machinery.
        replace(torch, compile=lambda model=None, **options: (lambda model: model) if model is None else model)
        for setting, get in (("enabled", torch.is_autocast_enabled), ("dtype", torch.get_autocast_dtype)):
            setter = getattr(torch, f"set_autocast_{setting}")
            undo.callback(setter, "cpu", get("cpu"))
            replace(torch, **{f"set_autocast_{setting}": _mirrored(setter)})
        yield
