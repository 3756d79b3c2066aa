"""Interleaved reads of 2 KiB pages, against the cycle counts in github.com/tenstorrent/tt-low-level-documentation."""

import pytest

import perfsim
from kernels_ref import Blocks, Items, Kernel, Launch, Plan, Task, Tensor

PAGES = 256


def read(core, view, blocks):
    for block in core.loop(blocks, stages=8):
        core.load(view[block])


@pytest.mark.parametrize("profile", [None, "datasheet"])
@pytest.mark.parametrize(
    ("chip", "cores", "measured"),
    [("wormhole-n150", 1, 30.4), ("wormhole-n150", 64, 160.6), ("blackhole-p100a", 110, 258.7)],
)
def test_bytes_a_cycle_are_within_15_percent(chip, cores, measured, profile):
    data = Tensor("data", (1, cores, 32 * PAGES, 32), "bf16")
    items = Items.grid([Task(read, view=data.at(), blocks=Blocks(0, 32 * PAGES, 32 * 16))], 1, cores)
    kernel = Kernel("reader", lambda *_: Plan([Launch("read", items)]))
    result = perfsim.simulate(
        kernel, perfsim.load_chip(chip, {"overheads.launch": "0 us"}), exact=True, profile=profile
    )
    assert result.read_bytes("dram") / (result.time_us * result.clock_mhz) == pytest.approx(measured, rel=0.15)
