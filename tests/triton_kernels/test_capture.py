"""What `perfsim.capture` promises beyond outputs and counts: results, tuning, refusals and warnings."""

import os
from pathlib import Path

import pytest

import perfsim
from kernels_ref import KernelError

torch = pytest.importorskip("torch")
triton = pytest.importorskip("triton")
tl = triton.language

import matmul  # noqa: E402
import paged_decode  # noqa: E402
import prefill  # noqa: E402

pytestmark = pytest.mark.slow


@triton.jit
def copy(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, tl.load(X + at, mask=at < n), mask=at < n)


def run_copy(size=1000, claimed=None):
    x = torch.randn(size, device="cuda")
    copy[(triton.cdiv(claimed or size, 256),)](x, y := torch.empty_like(x), claimed or size, 256)
    return x, y


@pytest.mark.parametrize(
    "chip", ["a100", "h100", "h200", "h20", "l40s", "b200", "gb300", "rtx-pro-6000", "mi300x", "mi355x"]
)
def test_each_chip_computes_and_times(chip):
    with perfsim.capture(chip) as launches:
        q, k, v = prefill.inputs(1, 2, 100)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        torch.testing.assert_close(prefill.attention(q, k, v), expected, atol=2e-3, rtol=2e-3)
    (result,) = launches
    assert (result.kernel, result.hardware, result.basis) == ("prefill", chip, "transferred")
    assert result.config == {"WIDTH": 128, "TILE": 64, "HEAD_AXIS": 0, "num_warps": 4, "num_stages": 2}
    assert result.flops == 2 * 3 * 4 * 64 * 64 * 128
    assert result.read_bytes("requested", "K") == 2 * (64 + 100) * 256
    assert result.time_us > result.floor_us > 0 and result.triton_version == triton.__version__
    instruction = perfsim.load_chip(chip).units["matrix" if chip.startswith("mi") else "tensor"].instruction
    assert [result.plan["instruction"]] == list(result.instructions) == [instruction]
    assert result.plan["shared_bytes"] == result.scratch_bytes > 0 and 32 < result.plan["registers"] <= 512


def test_a_result_is_saved_and_drawn_like_any_other(tmp_path):
    with perfsim.capture("h100") as launches:
        paged_decode.attention(*paged_decode.inputs([150, 7]))
        run_copy()
    assert list(launches[0].instructions) == ["mma"]
    for result in launches:
        result.save(tmp_path / "result.json")
        assert (loaded := perfsim.Result.load(tmp_path / "result.json")) == result
        assert perfsim.plot.timeline(loaded).figure.axes[0].has_data()
    for chart in (perfsim.plot.roofline, perfsim.plot.traffic):
        assert chart(launches).figure.axes[0].has_data()
    perfsim.report(launches, tmp_path / "report.html")
    assert "paged_decode" in (tmp_path / "report.html").read_text()


def test_values_change_no_figure():
    def figures(values):
        with perfsim.capture("h100", values) as launches:
            torch.manual_seed(0)
            paged_decode.attention(*paged_decode.inputs([300, 7, 64]))
        return launches[0].model_dump(exclude={"notes"})

    assert figures(True) == figures(False)


def test_without_values_floats_take_no_memory_and_tables_are_read():
    lengths = [40_000, 16]
    with perfsim.capture("h100", values=False) as launches:
        q, _, _, table, held = paged_decode.inputs(lengths)
        cache = torch.empty(2**24, 16, 8, 128, dtype=torch.float16, device="cuda")  # 512 GiB
        out = paged_decode.attention(q, cache, torch.empty_like(cache), table, held)
        with pytest.raises(perfsim.InputError, match=r"test_capture.py:\d+: this reads a tensor whose values were not"):
            out.sum().item()
    assert launches[0].read_bytes("requested", "K") == sum(lengths) * 8 * 256


def test_a_warm_cache_spares_dram():
    def from_dram(cache):
        with perfsim.capture("h100", cache=cache) as launches:
            run_copy()
        return launches[0].read_bytes("dram")

    assert (from_dram("cold"), from_dram("warm")) == (4000, 0)


def test_the_autotuner_ranks_by_predictions_and_forgets_them():
    with perfsim.capture("h100", values=False) as launches:
        for _ in range(2):
            matmul.multiply(*matmul.inputs(2048, 4096, 2048))
    assert matmul.matmul.cache == {} and launches[1].tuning is None
    *timed, refused = launches[0].tuning["ranking"]
    by_tile = {(own["config"]["TILE_N"], own["config"]["num_warps"]): own for own in timed}
    assert timed[0] is by_tile[256, 8] and timed[0]["config"].items() <= launches[0].config.items()
    assert timed[0]["time_us"] == launches[0].time_us
    assert by_tile[256, 4]["spills"] > 0 and by_tile[256, 4]["time_us"] > 1.5 * timed[0]["time_us"]
    assert timed[-1] is by_tile[32, 4] and not timed[-1]["near_tie"]
    assert "Required: 327680, Hardware limit: 232448" in refused["refusal"]


def test_trials_change_no_tensor_and_reach_no_real_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    @triton.autotune([triton.Config({}, num_stages=n) for n in (1, 2)], key=[], cache_results=True)
    @triton.jit
    def count(Total):
        tl.atomic_add(Total, 1)

    with perfsim.capture("h100") as launches:
        count[(5,)](total := torch.zeros(1, dtype=torch.int32, device="cuda"))
    assert total.item() == 5 and [own["near_tie"] for own in launches[0].tuning["ranking"]] == [False, True]
    assert list(tmp_path.iterdir()) == [] and os.environ["TRITON_CACHE_DIR"] == str(tmp_path)
    assert Path(triton.knobs.cache.dir) == tmp_path


def test_benchmarks_and_events_give_the_predicted_time():
    with perfsim.capture("h100") as launches:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        milliseconds = triton.testing.do_bench(run_copy)
        end.record()
    assert 1e3 * milliseconds == pytest.approx(launches[0].time_us) == 1e3 * start.elapsed_time(end)


def test_a_config_that_does_not_fit_is_refused_on_that_chip_only():
    with perfsim.capture("mi300x"), pytest.raises(perfsim.Refusal, match=r"Required: \d+, Hardware limit: 65536"):
        matmul.multiply(*matmul.inputs(64, 64, 256), matmul.CONFIGS[0])
    with perfsim.capture("h100") as launches:
        matmul.multiply(*matmul.inputs(64, 64, 256), matmul.CONFIGS[0])
    assert len(launches) == 1


def test_an_unknown_operation_is_refused_by_name_and_line():
    @triton.jit
    def kernel(X):
        tl.store(X, tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tl.load(X)], tl.int32, True, 1))

    line = kernel.fn.__code__.co_firstlineno + 2
    message = rf"test_capture.py:{line}: perfsim cannot run the operation tt.elementwise_inline_asm"
    with perfsim.capture("h100"), pytest.raises(KernelError, match=message):
        kernel[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))


def test_floats_that_steer_need_values():
    @triton.jit
    def kernel(Gate, Out):
        if tl.load(Gate) > 0:
            tl.store(Out, 1.0)

    with perfsim.capture("h100", values=False), pytest.raises(KernelError, match="the values of 'Gate'"):
        kernel[(1,)](torch.ones(1, device="cuda"), torch.ones(1, device="cuda"))


def test_a_loop_that_cannot_end_is_refused():
    @triton.jit
    def kernel(Flag):
        while tl.atomic_cas(Flag, 1, 2) == 0:
            pass

    with perfsim.capture("h100"), pytest.raises(KernelError, match="this loop does not end"):
        kernel[(1,)](torch.zeros(1, dtype=torch.int32, device="cuda"))


def test_programs_may_wait_in_a_chain_or_at_a_barrier():
    @triton.jit
    def chain(Sums):
        own = tl.program_id(0)
        while tl.atomic_add(Sums + own, 0) == 0:
            pass
        tl.atomic_add(Sums + own + 1, tl.load(Sums + own) + own)

    @triton.jit
    def barrier(Arrived, Seen):
        tl.atomic_add(Arrived, 1)
        while tl.load(Arrived, volatile=True) < tl.num_programs(0):
            pass
        tl.store(Seen + tl.program_id(0), tl.load(Arrived))

    with perfsim.capture("h100"):
        sums, seen = (torch.tensor([1, 0, 0, 0, 0], dtype=torch.int32, device="cuda") for _ in range(2))
        chain[(4,)](sums)
        barrier[(5,)](arrived := seen.new_zeros(1), seen)
    assert (sums.tolist(), seen.tolist(), arrived.item()) == ([1, 1, 2, 4, 7], [5] * 5, 5)


@triton.jit
def extremes(X, Most, Least, n):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    x = tl.load(X + at)
    tl.atomic_max(Most + at % 4, x, mask=at < n)
    tl.atomic_min(Least, tl.min(x))


@pytest.mark.parametrize("shift", [0, -9, 9])
def test_a_floats_atomic_maximum_is_right_for_either_sign(shift):
    with perfsim.capture("h100"):
        x, most, least = torch.randn(256) + shift, torch.full((4,), -99.0), torch.full((1,), 99.0)
        extremes[(4,)](x, most, least, 200)
    assert torch.equal(most, x[:200].view(-1, 4).amax(0)) and least == x.min()


def test_it_needs_no_values_and_warns_of_a_queue():
    with perfsim.capture("h100", values=False) as launches:
        extremes[(2**14,)](*(torch.zeros(size, device="cuda") for size in (2**20, 4, 1)), 200)
    (result,) = launches
    assert (result.write_bytes("requested", "Most"), result.write_bytes("requested", "Least")) == (800, 2**16)
    assert [note for note in result.notes if "queue" in note and "'Least'" in note]


@pytest.mark.parametrize(
    ("dtype", "precision", "tflops"),
    [("float32", "ieee", 163), ("float32", "tf32", 654), ("float8_e5m2", None, 1307), ("float8_e4m3fnuz", None, 2615)],
)
def test_a_dot_has_the_peak_of_the_instruction_that_it_becomes(dtype, precision, tflops):
    @triton.jit
    def square(X, Out, PRECISION: tl.constexpr):
        at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        tl.store(Out + at, tl.dot(tl.load(X + at), tl.load(X + at), input_precision=PRECISION))

    with perfsim.capture("mi300x", values=False) as launches:
        square[(1,)](torch.zeros(64, 64).to(getattr(torch, dtype)), torch.zeros(64, 64), precision)
    assert launches[0].ceilings.tflops == pytest.approx(tflops, abs=1)


def test_an_optimizer_steps_without_values():
    with perfsim.capture("h100", values=False):
        weights = [torch.nn.Parameter(torch.ones(shape, device="cuda")) for shape in ((1024, 1024), (1024,))]
        (weights[0] * weights[1]).sum().backward()
        (optimizer := torch.optim.AdamW(weights)).step()
    assert len(optimizer.state) == 2


@pytest.mark.parametrize(("grid", "message"), [((2**25,), "limit is 16,777,216"), ((1, 2**16), "at most 65,535")])
def test_a_grid_past_a_limit_is_refused(grid, message):
    with perfsim.capture("h100"), pytest.raises(perfsim.Refusal, match=message):
        copy[grid](x := torch.zeros(1000, device="cuda"), x, 1000, 256)


def test_stray_accesses_and_pytorchs_own_work_are_noted():
    with perfsim.capture("h100") as launches:
        x, y = run_copy(1000, claimed=1100)
        assert torch.equal(x, y)
    notes = "\n".join(launches[0].notes)
    assert "reads outside the memory of 'X'" in notes and "writes outside the memory of 'Y'" in notes
    assert "before this launch: randn." in notes and "after this launch: equal." in notes


@pytest.mark.parametrize("chip", ["h100", "a100"])
def test_a_descriptor_pads_with_nan_if_asked(chip):
    if tuple(map(int, triton.__version__.split(".")[:2])) < (3, 5):
        pytest.skip("Descriptors have had a choice of padding since Triton 3.5")

    @triton.jit
    def kernel(X, Out):
        source = tl.make_tensor_descriptor(X, [3, 8], [8, 1], [4, 8], padding_option="nan")
        tl.store(Out + tl.arange(0, 32), source.load([0, 0]).reshape(32))

    with perfsim.capture(chip):
        triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
        kernel[(1,)](torch.ones(3, 8, device="cuda"), out := torch.zeros(32, device="cuda"))
    assert out.isnan().tolist() == [False] * 24 + [True] * 8


def test_captures_do_not_nest():
    with perfsim.capture("h100"), pytest.raises(perfsim.InputError, match="inside another"), perfsim.capture("a100"):
        pass
