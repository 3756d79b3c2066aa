"""A starting chip file for the local device, when it is none of the built-in chips."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tomli_w

from hwspecs.support.files import write_text
from perfsim._tools.calibration.local_gpu import LocalGpu

_HEADER = "# A rough description of the measured device. Correct it from its data sheet, then calibrate.\n"
_CPU_CLOCK = 3e9
# A data sheet's figures lie somewhat above what a quick test reaches.
_HEADROOM = 1.25


def write_local_chip(torch: Any, gpu: LocalGpu | None, path: Path) -> Path:
    """Write the file, unless it is there already: the user may have corrected it."""
    if not path.exists():
        data = _gpu(torch, gpu) if gpu else _cpu(torch)
        write_text(path, _HEADER + tomli_w.dumps({"schema": 1, **data}))
    return path


def _gpu(torch: Any, gpu: LocalGpu) -> dict[str, Any]:
    card, device = gpu.card, gpu.device
    data = torch.empty(2**28, dtype=torch.uint8, device=device)
    bandwidth = 2 * len(data) / _best(lambda: (data.clone(), torch.cuda.synchronize(device)))
    dram = {"capacity": f"{card.total_memory} B", "bandwidth": f"{_HEADROOM * bandwidth / 1e9:.0f} GB/s"}
    return {
        "base": gpu.nearest_chip().name,
        "description": card.name,
        "cores": card.multi_processor_count,
        "dram": dram,
    }


def _cpu(torch: Any) -> dict[str, Any]:
    cores, square, data = torch.get_num_threads(), torch.randn(768, 768), torch.ones(2**25)
    flops = _HEADROOM * 2 * 768**3 / _best(lambda: square @ square) / cores / _CPU_CLOCK
    bandwidth = _HEADROOM * 4 * len(data) / _best(data.sum)
    rates = {"matmul": f"{flops:.3g} FLOP/cycle", "alu": "16 op/cycle", "exp": "2 op/cycle"}
    return {
        "description": "The local CPU: its matmul rate and bandwidth are measured, and the rest is assumed",
        "cores": cores,
        "clock": f"{_CPU_CLOCK / 1e9:g} GHz",
        "memories": {"buffers": {"holds": "scratch", "capacity": "1 MiB"}},
        "units": {"simd": {"kind": "vector", "rates": rates}},
        "port": {"bandwidth": "32 B/cycle"},
        "caches": {"l3": {"capacity": "32 MiB", "bandwidth": f"{40 * cores} GB/s", "latency": "60 cycles"}},
        "dram": {"capacity": "16 GiB", "bandwidth": f"{bandwidth / 1e9:.3g} GB/s", "latency": "100 ns"},
        "overheads": {"launch": "10 us"},
    }


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
