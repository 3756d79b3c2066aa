"""What a kernel's author sees: slips at their own line, and loops that cannot be folded."""

import dataclasses
import inspect
import itertools

import pytest
from toys import DATA, TILE, launch, play

import perfsim
from kernels_ref import (
    Attention,
    Blocks,
    Deadlock,
    Items,
    Kernel,
    KernelError,
    Launch,
    Peer,
    Plan,
    Task,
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


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("body", [counts, reads_the_position, breaks, zips, lists])
def test_a_loop_that_cannot_be_folded_is_unrolled_and_says_so(body, exact):
    result = play(launch(Task(body, view=DATA.at(), blocks=BLOCKS)), exact=exact)
    assert result.read_bytes("requested") == 5 * 4096
    assert "unrolled" in result.notes[0]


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
