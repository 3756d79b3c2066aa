"""Draws the pictures in the README and the docs."""

from pathlib import Path

from matplotlib import pyplot

import perfsim
from perfsim import plot


def save(ax, name):
    ax.figure.savefig(Path(__file__).with_name(f"{name}.png"), dpi=100, bbox_inches="tight")
    pyplot.close(ax.figure)


chips, batches = ["h100", "h200", "mi300x", "l40s"], {"batch": [1, 4, 16, 64, 128]}
save(plot.winners(perfsim.compare("llama-3-8b", {"seq_kv": "8k"}, chips, vary=batches)), "winners")

DECODE = {"batch": 16, "seq_kv": "8k"}
RUNS = {
    "MHA decode": ("fa3", DECODE | {"model": "llama-2-7b"}),
    "GQA decode": ("fa3", DECODE | {"model": "llama-3-70b"}),
    "GQA decode, batch 1": ("fa3", DECODE | {"model": "llama-3-70b", "batch": 1}),
    "MLA decode": ("flashmla", DECODE | {"model": "deepseek-v3"}),
    "causal prefill": ("fa3", {"model": "llama-3-70b", "seq_q": "8k", "causal": True}),
}
save(plot.roofline([perfsim.simulate(k, "h100", w) for k, w in RUNS.values()], labels=list(RUNS)), "roofline")

gqa = perfsim.sweep(
    "flash", ["h100", "wormhole-n150"], {"model": "llama-3-8b", "seq_kv": "8k"}, vary={"pack_gqa": [True, False]}
)
save(plot.traffic(gqa), "traffic")

decode = perfsim.simulate(
    "tt-decode", workload={"batch": 1, "heads_q": 8, "heads_kv": 1, "seq_kv": "8k"}, config={"tile_kv": 128}
)
save(plot.timeline(decode), "timeline")
save(plot.timeline(perfsim.simulate("fa3", "h100", {"heads_q": 16, "seq_q": "2k", "causal": True}), cores=8), "overlap")
save(plot.noc(perfsim.simulate("tt-decode", workload={"batch": 8, "heads_q": 8, "heads_kv": 1, "seq_kv": "8k"})), "noc")
