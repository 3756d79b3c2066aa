"""The room that NVIDIA's cards really have."""

import pytest

from hwspecs import load_chip
from perfsim import simulate


@pytest.mark.parametrize(
    ("name", "room"), [("l40s", 101_376), ("a100", 166_912), ("h100", 232_448), ("h200", 232_448), ("h20", 232_448)]
)
def test_a_thread_block_gets_1_kib_less_than_the_sm(name, room):
    assert load_chip(name).capacity("scratch") == room


@pytest.mark.parametrize(("name", "mib"), [("h100", 81_559), ("h200", 143_771), ("l40s", 46_068)])
def test_memory_is_what_nvidia_smi_reports(name, mib):
    assert load_chip(name).dram.capacity == mib * 2**20


@pytest.mark.parametrize(("keys", "warns"), [("34k", False), ("36k", True)])
def test_an_h200_holds_a_cache_of_136_gib(keys, warns):
    notes = simulate("flashinfer", "h200", {"batch": 32, "seq_kv": keys}, model="llama-3-8b").notes
    assert any("exceeds" in note for note in notes) == warns


@pytest.mark.parametrize(("kernel", "moved", "kept"), [("flash", "l40s", "a100"), ("typhoon-mla", "mi300x", "l40s")])
def test_a_plan_shows_it_when_q_is_in_registers(kernel, moved, kept):
    assert ["q_in" in simulate(kernel, chip, {"heads_q": 4}).plan for chip in (moved, kept)] == [True, False]
