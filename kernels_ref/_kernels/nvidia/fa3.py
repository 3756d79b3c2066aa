"""FlashAttention-3: one persistent thread block an SM, whose warpgroups take turns on the tensor cores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref._frontends.tiles.work import Items, Launch, Plan, Task, check_item_count
from kernels_ref._kernel import Choices, Kernel, Switch
from kernels_ref._kernels.nvidia.arguments import for_fa3
from kernels_ref._kernels.nvidia.bodies import leave, reset_counter, walk_and_attend
from kernels_ref._kernels.nvidia.common import (
    HALVES,
    WARPGROUP_ROWS,
    StackConfig,
    check_mla,
    check_types,
    fit,
    gpu_style,
    in_order,
    merge_launch,
    resolved,
    tile_choices,
    variable_length,
)
from kernels_ref._kernels.nvidia.notes import departures, fewer_splits, no_effect
from kernels_ref._kernels.nvidia.splits import MOST_SPLITS, wave_splits
from kernels_ref._library.clusters import in_cluster
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._library.tiling import MAX_TASKS, Tiling, cdiv, round_up
from kernels_ref._marks import DECODE, Generation, Mark
from kernels_ref._stacks.serving import STACKS
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention, Lengths, WideOutput

_WIDTHS = (64, 96, 128, 192, 256)
_STAGES = 2
_MOST_BLOCKS_UNSPLIT = 4
# The host takes this for the size of the L2, on any chip.
_L2_BYTES = 50 * 2**20
# One thread block of the pre-kernel sorts this many sequences. It sets no quota if there are more.
_SEQUENCES_A_SORT = 992
# The scheduler looks at this many sequences at once, one to each thread of a warp but the last.
_SEQUENCES_A_PASS = 31
# The K and V that the heads of one section may have together, with fixed and with variable lengths.
_SECTION_BYTES = {False: 32 * 2**20, True: 8 * 2**20}
_MOST_HEADS_A_SECTION = 16
_OUTPUTS_A_MERGING_BLOCK = 1024
_COUNTER = Tensor("counter", (1, 1, 1, 1), "fp32")
_ONLY_A_CEILING = "in a variable-length call it is only a ceiling, under which the pre-kernel cuts each sequence"
_NO_PAIRS = "pairs need an unmasked, unpacked, unsplit call of one length, with wide heads and an even number of tiles"


class Fa3Config(StackConfig):
    multicast: Switch | None = Field(
        default=None, description="Pairs of thread blocks share each load of K and V; by default the vendor's rule"
    )


def plan(problem: Attention, config: Fa3Config, chip: Chip) -> Plan:
    w = problem.workload
    widths = _widths(problem)
    varlen = variable_length("fa3", config, seq_q=w.queries, seq_kv=w.keys_each)
    varlen = varlen or (config.varlen is None and w.page_size is not None)
    rows = max(w.queries) * w.group
    tiles = _tiles(problem, widths, gather=False)
    gather = w.page_size is not None and (w.page_size % tiles[1] != 0 or rows <= tiles[0])
    stack, (height, keys) = STACKS[config.stack], _tiles(problem, widths, gather=gather)
    tiles = stack.tile_rows(height, rows, widths[0]), keys

    def build(tile_q: int, tile_kv: int) -> PaddedTiling:
        style = gpu_style(
            problem,
            chip,
            width_v=widths[1],
            stages=config.stages or _STAGES,
            rereads=cdiv(tile_q, WARPGROUP_ROWS),
            gather=gather or (w.page_size or tile_kv) % tile_kv != 0,
        )
        return PaddedTiling(problem, tile_q, tile_kv, w.group, style, width=widths[0], stages_queries=style.gather)

    tiling = fit(build, tiles, config, chip)
    ceiling, notes = _ceiling(tiling, config, varlen, chip)
    # Split and gathering kernels are compiled packed only.
    forced = w.group > 1 and (ceiling > 1 or tiling.style.gather)
    ragged_queries = variable_length("fa3", config, seq_q=w.queries)  # varlen=true passes them as such
    packs = forced or (w.group > 1 and (ragged_queries or _packing_pays(tiling)))
    pack_gqa = packs if forced or config.pack_gqa is None else config.pack_gqa
    tiling = replace(tiling, pack=w.group if pack_gqa else 1)
    splits = _quota_splits(tiling, ceiling, chip) if varlen else dict.fromkeys(problem.sequences, ceiling)
    tiling = replace(tiling, max_parts=max(splits.values(), default=1))

    passes = _extra_passes(tiling, splits, chip) if varlen else 0
    pairs = not varlen and ceiling == 1 and _pairs(tiling, widths, chip)
    cluster = 2 if pairs and config.multicast is not False else 1
    launches = stack.appends(problem, chip)
    if problem.sequences and (varlen or (_masked(problem) and ceiling == 1)):
        launches.append(Launch("prepare", Items.of([(Task(reset_counter, counter=_COUNTER.at()), 0, 0)])))
    # MLA's softmax waits for its matmuls, but operand reads still run under them: its generation has its own share.
    items = _items(tiling, splits, passes, varlen, cluster)
    launches.append(Launch("attention", items, overlap=True, resident=1, cluster=cluster))
    if ceiling > 1:
        launches.append(_merge(tiling, splits, chip))
    facts = {
        "padded_head_dim": widths[0],
        "split_ceiling": ceiling,
        "tma": not tiling.style.gather,
        "scheduler_passes": 1 + passes if varlen else 0,
    }
    chosen = resolved(tiling, tiling.max_parts, pack_gqa) | {"varlen": varlen, "multicast": cluster > 1}
    shipped = {"tile_q": tiles[0], "tile_kv": tiles[1], "stages": _STAGES, "pack_gqa": packs, "multicast": pairs}
    notes += departures("fa3", config, tiling, chip, chosen, shipped, settable=["pack_gqa"])
    notes += fewer_splits(config, tiling.max_parts, _ONLY_A_CEILING if varlen else "a split needs a block of keys")
    if forced and config.pack_gqa is False:
        notes += no_effect(config, ["pack_gqa"], "fa3 always packs a call that may be split, or that gathers its pages")
    if not pairs:
        notes += no_effect(config, ["multicast"], _NO_PAIRS)
    if (config.tile_q or tiles[0] == height) and not stack.has_own_append(problem):
        notes += no_effect(config, ["stack"], "its fork has the same tiles and launches for this call")
    if w.sinks and config.stack == "none":
        notes.append("The real fa3 is taken to have sinks only in the forks of vLLM and SGLang.")
    if w.kv_dtype != w.dtype:
        notes.append(
            f"The fp8 cache is taken to be widened to {w.dtype}, and multiplied at that type's rate. "
            "Servers round Q to fp8 instead" + ("." if w.latent else ", which dtype fp8 models.")
        )
    return Plan(launches, chosen, facts, "fa3-mla" if w.latent else "fa3", notes=notes)


def _widths(problem: Attention) -> tuple[int, int]:
    """The widths of K and V that the call is padded to. It refuses what no kernel is compiled for."""
    w = problem.workload
    if w.latent:
        check_mla("fa3", problem)
        check_types("fa3", problem, HALVES, fp8_cache=True)
        return w.head_dim, w.head_dim_v
    check_types("fa3", problem, (*HALVES, "fp8"), fp8_cache=True)
    multiple = 16 if w.kv_dtype == "fp8" else 8
    for name, size in (("head_dim", w.head_dim), ("head_dim_v", w.head_dim_v)):
        if size > _WIDTHS[-1] or size % multiple:
            raise Refusal(
                f"{name} is {size}, but with {w.kv_dtype} fa3 takes multiples of {multiple} up to {_WIDTHS[-1]}. "
                "Use one, or flash."
            )
    keys, values = (next(width for width in _WIDTHS if width >= size) for size in (w.head_dim, w.head_dim_v))
    if w.head_dim != w.head_dim_v and (keys, values) != (192, 128):
        raise Refusal(
            f"head_dim_v is {w.head_dim_v} and head_dim {w.head_dim}, but fa3 needs them equal, or up to 128 and "
            "192. Change one, or use flash."
        )
    return keys, values


def _windowed(problem: Attention) -> bool:
    return problem.workload.window is not None and problem.workload.window < problem.k.shape[2]


def _masked(problem: Attention) -> bool:
    """Whether tiles differ in the keys that they see. A single token's causal mask hides nothing."""
    w = problem.workload
    return _windowed(problem) or (bool(w.causal or w.attention_chunk) and problem.q.shape[2] > 1)


def _pairs(tiling: Tiling, widths: tuple[int, int], chip: Chip) -> bool:
    """Whether neighbouring tiles of a fixed-length, unsplit call share their loads."""
    problem, w = tiling.problem, tiling.problem.workload
    wide = widths[0] == 192 if w.dtype == "fp8" else 128 <= widths[0] <= _WIDTHS[-1]
    plain = not (_masked(problem) or tiling.style.gather or tiling.pack > 1)
    even = all(tiling.tiles(lengths) % 2 == 0 for lengths in problem.sequences)
    return wide and plain and even and min(chip.cluster, chip.cores) > 1


def _tiles(problem: Attention, widths: tuple[int, int], *, gather: bool) -> tuple[int, int]:
    """Query rows and keys. Masks and gathers need registers, and so leave room for fewer keys."""
    w, windowed = problem.workload, _windowed(problem)
    if w.latent:
        return 64, 64
    if w.dtype == "fp8":
        keys = {64: 160, 96: 128, 128: 160 if gather else 224, 192: 160, 256: 64 if windowed else 128}
    else:
        narrow = gather or windowed
        keys = {
            64: 128 if gather or _masked(problem) else 192,
            96: 128 if narrow else 144,
            128: 128 if gather or _masked(problem) else 176,
            192: 96 if narrow else 128 if widths[1] == 128 else 112,
            256: 64 if windowed else 80,
        }
    return 192 if widths[0] <= 96 else 128, keys[widths[0]]


def _packing_pays(packed: Tiling) -> bool:
    """Whether unpacked tiles would be less than 90% as full as packed ones."""
    tokens = packed.problem.q.shape[2]
    return 10 * cdiv(tokens * packed.pack, packed.tile_q) < 9 * packed.pack * cdiv(tokens, packed.tile_q)


def _ceiling(packed: Tiling, config: StackConfig, varlen: bool, chip: Chip) -> tuple[int, list[str]]:
    """The split count that the call is launched with, and a note if that is not the real kernel's."""
    count = config.splits or _host_splits(packed, varlen, chip)
    if varlen:
        return count, []
    count = max(1, min(count, cdiv(packed.longest, packed.tile_kv)))
    if count > 1 and not config.splits:
        merging = packed.with_parts(count).merge_tasks
        tasks = sum(packed.tiles(n) * (count + len(merging(n, 0, count, chip))) for n in packed.problem.sequences)
        if tasks > MAX_TASKS:
            return 1, [
                f"The real fa3 cuts this call's keys into {count} splits. That plan has {tasks:,} different tasks, "
                f"and the limit is {MAX_TASKS:,}, so this one has no splits, partial results or merge."
            ]
    return count, []


def _host_splits(packed: Tiling, varlen: bool, chip: Chip) -> int:
    """The host's split count. It cannot see variable lengths, so it allows for one long sequence among empty ones."""
    problem = packed.problem
    w, keys = problem.workload, packed.longest
    blocks = cdiv(min(keys, w.window + packed.tile_q) if w.window else keys, packed.tile_kv)
    tiles_a_head = cdiv(problem.q.shape[2] * w.group, packed.tile_q)
    if tiles_a_head >= 2 * chip.cores and not _masked(problem):
        # One head fills the chip, and is cut only so that the K and V in use stay in the L2.
        return min(max(1, cdiv(_head_bytes(problem, keys), _L2_BYTES)), MOST_SPLITS)
    tiles = (1 if varlen else w.batch) * w.heads_kv * tiles_a_head
    return wave_splits(tiles, chip.cores, blocks) if blocks > _MOST_BLOCKS_UNSPLIT else 1


def _head_bytes(problem: Attention, keys: int) -> int:
    """The K and V of one KV head."""
    return sum(tensor.bytes(keys, tensor.shape[3]) for tensor in problem.cache)


def _quota_splits(tiling: Tiling, ceiling: int, chip: Chip) -> dict[Lengths, int]:
    """The pre-kernel's counts: no split should be longer than an SM's share of all blocks, plus 10%."""
    sequences = tiling.problem.sequences
    if tiling.problem.workload.batch > _SEQUENCES_A_SORT:
        return dict.fromkeys(sequences, 1)
    blocks = {n: cdiv(tiling.extent(n), tiling.tile_kv) for n in sequences}
    total = tiling.heads * sum(blocks[n] * tiling.tiles(n) * len(group) for n, group in sequences.items())
    quota = cdiv(11 * total, 10 * chip.cores)
    return {n: min(cdiv(blocks[n], quota), ceiling) for n in sequences}


def _extra_passes(tiling: Tiling, splits: Mapping[Lengths, int], chip: Chip) -> int:
    """A thread block's next tile lies about a wave further on, and it has to scan the sequences between."""
    problem = tiling.problem
    items = tiling.heads * sum(splits[n] * tiling.tiles(n) * len(group) for n, group in problem.sequences.items())
    return min(chip.cores, items - 1) * problem.workload.batch // items // _SEQUENCES_A_PASS if items else 0


def _items(tiling: Tiling, splits: Mapping[Lengths, int], passes: int, varlen: bool, cluster: int) -> Items:
    """Tiles run fastest, then splits, heads and sequences.

    Under a mask, tiles run from the last. Those of a sequence that is not split do so across a section of heads.
    """
    masked = _masked(tiling.problem)

    def task(lengths: Lengths, tile: int, split: int) -> Task:
        blocks = tiling.blocks(lengths, tile)
        share = cdiv(len(blocks), splits[lengths])
        part = split if splits[lengths] > 1 else None
        plain = tiling.task(lengths, tile, blocks[split * share : (split + 1) * share], part=part)
        return (
            Task(walk_and_attend, passes=passes, **plain.arguments) if passes else in_cluster(plain, tile % 2, cluster)
        )

    groups, total = [], 0
    for lengths, sequences in tiling.problem.sequences.items():
        tiles, count = range(tiling.tiles(lengths))[:: -1 if masked else 1], splits[lengths]
        check_item_count(len(tiles), MAX_TASKS, "query tiles in a sequence")
        tasks = [task(lengths, tile, split) for split in range(count) for tile in tiles]
        items = Items.grid(tasks, sequences, tiling.heads)
        check_item_count(total := total + len(items))
        if masked and count == 1 and len(tiles) > 1:
            section = _section(tiling, lengths, varlen)
            # With fixed lengths, a section may run on into the next sequence.
            stride = round_up(tiling.heads, section) if varlen else tiling.heads
            items = items.take(np.lexsort((items.task, (items.sequence * stride + items.head) // section)))
        groups.append(items)
    items = Items.join(groups)
    if len(groups) < 2:
        return items
    return items.take(np.argsort(_places(tiling, splits)[items.sequence], kind="stable"))


def _places(tiling: Tiling, splits: Mapping[Lengths, int]) -> Array:
    """Each sequence's place in the order that the pre-kernel sorts them into: that of the longest work items first."""
    problem = tiling.problem
    size = np.zeros(problem.workload.batch, np.int64)
    if _windowed(problem):
        return np.arange(len(size))
    for lengths, sequences in problem.sequences.items():
        blocks = cdiv(cdiv(lengths.keys, tiling.tile_kv), splits[lengths])
        rows = tiling.tiles(lengths) * tiling.tile_q
        size[sequences] = blocks * tiling.tile_kv - rows if problem.workload.causal else blocks
    return np.argsort(np.lexsort((-size, np.arange(len(size)) // _SEQUENCES_A_SORT)))


def _section(tiling: Tiling, lengths: Lengths, varlen: bool) -> int:
    """The heads that run together: as many, in a power of two, as keep their K and V in the L2."""
    problem = tiling.problem
    heads = 1 << (max(1, _SECTION_BYTES[varlen] // _head_bytes(problem, lengths.keys)).bit_length() - 1)
    return (min(heads, _MOST_HEADS_A_SECTION) if varlen else heads) * (problem.workload.group // tiling.pack)


def _merge(tiling: Tiling, splits: Mapping[Lengths, int], chip: Chip) -> Launch:
    """Its grid covers every sequence, as the host does not know which ones the pre-kernel will split."""
    problem, cut = tiling.problem, [(s, n) for s, n in in_order(tiling.problem) if splits[n] > 1]
    launch = merge_launch(tiling, {(s, tile): splits[n] for s, n in cut for tile in range(tiling.tiles(n))}, chip)
    batch, heads, tokens, _ = problem.out.shape
    vacant = (batch - len(cut)) * cdiv(tokens * heads * tiling.style.width_v, _OUTPUTS_A_MERGING_BLOCK)
    if not (vacant and problem.sequences):
        return launch
    cores = min(vacant, chip.cores)
    task = Task(leave, counter=_COUNTER.at(), thread_blocks=cdiv(vacant, cores))
    return replace(launch, items=Items.join([launch.items, Items.grid([task], 1, cores)]))


def space(problem: Attention, chip: Chip) -> Choices:
    if problem.workload.latent:
        return tile_choices(problem, chip, (64,), (16, 32, 64))
    packing = [True, False] if problem.workload.group > 1 else [False]
    return {**tile_choices(problem, chip, (64, 128, 192), (64, 80, 96, 128, 176)), "pack_gqa": packing}


KERNEL = Kernel(
    "fa3",
    plan,
    Fa3Config,
    home="h100",
    runs_on=("sm90",),
    summary="FlashAttention-3: persistent and warp-specialised, for prefill, decode and absorbed MLA",
    problem=WideOutput,
    takes=("sinks", "attention_chunk"),
    space=space,
    optional_space={"stages": [1, 2, 3]},
    vendor_names={"tile_q": "kBlockM", "tile_kv": "kBlockN", "stages": "kStages", "splits": "num_splits"},
    marks={
        "walk": Mark("One more pass of the scheduler over the batch", "cycles", 5_000, 500),
        "vacant": Mark("A thread block that finds no work", "cycles", 3_000, 200),
    },
    emit=for_fa3,
    generations={
        "fa3": Generation(("exposed", "item", "step", "tile", "gather", "walk", "parts")),
        "fa3-mla": Generation(("exposed", "item", "tile", "walk", "parts", "merge"), ("flashinfer-mla", *DECODE)),
    },
)
