"""What a kernel's author sees: slips at their own line, and loops that cannot be folded."""

import dataclasses
import inspect
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from toys import DATA, L2, TILE, launch, play

import kernels_ref
import perfsim
from kernels_ref import (
    Attention,
    Blocks,
    Deadlock,
    Items,
    Kernel,
    KernelError,
    Launch,
    Mask,
    Peer,
    Plan,
    Task,
    Tensor,
    execute,
    load_kernel,
)

BLOCKS = Blocks(0, 320, 32)


def kernel_of(body, **extra):
    def plan(problem, config, chip):
        views = {name: getattr(problem, name).at() for name in ("q", "k", "out")}
        return Plan([Launch("mine", Items.grid([Task(body, **views, **extra)], 1, 1))])

    return Kernel("mine", plan)


def wrong_shapes(core, q, k, out):
    core.matmul(core.load(q), core.load(k))  # here


def past_the_end(core, q, k, out, blocks):
    for block in core.loop(blocks):
        core.load(k[block])  # here


def forgets_to_store(core, q, k, out):  # here
    core.load(q)


def waits_for_no_one(core, q, k, out, peer):
    core.receive(peer, q)  # here


def peeks(core, q, k, out):
    if core.load(q):  # here
        pass


def misspells(core, q, k, out):
    core.laod(q)  # here


def overwrites(core, q, k, out):
    core.store(q, core.load(q))  # here


@pytest.mark.parametrize(
    ("body", "extra", "error", "message"),
    [
        (wrong_shapes, {}, KernelError, r"cannot multiply .* Is a \.T missing"),
        (past_the_end, {"blocks": Blocks(0, 64, 16)}, KernelError, "out of bounds: blocks run to 64.* has 40 rows"),
        (forgets_to_store, {}, KernelError, "128 elements of the output were never written"),
        (waits_for_no_one, {"peer": Peer(1)}, Deadlock, "rank 0 waits for rank 1"),
        (peeks, {}, KernelError, "cannot branch"),
        (misspells, {}, KernelError, "AttributeError"),
        (overwrites, {}, KernelError, "is an input"),
    ],
)
def test_a_slip_points_at_its_line(body, extra, error, message):
    lines, first = inspect.getsourcelines(body)
    line = first + next(number for number, text in enumerate(lines) if "# here" in text)
    with pytest.raises(error, match=rf"test_user_kernels.py:{line}: .*{message}"):
        execute(kernel_of(body, **extra), {"seq_kv": 40})


def counts(core, view, blocks):
    for number, block in enumerate(core.loop(blocks)):
        if number < 5:
            core.load(view[block])


def reads_the_position(core, view, blocks):
    for block in core.loop(blocks):
        if block.start < 160:
            core.load(view[block])


def breaks(core, view, blocks):
    seen = []
    for block in core.loop(blocks):
        core.load(view[block])
        seen.append(block)
        if len(seen) == 5:
            break


def zips(core, view, blocks):
    for block in itertools.compress(core.loop(blocks), [1] * 5 + [0] * 5):
        core.load(view[block])


def lists(core, view, blocks):
    for block in list(core.loop(blocks))[:5]:
        core.load(view[block])


def alternates(core, view, blocks):
    side = 0
    for block in core.loop(blocks):
        if side:
            core.load(view[block])
        side = 1 - side


def pairs(core, view, blocks):
    for block, other, _ in zip(core.loop(blocks), core.loop(blocks), range(5), strict=False):
        core.load(view[block if block.index % 2 else other])


def abandons(core, view, blocks):
    core.kept = core.loop(blocks)
    for _ in range(5):
        core.load(view[next(core.kept)])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("body", [counts, reads_the_position, breaks, zips, lists, alternates, pairs, abandons])
def test_a_loop_that_cannot_be_folded_is_unrolled_and_says_so(body, exact):
    result = play(launch(Task(body, view=DATA.at(), blocks=BLOCKS)), exact=exact)
    assert result.read_bytes("requested") == 5 * 4096
    assert "unrolled" in result.notes[0]


def test_two_loops_may_run_side_by_side_and_compute():
    def adds(core, q, k, out, blocks):
        for mine, theirs in zip(core.loop(blocks), core.loop(blocks), strict=True):
            core.store(out[mine], core.load(q[mine]) + core.load(k[theirs]))

    kernel, workload = kernel_of(adds, blocks=Blocks(0, 40, 8)), {"seq_q": 40, "dtype": "fp32"}
    done = execute(kernel, workload)
    np.testing.assert_array_equal(done.output, done.inputs["q"] + done.inputs["k"])
    assert perfsim.simulate(kernel, None, workload).read_bytes("requested") == 2 * 40 * 512


@pytest.mark.parametrize(
    "counter", [lambda: [0], lambda: {0: 0}, lambda: np.zeros(1), lambda: SimpleNamespace(inner=[0])]
)
def test_a_counter_is_noticed_however_it_is_wrapped(counter):
    def body(core, view, blocks):
        kept = counter()
        for _ in core.loop(blocks):
            getattr(kept, "inner", kept)[0] += 1
            core.load(view)

    assert "'kept' changes" in play(launch(Task(body, view=TILE, blocks=BLOCKS)), exact=False).notes[0]


def test_the_start_of_a_loop_that_is_too_long_to_compare_whole_is_compared(monkeypatch):
    monkeypatch.setattr(kernels_ref._calls.prepare, "_MOST_VERIFIED_OPS", 7)

    def body(core, view, blocks):
        order = iter([1] * 5 + [0] * 5)
        for block in core.loop(blocks):
            core.load(view[block]) if next(order) else core.full(1, 1)

    assert play(launch(Task(body, view=DATA.at(), blocks=BLOCKS)), exact=False).read_bytes("requested") == 5 * 4096


def test_a_body_may_count_its_iterations():
    def body(core, view, blocks):
        for _ in range(sum(1 for _ in core.loop(blocks))):
            core.load(view)

    tasks = [Task(body, view=TILE, blocks=Blocks(0, trips, 1)) for trips in (3, 1)]
    assert play(launch(*tasks), exact=False).read_bytes("requested") == 4 * 4096


def test_tiles_that_outlive_their_loop_all_take_room():
    def body(core, view, blocks):
        for tile in [core.load(view[block]) for block in core.loop(blocks)]:
            core.store(view, core.repeat(tile, 10))

    assert play(launch(Task(body, view=DATA.at().rows(0, 320), blocks=BLOCKS))).scratch_bytes == 10 * 4096


@pytest.mark.parametrize("number", [np.int64, np.int32, float])
def test_any_whole_number_serves_as_a_count(number):
    def launched(n):
        def body(core, view, blocks):
            for block in core.loop(blocks, stages=n(2)):
                core.load(view[..., block], max_open=n(0)) + core.full(n(1), n(8))

        tensor = Tensor("t", (n(1), n(2), n(64), n(32)), "fp32", lengths=(n(50),), page_size=n(16))
        view = tensor.at(pack=n(2), share=n(4), offset=n(0)).rows(n(2), n(30), tile=n(32))
        items = launch(Task(body, view=view, blocks=Blocks(n(0), n(32), n(8))), heads=4, resident=n(1), cluster=n(1))
        return play(items, chip=L2)

    assert launched(number) == launched(int)


def test_a_launch_may_do_nothing_at_no_cost():
    result = play(launch(Task(lambda core: None)), chip={"overheads.launch": "0 us"})
    assert (result.time_us, result.why) == (0, "There is no work.")


def test_a_variable_that_comes_back_to_its_first_value_still_runs():
    def body(core, view, blocks):
        side = 0
        for block in core.loop(blocks):
            core.load(view[block])
            side = 1 - side

    result = play(launch(Task(body, view=DATA.at(), blocks=BLOCKS)), exact=False)
    assert result.read_bytes("requested") == 10 * 4096 and "'side' changes" in result.notes[0]


def test_every_tool_times_an_unfoldable_loop_alike(tmp_path):
    (tmp_path / "late.py").write_text(
        "import itertools\nfrom kernels_ref import *\n"
        "def body(core, k, blocks, out):\n"
        "    for block in itertools.compress(core.loop(blocks), [1] * 4 + [0] * 60):\n"
        "        core.load(k[block])\n"
        "    core.store(out, core.full(*out.shape))\n"
        "def plan(problem, config, chip):\n"
        "    task = Task(body, k=problem.k.at(), blocks=Blocks(0, 8192, 128), out=problem.out.at())\n"
        "    return Plan([Launch('late', Items.grid([task], 1, 1))])\n"
        "LATE = Kernel('late', plan)\n"
    )
    kernel, workload = str(tmp_path / "late.py"), {"seq_kv": 8192}
    time = perfsim.simulate(kernel, None, workload, exact=True).time_us
    tuned = perfsim.tune(kernel, None, workload, jobs=1).best
    assert [tuned.time_us, tuned.tuning["time_us"]] == pytest.approx([time, time])
    (tmp_path / "cases.csv").write_text(f"kernel,seq_kv,time_us\nlate.py,8192,{time}\n")
    assert perfsim.calibrate(tmp_path / "cases.csv", jobs=1).suites[0]["fitted_mean_pct"] < 0.5


@pytest.mark.parametrize(
    "reads",
    [
        lambda mask: mask.first,
        lambda mask: mask != Mask(8),
        lambda mask: mask.positions(1)[0],
        lambda mask: "first=1" in repr(mask),
    ],
)
@pytest.mark.parametrize("firsts", [(0, 1), (1, 0)])
def test_tasks_share_no_recording_if_the_body_reads_where_their_masks_differ(reads, firsts):
    def body(core, view, mask):
        for _ in range(2 if reads(mask) else 1):
            core.load(view)

    tasks = [Task(body, view=TILE, mask=Mask(8, first)) for first in firsts]
    assert play(launch(*tasks), exact=False).read_bytes("requested") == 12_288


@pytest.mark.parametrize("position", [False, True])
def test_an_inner_loop_has_its_own_buffers(position):
    def body(core, view, outer, inner):
        for _ in core.loop(outer):
            for block in core.loop(inner, stages=2):
                core.load(view[block])
                assert not position or block.start >= 0

    result = play(launch(Task(body, view=DATA.at(), outer=Blocks(0, 5, 1), inner=Blocks(0, 4096, 32))))
    assert (result.scratch_bytes, result.read_bytes("requested")) == (2 * 4096, 5 * 128 * 4096)
    assert bool(result.notes) == position


def test_nested_loops_pick_rows_and_columns_and_compute():
    def doubles(core, q, k, out, down, across):
        for rows in core.loop(down):
            for columns in core.loop(across, stages=2):
                core.store(out[rows, columns], core.load(q[rows][:, columns]) * 2.0)

    kernel, workload = kernel_of(doubles, down=Blocks(0, 50, 16), across=Blocks(0, 128, 48)), {"seq_q": 50}
    done, result = execute(kernel, workload), perfsim.simulate(kernel, None, workload)
    np.testing.assert_array_equal(done.output, 2 * done.inputs["q"])
    assert (result.read_bytes("dram"), result.write_bytes("dram"), result.notes) == (12_800, 12_800, [])


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        (lambda core, view: core.load(view, space="register"), "memory space 'register'. Did you mean 'registers'"),
        (lambda core, view: core.move(core.load(view), "tensor"), "memory space 'tensor'"),
        (lambda core, view: core.load(view, order="column"), "page order 'column'"),
        (lambda core, view: core.load(view, max_open=-1), "max_open is -1"),
        (lambda core, view: core.convert(core.load(view), "bf16", rounding="up"), "rounding mode 'up'"),
        (lambda core, view: core.apply(abs, core.load(view), instructions=-2), "instructions is -2"),
        (lambda core, view: core.fold(core.load(view), 2, "mean"), "reduction 'mean'"),
        (lambda core, view: core.mark("item", times=-1), "times is -1"),
        (lambda core, view: core.load(view[3:5]), "takes one block"),
        (lambda core, view: DATA.at(shift=0.5), "shift is 0.5, but should be a whole number"),
        (lambda core, view: DATA.at().rows(0, "4"), "count is '4'"),
        (lambda core, view: Blocks(0, 64, 0), "size is 0"),
        (lambda core, view: core.full(2.5, 3), "rows is 2.5"),
        (lambda core, view: core.join(core.load(view), axis=2), "axis is 2"),
        (lambda core, view: Tensor("t", (1, 1, 4, 4), "bf16", lengths=(-3,)), "a length is -3"),
        (lambda core, view: DATA.at(share=0), "share is 0"),
        (lambda core, view: Tensor("t", (1, 1, 4, 4), "bf17"), "number type 'bf17'"),
        (lambda core, view: Tensor("t", (4, 4), "bf16"), "needs .sequences, heads"),
    ],
)
def test_a_bad_argument_is_an_error_at_its_line(slip, message):
    with pytest.raises(KernelError, match=rf"test_user_kernels.py:{slip.__code__.co_firstlineno}: .*{message}"):
        play(launch(Task(slip, view=TILE)), exact=False)


@pytest.mark.parametrize("sequences", [1, 8])
@pytest.mark.parametrize(("at", "message"), [({"shift": -5}, "sequence -5"), ({"offset": -1}, "head -1")])
def test_an_item_may_not_reach_before_a_tensor(at, message, sequences):
    view, line = Tensor("t", (sequences, 2, 4, 4), "fp32").at(**at), inspect.currentframe().f_lineno
    task = Task(lambda core, view: core.load(view), view=view)
    with pytest.raises(KernelError, match=rf"test_user_kernels.py:{line}: out of bounds: an item reaches {message}"):
        play(launch(task))
    assert play(Launch("later", Items.grid([task], [5], [1]))).read_bytes("requested") == 64


def test_a_chip_declares_memory_spaces_of_its_own():
    items = launch(Task(lambda core, view: core.load(view, space="tensor"), view=TILE))
    assert play(items, chip={"memories.tmem": {"holds": "tensor", "capacity": "4 KiB"}}).scratch_bytes == 0
    with pytest.raises(perfsim.Refusal, match=r"needs 4,096 bytes .* of tmem"):
        play(items, chip={"memories.tmem": {"holds": "tensor", "capacity": "2 KiB"}})


def test_scratchpad_use_follows_lifetimes_and_stages():
    def body(core, tile, view, blocks):
        total = core.load(tile) * 2.0  # in place
        for block in core.loop(blocks, stages=3):
            total = total + core.load(view[block])

    assert play(launch(Task(body, tile=TILE, view=DATA.at(), blocks=BLOCKS))).scratch_bytes == 4 * 4096


@pytest.mark.parametrize(
    ("text", "message"),
    [("x = (", r"mine.py:1: SyntaxError"), ("\n1 / 0", r"mine.py:2: ZeroDivisionError"), ("K = 3", "not a Kernel")],
)
def test_a_broken_kernel_file(text, message, tmp_path):
    (tmp_path / "mine.py").write_text(text)
    with pytest.raises(perfsim.InputError, match=message):
        perfsim.simulate(f"{tmp_path}/mine.py:K")


def test_timing_alone_notices_that_nothing_is_stored():
    with pytest.raises(KernelError, match=r"test_user_kernels.py:\d+: the output is never written"):
        perfsim.simulate(kernel_of(forgets_to_store))


def test_a_slip_in_a_variants_oracle_points_at_its_line():
    class Slipped(Attention):
        def score(self, scores, head, distance):
            return scores * self.slope

    with pytest.raises(KernelError, match=r"test_user_kernels.py:\d+: AttributeError"):
        execute(dataclasses.replace(load_kernel("flash"), problem=Slipped), check=True)
