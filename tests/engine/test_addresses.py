"""Two accesses overlap in a cache if their bytes do, and for no other reason."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import L2, cycles, launch, play

import perfsim
from kernels_ref import Blocks, Task, Tensor

SQUARE = Tensor("square", (1, 1, 128, 128), "bf16")
ROOMY = L2 | {"caches.l2.capacity": "1 MiB"}


def in_turn(core, views):
    for view in views:
        core.load(view) * 1.0


def dram(*views, chip=ROOMY):
    return play(launch(Task(in_turn, views=views)), chip=chip).read_bytes("dram")


def test_one_column_is_not_the_whole_tensor():
    assert dram(SQUARE.at().columns(0, 1)) == 256
    assert dram(SQUARE.at().columns(0, 1), SQUARE.at()) == 32_768


def test_columns_hit_on_what_rows_brought_in():
    def both_ways(core, view, blocks):
        for block in core.loop(blocks):
            core.load(view[block])
        for block in core.loop(blocks):
            core.load(view[:, block])

    result = play(launch(Task(both_ways, view=SQUARE.at(), blocks=Blocks(0, 128, 32))), chip=L2)
    assert (result.read_bytes("requested"), result.read_bytes("dram")) == (65_536, 32_768)


@st.composite
def views(draw):
    """A rectangle of a tensor of 3 sequences, 4 heads, 10 rows and 8 columns, and the elements in it."""
    pack, joined = draw(st.sampled_from([1, 2, 3])), draw(st.booleans())
    head, sequence = draw(st.integers(0, 4 - pack)), 0 if joined else draw(st.integers(0, 2))
    ends = [sorted(draw(st.tuples(*[st.integers(0, most)] * 2))) for most in (pack * (30 if joined else 10), 8)]
    elements = {
        (sequence + row // pack // 10, head + row % pack, row // pack % 10, column)
        for row in range(*ends[0])
        for column in range(*ends[1])
    }
    return {"pack": pack, "joined": joined, "offset": head, "shift": sequence}, ends, elements


@given(st.lists(views(), min_size=1, max_size=6), st.sampled_from([None, 1, 4]), st.sampled_from([0, 3]))
def test_dram_reads_are_the_distinct_bytes_however_they_are_reached(drawn, page_size, shared):
    tensor = Tensor("t", (3, 4, 10, 8), "fp32", page_size=page_size, shared=shared)
    made = [tensor.at(**at).rows(a, b - a).columns(c, d - c) for at, ((a, b), (c, d)), _ in drawn]
    distinct = {
        (sequence * (row >= shared), head, row, column) for *_, own in drawn for sequence, head, row, column in own
    }
    assert dram(*made) == 4 * len(distinct)


@pytest.mark.parametrize("seed", range(5))
def test_with_a_hard_edge_the_cache_is_lru(seed):
    tensor, order = (
        Tensor("t", (1, 1, 32 * 40, 32), "fp32"),
        np.random.default_rng(seed).integers(0, 40, 600) ** 2 // 40,
    )
    held, misses = [], 0
    for tile in order:
        misses += tile not in held[-16:]
        held = [*(other for other in held if other != tile), tile]
    assert dram(*(tensor.at().rows(32 * int(tile), 32) for tile in order), chip=L2) == 4096 * misses


def test_a_small_hot_set_ages_nothing_however_long_it_is_read():
    tensor = Tensor("t", (1, 1, 96, 32), "fp32")
    old, *hot = (tensor.at().rows(32 * n, 32) for n in range(3))
    stale = Tensor("stale", (1, 1, 32 * 20, 32), "fp32").at()
    assert dram(stale, old, *hot * 200, old, chip=L2 | {"caches.l2.protected": 0.25}) == 23 * 4096


@pytest.mark.parametrize(("page_size", "entries"), [(None, 0), (32, 1), (8, 4), (1, 32)])
def test_each_entry_of_a_block_table_has_to_be_followed(page_size, entries):
    view = Tensor("t", (1, 1, 32, 32), "fp32", page_size=page_size).at()
    assert (
        cycles(launch(Task(lambda core, view: core.load(view), view=view)), chip={"port.lookup": "3 cycles"})
        == 164 + 3 * entries
    )


@pytest.mark.parametrize("chip", ["h100", "mi300x", "wormhole-n150", "apple-m4"])
def test_a_gather_costs_flash_something(chip):
    workload = {"batch": 4, "heads_q": 32, "heads_kv": 8, "seq_kv": "4k"}
    plain, paged = (perfsim.simulate("flash", chip, workload | {"page_size": size}) for size in (None, 1))
    assert paged.time_us > plain.time_us and paged.traffic == plain.traffic


def test_sequences_that_share_pages_share_them_in_the_cache():
    def read(table):
        arrays = {"q": np.ones((2, 1, 1, 64)), "k": np.ones((8, 1, 16, 64)), "v": np.ones((8, 1, 16, 64))}
        result = perfsim.simulate("flash", "h100", {"dtype": "bf16"}, inputs=arrays | {"block_table": np.array(table)})
        return result.read_bytes("dram", "k") // (16 * 64 * 2)

    assert (read([[7, 2, 4, 0], [1, 6, 3, 5]]), read([[7, 2, 4, 0], [7, 2, 4, 5]])) == (8, 5)
