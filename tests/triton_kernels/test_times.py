"""The times of Triton launches agree with the other front end's and with exact mode, and follow the compiler."""

import runpy
from pathlib import Path

import pytest

import perfsim

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

import paged_decode  # noqa: E402
import prefill  # noqa: E402

pytestmark = pytest.mark.slow

FLASH = Path(__file__).parents[3] / "shared" / "triton" / "flash_triton.py"
PREFILL, DECODE = {"batch": 16, "seq_q": 2048, "causal": True}, {"batch": 64, "seq_q": 1, "causal": False}


@pytest.mark.skipif(not FLASH.exists(), reason="needs flash's plan in Triton")
@pytest.mark.parametrize("chip", ["h100", "a100"])
@pytest.mark.parametrize(
    ("workload", "config"),
    [
        (PREFILL, {"tile_q": 128, "stages": 3, "warps": 8, "pack_gqa": False, "grid_order": "sht"}),
        (PREFILL, {"tile_q": 128, "stages": 3, "warps": 8, "pack_gqa": False, "grid_order": "tsh"}),
        (DECODE, {"tile_q": 16, "stages": 3, "warps": 4, "pack_gqa": True, "grid_order": "sht"}),
    ],
)
def test_flash_in_triton_agrees_with_flash_in_tiles(chip, workload, config):
    config, batch = config | {"tile_kv": 64, "splits": 1}, workload["batch"]
    with perfsim.capture(chip, values=False) as launches:
        shapes = (batch, 32, workload["seq_q"], 128), *[(batch, 8, 2048, 128)] * 2
        q, k, v = (torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
        runpy.run_path(str(FLASH))["attention"](q, k, v, workload["causal"], **config)
    ours = perfsim.simulate("flash", chip, workload | {"heads_q": 32, "heads_kv": 8, "seq_kv": 2048}, config)
    (theirs,) = launches
    for name in ("Q", "K", "V"):
        assert theirs.read_bytes("requested", name) == ours.read_bytes("requested", name.lower())
    assert theirs.write_bytes("requested") == ours.write_bytes("requested")
    assert theirs.time_us == pytest.approx(ours.time_us, rel=0.15)


def test_a_shortcut_keeps_to_exact_mode():
    results = []
    for exact in (False, True):
        with perfsim.capture("h100", values=False, exact=exact) as launches:
            prefill.attention(*prefill.inputs(2, 32, 8192), head_axis=1)
        results += launches
    folded, exact = results
    assert folded.shortcut.skipped_share > 0.5 and exact.shortcut.skipped_share == 0
    assert folded.time_us == pytest.approx(exact.time_us, rel=0.02)
    assert folded.read_bytes("dram") == pytest.approx(exact.read_bytes("dram"), rel=0.02)


def test_the_order_of_programs_moves_dram_bytes():
    with perfsim.capture("h100", values=False) as launches:
        for axis in (0, 1):
            prefill.attention(*prefill.inputs(4, 32, 2048), head_axis=axis)
    far, near = launches
    assert far.read_bytes("requested") == near.read_bytes("requested")
    assert near.read_bytes("dram", "K") == 4 * 32 * 2048 * 256 < far.read_bytes("dram", "K") / 4


def test_pages_that_sequences_share_come_from_dram_once():
    with perfsim.capture("h100", values=False) as launches:
        q, k, v, table, lengths = paged_decode.inputs([1024] * 4)
        table[:, :32] = table[0, :32].clone()
        paged_decode.attention(q, k, v, table, lengths)
    assert launches[0].read_bytes("dram", "K") == (512 + 4 * 512) * 8 * 256


@triton.jit
def scrambled_sum(X, Out, modulus, ROUNDS: tl.constexpr):
    total = tl.zeros([1024], tl.float32)
    for step in range(64):
        at = step * 1024 + tl.arange(0, 1024)
        scrambled = at
        for _ in tl.static_range(ROUNDS):
            scrambled = (scrambled * 7 + step) % modulus
        total += tl.load(X + at, mask=scrambled >= 0, other=0.0)
    tl.store(Out + tl.program_id(0) * 1024 + tl.arange(0, 1024), total)


def test_address_arithmetic_takes_time():
    with perfsim.capture("h100", values=False) as launches:
        x, out = torch.empty(2**16, device="cuda"), torch.empty(2**20, device="cuda")
        for rounds in (0, 8):
            scrambled_sum[(1024,)](x, out, 1009, rounds)
    plain, scrambled = launches
    assert plain.read_bytes("requested") == scrambled.read_bytes("requested")
    assert scrambled.bound == "vector" and scrambled.time_us > 2 * plain.time_us
