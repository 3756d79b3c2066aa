import numpy as np
import pytest
from calls import checked_output, operations

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, ir, load_kernel
from kernels_ref._kernels.tenstorrent.dealing import deal_blocked, deal_pairs
from kernels_ref.interface import prepare
from kernels_ref.ir import count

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
    assert lists(deal_pairs(np.array([3]), 1, 4, causal=True)) == [[0, 2], [1]]
    assert lists(deal_pairs(np.array([5]), 1, 2, causal=False)) == [[0, 1, 2], [3, 4]]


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


def test_a_core_joins_only_the_chain_of_its_first_head():
    # Lists of 3, 3, 2 and 2 chunks. Core 1 has two of head 0, which it gets from core 0, and one of head 1,
    # which it reads itself. Cores 2 and 3 are head 1's chain.
    plan = planned({"heads_q": 2, "seq_q": 160, "seq_kv": 32, "head_dim": 32}, cores=4)
    assert (counted(plan).read["k"], counted(plan).received) == ((3 + 1 + 2) * 2048, 2 * (2 + 2) * 2048)


def test_chains_multicast_only_if_they_are_rectangles():
    plain = LLAMA | {"causal": False, "seq_q": 1024}
    rows, broken = planned(plain | {"heads_q": 8}, **CHUNKS), planned(plain, BLACKHOLE, **CHUNKS)
    assert (rows.plan.facts["kv_sharing"], broken.plan.facts["kv_sharing"]) == ("multicast", "chain")
    assert counted(rows).received == 7 * counted(rows).sent == 7 * 2 * 8 * 8 * CHUNK_BYTES
    counts = counted(broken)
    assert counts.read["k"] + counts.read["v"] + counts.received == 2 * 32 * 8 * 8 * CHUNK_BYTES
    assert counts.sent == counts.received


@pytest.mark.parametrize(
    ("fields", "config"),
    [({"window": 64}, {}), ({"page_size": 32}, {}), ({"latent": True}, {}), ({}, {"order": "blocked"})],
)
def test_only_plain_prefill_has_chains(fields, config):
    assert counted(planned({"seq_q": 256} | fields, **config)).sent == 0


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


def test_l1_buffers():
    large = {"tile_q": 512, "tile_kv": 512}
    assert planned(LLAMA, BLACKHOLE, **large).placed[0].footprint["scratch"].bytes == 1_736_704 - 2 * 256 * 576
    with pytest.raises(Refusal, match=r"1,441,792 bytes .* L1 .* scores .* It fits with tile_q=256"):
        planned(LLAMA, WORMHOLE, **large)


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
