"""How fast perfsim is. Each figure is a ratio within this run, so it means about the same on any computer.

python benchmarks/speed.py
"""

import json
import os
import resource
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import simpy

import kernels_ref
import perfsim
from kernels_ref._api.execute import count_ops
from kernels_ref._calls.prepare import schedule
from perfsim._engine.call import play
from perfsim._engine.launch import EXACT, SMALLEST
from perfsim._engine.recording import record
from perfsim._pipeline import fit_for
from perfsim._profiles.profile import load_profile

DECODE = {"batch": 16, "heads_q": 32, "heads_kv": 8, "seq_kv": 8192}
MANY = {"batch": 2048, "heads_q": 64, "seq_kv": 1024}
RAGGED = {"heads_q": 32, "heads_kv": 8, "seq_kv": [100 + 61 * (101 * n % 256) for n in range(256)]}
# A title, a chip, a workload, and the most units that it may take.
ROWS = [
    ("decode, batch 16, 32/8 heads, 8,192 keys", "h100", DECODE, 0.15),
    ("the same", "wormhole-n150", DECODE, 0.15),
    ("causal prefill, 32/8 heads, 8,192", "h100", {"heads_q": 32, "heads_kv": 8, "seq_q": 8192, "causal": True}, 1),
    ("decode, batch 2,048, 64 heads, 1,024 keys", "h100", MANY, 1.5),
    (
        "causal prefill, batch 8, 64 heads, 16,384",
        "h100",
        {"batch": 8, "heads_q": 64, "seq_q": 16384, "causal": True},
        1.5,
    ),
    ("decode, 256 different lengths", "h100", RAGGED, 1.5),
    ("prefill, 16 heads, 131,072 tokens", "mi300x", {"heads_q": 16, "seq_q": 131072}, 4),
    ("the first row, 10x the keys", "h100", DECODE | {"seq_kv": 81920}, 0.3),
    ("the first row, 10x the batch", "h100", DECODE | {"batch": 160}, 0.3),
    ("the second row, 10x the keys", "wormhole-n150", DECODE | {"seq_kv": 81920}, 0.3),
    ("the second row, 10x the batch", "wormhole-n150", DECODE | {"batch": 160}, 0.3),
    ("the fourth row, 10x the keys", "h100", MANY | {"seq_kv": 10240}, 3),
    ("the fourth row, 10x the batch", "h100", MANY | {"batch": 20480}, 3),
]


def best(work: Callable[[], object], repeats: int = 5, clock: Callable[[], float] = time.process_time) -> float:
    times = []
    for _ in range(repeats):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def million_timeouts() -> None:
    env = simpy.Environment()
    env.process(env.timeout(1) for _ in range(1_000_000))
    env.run()


def one_row(number: int) -> None:
    """In a process of its own, so that the peak memory is this row's."""
    _, chip, workload, _ = ROWS[number]
    seconds = best(lambda: perfsim.simulate("flash", chip, workload))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(json.dumps([seconds, peak]))


def folded(unit: float) -> None:
    print("| `flash`, bf16, width 128 | Chip | Units | Ceiling | Peak MB |\n|---|---|---|---|---|")
    for number, (title, chip, _, ceiling) in enumerate(ROWS):
        seconds, peak = json.loads(subprocess.check_output([sys.executable, __file__, str(number)]))
        print(f"| {title} | {chip} | {seconds / unit:.3f} | {ceiling} | {peak / 1e6:.0f} |", flush=True)


def engine(unit: float) -> None:
    flash = kernels_ref.load_kernel("flash")
    recording = record(schedule(flash, flash.pose(DECODE), {}, perfsim.load_chip("h100")))
    fit = fit_for(recording, load_profile(None))
    rough, exact = (best(lambda b=budget: play(recording, fit.chip, fit.constants, b)) for budget in (SMALLEST, EXACT))
    print(f"Re-timing the first row at the smallest budget: {rough / unit:.4f} units")
    print(f"Exact mode: {count_ops(recording.schedule) * unit / exact:,.0f} tile operations a unit")
    command = [sys.executable, "-m", "perfsim", "run", "flash", "--heads-q", "8", "--seq-kv", "1k"]
    wall = best(lambda: subprocess.check_output(command), clock=time.perf_counter)
    print(f"A small `perfsim run`: {wall:.2f} s of wall time")


def values() -> None:
    import torch

    torch.set_num_threads(1)
    inputs = kernels_ref.execute("flash", {"heads_q": 8, "seq_q": 2048, "dtype": "fp32"}).inputs
    tensors = [torch.from_numpy(inputs[name]) for name in "qkv"]
    theirs = best(lambda: torch.nn.functional.scaled_dot_product_attention(*tensors))
    ours = best(lambda: kernels_ref.execute("flash", inputs=inputs))
    tracemalloc.start()
    kernels_ref.execute("flash", inputs=inputs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"`exec flash` against PyTorch: {theirs / ours:.2f} of its speed, in {peak / 1e6:.0f} MB beside the inputs")


def sweeps() -> None:
    vary = {"batch": range(1, 301), "seq_kv": [2048, 4096, 8192, 16384]}
    one, two = (
        1200 / best(lambda j=jobs: perfsim.sweep("flash", "h100", DECODE, vary=vary, jobs=j), 1, time.perf_counter)
        for jobs in (1, 2)
    )
    print(f"A sweep: {one:.1f} points a second in one process, {two:.1f} in two ({two / one:.2f}x)")


def tuner() -> None:
    shapes = {"decode, batch 1": {"seq_kv": 8192}, "decode, batch 32": {"batch": 32, "seq_kv": 8192}}
    for title, workload in (shapes | {"causal prefill": {"seq_q": 8192, "causal": True}}).items():
        vendor = "tt-prefill" if "prefill" in title else "tt-decode"
        for kernel, chip in ((vendor, "wormhole-n150"), ("flash", "h100"), ("flash", "mi300x")):
            start = time.perf_counter()
            perfsim.tune(kernel, chip, workload, model="llama-3-8b")
            print(f"Tuning {kernel} on {chip}, Llama 3 8B {title}: {time.perf_counter() - start:.1f} s", flush=True)


def main() -> None:
    unit = best(million_timeouts, 3)
    print(f"The unit, 1,000,000 bare simpy timeouts, is {unit:.2f} s of CPU time.\n")
    folded(unit)
    print()
    engine(unit)
    values()
    sweeps()
    tuner()


if __name__ == "__main__":
    one_row(int(sys.argv[1])) if len(sys.argv) > 1 else main()
