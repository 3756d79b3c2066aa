"""Decode on CDNA3: MoonMath's two MLA kernels, and the same designs assumed for other heads and caches."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.skeleton import occupancy
from kernels_ref._frontends.tiles.work import Launch, Plan, Task
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.amd.decode_body import attend_by_columns
from kernels_ref._kernels.amd.workgroups import PACK_INSTRUCTIONS
from kernels_ref._library.copy import append_launches
from kernels_ref._library.idle_keys import fewer_parts, idle_keys
from kernels_ref._library.tiling import Tiling, cdiv, cut, round_up, shrinking, style_for
from kernels_ref._marks import DECODE, Generation
from kernels_ref.ir.formats import FORMATS
from kernels_ref.problems.attention import Attention, Lengths, WideOutput

_TYPES = ("bf16", "fp16", "fp8")
_WIDTHS = (576, 512)
_MFMA = 16
_SIMDS = 4
_CDNA3 = "gfx942"
_MOST_POSITIONS = 8
_SHARING_POSITIONS = 4
_MOST_ROWS = _MOST_POSITIONS * _MFMA
# Assumed: ties go to even, at the cost that MoonMath's forward kernel pays.
_BF16_ROUNDING_INSTRUCTIONS = 2
# Assumed: the published rule is for "long contexts", and says nothing of short ones.
_LEAST_KEYS_A_PART = 256


@dataclass(frozen=True)
class _Design:
    name: str
    keys: int
    """In a block of the 576-byte rows that it was written for."""
    stages: int
    computing_waves: int


_NARROW = _Design("narrow", keys=64, stages=1, computing_waves=4)
_WIDE = _Design("wide", keys=16, stages=2, computing_waves=8)


class AmdDecodeConfig(Config):
    tile_q: TileSize | None = Field(None, description="Query rows a workgroup, one for each position and head")
    tile_kv: TileSize | None = Field(None, description="Keys a block; for fp8 MLA, 64 with up to 16 rows, else 16")
    stages: Stages | None = Field(None, description="Buffers for the cache; by default 1 with up to 16 rows, else 2")
    splits: Count | None = Field(None, description="Parts that a sequence's keys are cut into; by default, one a core")
    cores: Count | None = Field(None, description="Cores to use; by default all")
    pack_gqa: Switch = Field(True, description="A group's query heads share a workgroup, so the cache is read once")


class _Workgroups(Tiling):
    """A tiling whose rows are padded to whole matrix instructions."""

    @property
    def height(self) -> int:
        return _padded(self.problem, self.tile_q, self.pack)

    @property
    def design(self) -> _Design:
        return _design(self.height)

    def arguments(self, lengths: Lengths, tile: int, blocks: range | None = None) -> dict[str, Any]:
        owners = min(self.design.computing_waves, cdiv(self.style.width_v, _MFMA))
        return super().arguments(lengths, tile, blocks) | {"owners": owners}


def plan(problem: Attention, config: AmdDecodeConfig, chip: Chip) -> Plan:
    _refuse_unsupported(problem)
    groups, cores = _fitting(problem, config, chip), config.cores or chip.cores
    whole = groups.heads * sum(groups.tiles(lengths) * len(own) for lengths, own in problem.sequences.items())
    filling = max(1, cores // max(1, whole))
    longest = max(
        (len(groups.blocks(n, tile)) for n in problem.sequences for tile in range(groups.tiles(n))), default=1
    )
    usual = max(1, min(filling, longest, longest * groups.tile_kv // _LEAST_KEYS_A_PART))
    splits = max(1, min(config.splits or usual, longest))
    tiling = groups.with_parts(splits)

    def runs(lengths: Lengths, tile: int) -> list[range]:
        return cut(tiling.blocks(lengths, tile), splits)

    def tasks(lengths: Lengths) -> list[Task]:
        tiles = range(tiling.tiles(lengths))
        return [task for tile in tiles for task in tiling.split(lengths, tile, runs(lengths, tile), "flat")]

    items, strands = tiling.items(tasks), groups.design.computing_waves / _SIMDS
    launches = [
        *append_launches(problem, chip),
        Launch("attention", items, overlap=True, cores=cores, resident=1, strands=strands),
    ]
    if splits > 1:
        launches.append(tiling.merge(lambda lengths, tile: len(runs(lengths, tile)), chip))

    chosen = _sizes(groups) | {"splits": splits, "cores": cores}
    assumed = [*_other_workload(problem), *_other_sizes(groups, config, chip)]
    assumed += [f"a build for {chip.architecture}"] * (chip.architecture != _CDNA3)
    if not (set(problem.workload.queries) == {_SHARING_POSITIONS} and splits == chip.cores // problem.workload.batch):
        assumed.append(f"splits={splits}")
    notes = [_assumption(assumed)] if assumed else []
    if problem.workload.dtype == "fp8":
        notes.append("amd-decode widens an fp8 Q to bf16, multiplies at bf16's rate, and writes bf16.")
    notes += idle_keys(config, pack_gqa=problem.workload.group == 1 and "each KV head has one query head")
    if config.tile_q and config.tile_q > groups.tile_q:
        notes.append(f"tile_q={config.tile_q} gives only {groups.tile_q} here, because no more rows share a cache.")
    notes += fewer_parts("splits", config.splits, splits)
    facts = {"design": groups.design.name, "padded_rows": groups.height, "workgroups": len(items)}
    return Plan(launches, chosen, facts, notes=notes)


def _design(height: int) -> _Design:
    return _NARROW if height <= _MFMA else _WIDE


def _padded(problem: Attention, rows: int, pack: int) -> int:
    """In MLA, each position has 16 rows to itself, however few its heads."""
    return cdiv(rows, pack) * _MFMA if problem.workload.latent and pack < _MFMA else round_up(rows, _MFMA)


def _usual_rows(problem: Attention, pack: int) -> int:
    positions = max(1, *problem.workload.queries)
    if problem.workload.latent and pack <= _MFMA and positions < _SHARING_POSITIONS:
        return pack
    rows = positions * pack
    return min(rows, round_up(cdiv(rows, cdiv(rows, _MOST_ROWS)), _MFMA))


def _usual_keys(problem: Attention, design: _Design) -> int:
    """The largest power of two that takes no more bytes than the design's own block, but at least an MFMA's side."""
    key = sum(FORMATS[tensor.format].bytes(1, tensor.shape[3]) for tensor in problem.cache)
    return 1 << (max(_MFMA, design.keys * _WIDTHS[0] // key).bit_length() - 1)


def _fitting(problem: Attention, config: AmdDecodeConfig, chip: Chip) -> _Workgroups:
    """The usual sizes, halved until they fit. A size that was set stays, and moves only the design that it picks."""
    w = problem.workload
    pack = w.group if config.pack_gqa else 1
    usual, most = _usual_rows(problem, pack), max(1, *w.queries) * pack
    halvings = [usual >> shift for shift in range(usual.bit_length())]
    for rows in [min(config.tile_q, most)] if config.tile_q else halvings:
        height = _padded(problem, rows, pack)
        design, format = _design(height), problem.out.format
        for _, keys in shrinking((rows, _usual_keys(problem, design)), (rows, config.tile_kv)):
            style = style_for(
                problem,
                format=format,
                stages=config.stages or design.stages,
                rereads=height // _MFMA,
                convert_instructions=PACK_INSTRUCTIONS + _BF16_ROUNDING_INSTRUCTIONS * (format == "bf16"),
                gather=w.page_size is not None and w.page_size % keys != 0,
            )
            groups = _Workgroups(problem, rows, keys, pack, style, attend_by_columns)
            if _fits(groups, chip):
                return groups
            if keys <= _MFMA < height and not config.tile_q:  # a shorter block only pads, so try fewer rows first
                break
    return groups


def _fits(groups: _Workgroups, chip: Chip) -> bool:
    lengths = max(groups.problem.sequences, key=lambda lengths: lengths.keys, default=None)
    return lengths is None or occupancy(groups.task(lengths, groups.tiles(lengths) - 1, part=0), chip) > 0


def _sizes(groups: _Workgroups) -> dict[str, int]:
    return {"tile_q": groups.tile_q, "tile_kv": groups.tile_kv, "stages": groups.style.stages}


def _other_workload(problem: Attention) -> Iterator[str]:
    """What a call has that the published kernels do not."""
    w = problem.workload
    positions = {count for count in w.queries if count}
    differences: Mapping[str, object] = {
        "a cache that is not latent (MHA or GQA)": not w.latent,
        f"{w.heads_q} query heads": w.latent and w.heads_q > _MFMA,
        f"{w.heads_kv} latent KV heads": w.latent and w.heads_kv > 1,
        f"widths of {w.head_dim}/{w.head_dim_v}": w.latent and (w.head_dim, w.head_dim_v) != _WIDTHS,
        f"{w.dtype} queries": w.dtype != "bf16",
        f"a 16-bit cache ({w.kv_dtype})": w.kv_dtype != "fp8",
        f"pages of {w.page_size}": w.page_size not in (None, 1),
        "unequal numbers of query positions": len(positions) > 1,
        f"{max(w.queries)} query positions": 1 < max(w.queries) < _SHARING_POSITIONS,
        "a window": w.window,
        "a cap on scores": w.softcap,
        "the append to the cache": w.kv_append,
    }
    return (phrase for phrase, differs in differences.items() if differs)


def _other_sizes(groups: _Workgroups, config: AmdDecodeConfig, chip: Chip) -> Iterator[str]:
    """The keys that were set to something that the kernel would not choose."""
    usual = _fitting(groups.problem, AmdDecodeConfig.parse({}), chip) if config.model_fields_set else groups
    for key, value in _sizes(groups).items():
        if getattr(config, key) and value != _sizes(usual)[key]:
            yield f"{key}={value}"
    if groups.pack != usual.pack:
        yield "pack_gqa=false"


def _assumption(phrases: list[str]) -> str:
    return (
        f"Assumed here: {'; '.join(phrases)}. amd-decode's source describes bf16 queries of up to 16 heads on a "
        "576/512 latent fp8 cache, and gives the splits only for 4 query positions on long sequences."
    )


def _refuse_unsupported(problem: Attention) -> None:
    w = problem.workload
    for name in ("dtype", "kv_dtype"):
        if (value := getattr(w, name)) not in _TYPES:
            raise Refusal(f"{name} is {value}, but amd-decode takes bf16, fp16 or fp8. Use one of those, or flash.")
    if (positions := max(w.queries)) > _MOST_POSITIONS:
        raise Refusal(
            f"seq_q is {positions}, but amd-decode takes at most {_MOST_POSITIONS} query positions a sequence. "
            "For prefill, use aiter-v3 or flash."
        )


def space(problem: Attention, chip: Chip) -> Choices:
    w = problem.workload
    rows = max(w.queries) * w.group
    return {
        "tile_q": [None, *(n for n in (16, 32, 64) if n < rows)],
        "tile_kv": [16, 32, 64, 128],
        "stages": [1, 2, 3],
        "splits": [None, 1, 2, 4, 8, 16, 32, 64],
    }


KERNEL = Kernel(
    "amd-decode",
    plan,
    AmdDecodeConfig,
    home="mi300x",
    runs_on=(_CDNA3, "gfx950"),
    summary="Decode for AMD's GPUs: MoonMath's MLA kernels, with GQA and wider MLA assumed",
    problem=WideOutput,
    space=space,
    optional_space={"pack_gqa": [True, False]},
    compiled=("tile_q", "tile_kv", "stages", "pack_gqa"),
    partners=("aiter-v3",),
    generations={"amd-decode": Generation(("exposed", "item", "step"), DECODE)},
    assumed=True,
)
