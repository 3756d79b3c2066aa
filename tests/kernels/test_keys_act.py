"""Every config key of these kernels changes the call, or else a note or a refusal says why not."""

import re

import pytest

from kernels_ref import Refusal, load_kernel
from kernels_ref.interface import prepare

BOTH, ROUNDINGS, SIZES = [True, False], ["rtne", "rtna", "rtz"], {"tile_q": [16, 32], "tile_kv": [16, 32]}
STAGE = SIZES | {"stages": [1, 2], "splits": [1, 2, 64, 128]}
VALUES = {
    "aiter-v3": SIZES | {"rounding": ROUNDINGS, "swizzle": BOTH},
    "amd-decode": STAGE | {"cores": [1, 2, 999], "pack_gqa": BOTH},
    "moonmath": {"rounding": ROUNDINGS, "tail_split": BOTH, "swizzle": BOTH, "q_tiles": [2, 3]}
    | {"v_place": ["l1", "lds"], "waves": [2, 4], "tile_kv": [16, 32]},
    "mqa-logits": {"schedule": ["sme", "deepgemm"], "prefetch": BOTH, "stages": [2, 3], "tile_q": [32, 64, 128]}
    | {"tile_kv": [32, 64], "cores": [1, 2, 999], "clean_logits": BOTH},
    "typhoon-mla": {"form": ["naive", "absorb", "typhoon"], "private_prefix": BOTH, "backend": ["fa2", "fa3"]}
    | {"absorb_kernel": ["flashinfer", "flashmla", "catlass"], **STAGE}
    | {f"prefix_{key}": values for key, values in STAGE.items()},
    "moa-decode": STAGE | {"cores": [1, 2, 999], "pack_gqa": BOTH, "scores": ["l1", "dram"]},
}
MLA = {"batch": 2, "heads_q": 2, "head_dim": 24, "head_dim_v": 20, "kv_lora_rank": 56, "rope_dim": 8, "seq_kv": 600}
CALLS = [
    ("aiter-v3", None, {"heads_q": 16, "seq_q": 600, "causal": True}, {}),
    ("aiter-v3", None, {"heads_q": 2, "seq_q": 300, "dtype": "fp8"}, {}),
    ("aiter-v3", None, {"heads_q": 8, "seq_q": [300, 40], "head_dim": 192, "head_dim_v": 128}, {}),
    ("aiter-v3", "h100", {"heads_q": 8, "seq_q": 300}, {}),
    ("amd-decode", None, {"heads_q": 8, "heads_kv": 2, "seq_q": 2, "seq_kv": 600}, {}),
    ("amd-decode", None, {"seq_kv": 40}, {}),
    ("moonmath", None, {"heads_q": 8, "seq_q": 400, "seq_kv": 100}, {}),
    ("moonmath", None, {"heads_q": 8, "seq_q": 400, "seq_kv": 3200}, {}),
    ("moonmath", "h100", {"seq_q": 9}, {}),
    ("mqa-logits", None, {"heads_q": 32, "seq_kv": 300, "page_size": 64}, {}),
    ("mqa-logits", "h100", {"heads_q": 32, "seq_q": 9, "seq_kv": 300}, {"prefetch": False}),
    ("mqa-logits", "h100", {"heads_q": 32, "seq_kv": [900, 5], "page_size": 64}, {"stages": 1}),
    *(
        ("typhoon-mla", chip, MLA | {"shared_prefix": prefix}, {"form": form})
        for chip, form, prefix in (
            ("h100", "typhoon", 300),
            ("h100", "absorb", 300),
            ("h100", "naive", 0),
            (None, "typhoon", 300),
            (None, "typhoon", 600),
            (None, "absorb", 0),
        )
    ),
    ("moa-decode", None, {"heads_q": 4, "heads_kv": 2, "seq_kv": 600}, {}),
    ("moa-decode", None, {"seq_kv": 40}, {}),
]


def what_runs(call):
    """All of a call that a config can change: the work, its order and place, the room it takes, and its rounding."""
    return [
        (
            (placed.launch.name, placed.generation, placed.cores),
            [own.tolist() for own in (items.task, items.sequence, items.head, items.core) if own is not None],
            {space: peak.bytes for space, peak in placed.footprint.items()},
            (counts.flops, counts.operations, counts.read, counts.written),
            {name: buffer.size for name, buffer in counts.buffers.items()},
            [repr(op) for group in launch.groups for op, _ in group.program.ops],
        )
        for placed, launch, counts in zip(call.placed, call.launches, call.counts, strict=True)
        for items in [placed.launch.items]
    ]


@pytest.mark.parametrize(("kernel", "chip", "workload", "config"), CALLS)
def test_values_that_give_the_same_call_are_explained(kernel, chip, workload, config):
    for key in load_kernel(kernel).config.model_fields:
        unexplained = []
        for value in VALUES[kernel][key]:
            try:
                call = prepare(kernel, chip, workload, config | {key: value}, advise=False)
            except Refusal:
                continue
            if not any(re.match(rf"{key}=\w+ (has no effect|gives only)", note) for note in call.plan.notes):
                assert what_runs(call) not in unexplained, f"{key}={value} changes nothing, and no note says so"
                unexplained.append(what_runs(call))


@pytest.mark.parametrize(("kernel", "chip", "workload", "config"), CALLS)
def test_a_key_that_is_said_to_have_no_effect_has_none(kernel, chip, workload, config):
    plain = what_runs(prepare(kernel, chip, workload, config))
    for key in load_kernel(kernel).config.model_fields.keys() - config.keys():
        for value in VALUES[kernel][key][:2]:
            try:
                call = prepare(kernel, chip, workload, config | {key: value}, advise=False)
            except Refusal:
                continue
            if any(re.match(rf"{key}=\w+ has no effect", note) for note in call.plan.notes):
                assert what_runs(call) == plain, f"{key}={value}"


def test_a_key_that_was_not_set_gets_no_note():
    assert not prepare("aiter-v3", None, {"seq_q": 300, "dtype": "fp8"}).plan.notes
    assert prepare("aiter-v3", None, {"seq_q": 300, "dtype": "fp8"}, {"rounding": "rtz"}).plan.notes == [
        "rounding=rtz has no effect here, because the fp8 kernel has no choice of rounding."
    ]
