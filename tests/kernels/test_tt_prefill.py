import numpy as np
import pytest
from calls import checked_output, operations

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, ir, load_kernel
from kernels_ref._kernels.tenstorrent.chains import Chain, build_chains
from kernels_ref._kernels.tenstorrent.dealing import Deal, deal_blocked, deal_pairs
from kernels_ref.interface import prepare
from kernels_ref.ir import count
from perfsim import simulate

KERNEL = load_kernel("tt-prefill")
WORMHOLE, BLACKHOLE = load_chip("wormhole-n150"), load_chip("blackhole-p100a")
LLAMA = {"heads_q": 32, "heads_kv": 8, "seq_q": 4096, "dtype": "bfp8", "causal": True}
CHUNKS = {"tile_q": 128, "tile_kv": 128}
CHUNK_BYTES = 16 * 1088


def planned(workload, chip=WORMHOLE, **config):
    return prepare(KERNEL, chip, workload, config)


def counted(plan):
    return count(*plan.launches, chip=plan.chip)


def lists(deal):
    return [deal.chunk[deal.core == core].tolist() for core in range(deal.core.max() + 1)]


AWKWARD = [
    {"heads_q": 6, "heads_kv": 2, "seq_q": "70|0|33|5", "seq_kv": "100|9|33|0", "head_dim": 40, "head_dim_v": 24},
    {"heads_q": 2, "heads_kv": 1, "seq_q": 130, "seq_kv": 50, "causal": True, "dtype": "bfp8", "kv_dtype": "bfp4"},
    {"heads_q": 4, "heads_kv": 2, "seq_q": "128|40", "seq_kv": 150, "causal": True, "window": 45, "page_size": 16},
    {"heads_q": 7, "heads_kv": 1, "seq_q": 40, "seq_kv": 70, "head_dim": 72, "head_dim_v": 40, "latent": True},
    {"batch": 2, "seq_q": 70, "seq_kv": 120, "shared_prefix": 50, "kv_append": True, "softcap": 2, "layout": "bshd"},
    {"heads_q": 2, "seq_q": 100, "window": 40, "scale": 30},
    {"seq_q": 4, "seq_kv": "0|0"},
    {"seq_q": 0, "seq_kv": 5},
]
CONFIGS = [
    {"cores": 13},
    {"order": "blocked", "tile_kv": 64},
    {"multicast": True, "cores": 5},
    {"multicast": True, "order": "blocked", "tile_q": 64},
]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("workload", AWKWARD)
def test_matches_the_oracle_and_records_what_it_ran(workload, config):
    plan = planned(workload, **config)
    checked_output(plan)
    assert plan.rounds == 0


@pytest.mark.parametrize("causal", [False, True])
def test_matches_torch(causal):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 100, 64).bfloat16().float() for heads in (4, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    output = attention(q.numpy(), k.numpy(), v.numpy(), kernel="tt-prefill", dtype="bf16", causal=causal)
    np.testing.assert_allclose(output, expected.numpy(), atol=4e-3, rtol=8e-3)


@pytest.mark.parametrize("chip", chip_names())
def test_runs_on_every_chip(chip):
    assert execute(KERNEL, {"heads_q": 2, "seq_q": 96}, hardware=chip, check=True).check.passed


@pytest.mark.parametrize("heads_kv", [1, 8, 32])
def test_causal_prefill_rereads_k_and_v_whatever_the_group(heads_kv):
    counts = counted(planned(LLAMA | {"heads_kv": heads_kv}, BLACKHOLE, **CHUNKS))
    once, triangle = 32 * 32 * CHUNK_BYTES, 32 * (32 * 33 // 2) * CHUNK_BYTES
    assert (counts.read, counts.written, counts.sent) == ({"q": once, "k": triangle, "v": triangle}, {"out": once}, 0)


def test_the_slowest_core_has_five_whole_pairs():
    launch = planned(LLAMA, BLACKHOLE, **CHUNKS).placed[0].launch
    steps = np.array([sum(blocks._count for blocks, _ in task.arguments["sweeps"]) for task in launch.items.tasks])
    assert np.bincount(launch.items.core, steps[launch.items.task]).tolist() == [165] * 72 + [132] * 38
    assert launch.columns == 11


def test_pairs_join_light_and_heavy_chunks():
    assert lists(deal_pairs(np.array([6]), 1, 2, causal=True)) == [[0, 5, 1, 4], [2, 3]]
    assert lists(deal_pairs(np.array([5]), 1, 2, causal=True)) == [[0, 4, 1], [3, 2]]
    assert lists(deal_pairs(np.array([5]), 1, 2, causal=False)) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(("tokens", "expected"), [(896, [1] * 56), (1024, [2] * 32), (1152, [2] * 8 + [1] * 56)])
def test_an_odd_count_of_causal_chunks_is_dealt_singly(tokens, expected):
    plan = planned({"heads_q": 8, "seq_q": tokens, "causal": True}, **CHUNKS)
    assert np.bincount(plan.placed[0].launch.items.core).tolist() == expected


def test_the_blocked_split_balances_only_even_counts():
    assert lists(deal_blocked(np.array([8]), 1, 2, causal=True)) == [[0, 1, 7, 6], [2, 3, 5, 4]]
    assert lists(deal_blocked(np.array([6]), 1, 2, causal=True)) == [[0, 1, 2], [3, 4, 5]]
    # 24 sequences leave two cores each, so 16 of the 64 idle, and five heads split three and two.
    assert np.bincount(deal_blocked(np.full(24, 1), 5, 64, causal=True).core).tolist() == [3, 2] * 24


def test_the_2024_kernel_reads_a_mask_for_each_diagonal_chunk():
    plan = planned(LLAMA, order="blocked", tile_q=256, tile_kv=128)
    assert counted(plan).read["mask"] == 32 * 16 * 2 * (256 * 128 * 2)
    assert (plan.plan.generation, planned(LLAMA, **CHUNKS).plan.generation) == ("tt-prefill-2024", "tt-prefill")


def test_a_latent_cache_is_read_again_for_v():
    mla = {"seq_q": 32, "head_dim": 576, "head_dim_v": 512, "latent": True}
    assert counted(planned(mla)).read["k"] == (18 + 16) * 2048


def chains_of(*heads):
    """Each head is given as the core of each of its chunks. The NoC has eight columns."""
    head, core = np.array([(number, core) for number, cores in enumerate(heads) for core in cores]).T
    return [chain.members for chain in build_chains(Deal(0 * head, head, 0 * head, core), lambda core: core % 8)]


def test_a_chain_starts_at_a_core_with_no_other_head_and_wraps_round():
    assert chains_of([0], [0, 1, 2]) == [[1, 2, 0]]
    assert chains_of([0], [0, 1]) == [[0, 1]]  # the last core never starts one


def test_a_chain_stops_before_a_core_that_is_in_one():
    assert chains_of([0, 0, 1], [1, 2, 2, 3]) == [[0, 1], [2, 3]]
    assert chains_of([0, 1], [1, 2], [2, 3, 3]) == [[0, 1], [3, 2]]  # core 2 is left over for its second head


def test_the_cores_with_the_most_chunks_come_first():
    assert chains_of([0], [0, 1, 1, 2, 2, 3]) == [[1, 2, 3, 0]]


def test_readers_keep_away_from_the_columns_of_earlier_ones():
    rows = chains_of(*(range(first, first + 8) for first in (0, 8, 16, 24)))
    assert [members[0] % 8 for members in rows] == [0, 7, 3, 5]
    assert rows[2] == [19, 17, 18, 16, 20, 21, 22, 23]


@pytest.mark.parametrize(
    ("members", "held", "expected"),
    [
        ([9, 8, 10], {8: 2, 9: 2, 10: 2}, True),
        ([9, 10], {8: 1, 9: 2, 10: 2}, True),
        ([7, 8], {7: 2, 8: 2}, False),
        ([8, 9], {8: 2, 9: 1}, False),
        ([10, 8], {8: 2, 9: 2, 10: 2}, False),
    ],
)
def test_a_multicast_needs_one_row_equal_shares_and_no_gap(members, held, expected):
    assert Chain(0, 0, members, held).can_multicast(8) == expected


def test_forty_heads_of_eight_chunks_make_264_passes():
    plan = planned({"heads_q": 40, "seq_q": 256, "seq_kv": 32, "head_dim": 32})
    assert (counted(plan).read["k"], plan.plan.facts["kv_sharing"]) == (264 * 2048, "chain")
    checked_output(plan)


@pytest.mark.parametrize("seed", range(8))
def test_any_chains_run_to_the_end_and_give_the_right_output(seed):
    heads, cores, *tokens = np.random.default_rng(seed).integers((1, 2, 1, 1), (6, 40, 300, 300)).tolist()
    workload = {"heads_q": heads, "seq_q": tokens, "seq_kv": 160, "head_dim": 32}
    result = simulate(KERNEL, BLACKHOLE, workload, {"cores": cores}, check=True)
    assert result.check["passed"] and result.plan["kv_sharing"] != "none"


@pytest.mark.parametrize(("heads", "tokens"), [(4, 4096), (1, 8192)])
def test_chains_over_several_rows_go_core_by_core(heads, tokens):
    """Eight heads have a row each. With fewer, the same work takes far longer."""
    rows = simulate(KERNEL, WORMHOLE, {"heads_q": 8, "seq_q": 1024, "seq_kv": tokens}, CHUNKS)
    long = simulate(KERNEL, WORMHOLE, {"heads_q": heads, "seq_q": tokens}, CHUNKS)
    assert (rows.plan["kv_sharing"], long.plan["kv_sharing"]) == ("multicast", "chain")
    assert long.time_us / long.flops > 1.5 * rows.time_us / rows.flops


def test_one_chain_that_leaves_its_row_stops_every_multicast():
    plain = LLAMA | {"causal": False, "seq_q": 1024}
    rows, broken = planned(plain | {"heads_q": 8}, **CHUNKS), planned(plain, BLACKHOLE, **CHUNKS)
    assert (rows.plan.facts["kv_sharing"], broken.plan.facts["kv_sharing"]) == ("multicast", "chain")
    assert counted(rows).received == 7 * counted(rows).sent == 7 * 2 * 8 * 8 * CHUNK_BYTES
    counts = counted(broken)
    assert counts.read["k"] + counts.read["v"] + counts.received == 2 * 32 * 8 * 8 * CHUNK_BYTES
    assert counts.sent == counts.received


@pytest.mark.parametrize(
    ("fields", "config"),
    [({"window": 64}, {}), ({"page_size": 32}, {}), ({"causal": True}, {}), ({}, {"order": "blocked"})],
)
def test_only_plain_prefill_has_chains(fields, config):
    assert counted(planned({"seq_q": 256} | fields, **config)).sent == 0


def test_a_latent_cache_has_chains():
    plan = planned({"seq_q": 256, "latent": True, "head_dim_v": 64})
    assert counted(plan).read["k"] == 8 * (4 + 2) * 2048


@pytest.mark.parametrize("causal", [False, True])
def test_multicast_reads_once_for_a_group_and_gives_the_same_output(causal):
    workload = {"heads_q": 8, "heads_kv": 1, "seq_q": 256, "head_dim": 32, "causal": causal}
    alone, shared = (counted(planned(workload, multicast=on)).read for on in (False, True))
    assert (alone["k"], alone["v"]) == (8 * shared["k"], 8 * shared["v"])
    np.testing.assert_array_equal(*(execute(KERNEL, workload, config={"multicast": on}).output for on in (False, True)))


def test_compute_settings_reach_the_operations():
    plan = planned({"seq_q": 32}, fidelity="lofi", exact_exp=True, fp32_acc=True)
    (launch,) = plan.launches
    assert {op.mode for op in operations(launch, ir.Matmul)} == {"lofi"}
    assert {op.mode for op in operations(launch, ir.Vector) if op.kind == "exp"} == {"exact"}
    assert {op.max_open for op in operations(launch, ir.Load)} == {4}
    assert counted(plan).marks["fp32_acc"] == 1


def buffers(workload, **config):
    return planned(workload, BLACKHOLE, **config).placed[0].footprint["scratch"].buffers


def test_the_2024_buffers():
    tiles = {"q": 16, "k": 32, "v": 32, "scores": 16, "accumulators": 32, "statistics": 20, "constants": 2, "out": 16}
    assert buffers({"seq_q": 128}, order="blocked", **CHUNKS) == {
        n: 2048 * t for n, t in (tiles | {"mask": 32}).items()
    }


@pytest.mark.parametrize(
    ("tile_q", "fp32_acc", "tiles"), [(32, False, 8), (64, False, 16), (512, False, 16), (512, True, 64)]
)
def test_the_output_buffer_holds_a_whole_chunk_only_with_fp32(tile_q, fp32_acc, tiles):
    assert buffers({"seq_q": 512}, tile_q=tile_q, fp32_acc=fp32_acc)["out"] == tiles * 2048


@pytest.mark.parametrize(
    ("fields", "tiles"),
    [({}, 0), ({"seq_kv": 160}, 1), ({"causal": True}, 2), ({"causal": True, "window": 64, "seq_kv": 150}, 4)],
)
def test_a_mask_takes_one_to_four_tiles(fields, tiles):
    assert buffers({"seq_q": 128} | fields, **CHUNKS).get("mask", 0) == tiles * 2048


@pytest.mark.parametrize(
    ("workload", "tile_kv", "needed"),
    [
        ({"heads_q": 64, "seq_q": 2048}, 256, "1,677,312"),
        # tt-metal issue 54572. A card's error counts the reserved 0.1 MB too, and so says about 1.95 MB.
        ({"heads_q": 8, "seq_q": 11008, "head_dim": 96, "dtype": "bfp8"}, 512, "1,848,320"),
    ],
)
def test_fp32_buffers_overflow_l1_and_the_remedy_fits(workload, tile_kv, needed):
    chip, config = load_chip("wormhole-n300"), {"tile_q": 512, "tile_kv": tile_kv}
    planned(workload, chip, **config)
    with pytest.raises(Refusal, match=rf"{needed} bytes .* L1 .* scores .* It fits with") as refused:
        planned(workload, chip, fp32_acc=True, **config)
    assert f"that is {int(needed.replace(',', '')) + 100_000:,} bytes" in str(refused.value)
    key, value = str(refused.value).rstrip(".").split()[-1].split("=")
    planned(workload, chip, fp32_acc=True, **config | {key: value})


@pytest.mark.parametrize(
    ("fields", "config", "note"),
    [
        ({}, {"multicast": True}, "The real kernel has no multicast=true"),
        ({"seq_q": "64|32"}, {}, "not known to take sequences of unequal lengths"),
        ({"softcap": 30}, {}, "not known to take softcap"),
        ({"page_size": 16}, {}, "Use page_size=32"),
    ],
)
def test_what_a_card_would_not_run_has_a_note(fields, config, note):
    assert not planned({"seq_q": 64}).plan.notes
    (found,) = planned({"seq_q": 64} | fields, **config).plan.notes
    assert note in found


@pytest.mark.parametrize(
    ("fields", "config", "message"),
    [
        ({"dtype": "fp16"}, {}, "dtype is fp16, but tt-prefill takes only bf16, bfp8, bfp4"),
        ({}, {"tile_q": 48}, "tile_q is 48, but must be a multiple of 32. Try 64"),
        ({}, {"tile_kv": 8}, "tile_kv is 8, but must be a multiple of 32. Try 32"),
        ({}, {"cores": 65}, "cores is 65, but wormhole-n150 has 64"),
        ({"batch": 4096}, {}, "16,777,216 work items; the limit is"),
    ],
)
def test_refusals(fields, config, message):
    with pytest.raises(Refusal, match=message):
        planned(LLAMA | fields, **config)
