"""Buffers whose bytes are touched once are not followed through the caches, and that changes no answer."""

import random

import pytest
from toys import DATA, L2, launch, play

import perfsim
from kernels_ref import Blocks, Task
from perfsim._model import caches


def read(core, view, blocks, passes):
    for _ in core.loop(passes):
        for block in core.loop(blocks):
            core.load(view[block])


def read_once(core, view, blocks):
    for block in core.loop(blocks):
        core.load(view[block])


@pytest.mark.parametrize("seed", range(30))
def test_a_cache_with_room_fetches_each_row_once_however_the_items_overlap(seed):
    draw, launches, rows = random.Random(seed), [], set()
    for _ in range(draw.randint(1, 2)):
        tasks = []
        for _ in range(draw.randint(1, 2)):
            first = draw.randrange(300)
            blocks = Blocks(first, stop := first + draw.randint(1, 130), 32)
            again = draw.random() < 0.2
            tasks += [
                Task(
                    read if again else read_once,
                    view=DATA.at(),
                    blocks=blocks,
                    **{"passes": Blocks(0, 5, 1)} if again else {},
                )
            ]
            rows |= set(range(first, stop))
        launches.append(launch(*tasks))
    assert play(*launches, chip=L2).read_bytes("dram") == 128 * len(rows)


@pytest.mark.parametrize(
    ("changes", "settings", "streams"),
    [
        ({}, {}, True),
        ({}, {"cache": "warm"}, True),
        ({}, {"config": {"splits": 3}}, True),
        ({"seq_kv": [100, 3000, 17, 999]}, {}, False),
        ({}, {"config": {"pack_gqa": False}}, False),
        ({"shared_prefix": 1024}, {}, False),
    ],
)
def test_following_every_buffer_gives_the_same_answer(changes, settings, streams, monkeypatch):
    workload = {"batch": 4, "heads_q": 8, "heads_kv": 2, "seq_kv": 3000} | changes
    real, once = caches.touched_once, {}
    monkeypatch.setattr(caches, "touched_once", lambda launches, name: once.setdefault(name, real(launches, name)))
    quick = perfsim.simulate("flash", "mi300x", workload, **settings)
    assert once.get("k", False) == streams
    monkeypatch.setattr(caches, "touched_once", lambda launches, name: False)
    followed = perfsim.simulate("flash", "mi300x", workload, **settings)
    assert (quick.time_us, quick.read_bytes("dram")) == pytest.approx((followed.time_us, followed.read_bytes("dram")))
