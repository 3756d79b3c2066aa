"""Replacement, partitions and write-backs. The toy's cache holds 16 tiles."""

import random

import pytest
from toys import DATA, L2, cycles, launch, play

from kernels_ref import Blocks, Task

TILE = 4096


def cache(**changes):
    return {"caches.l2": L2["caches.l2"] | changes}


def read(core, view, blocks):
    for block in core.loop(blocks):
        core.load(view[block])


def write(core, view, blocks):
    for block in core.loop(blocks):
        core.store(view[block], core.full(32, 32))


def task(body, tiles):
    return Task(body, view=DATA.at(), blocks=Blocks(0, 32 * tiles, 32))


def missed(tiles, chip, cores=(0, 0)):
    """The tiles that come from DRAM after the first pass, with a launch for each core in turn."""
    result = play(*(launch(task(read, tiles), cores=[core]) for core in cores), chip=chip)
    return result.read_bytes("dram") / TILE - tiles


def missed_line_by_line(lines, capacity, protected, passes):
    """The same share from a cache that really draws its victims. It lists the most recently used last."""
    held, draw, misses = [], random.Random(0), 0
    for line in list(range(lines)) * passes:
        if line in held:
            held.remove(line)
        else:
            misses += 1
        held.append(line)
        if len(held) > capacity:
            held.pop(draw.randrange(len(held) - protected))
    return misses / lines - 1


@pytest.mark.parametrize("protected", [0, 0.5])
@pytest.mark.parametrize("tiles", [60, 64, 70, 80, 96, 128])
def test_replacement_is_the_mean_of_random_victims(tiles, protected):
    ours = missed(tiles, cache(capacity="256 KiB", protected=protected), [0] * 4) / tiles / 3
    assert ours == pytest.approx(missed_line_by_line(8 * tiles, 512, int(512 * protected), 4) / 3, abs=0.04)


def test_only_strict_lru_falls_off_a_cliff():
    assert missed(16, cache(protected=0.5)) == 0 and missed(17, cache(protected=1)) == 17
    assert 1 <= missed(17, cache(protected=0.5)) < 5
    assert missed(100, cache(protected=0.5)) == 100


@pytest.mark.parametrize(
    ("mirrored", "cores", "most"), [(1, (0, 0, 0), 10), (1, (0, 2, 0), 10), (1, (0, 1, 0), 8), (0, (0, 1, 0), 16)]
)
def test_partitions_mirror_what_their_cores_use(mirrored, cores, most):
    chip = cache(partitions=2, mirrored=mirrored)
    assert missed(most, chip, cores) == 0 < missed(most + 1, chip, cores)


def test_an_older_files_share_is_still_sure_to_hit():
    chip = cache(partitions=2, usable=0.25)
    assert missed(4, chip, (0, 1, 0)) == 0 and missed(8, chip) > 4


SLOW_DRAM = {"dram.bandwidth": "4 GB/s"}


def test_a_line_that_stays_dirty_costs_dram_once():
    once, twice = (launch(*[task(write, 8)] * n, cores=[0] * n) for n in (1, 2))
    assert cycles(twice, chip=L2 | SLOW_DRAM) == cycles(once, chip=L2 | SLOW_DRAM) > 8 * 1024
    warm = play(once, chip=L2 | SLOW_DRAM, cache="warm")
    assert warm.time_us < 2 and warm.write_bytes("dram") == 8 * TILE and warm.utilization["dram"] == 0


def test_one_that_is_clean_or_was_evicted_costs_it_again():
    in_place = launch(task(read, 8), task(write, 8), cores=[0, 0])
    assert cycles(in_place, chip=L2 | SLOW_DRAM) > 16 * 1024
    assert cycles(launch(task(write, 20)), chip=L2 | SLOW_DRAM, cache="warm") > 20 * 1024


@pytest.mark.parametrize("dirty", [cache(left_dirty="16 KiB"), L2 | {"dram.dirty": 0.25}])
def test_a_cold_call_writes_back_what_it_evicts_of_earlier_ones(dirty):
    written = [play(launch(task(read, n)), chip=dirty).write_bytes("dram", "write_back") for n in (4, 16, 40)]
    assert written == [TILE, 4 * TILE, 4 * TILE]
    assert play(launch(task(read, 40)), chip=dirty, cache="warm").write_bytes("dram", "write_back") == 0
