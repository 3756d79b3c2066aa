"""Each timing rule, on a case that can be worked by hand."""

import pytest
from toys import DATA, L2, NOC, TILE, cycles, launch, play

import perfsim
from hwspecs import load_chip
from kernels_ref import Blocks, Deadlock, Kernel, KernelError, Peer, Plan, Refusal, Task


def fetch(core, view):
    core.load(view)


def stream(core, view, blocks, stages=1, work=0, **options):
    for block in core.loop(blocks, stages=stages):
        tile = core.load(view[block], **options)
        core.apply(abs, tile, instructions=work / 16)  # `work` cycles


def streaming(tiles, view=None, **options):
    return Task(stream, view=view or DATA.at(), blocks=Blocks(0, 32 * tiles, 32), **options)


def busy(core, work, stall=False):
    core.full(work, 64)
    if stall:
        core.mark("item")


def multiply(core, rows):
    core.matmul(core.full(rows, 32), core.full(32, 32))


def test_a_load_takes_its_slowest_pipe_plus_the_latency():
    assert cycles(launch(Task(fetch, view=TILE))) == 64 + 100
    assert cycles(launch(Task(fetch, view=TILE)), chip={"dram.efficiency": 0.25}) == 128 + 100


def test_cores_share_dram():
    assert cycles(launch(Task(fetch, view=TILE), heads=4)) == 4 * 32 + 100


def test_one_stage_takes_turns_and_two_overlap():
    assert cycles(launch(streaming(10, work=200))) == 10 * (164 + 200)
    assert cycles(launch(streaming(10, work=200, stages=2))) == 164 + 10 * 200


def test_little_work_is_bound_by_latency_until_there_are_enough_stages():
    assert cycles(launch(streaming(10, stages=2))) == 5 * 164 + 64
    assert cycles(launch(streaming(10, stages=4))) == 10 * 64 + 100


def test_a_matmul_is_padded_to_the_native_shape():
    fills = (17 + 32) * 32 / 64
    assert cycles(launch(Task(multiply, rows=17))) == fills + 2 * 32 * 32 * 32 / 1024
    assert play(launch(Task(multiply, rows=17))).flops_issued == 2 * 32 * 32 * 32


def test_exp_has_a_rate_of_its_own():
    assert cycles(launch(Task(lambda core: core.exp(core.full(32, 32))))) == 1024 / 64 + 1024 / 16


def test_overlap_costs_the_larger_unit_and_a_share_of_the_rest():
    assert cycles(launch(Task(multiply, rows=32), overlap=True), constants={"exposed": 0.25}) == 64 + 32 / 4


def test_a_unit_that_cores_share_serves_them_in_turn():
    assert cycles(launch(Task(multiply, rows=32), heads=4), chip={"units.matrix.shared_by": 4}) == 4 * 64


def test_units_that_share_no_memory_hand_tiles_over():
    split = {"memories.ub": {"capacity": "1 KiB"}, "units.matrix.reaches": ["sram"], "units.vector.reaches": ["ub"]}
    result = play(launch(Task(multiply, rows=32)), chip=split | {"port.handover": "8 B/cycle"})
    assert result.time_us * 1000 - 1000 == pytest.approx(32 + 64 + 4096 / 8)
    assert result.write_bytes("requested", "handover") == 4096


def test_items_run_in_whole_waves():
    assert [cycles(launch(Task(busy, work=100), heads=n)) for n in (4, 5, 8)] == [100, 200, 200]


def test_an_item_goes_only_to_its_own_dispatch_domain():
    tasks = [Task(busy, work=work) for work in (100, 1, 100, 1, 100, 1)]
    assert cycles(launch(*tasks)) == 101
    assert cycles(launch(*tasks), chip={"dispatch_domains": 2}) == 200


def test_a_cluster_starts_when_all_its_cores_are_free():
    tasks = [Task(busy, work=work) for work in (100, 1, 100, 1, 50, 50)]
    assert [cycles(launch(*tasks, cluster=n), chip={"cluster": 2}) for n in (1, 2)] == [100, 150]
    with pytest.raises(Refusal, match=r"clusters of 2 cores.*at most 1"):
        play(launch(*tasks, cluster=2))


def test_items_of_about_one_length_are_dealt_round_to_shared_cores():
    def looping(core, blocks):
        for _ in core.loop(blocks):
            core.full(10, 64)

    # Dealt round, the fifth item waits for the first seat. In a queue, it takes the second, which frees earlier.
    items = launch(*(Task(looping, blocks=Blocks(0, n, 1)) for n in (11, 10, 11, 10, 10)))
    chip = {"cores": 2, "resident": 2}
    assert [cycles(items, chip=chip), cycles(items, chip=chip | {"deal_within": 0.05})] == [320, 300]


def test_a_second_resident_item_fills_a_stall_if_both_fit():
    items, stall = launch(Task(busy, work=100, stall=True), heads=8), {"item": 300}
    assert cycles(items, constants=stall) == 2 * 400
    assert cycles(items, constants=stall, chip={"resident": 2}) == 2 * 100 + 300
    assert cycles(items, constants=stall, chip={"resident": 2, "memories.sram.capacity": "40 KiB"}) == 2 * 400


def test_each_launch_and_each_kind_of_call_has_its_overhead():
    one = launch(Task(busy, work=100))
    assert cycles(one, one) == 100 + 500 + 100
    assert cycles(one, launch(Task(busy, work=100), chained=True)) == 200
    assert [cycles(one, timing=timing) for timing in ("graph", "host")] == [2100, 3100]


def test_the_clock_falls_with_matrix_load():
    # 65,536 FLOPs in 96 cycles. The period is 1 + heat / time, and time is 96 ns x period: so 2 needs heat = 192 ns.
    droop = 100 * 192e-9 / 65536e-15
    result = play(
        launch(Task(multiply, rows=32)), chip={"clock_droop": f"{droop} %/PFLOPS", "overheads.launch": "0 us"}
    )
    assert result.clock_mhz == pytest.approx(500)


def test_dram_latency_rises_with_load():
    # DRAM is busy for 32 of the 164 cycles that the load takes unloaded.
    result = play(launch(Task(fetch, view=TILE)), chip={"dram.latency_rise": 2, "overheads.launch": "0 us"})
    assert result.time_us * 1000 == pytest.approx(64 + 100 * (1 + 2 * 32 / 164))


def test_a_launch_ends_when_its_stores_have_landed():
    assert cycles(launch(Task(lambda core, to: core.store(to, core.full(32, 32)), to=TILE))) == 16 + 64 + 100


class TestCaches:
    def test_a_second_read_hits(self):
        result = play(launch(Task(fetch, view=TILE), Task(fetch, view=TILE), cores=[0, 0]), chip=L2)
        assert (result.read_bytes("requested"), result.read_bytes("dram")) == (8192, 4096)
        assert result.time_us * 1000 - 1000 == pytest.approx(164 + 64 + 10)

    def test_a_hit_on_a_tile_in_flight_waits_for_it(self):
        def late(core, view):
            core.load(view)
            core.full(500, 64)

        assert cycles(launch(Task(fetch, view=TILE), Task(late, view=TILE)), chip=L2) == 32 + 100 + 500

    @pytest.mark.parametrize(("tiles", "reads"), [(12, 1), (20, 2)])
    def test_reuse_beyond_the_capacity_misses(self, tiles, reads):
        result = play(launch(streaming(tiles), streaming(tiles), cores=[0, 0]), chip=L2)
        assert result.read_bytes("dram") == reads * tiles * 4096

    def test_each_domain_fills_its_own_copy_from_the_next_level(self):
        levels = {"caches.l2": L2["caches.l2"] | {"domains": 2}, "caches.l3": L2["caches.l2"]}
        result = play(launch(Task(fetch, view=DATA.at(share=8).rows(0, 32)), heads=4), chip=levels)
        assert [result.read_bytes(level) for level in ("l2", "l3", "dram")] == [4 * 4096, 2 * 4096, 4096]

    def test_a_warm_call_finds_what_fitted(self):
        assert play(launch(streaming(12)), chip=L2, cache="warm").read_bytes("dram") == 0
        assert play(launch(streaming(20)), chip=L2, cache="warm").read_bytes("dram") == 20 * 4096

    def test_a_later_launch_finds_what_an_earlier_one_wrote(self):
        write = launch(Task(lambda core, to: core.store(to, core.full(32, 32)), to=TILE))
        result = play(write, launch(Task(fetch, view=TILE)), chip=L2)
        assert (result.write_bytes("dram"), result.read_bytes("dram")) == (4096, 0)
        flushed = {"caches.l2": L2["caches.l2"] | {"flushed": True}}
        assert play(write, launch(Task(fetch, view=TILE)), chip=flushed).read_bytes("dram") == 4096


def give(core, to):
    core.send(to, core.full(32, 32))


def take(core, sender):
    core.receive(sender, core.like(32, 32, "fp32"))


class TestNoc:
    def test_cores_share_a_link(self):
        assert [cycles(launch(Task(fetch, view=TILE), heads=n), chip=NOC) for n in (1, 3)] == [228, 3 * 128 + 100]

    def test_back_pressure_slows_contended_links_only(self):
        chip = NOC | {"noc.contended_efficiency": 0.5}
        assert [cycles(launch(Task(fetch, view=TILE), heads=n), chip=chip) for n in (1, 2)] == [228, 4 * 128 + 100]

    def test_each_page_has_a_header_flit(self):
        assert cycles(launch(Task(fetch, view=TILE)), chip=NOC | {"dram.page": [32, 32]}) == 129 + 100

    def test_a_limit_on_open_reads_costs_a_latency_for_each_group(self):
        assert cycles(launch(streaming(1, max_open=2)), chip={"dram.page": [8, 32]}) == 64 + 2 * 100

    def test_reading_down_columns_camps_on_some_banks(self):
        chip = NOC | {"dram.page": [32, 16], "dram.lockstep": 2, "noc.banks": [[0, 0]] * 4, "noc.link": "4096 B/cycle"}
        slow = chip | {"dram.efficiency": 0.25}
        assert [cycles(launch(streaming(1, order=o)), chip=slow) for o in ("rows", "columns")] == [228, 2 * 128 + 100]

    @pytest.mark.parametrize(("cores", "hops"), [([1, 0], 1), ([0, 1], 4)])
    def test_a_message_goes_the_one_way_round(self, cores, hops):
        items = launch(Task(give, rank=1, to=Peer(0)), Task(take, sender=Peer(1)), cores=cores)
        assert cycles(items, chip=NOC) == 16 + 129 + 50 + 9 * hops

    def test_a_multicast_is_sent_once(self):
        receivers = [Task(take, rank=rank, sender=Peer(0)) for rank in (1, 2)]
        result = play(launch(Task(give, to=(Peer(1), Peer(2))), *receivers, cores=[2, 1, 0]), chip=NOC)
        assert result.time_us * 1000 - 1000 == pytest.approx(16 + 4096 / 16 + 50 + 2 * 9)
        assert (result.write_bytes("noc"), result.read_bytes("noc")) == (4096, 8192)

    def test_without_a_noc_a_message_goes_through_memory(self):
        items = launch(Task(give, rank=1, to=Peer(0)), Task(take, sender=Peer(1)))
        assert [cycles(items), cycles(items, chip={"port.message_trips": 3})] == [16 + 64 + 200, 16 + 64 + 300]

    @pytest.mark.parametrize(("source", "target"), [(0, 63), (63, 0), (12, 13), (40, 8)])
    def test_a_message_takes_the_floor_plans_route(self, source, target):
        items = launch(Task(give, rank=1, to=Peer(0)), Task(take, sender=Peer(1)), cores=[source, target])
        result = perfsim.simulate(Kernel("toy", lambda *_: Plan([items])), noc := load_chip("wormhole-n150"))
        route = noc.noc.route("writes", noc.noc.position(source), noc.noc.position(target))
        assert {link[:5] for link in result.noc.links} == {(network, *a, *b) for network, a, b in route}


def give_two(core, to, room):
    for _ in range(2):
        core.send(to, core.full(32, 32), room=room)
    busy(core, 2000)


def take_two_late(core, sender):
    busy(core, 1000)
    for _ in range(2):
        take(core, sender)


@pytest.mark.parametrize(("room", "sent"), [(0, 32), (1, 1000), (2, 32)])
def test_a_sender_waits_for_room_at_its_receiver(room, sent):
    items = launch(Task(give_two, rank=1, to=Peer(0), room=room), Task(take_two_late, sender=Peer(1)))
    assert cycles(items) == sent + 2000


def test_waiting_for_room_in_vain_is_an_error():
    with pytest.raises(KernelError, match="never receives this message from rank 1"):
        play(launch(Task(give_two, rank=1, to=Peer(0), room=1), Task(busy, work=1)))


def test_a_deadlock_says_who_waits_for_whom():
    with pytest.raises(Deadlock, match=r"test_timing.py:\d+: .*rank 0 .* waits for rank 1.*rank 1 .* waits for rank 0"):
        play(launch(Task(take, sender=Peer(1)), Task(take, rank=1, sender=Peer(0))))


def test_a_receiver_that_holds_its_senders_core_is_a_deadlock():
    with pytest.raises(Deadlock, match="never gets a core"):
        play(launch(Task(take, sender=Peer(1)), Task(give, rank=1, to=Peer(0))), chip={"cores": 1})


def test_an_unread_message_is_an_error():
    with pytest.raises(KernelError, match="never receives this message from rank 1"):
        play(launch(Task(give, rank=1, to=Peer(0)), Task(busy, work=1)))
