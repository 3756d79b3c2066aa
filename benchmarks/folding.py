"""How closely the default mode keeps to exact mode, on seeded random shapes over every kernel and chip family.

python benchmarks/folding.py [SHAPES [SEED]]
"""

import itertools
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from hwspecs import InputError, load_chip
from kernels_ref import kernel_names
from kernels_ref.interface import prepare
from perfsim._folding.budget import DEFAULT, EXACT
from perfsim._pipeline import play, record
from perfsim._profiles.profile import load_profile
from perfsim._request.case import Settings

NVIDIA, TENSTORRENT = ("h100", "a100", "l40s"), ("wormhole-n150", "blackhole-p100a")
EVERY = (*NVIDIA, *TENSTORRENT, "b200", "mi300x", "mi300x", "ascend-910b", "kunpeng-lx2", "apple-m4")
SPARSE = "flashmla with top_k"
CHIPS = dict.fromkeys(kernel_names(), EVERY) | {
    **dict.fromkeys(("fa2", "flashinfer"), NVIDIA),
    **dict.fromkeys(("fa3", "flashmla"), ("h100", "h20")),
    **dict.fromkeys(("fa4", "trtllm-gen"), ("b200", "b300")),
    **dict.fromkeys((SPARSE, "top-k"), ("h100", "b200")),
    **dict.fromkeys(("tt-decode", "tt-prefill"), TENSTORRENT),
    **dict.fromkeys(("moonmath", "amd-decode"), ("mi300x",)),
    "aiter-v3": ("mi300x", "mi355x"),
    "typhoon-mla": ("ascend-910b", "h100"),
    "mqa-logits": ("kunpeng-lx2", "h100", "b200", "apple-m4"),
}
# `flash` runs on every chip and takes every field, so it is drawn most.
KERNELS = [*CHIPS, "flash", "flash", "flash", "fa2", "fa3"]


class Gap(NamedTuple):
    """The default against exact mode, as shares."""

    kernel: str
    chip: str
    time: float
    dram: float
    stated: float
    skipped: float
    case: str


def random_workload(draw: random.Random, kernel: str, cache_bytes: float) -> dict[str, Any]:
    heads_kv, group = draw.choice([1, 2, 4, 8]), draw.choice([1, 1, 2, 4, 8])
    fields: dict[str, Any] = {"heads_kv": heads_kv, "heads_q": heads_kv * group, "head_dim": draw.choice([64, 128])}
    if kernel in ("flashmla", "typhoon-mla", "mqa-logits"):
        fields, heads_kv = {"heads_q": draw.choice([16, 64, 128])}, 2
    elif kernel == SPARSE:
        fields, heads_kv = {"heads_q": draw.choice([64, 128]), "top_k": draw.choice([512, 2048])}, 2
        fields |= {"kv_dtype": draw.choice(["bf16", "fp8"]), "top_k_overlap": draw.choice([0, 0.8])}
    elif kernel == "top-k":
        fields, heads_kv = {}, 1
    elif kernel == "trtllm-gen" and draw.random() < 0.3:
        fields = {
            "heads_q": draw.choice([16, 64, 128]),
            "heads_kv": 1,
            "latent": True,
            "head_dim": 576,
            "head_dim_v": 512,
        }
    elif kernel in ("moonmath", "aiter-v3"):
        fields |= {"head_dim": 128, "heads_kv": heads_kv * group if kernel == "moonmath" else heads_kv}
    plain = kernel in ("moonmath", "aiter-v3", "mqa-logits", "top-k")
    prefills = kernel in ("tt-prefill", "moonmath", "aiter-v3")
    decodes = kernel in ("tt-decode", "moa-decode", "amd-decode", "flashmla", "typhoon-mla")
    decodes = decodes or "latent" in fields or (not prefills and draw.random() < 0.5)

    batch, length = int(2 ** draw.uniform(0, 10 if decodes else 5)), int(2 ** draw.uniform(8, 18 if decodes else 16))
    if cache_bytes and draw.random() < 0.25:  # K and V of the call, or of one head, about fill the cache
        length = max(64, int(draw.uniform(0.3, 1.3) * cache_bytes / 512 / draw.choice([1, batch * heads_kv])))
    ragged = [draw.randint(length // 2, length) for _ in range(batch)]
    fields |= {"batch": batch, "seq_kv" if decodes else "seq_q": ragged if draw.random() < 0.25 else length}
    if not decodes and kernel != "moonmath":
        fields["causal"] = kernel == "mqa-logits" or draw.random() < 0.6
    if not plain and decodes and draw.random() < 0.35:
        fields["shared_prefix"] = int(length // 2 * draw.uniform(0.2, 1))
    if not plain and draw.random() < 0.15:
        fields["window"] = draw.choice([256, 1024, 4096])
    return fields | ({"page_size": draw.choice([16, 64])} if draw.random() < 0.25 else {})


def gap(kernel: str, seed: int, most_steps: int) -> Gap | None:
    """One random shape, if it is one that the default mode takes a shortcut on, with a budget that is too small."""
    draw = random.Random(f"{kernel} {seed}")
    chip = load_chip(draw.choice(CHIPS[kernel]))
    workload = random_workload(draw, kernel, max((cache.capacity for cache in chip.caches.values()), default=0))
    config: dict[str, Any] = {"pack_gqa": False} if kernel == "flash" and draw.random() < 0.3 else {}
    config |= {"tile_q": 128, "tile_kv": 128} if kernel == "tt-prefill" and draw.random() < 0.7 else {}
    settings = Settings.parse({"cache": draw.choice(["cold", "cold", "warm"])})
    queries = np.max(workload.get("seq_q", 1))
    if workload["batch"] * workload.get("heads_q", 1) * queries * queries > 2**16 * most_steps or (
        kernel == SPARSE and workload["batch"] * queries > most_steps / 8
    ):
        return None
    try:
        call = prepare(kernel.split()[0], chip, workload, config, advise=False)
    except InputError:
        return None
    if not most_steps / 100 < call.operations / 10 < most_steps or len(call.launches) > 40:
        return None
    steps = max(launch.steps for launch in record(call).launches)
    budget = replace(DEFAULT, steps=min(DEFAULT.steps, steps / draw.uniform(2, 20)))
    folded = play(call, load_profile(None), settings, budget).timed
    if not folded.skipped_share:
        return None
    exact = play(call, load_profile(None), settings, EXACT).timed
    written = sum(counts.written.total() for counts in call.counts)
    ours, theirs = (written + sum(r[-1] for own in t.launches for r in own.reads.values()) for t in (folded, exact))
    shown = {key: f"up to {max(value)}" if isinstance(value, list) else value for key, value in workload.items()}
    case = f"{seed}: {shown} {config} {settings.cache}"
    return Gap(
        kernel,
        chip.name,
        folded.seconds / exact.seconds - 1,
        ours / theirs - 1,
        folded.error,
        folded.skipped_share,
        case,
    )


def gaps(count: int, seed: int = 0, most_steps: int = 3_000_000) -> Iterator[Gap]:
    """Kernels take turns, and each draws until it has a shape with a shortcut."""
    seeds = itertools.count(seed * 1_000_000)
    for kernel in itertools.islice(itertools.cycle(KERNELS), count):
        yield next(filter(None, (gap(kernel, number, most_steps) for number in seeds)))


def main() -> None:
    found = list(gaps(*map(int, sys.argv[1:3] or [360])))
    print(f"{len(found)} shapes; in percent: median, 90th percentile, worst")
    for title, field in {"time": "time", "DRAM bytes": "dram", "stated error": "stated", "skipped": "skipped"}.items():
        values = 100 * np.abs([getattr(own, field) for own in found])
        print(f"{title:15}", *(f"{value:6.2f}" for value in np.percentile(values, [50, 90, 100])))
    print(f"The stated error covers the real one in {np.mean([abs(g.time) <= g.stated for g in found]):.1%}.")
    for field in ("time", "dram"):
        print(f"Worst in {field}:", max(found, key=lambda own: abs(getattr(own, field))))


if __name__ == "__main__":
    main()
