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
from functools import partial
from typing import Any

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import simpy

import kernels_ref
import perfsim
from kernels_ref.interface import prepare

DECODE = {"batch": 16, "heads_q": 32, "heads_kv": 8, "seq_kv": 8192}
MANY = {"batch": 2048, "heads_q": 64, "seq_kv": 1024}
RAGGED = {"heads_q": 32, "heads_kv": 8, "seq_kv": [100 + 61 * (101 * n % 256) for n in range(256)]}
LLAMA = {"model": "llama-3-8b"}
V32 = {"model": "deepseek-v3.2"}
SPARSE_DECODE = {"batch": 64, "seq_kv": "128k", "kv_dtype": "fp8", "page_size": 64}
SPARSE_PREFILL = {"seq_q": "32k", "causal": True}
CAUSAL = {"heads_q": 32, "heads_kv": 8, "seq_q": 8192, "causal": True}
# A title, a kernel, a chip, a workload, and the most units that it may take.
ROWS = [
    ("decode, batch 16, 32/8 heads, 8,192 keys", "flash", "h100", DECODE, 0.015),
    ("the same", "flash", "wormhole-n150", DECODE, 0.05),
    ("decode, batch 2,048, 64 heads, 1,024 keys", "flash", "h100", MANY, 0.15),
    ("causal prefill, 32/8 heads, 8,192", "flash", "h100", CAUSAL, 0.4),
    (
        "causal prefill, batch 8, 64 heads, 16,384",
        "flash",
        "h100",
        CAUSAL | {"batch": 8, "heads_q": 64, "heads_kv": 64, "seq_q": 16384},
        0.4,
    ),
    ("decode, 256 different lengths", "flash", "h100", RAGGED, 0.4),
    ("prefill, 16 heads, 131,072 tokens", "flash", "mi300x", {"heads_q": 16, "seq_q": 131072}, 0.4),
    ("Llama 3 8B, causal, 1,048,576 tokens", "fa3", "h100", LLAMA | {"seq_q": "1m", "causal": True}, 3),
    ("Llama 3 8B, not causal, 131,072 tokens", "tt-prefill", "wormhole-n150", LLAMA | {"seq_q": "128k"}, 3),
    ("a DeepSeek-V3.2 layer, batch 64, 131,072 keys in fp8", "flashmla", "b200", V32 | SPARSE_DECODE, 1),
    ("the same", "flashmla", "h100", V32 | SPARSE_DECODE, 1),
    ("its causal prefill of 32,768 tokens", "flashmla", "b200", V32 | SPARSE_PREFILL, 3),
    ("the same", "flashmla", "h100", V32 | SPARSE_PREFILL, 3),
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


def in_units(work: Callable[[], object], unit: Callable[[], object] = million_timeouts) -> float:
    """The unit is timed in turn with the work, since a shared computer's speed drifts from minute to minute."""
    own, units = zip(*((best(work, 2), best(unit, 1)) for _ in range(3)), strict=True)
    return min(own) / min(units)


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def one_row(number: int) -> None:
    """In a process of its own, so that the peak memory is this row's."""
    call = ROWS[number][1:4]
    units = in_units(lambda: perfsim.simulate(*call))
    print(json.dumps([units, peak_bytes(), perfsim.simulate(*call).shortcut.skipped_share]))


def default_mode() -> None:
    print("| bf16, width 128 | Kernel | Chip | Units | Ceiling | Skipped | Peak MB |\n|---|---|---|---|---|---|---|")
    for number, (title, kernel, chip, _, ceiling) in enumerate(ROWS):
        units, peak, skipped = json.loads(subprocess.check_output([sys.executable, __file__, str(number)]))
        figures = f"{units:.3f} | {ceiling} | {skipped:.2%} | {peak / 1e6:.0f}"
        print(f"| {title} | `{kernel}` | {chip} | {figures} |", flush=True)


def engine() -> None:
    exact = in_units(lambda: perfsim.simulate("flash", "h100", CAUSAL, exact=True))
    millions = prepare("flash", "h100", CAUSAL).operations / 1e6
    print(f"Exact mode: {exact / millions:.3f} units a million operations")
    command = [sys.executable, "-m", "perfsim", "run", "flash", "--heads-q", "8", "--seq-kv", "1k"]
    wall = best(lambda: subprocess.check_output(command), clock=time.perf_counter)
    print(f"A small `perfsim run`: {wall:.2f} s of wall time")


def against_pytorch(inputs: dict[str, Any], chip: str | None, causal: bool) -> str:
    import torch

    torch.set_num_threads(1)
    tensors = [torch.from_numpy(inputs[name]) for name in "qkv"]
    ours = partial(kernels_ref.execute, "flash", {"causal": causal}, hardware=chip, inputs=inputs)
    share = 1 / in_units(ours, partial(torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=causal))
    tracemalloc.start()
    config = ours().config
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{config['tile_q']} x {config['tile_kv']} | {share:.2f} | {peak / 1e6:.0f}"


def values() -> None:
    inputs = kernels_ref.execute("flash", {"heads_q": 8, "seq_q": 2048, "dtype": "fp32"}).inputs
    print("\n| `exec flash`, fp32, 8 heads, 2,048 tokens | Tiles | Of PyTorch's speed | MB beside the inputs |")
    print("|---|---|---|---|")
    for causal in (False, True):
        for chip in (None, "h100", "a100", "mi300x", "wormhole-n150"):
            print(f"| {chip or 'no chip'}{', causal' * causal} | {against_pytorch(inputs, chip, causal)} |", flush=True)
    print()


def sweeps() -> None:
    vary = {"batch": range(1, 301), "seq_kv": [2048, 4096, 8192, 16384]}
    one, two = (
        1200 / best(lambda j=jobs: perfsim.sweep("flash", "h100", DECODE, vary=vary, jobs=j), 1, time.perf_counter)
        for jobs in (1, 2)
    )
    print(f"A sweep: {one:.1f} points a second in one process, {two:.1f} in two ({two / one:.2f}x)")


def wall_units(line: str) -> float:
    """A whole command, from its start to its exit, on every core."""
    command = [sys.executable, "-m", "perfsim", *line.split()]
    run = partial(subprocess.run, command, capture_output=True, check=True)
    own, units = zip(*((best(run, 1, time.perf_counter), best(million_timeouts, 1)) for _ in range(3)), strict=True)
    return min(own) / min(units)


def commands() -> None:
    decode, prefill = "--batch 32 --seq-kv 8k", "--seq-q 8k --causal"
    lines = {f"compare {decode}": 5, f"compare {prefill}": 15}
    for load in ("--seq-kv 8k", decode, prefill):
        vendor = "tt-prefill" if load == prefill else "tt-decode"
        lines |= {f"tune {kernel} {load}": 5 for kernel in (vendor, "flash --hw h100", "flash --hw mi300x")}
    print("\n| With `--model llama-3-8b` | Units of wall time | Ceiling |\n|---|---|---|")
    for line, ceiling in lines.items():
        print(f"| `{line}` | {wall_units(f'{line} --model llama-3-8b'):.1f} | {ceiling} |", flush=True)


def main() -> None:
    unit = best(million_timeouts, 3)
    print(f"The unit, 1,000,000 bare simpy timeouts, is {unit:.2f} s of CPU time.\n")
    subprocess.run([sys.executable, __file__, "6"], stdout=subprocess.DEVNULL, check=True)  # so that no row compiles
    default_mode()
    print()
    engine()
    values()
    sweeps()
    commands()


if __name__ == "__main__":
    one_row(int(sys.argv[1])) if len(sys.argv) > 1 else main()
