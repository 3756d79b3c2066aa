"""A driver for Triton that has no GPU behind it. Triton's own compiler, autotuner and launch path run unchanged."""

import os
import re
import subprocess
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime.cache import get_cache_manager
from triton.runtime.errors import OutOfResources

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError, Refusal
from kernels_ref._frontends.triton.compiled.binary import Binary, target_of, warps_that_fit
from kernels_ref._frontends.triton.host.cuda import GPU, replaced

_MOST_THREADS = 1024
# Triton keeps compiled kernels and limits by device number. These lie above those of real devices.
_devices: dict[tuple[str, int], int] = {}
_FIRST_DEVICE = 1000

# It takes the compiled kernel, what was read from it, the grid and the arguments.
Launch = Callable[[Any, Binary, tuple[int, int, int], tuple[Any, ...]], None]


class DoesNotFit(Refusal, OutOfResources):  # type: ignore[misc]
    """Triton's own error, so that an autotuner or a script can catch it, and a refusal of ours."""

    def __init__(self, required: int, limit: int, name: str, what: str = "") -> None:
        OutOfResources.__init__(self, required, limit, name)
        self._what = what

    def __str__(self) -> str:
        return self._what + str(OutOfResources.__str__(self))


class Driver:
    def __init__(self, chip: Chip, floats: bool, launch: Launch, undo: ExitStack) -> None:
        self._floats = floats
        self._chip, self._target, self._launch, self._undo = chip, target_of(chip), launch, undo
        self._shared = int(chip.capacity("scratch"))
        self._device = _devices.setdefault((self._target.target, self._shared), _FIRST_DEVICE + len(_devices))
        self._loading: Any = None
        self._binaries: dict[str, Binary] = {}
        self.utils = self

    def get_current_target(self) -> Any:
        return GPUTarget(self._target.backend, self._target.arch, self._target.warp_size)

    def get_current_device(self) -> int:
        return self._device

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return GPU

    def get_device_capability(self, device: object = None) -> Any:
        return torch.cuda.get_device_capability()

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_device_properties(self, device: object) -> dict[str, Any]:
        chip, target = self._chip, self._target
        return {
            "max_shared_mem": self._shared,
            "multiprocessor_count": chip.cores,
            "max_num_regs": int(chip.capacity("registers")) // 4,
            "warpSize": target.warp_size,
            "max_threads_per_sm": target.warps * target.warp_size,
            "sm_clock_rate": int(chip.clock / 1e3),
            "mem_clock_rate": int(chip.dram.bandwidth / 2 / 1e3),  # no chip file has the width, so it is a byte
            "mem_bus_width": 8,
            "arch": target.arch,
        }

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> NoReturn:
        raise InputError(
            "This do_bench was imported before the capture began, and would repeat the call thousands of times. "
            "Call it as triton.testing.do_bench, which then gives the predicted time."
        )

    def launcher_cls(self, source: Any, metadata: Any) -> Callable[..., None]:
        kernel = self._loading

        def launcher(x: int, y: int, z: int, *rest: Any) -> None:
            # Before the arguments come the stream, the function, two kinds of metadata and two hooks.
            self._launch(kernel, self._binaries[kernel.hash], (int(x), int(y), int(z)), rest[6:])

        return launcher

    def load_binary(self, *_: object) -> tuple[object, object, int, int, int]:
        """A module and a function, the registers and spills of a thread, and the most threads of a program."""
        binary = self._binaries[self._loading.hash] = _read(self._loading, self._target.warp_size, self._floats)
        threads = min(self._target.warps, warps_that_fit(self._chip, binary.registers)) * self._target.warp_size
        return binary, binary, binary.registers, binary.spills, min(_MOST_THREADS, threads)

    def load(self, kernel: Any, initialise: Callable[[Any], None]) -> None:
        """Triton loads a kernel once, so it is unloaded at the end: the next capture may have another chip."""
        if kernel.module is not None:
            return
        self._loading = kernel
        self._undo.callback(_unload, kernel)
        try:
            initialise(kernel)
        except OutOfResources as error:
            _unload(kernel)
            what = f"{kernel.name} does not fit {self._chip.name}. Triton says: "
            raise DoesNotFit(error.required, error.limit, error.name, what) from None


@contextmanager
def driving(chip: Chip, floats: bool, launch: Launch) -> Iterator[None]:
    """Inside, Triton compiles for a chip, into a cache of our own, and hands its launches to `launch`."""
    knobs, initialise = triton.knobs, CompiledKernel._init_handles
    with knobs.cache.scope(), knobs.runtime.scope(), ExitStack() as undo:
        knobs.cache.dir = str(Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "perfsim", "triton"))
        knobs.runtime.interpret = False
        driver, drivers = Driver(chip, floats, launch, undo), triton.runtime.driver
        # Asking for the active driver would look for a real one.
        slot = "_active" if "_active" in vars(drivers) else "active"
        with (
            replaced(drivers, **{slot: driver}),
            replaced(CompiledKernel, _init_handles=lambda own: driver.load(own, initialise)),
        ):
            yield


def _unload(kernel: Any) -> None:
    kernel.module = kernel._run = None


def _read(kernel: Any, warp_size: int, floats: bool) -> Binary:
    if "ttir" not in kernel.asm:
        raise Refusal(f"{kernel.name} has no TTIR, which is what perfsim runs. Write it with triton.jit, not Gluon.")
    if "amdgcn" in kernel.asm:
        text, counts = kernel.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.vgpr_spill_count:\s+(\d+)")
    else:
        text, counts = _disassembly(kernel), (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spills = (int(re.findall(pattern, text)[0]) for pattern in counts)
    spills //= 1 if "amdgcn" in kernel.asm else 4  # NVIDIA gives bytes
    warps, shared, forms = kernel.metadata.num_warps, kernel.metadata.shared, (kernel.asm["ttir"], kernel.asm["ttgir"])
    columns = getattr(kernel.metadata, "tmem_size", None) or 0
    return Binary(kernel.name, *forms, text, warps, warps * warp_size, shared, registers, spills, floats, columns)


def _disassembly(kernel: Any) -> str:
    """What NVIDIA's tools say of a kernel. They take a second, so it is kept beside the kernel."""
    cache, tools = get_cache_manager(kernel.hash), triton.knobs.nvidia
    if (kept := cache.get_file(name := "disassembly.txt")) is None:
        cubin = cache.put(kernel.asm["cubin"], "disassembled.cubin")
        commands = [tools.cuobjdump.path, "--dump-resource-usage", cubin], [tools.nvdisasm.path, "-c", "-g", cubin]
        kept = cache.put(b"".join(map(subprocess.check_output, commands)), name)
    return Path(kept).read_text(errors="replace")
