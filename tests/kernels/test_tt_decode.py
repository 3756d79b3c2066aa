import numpy as np
import pytest
from calls import checked_output, operations

from hwspecs import Refusal, chip_names, load_chip
from kernels_ref import attention, execute, ir, load_kernel
from kernels_ref._kernels.tenstorrent.common import grid_columns
from kernels_ref._kernels.tenstorrent.decode import deal_chunks, tree_step
from kernels_ref.interface import prepare
from kernels_ref.ir import count
from perfsim import tune

KERNEL = load_kernel("tt-decode")
WORMHOLE, BLACKHOLE = load_chip("wormhole-n150"), load_chip("blackhole-p100a")
MQA = {"heads_q": 8, "heads_kv": 1, "seq_kv": 8192, "kv_dtype": "bfp8"}
GQA = MQA | {"heads_q": 32, "heads_kv": 8}
MLA = MQA | {"batch": 4, "heads_q": 128, "seq_kv": 1025, "head_dim": 576, "head_dim_v": 512}
MLA |= {"latent": True, "page_size": 64}
SLICED = {"tile_kv": 128, "head_slices": 4, "q_in_l1": True}


def planned(workload, chip=WORMHOLE, **config):
    return prepare(KERNEL, chip, workload, config)


def counted(plan):
    return count(*plan.launches, chip=plan.chip)


def cores(plan):
    return plan.placed[-1].launch.items.core.tolist()


def loads(plan):
    return operations(plan.launches[-1], ir.Load)


AWKWARD = [
    ({"heads_q": 6, "heads_kv": 2, "seq_kv": "700|0|1|33", "head_dim": 40, "head_dim_v": 24}, {}),
    ({"heads_q": 40, "heads_kv": 1, "seq_kv": 333, "dtype": "bfp8", "kv_dtype": "bfp4"}, {"reduce": "serial"}),
    ({"heads_q": 8, "heads_kv": 4, "batch": 3, "seq_kv": 90, "layout": "bshd"}, {"cores": 6, "q_in_l1": True}),
    ({"heads_q": 4, "heads_kv": 2, "seq_kv": "500|70", "window": 150, "page_size": 16}, {"q_in_l1": True}),
    ({"heads_q": 2, "seq_q": "1|0|1", "seq_kv": 200, "shared_prefix": 50, "kv_append": True, "softcap": 2}, {}),
    ({"heads_q": 4, "heads_kv": 1, "seq_kv": 2080, "head_dim": 32, "scale": 30}, {"max_cores_per_head": 64}),
    (MLA | {"batch": 2, "heads_q": 12, "seq_kv": 300, "head_dim": 72, "head_dim_v": 40, "dtype": "bfp8"}, SLICED),
    (MLA | {"batch": 2, "heads_q": 80, "seq_kv": 70, "head_dim": 40, "head_dim_v": 32}, SLICED | {"head_slices": 3}),
    ({"heads_q": 2, "seq_kv": "90|0|41|7", "page_size": 5, "window": 23, "kv_append": True, "layout": "bshd"}, {}),
    ({"heads_q": 2, "seq_kv": "21|22|99", "page_size": 8, "shared_prefix": 21, "window": 90}, {"tile_kv": 64}),
    ({"heads_q": 2, "heads_kv": 1, "seq_kv": "200|48", "page_size": 48, "latent": True, "kv_dtype": "bfp8"}, {}),
    ({"heads_q": 2, "seq_kv": "700|20|100", "page_size": 16, "causal": True}, {"tile_kv": 0}),
    ({"heads_q": 2, "seq_kv": "0|0"}, {}),
    ({"heads_q": 2, "seq_q": 0, "seq_kv": 5}, {}),
]


@pytest.mark.parametrize(("workload", "config"), AWKWARD)
def test_matches_the_oracle_and_records_what_it_ran(workload, config):
    plan = planned(workload, **config)
    checked_output(plan)
    again = planned(workload, **plan.config)
    assert (again.config, counted(again).read) == (plan.config, counted(plan).read)


def test_matches_torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, rows, 64).bfloat16().float() for heads, rows in ((8, 1), (2, 300), (2, 300)))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    output = attention(q.numpy(), k.numpy(), v.numpy(), kernel="tt-decode", dtype="bf16")
    np.testing.assert_allclose(output, expected.numpy(), atol=4e-3)


@pytest.mark.parametrize("chip", chip_names())
def test_runs_on_every_chip(chip):
    assert execute(KERNEL, {"heads_q": 8, "heads_kv": 2, "seq_kv": 512}, hardware=chip, check=True).check.passed


def test_eight_sequences_of_8k_keys():
    plan = planned(MQA | {"batch": 8})
    counts = counted(plan)
    assert counts.read["k"] + counts.read["v"] == 17_825_792
    assert (cores(plan), plan.rounds, counts.marks["partial"]) == (list(range(64)), 3, 56)
    assert counts.sent == counts.received == 56 * (4 + 2) * 1024  # half tiles: four of output, a maximum and a sum
    assert (plan.config["tile_kv"], plan.plan.generation) == (512, "tt-decode")


def test_whole_chunks_are_read_and_a_window_drops_the_early_ones():
    chunk = 128 // 32 * 4 * 1088
    assert counted(planned(GQA | {"seq_kv": 129}, tile_kv=128)).read["k"] == 8 * 2 * chunk
    assert counted(planned(GQA | {"seq_kv": 1000, "window": 200}, tile_kv=128)).read["k"] == 8 * 2 * chunk


@pytest.mark.parametrize(("page", "rows"), [(64, 2048), (32, 2048), (16, 4096), (1, 65536), (48, 42 * 64 + 32)])
def test_a_page_fills_whole_tiles(page, rows):
    plan = planned({"batch": 8, "heads_q": 8, "heads_kv": 1, "seq_kv": 2048, "page_size": page})
    counts = counted(plan)
    assert counts.read["k"] + counts.read["v"] == 8 * rows * 2 * 128 * 2  # 16,777,216 for pages of 16
    assert counts.flops == 8 * rows * 16 * 4 * 128
    assert plan.problem.compulsory_bytes["k"] == 8 * 2048 * 128 * 2
    assert any("padded" in note for note in plan.plan.notes) == (rows > 2048)


def test_a_window_over_small_pages_starts_at_its_first_keys_page():
    # Keys 60 to 99 lie in pages 3 to 6.
    assert counted(planned({"seq_kv": 100, "window": 40, "page_size": 16})).read["k"] == 4 * 4 * 2048


@pytest.mark.parametrize(
    ("keys", "fp32_acc", "read"),
    [(32, False, 32), (33, False, 64), (65, False, 128), (257, False, 512), (257, True, 384)],
)
def test_a_chunk_of_0_follows_each_sequences_length(keys, fp32_acc, read):
    plan = planned({"seq_kv": [keys, 1], "page_size": 32}, k_chunk_size=0, fp32_acc=fp32_acc)
    assert counted(plan).read["k"] == (read + 32) * 128 * 2
    assert plan.placed[0].footprint["scratch"].buffers["k"] == 2 * (4 if fp32_acc else 8) * 4 * 2048


def test_a_core_reads_q_once_for_all_its_heads():
    assert counted(planned(GQA | {"batch": 32})).read["q"] == 64 * 4 * 2048


@pytest.mark.parametrize(
    ("grid", "batch", "heads_kv", "expected"),
    [(64, 32, 8, (1, 4, 64)), (110, 32, 8, (1, 4, 64)), (64, 1, 8, (8, 1, 64)), (110, 8, 1, (13, 1, 104))],
)
def test_cores_go_to_batch_then_heads_then_keys(grid, batch, heads_kv, expected):
    plan = planned(GQA | {"batch": batch, "heads_kv": heads_kv}, BLACKHOLE, cores=grid)
    assert (plan.plan.facts["cores_per_head"], plan.plan.facts["heads_per_core"], len(set(cores(plan)))) == expected


@pytest.mark.parametrize(
    ("fields", "config", "expected"),
    [
        ({"seq_kv": 1000}, {}, (1024, 512)),
        ({"seq_kv": 1025}, {}, (1056, 32)),
        ({"seq_kv": 100}, {"allocated_kv": 384}, (384, 128)),
        ({"seq_kv": 1025}, {"tile_kv": 256}, (1280, 256)),
        ({"page_size": 64}, {}, (8192, 32)),
    ],
)
def test_default_chunk(fields, config, expected):
    resolved = planned(MQA | fields, **config).config
    assert (resolved["allocated_kv"], resolved["tile_kv"]) == expected


def test_the_root_has_the_newest_chunks():
    assert deal_chunks(range(10), 4) == [range(8, 10), range(6, 8), range(3, 6), range(3)]
    assert deal_chunks(range(5, 7), 4) == [range(6, 7), range(5, 6)]


@pytest.mark.parametrize(
    ("ranks", "rounds"),
    [
        (8, [{1: 0, 3: 2, 5: 4, 7: 6}, {2: 0, 6: 4}, {4: 0}]),
        (6, [{1: 0, 3: 2, 5: 4}, {4: 2}, {2: 0}]),
        (5, [{2: 1, 4: 3}, {3: 1}, {1: 0}]),
    ],
)
def test_the_vendors_trees(ranks, rounds):
    expected = {rank: (number, to) for number, sends in enumerate(rounds) for rank, to in sends.items()}
    assert {rank: tree_step(rank, ranks) for rank in range(1, ranks)} == expected


@pytest.mark.parametrize("q_in_l1", [False, True])
@pytest.mark.parametrize("ranks", [1, 2, 3, 5, 7, 13, 64])
def test_rounds_of_both_reductions(ranks, q_in_l1):
    config = {"max_cores_per_head": ranks, "tile_kv": 128, "q_in_l1": q_in_l1}
    tree, serial = (planned(MQA, BLACKHOLE, reduce=reduce, **config) for reduce in ("tree", "serial"))
    assert (tree.rounds, serial.rounds) == (np.ceil(np.log2(ranks)), ranks - 1)
    assert counted(tree).marks["partial"] == counted(serial).marks["partial"] == ranks - 1


def test_cores_without_keys_stay_idle():
    plan = planned(MQA | {"seq_kv": "64|0|32|512"}, tile_kv=32)
    assert sorted(cores(plan)) == [0, 1, 32, *range(48, 64)]
    assert counted(plan).marks["partial"] == 1 + 15


@pytest.mark.parametrize(
    ("fields", "config", "pages"),
    [({}, {}, 9), ({}, {"reduce": "serial"}, 4), ({"heads_q": 32}, {}, 4), ({"dtype": "bfp8"}, {}, 8)],
)
def test_open_reads_on_64_cores(fields, config, pages):
    assert {op.max_open for op in loads(planned(MQA | {"batch": 8} | fields, **config))} == {pages}


def test_only_an_unpaged_k_is_read_by_columns():
    assert {op.by_columns for op in loads(planned(MQA))} == {False, True}
    assert {op.by_columns for op in loads(planned(MQA | {"page_size": 32}))} == {False}


def test_compute_settings_reach_the_operations():
    plan = planned(MQA, max_cores_per_head=1, fidelity="hifi4", exact_exp=True, fp32_acc=True, reduce="serial")
    assert {(op.mode, op.shape[0]) for op in operations(plan.launches[-1], ir.Matmul)} == {("hifi4", 32)}
    assert {op.mode for op in operations(plan.launches[-1], ir.Vector) if op.kind == "exp"} == {"exact"}
    assert (counted(plan).marks["fp32_acc"], plan.plan.generation) == (16, "tt-decode-2024")


def test_each_slice_rereads_the_cache_and_fetches_q_from_its_root():
    plan = planned(MLA, BLACKHOLE, **SLICED)
    counts, items = counted(plan), plan.placed[0].launch.items
    assert plan.plan.facts["cores_per_head"] == 6
    assert counts.read == {"k": 16 * 9 * 4 * 18 * 1088}
    assert counts.sent == 16 * 5 * (18 + 16 + 2) * 2048
    assert [core for task, core in zip(items.task, items.core, strict=True) if not items.tasks[task].rank] == [
        *range(16)
    ]
    assert sorted(cores(plan)) == list(range(96))


@pytest.mark.parametrize(
    ("fields", "config", "needs"),
    [
        ({"latent": False}, {}, "a latent cache"),
        ({}, {"q_in_l1": False}, "q_in_l1=true"),
        ({"heads_q": 64}, {}, "a whole tile of 32 heads for each slice"),
    ],
)
def test_slices_that_the_real_kernel_lacks_run_with_a_note(fields, config, needs):
    assert not planned(MLA, BLACKHOLE, **SLICED).plan.notes
    plan = planned(MLA | fields, BLACKHOLE, **SLICED | config).plan
    assert plan.notes == [f"The real kernel cannot run head_slices=4 here: that needs {needs}."]
    assert plan.facts["what_if_keys"] == ["head_slices"]


def test_the_last_slice_may_be_short():
    plan = planned(MLA | {"heads_q": 80}, BLACKHOLE, **SLICED | {"head_slices": 3})
    assert (counted(plan).written["out"], plan.plan.notes) == (4 * 3 * 16 * 2048, [])


@pytest.mark.parametrize(
    ("fields", "slices"),
    [({"heads_q": 64}, {1}), ({"heads_q": 64, "latent": True}, {1, 2}), ({"heads_q": 96, "latent": True}, {1, 3})],
)
def test_the_tuner_offers_only_slices_that_can_be_run(fields, slices):
    workload = {"batch": 2, "heads_kv": 1, "seq_kv": 1024, "kv_dtype": "bfp8"} | fields
    offered = tune(KERNEL, WORMHOLE, workload, {"tile_kv": 128, "max_cores_per_head": 4}, top=10, jobs=1)
    assert {result.config["head_slices"] for result in offered} == slices
    assert not [note for result in offered for note in result.notes if "cannot run" in note]


def test_grid_shapes():
    assert [grid_columns(n, BLACKHOLE) for n in (110, 64, 48, 32, 16, 13)] == [11, 8, 8, 8, 4, 11]
    assert [grid_columns(n, WORMHOLE) for n in (64, 32, 16)] == [8, 8, 8]


def test_l1_buffers():
    assert planned(GQA).placed[0].footprint["scratch"].bytes == 516_096
    config = {"cores": 64, "max_cores_per_head": 64, "tile_kv": 256}
    with pytest.raises(Refusal, match=r"1,881,088 bytes .* L1 .* reduction inbox .* It fits with \w+=\d+"):
        planned(MQA | {"head_dim": 512}, BLACKHOLE, **config)
    assert planned(MQA | {"head_dim": 256}, BLACKHOLE, **config).plan.facts["cores_per_head"] == 64


@pytest.mark.parametrize(
    ("fields", "config", "message"),
    [
        ({}, {"max_cores_per_head": 110}, "110 cores on one head need 7 reduction rounds; the limit is 6"),
        ({"batch": 111}, {}, "batch 111 exceeds the 110 cores"),
        ({"batch": 32}, {"head_slices": 4}, "batch 32 x head_slices 4 exceeds the 110 cores"),
        ({}, {"cores": 120}, "cores is 120, but blackhole-p100a has 110"),
        ({"kv_dtype": "fp8"}, {}, "kv_dtype is fp8, but tt-decode takes only bf16, bfp8, bfp4"),
        ({"seq_q": 2}, {}, "seq_q is 2, but tt-decode takes 1 query token"),
        ({"heads_kv": 2, "dtype": "bfp8"}, {}, "with 2 KV heads Q must be bf16"),
        ({"heads_kv": 2}, {"head_slices": 2}, "head_slices is 2, which needs 1 KV head"),
        ({}, {"head_slices": 3}, "does not divide 8 query heads"),
        ({}, {"tile_kv": 96}, "tile_kv is 96, but must be a power of two and a multiple of 32. Try 64"),
        ({}, {"tile_kv": 16}, "Try 32"),
        ({}, {"tile_kv": 0}, "tile_kv is 0, .* only with pages. Leave it out"),
        ({}, {"allocated_kv": 4096}, "seq_kv 8192 exceeds allocated_kv 4096"),
        ({}, {"allocated_kv": 8224, "tile_kv": 64}, "not a multiple of the chunk, 64. Use 8256"),
    ],
)
def test_refusals(fields, config, message):
    with pytest.raises(Refusal, match=message):
        planned(MQA | fields, BLACKHOLE, **config)
