"""How much slower than the best of all configs is the one that the tuner's search finds?

python benchmarks/search.py
"""

import statistics

import perfsim

LLAMA, GEMMA = {"model": "llama-3-8b"}, {"model": "gemma-2-9b"}
LOADS = [
    LLAMA | {"batch": 32, "seq_kv": "8k"},
    LLAMA | {"seq_q": "8k", "causal": True},
    LLAMA | {"batch": 2, "seq_kv": "64k", "kv_dtype": "fp8"},
    GEMMA | {"batch": 2, "seq_q": "2k", "causal": True},
    {"model": "deepseek-v3", "tp": 4, "batch": 24, "seq_kv": "6k"},
    {"heads_q": 12, "head_dim": 64, "batch": 4, "seq_q": 3000},
]
RUNS = [("flash", "h100"), ("flash", "mi300x"), ("flash", "a100"), ("fa3", "h100")]


def main() -> None:
    gaps, shares = [], []
    for load in LOADS:
        for kernel, chip in RUNS:
            try:
                found = perfsim.tune(kernel, chip, load)[0]
            except perfsim.Refusal:
                continue
            if (share := found.tuning["tried"] / found.tuning["configs"]) < 1:
                gaps.append(found.time_us / perfsim.tune(kernel, chip, load, exhaustive=True)[0].time_us - 1)
                shares.append(share)
                print(f"{kernel} on {chip}, {load}: tried {share:.0%}, {gaps[-1]:.2%} slower", flush=True)
    print(
        f"{len(gaps)} searches stopped early, after {statistics.mean(shares):.0%} of the configs on average. "
        f"They are {statistics.mean(gaps):.2%} slower than the best on average, and at worst {max(gaps):.2%}."
    )


if __name__ == "__main__":
    main()
