"""trtllm-gen, NVIDIA's binary kernels for Blackwell: prefill and decode here, and MLA in a file of its own."""

from dataclasses import replace

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.work import Launch, Plan
from kernels_ref._kernel import Choices, Kernel
from kernels_ref._kernels.nvidia.common import HALVES, check_types, fit, most_stages, resolved, tile_choices
from kernels_ref._kernels.nvidia.tensor_memory import BLACKWELL, TILE, tensor_style
from kernels_ref._kernels.nvidia.trtllm_common import (
    MOST_SWAPPED_ROWS,
    Merged,
    TrtllmConfig,
    chosen_splits,
    key_notes,
    one_wave,
    split_items,
)
from kernels_ref._kernels.nvidia.trtllm_mla import mla_plan
from kernels_ref._library.tiling import cdiv
from kernels_ref._marks import DECODE, PREFILL, Generation
from kernels_ref._stacks.serving import STACKS
from kernels_ref.problems.attention import Attention, WideOutput
from kernels_ref.problems.problem import refuse_fields

_WIDTHS = ((64, 64), (128, 128), (192, 128), (256, 256))
_DECODE_ROWS = (8, 16, 32, 64, 128)
# Assumed: servers send calls of up to this many tokens a sequence to the decode kernel, as drafts of later tokens.
_MOST_DRAFT_TOKENS = 8
_MOST_STAGES = 4
_LARGEST_CLUSTER = 16


def plan(problem: Attention, config: TrtllmConfig, chip: Chip) -> Plan:
    w = problem.workload
    check_types("trtllm-gen", problem, (*HALVES, "fp8"), fp8_cache=True)
    refuse_fields(w, ["softcap"], "trtllm-gen")
    if w.latent:
        return mla_plan(problem, config, chip)
    if (w.head_dim, w.head_dim_v) not in _WIDTHS:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but trtllm-gen has kernels for "
            f"{', '.join(f'{key}/{value}' for key, value in _WIDTHS)}. Use one of those, or flash."
        )
    decodes = problem.q.shape[2] <= _MOST_DRAFT_TOKENS
    pack_gqa = decodes if config.pack_gqa is None else config.pack_gqa
    pack = w.group if pack_gqa else 1
    height = TILE if w.head_dim_v > TILE else 2 * TILE
    if decodes:
        height = next((rows for rows in _DECODE_ROWS if rows >= problem.q.shape[2] * pack), TILE)

    def build(tile_q: int, tile_kv: int) -> Merged:
        choices = {"swapped": tile_q <= MOST_SWAPPED_ROWS, "rereads": cdiv(tile_q, TILE)}
        return Merged(problem, tile_q, tile_kv, pack, tensor_style(problem, chip, stages=config.stages or 1, **choices))

    tiling = fit(build, (height, TILE), config, chip)
    swapped = tiling.tile_q <= MOST_SWAPPED_ROWS
    step = tiling.tile_kv * (2 if swapped or w.head_dim_v <= TILE else 1)
    own = one_wave(tiling, step, config, chip) if decodes else 1
    splits = chosen_splits(tiling, config, own)
    ctas = w.batch * tiling.heads * max(1, cdiv(problem.q.shape[2] * pack, tiling.tile_q))
    clustered = swapped and 1 < splits <= min(_LARGEST_CLUSTER, chip.cluster, chip.cores // ctas)
    tiling = replace(tiling, max_parts=splits, in_cluster=clustered)
    tiling = tiling if config.stages else most_stages(tiling, _MOST_STAGES, chip, spare=tiling.room(chip))

    attention = Launch("attention", split_items(tiling), overlap=True, resident=1, cluster=splits if clustered else 1)
    launches = [*STACKS[config.stack].appends(problem, chip), attention, *tiling.merging(chip, chained=True)]
    chosen, phase = resolved(tiling, splits, pack_gqa), "decode" if decodes else "prefill"
    shipped = {"tile_q": height, "tile_kv": TILE, "splits": own, "pack_gqa": decodes}
    merge = "none" if splits == 1 else "cluster" if clustered else "global memory"
    facts = {"phase": phase, "swapped": swapped, "merge": merge}
    return Plan(launches, chosen, facts, f"trtllm-{phase}", notes=key_notes(tiling, config, chip, chosen, shipped))


def space(problem: Attention, chip: Chip) -> Choices:
    if problem.workload.latent:
        return tile_choices(problem, chip, (8, 16, 64), (32, 64))
    return tile_choices(problem, chip, (8, 16, 32, 64, TILE, 2 * TILE), (64, TILE))


KERNEL = Kernel(
    "trtllm-gen",
    plan,
    TrtllmConfig,
    home="b200",
    runs_on=BLACKWELL,
    summary="NVIDIA's serving kernels for Blackwell: prefill, decode with swapped operands, and MLA",
    problem=WideOutput,
    takes=("sinks", "attention_chunk"),
    takes_if_latent=("top_k", "sinks"),
    space=space,
    optional_space={"stages": [1, 2, 3, 4]},
    vendor_names={"tile_q": "tileSizeQ", "tile_kv": "tileSizeKv"},
    generations={
        "trtllm-prefill": Generation(("exposed", "item", "setup", "tile", "token", "written"), ("fa4", *PREFILL)),
        "trtllm-decode": Generation(
            ("exposed", "item", "setup", "step", "parts", "token", "written"), ("trtllm-mla", *DECODE)
        ),
        "trtllm-mla-pair": Generation(("exposed", "item", "setup", "parts", "power"), ("trtllm-mla", *DECODE)),
        "trtllm-mla": Generation(("exposed", "item", "setup", "parts", "streaming"), ("trtllm-decode", *DECODE)),
    },
)
