"""How closely folded mode keeps to exact mode, on seeded random shapes over every chip family.

python benchmarks/folding.py [CASES]
"""

import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hwspecs import InputError, load_chip
from kernels_ref import load_kernel
from kernels_ref._calls.prepare import schedule
from perfsim._engine.call import Call, play
from perfsim._engine.launch import EXACT, FOLDED
from perfsim._engine.recording import record
from perfsim._pipeline import fit_for
from perfsim._profiles.profile import load_profile

KERNELS = {
    "h100": ("flash", "fa3", "flashinfer"),
    "wormhole-n150": ("flash", "tt-decode", "tt-prefill"),
    "mi300x": ("flash", "flash", "aiter-v3"),
    "a100": ("flash", "fa2"),
    "ascend-910b": ("flash",),
    "blackhole-p100a": ("flash", "tt-decode", "tt-prefill"),
    "kunpeng-lx2": ("flash",),
    "apple-m4": ("flash",),
    "l40s": ("flash", "fa2"),
}


class Gap(NamedTuple):
    """Folded against exact, as shares."""

    time: float
    dram: float
    dram_of_requested: float
    cached: bool
    case: str


def random_workload(draw: random.Random, kernel: str) -> dict[str, Any]:
    heads_kv = draw.choice([1, 2, 4, 8])
    fields = {"heads_kv": heads_kv, "heads_q": heads_kv * draw.choice([1, 2, 4, 8]), "head_dim": draw.choice([64, 128])}
    if kernel == "tt-decode" or (kernel not in ("tt-prefill", "aiter-v3") and draw.random() < 0.5):
        batch, keys = draw.choice([1, 4, 16, 50, 200]), int(2 ** draw.uniform(8, 16))
        ragged = [draw.randint(keys // 8, keys) for _ in range(batch)]
        fields |= {"batch": batch, "seq_kv": ragged if draw.random() < 0.3 else keys}
        fields |= {"shared_prefix": keys // 8} if draw.random() < 0.15 else {}
    else:
        fields |= {
            "batch": draw.choice([1, 2, 5]),
            "seq_q": int(2 ** draw.uniform(8, 13)),
            "causal": draw.random() < 0.6,
        }
    fields |= {"window": draw.choice([256, 1024])} if draw.random() < 0.15 else {}
    return fields | ({"page_size": 64} if draw.random() < 0.2 else {})


def gaps(count: int, seed: int = 0, most_steps: int = 40_000) -> Iterator[Gap]:
    """Only shapes that are too large to be played step by step anyway."""
    draw = random.Random(seed)
    for number in range(count):
        chip = load_chip(list(KERNELS)[number % len(KERNELS)])
        while True:
            kernel = load_kernel(draw.choice(KERNELS[chip.name]))
            workload, cache = random_workload(draw, kernel.name), draw.choice(["cold", "cold", "warm"])
            config = {"pack_gqa": False} if kernel.name == "flash" and draw.random() < 0.3 else {}
            config = {"tile_q": 128, "tile_kv": 128} if kernel.name == "tt-prefill" else config
            try:
                recording = record(schedule(kernel, kernel.pose(workload), config, chip, advise=False))
            except InputError:
                continue
            if FOLDED.exact_steps < max(launch.steps for launch in recording.launches) and recording.steps < most_steps:
                break
        fit = fit_for(recording, load_profile(None))
        folded, exact = (play(recording, fit.chip, fit.constants, budget, cache) for budget in (FOLDED, EXACT))
        written = sum(launch.counts.written.total() for launch in recording.launches)
        difference = _reads(folded, -1) - _reads(exact, -1)
        shown = {key: "ragged" if isinstance(value, list) else value for key, value in workload.items()}
        yield Gap(
            folded.seconds / exact.seconds - 1,
            difference / (_reads(exact, -1) + written),
            difference / (_reads(exact, 0) + written),
            bool(chip.caches),
            f"{kernel.name} {chip.name} {shown} {config} {cache}",
        )


def _reads(call: Call, level: int) -> float:
    return sum(reach[level] for launch in call.launches for reach in launch.reads.values())


def main() -> None:
    found = list(gaps(int(sys.argv[1]) if len(sys.argv) > 1 else 270))
    print(f"{len(found)} shapes; absolute error in percent: median, 90th percentile, worst")
    for title, errors in {
        "time": [gap.time for gap in found],
        "DRAM bytes, no cache": [gap.dram for gap in found if not gap.cached],
        "DRAM bytes, behind a cache": [gap.dram for gap in found if gap.cached],
        "the same, of requested bytes": [gap.dram_of_requested for gap in found if gap.cached],
    }.items():
        print(f"{title:30}", *(f"{value:6.2f}" for value in np.percentile(100 * np.abs(errors), [50, 90, 100])))


if __name__ == "__main__":
    main()
