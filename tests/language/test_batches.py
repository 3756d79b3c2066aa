"""Work items that run as a batch leave what they would have left one at a time."""

import numpy as np
import pytest

from kernels_ref import Blocks, Items, Kernel, Launch, Mask, Peer, Plan, Task, Tensor
from kernels_ref._executor import run
from kernels_ref._frontends.tiles import running
from kernels_ref.interface import compute, prepare, with_inputs

HEADS, ROWS, TILE = 3, 32, 8
STARTS = range(0, ROWS, TILE)


@pytest.fixture
def bodies_run(monkeypatch):
    """A list that gains a task each time a body runs with values."""
    tasks, run_body = [], running.run_body
    monkeypatch.setattr(running, "run_body", lambda task, *rest: tasks.append(task) or run_body(task, *rest))
    return tasks


def through(*launches):
    """Q and the output of a kernel. Each launch is a function from the views of those two to its tasks."""

    def plan(problem, config, chip):
        views = problem.q.at(), problem.out.at()
        return Plan([Launch(f"launch {n}", Items.grid(tasks(*views), 1, HEADS)) for n, tasks in enumerate(launches)])

    call = with_inputs(prepare(Kernel("mine", plan), "h100", {"heads_q": HEADS, "seq_q": ROWS, "dtype": "fp32"}))
    return call.arrays["q"][0], compute(call)[0]["out"][0]


def tile_by_tile(body, arguments=lambda start: {}):
    return lambda q, out: [Task(body, q=q.rows(n, TILE), out=out.rows(n, TILE), **arguments(n)) for n in STARTS]


def copies(core, q, out):
    core.store(out, core.load(q))


def in_tiles(array):
    return array.reshape(HEADS, len(STARTS), TILE, -1)


@pytest.mark.parametrize("room", [1, 2**19, 2**30])
@pytest.mark.parametrize(
    ("chip", "workload", "config"),
    [
        ("h100", {"seq_q": 100, "causal": True}, {"tile_q": 32, "tile_kv": 32}),
        ("mi300x", {"seq_kv": [70, 200, 70], "page_size": 16}, {"tile_kv": 32, "splits": 2}),
        ("wormhole-n150", {"batch": 3, "seq_kv": 128}, {"tile_kv": 32, "splits": 4, "reduce": "tree"}),
    ],
)
def test_the_size_of_a_batch_changes_no_bit(chip, workload, config, room, monkeypatch):
    monkeypatch.setattr(run, "BATCH_BYTES", room)
    call = with_inputs(prepare("flash", chip, {"heads_q": 6, "heads_kv": 3} | workload, config))
    np.testing.assert_equal(compute(call, lse=True)[0], compute(call, lse=True, watch=True)[0])


def test_a_body_runs_once_for_items_that_differ_only_in_their_rows(bodies_run):
    q, out = through(tile_by_tile(copies))
    np.testing.assert_array_equal(out, q)
    assert len(bodies_run) == 1


def test_a_body_may_branch_on_its_arguments(bodies_run):
    def body(core, q, out, odd):
        core.store(out, -core.load(q) if odd else core.load(q))

    q, out = through(tile_by_tile(body, lambda start: {"odd": start // TILE % 2}))
    np.testing.assert_array_equal(in_tiles(out), in_tiles(q) * np.array([1, -1, 1, -1])[:, None, None])
    assert len(bodies_run) == 2


def adds_its_masks_row(core, q, out, mask):
    core.store(out, core.load(q) + mask.first)


def adds_its_blocks_start(core, q, out, blocks):
    for block in core.loop(blocks):
        core.store(out, core.load(q) + block.start)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (adds_its_masks_row, lambda start: {"mask": Mask(ROWS, start)}),
        (adds_its_blocks_start, lambda start: {"blocks": Blocks(start, start + 1, 1)}),
    ],
)
def test_a_body_may_read_its_position(body, arguments):
    q, out = through(tile_by_tile(body, arguments))
    np.testing.assert_array_equal(in_tiles(out), in_tiles(q) + np.float32(STARTS)[:, None, None])


def test_a_users_function_sees_one_tile_and_may_write_over_it():
    def running_sum(total, tile):
        total += tile.max()
        return total

    def body(core, q, out):
        tile, zeros = core.load(q), core.full(*q.shape)
        largest = core.compute(running_sum, zeros, tile, like=tile, instructions=1)
        core.store(out, core.apply(lambda x, top: x - top if len(x) == TILE else x, tile, largest))

    q, out = through(tile_by_tile(body))
    np.testing.assert_array_equal(in_tiles(out), in_tiles(q) - in_tiles(q).max(axis=(2, 3), keepdims=True))


def test_the_last_item_to_store_to_a_row_wins():
    def fills(core, out, value):
        core.store(out, core.full(*out.shape, value))

    # The first and the last are of one kind, so as batches the middle one would come last.
    _, out = through(lambda _, out: [Task(fills, out=out, value=value) for value in (1, 2, 1)])
    np.testing.assert_array_equal(out, np.ones_like(out))


def test_an_item_reads_what_an_earlier_one_wrote():
    def chain(_, out):
        return [Task(copies, q=out.rows(n - TILE, TILE), out=out.rows(n, TILE)) for n in STARTS[1:]]

    q, out = through(tile_by_tile(copies), chain)
    np.testing.assert_array_equal(out, np.tile(q[:, :TILE], (len(STARTS), 1)))


def test_teams_in_a_batch_each_get_their_own_messages(bodies_run):
    def sends(core, q, to):
        core.send(to, core.load(q))

    def receives(core, out, sender):
        core.store(out, *core.receive(sender, out))

    def pairs(q, out):
        senders = [Task(sends, team=n, rank=1, q=q.rows(n, TILE), to=Peer(0)) for n in STARTS]
        return senders + [Task(receives, team=n, out=out.rows(n, TILE), sender=Peer(1)) for n in STARTS]

    q, out = through(pairs)
    np.testing.assert_array_equal(out, q)
    assert len(bodies_run) == 2


def test_each_item_gets_its_own_rows_of_a_constant():
    table = Tensor("table", (1, 1, ROWS, 1), "fp32", "input", constant=lambda _, rows, columns: rows[:, None])

    def body(core, q, out, numbers):
        core.store(out, core.load(q) * core.load(numbers))

    q, out = through(tile_by_tile(body, lambda start: {"numbers": table.at().rows(start, TILE)}))
    np.testing.assert_array_equal(out, q * np.arange(ROWS, dtype=np.float32)[:, None])
