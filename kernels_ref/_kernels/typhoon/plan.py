"""TyphoonMLA (arXiv:2509.21081): naive attention on a shared prefix, and absorb on each request's own tokens."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import Field

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.work import Launch, Plan
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.nvidia.common import GpuConfig
from kernels_ref._kernels.typhoon import stages
from kernels_ref._kernels.typhoon.dataflow import Dataflow, common_keys
from kernels_ref._kernels.typhoon.threshold import expanded_bytes, roofline_tokens
from kernels_ref._library.copy import append_launches
from kernels_ref._marks import Generation
from kernels_ref.problems.mla import Mla

_STAGE_KEYS = ("tile_q", "tile_kv", "stages", "splits")


class TyphoonConfig(Config):
    form: Literal["auto", "naive", "absorb", "typhoon"] = Field(
        "auto", description="auto is the fastest when simulated; for the output alone, it follows the paper's threshold"
    )
    private_prefix: Switch = Field(False, description="Absorb reads a copy of the prefix's latents for each request")
    tile_q: TileSize | None = Field(None, description="Query rows a tile in stage 2, which takes each request's keys")
    tile_kv: TileSize | None = Field(None, description="Keys a block in stage 2")
    stages: Stages | None = Field(None, description="Buffers for each of K and V in stage 2")
    splits: Count | None = Field(None, description="Parts that the longest request's keys are cut into in stage 2")
    prefix_tile_q: TileSize | None = Field(None, description="Query rows a tile in stage 1, which takes the prefix")
    prefix_tile_kv: TileSize | None = Field(None, description="Keys a block in stage 1")
    prefix_stages: Stages | None = Field(None, description="Buffers for each of K and V in stage 1")
    prefix_splits: Count | None = Field(None, description="Parts that the prefix is cut into in stage 1")
    backend: Literal["fa2", "fa3"] | None = Field(
        None, description="FlashInfer's kernel for expanded keys on a GPU; by default fa3 on a chip with wgmma"
    )


def plan(problem: Mla, config: TyphoonConfig, chip: Chip) -> Plan:
    common = common_keys(problem)
    roofline = roofline_tokens(problem, chip) / max(1, *problem.workload.queries)
    threshold = math.ceil(roofline) if common else None
    form, *others = _forms(problem, chip, threshold) if config.form == "auto" else [config.form]
    flow = Dataflow(problem, chip, 0 if form == "absorb" else common)

    backend = config.backend or ("fa3" if chip.has("warpgroups") else "fa2")
    first = stages.naive(flow.prefix(), _keys(config, "prefix_"), chip, backend)
    if form == "naive":
        second = stages.naive(flow.naive(), _keys(config, ""), chip, backend)
    else:
        second = stages.absorb(flow.absorb(config.private_prefix), _keys(config, ""), chip)

    launches: list[Launch] = [*first.launches]
    if any(flow.rest):
        if form == "naive":
            launches += [*flow.expand_new_tokens(), *second.launches]
        else:
            launches += append_launches(problem.absorbed, chip)
            launches += [flow.project_queries(), *second.launches, flow.project_outputs()]
        if flow.common:
            launches.append(flow.combine())

    chosen = {"form": form, "backend": backend, **second.config}
    chosen |= {f"prefix_{key}": value for key, value in first.config.items()}
    facts = {
        "threshold_batch": threshold,
        "roofline_threshold_batch": roofline,
        "latent_cache_bytes": problem.kv.size,
        "extra_hbm_bytes": _extra_bytes(problem, form, config.private_prefix),
    }
    return Plan(launches, chosen, facts, alternatives=[{"form": other} for other in others])


def _forms(problem: Mla, chip: Chip, threshold: int | None) -> list[str]:
    """The forms that are worth playing, with the roofline's choice first."""
    sequences, prefix, many = problem.sequences, problem.workload.shared_prefix, roofline_tokens(problem, chip)
    forms = ["absorb", "typhoon"] if threshold else ["absorb"]
    if threshold and sum(map(len, sequences.values())) >= threshold:
        forms.reverse()
    # Only in a prefill is no token of a request cached yet. Otherwise naive would need a whole expanded cache.
    if sequences and all(queries >= keys - prefix > 1 for queries, keys in sequences):
        forms.insert(0 if all(queries >= many for queries, _ in sequences) else len(forms), "naive")
    return forms


def _keys(config: TyphoonConfig, prefix: str) -> GpuConfig:
    """One stage's share of the config."""
    return GpuConfig(**{key: getattr(config, prefix + key) for key in _STAGE_KEYS})


def _extra_bytes(problem: Mla, form: str, private_prefix: bool) -> int:
    """What a form keeps in memory besides one latent cache."""
    if form == "naive":
        return sum(tensor.size for tensor in problem.expanded.cache)
    if form == "typhoon":
        return expanded_bytes(problem, problem.workload.shared_prefix)
    return replace(problem.kv, copied=private_prefix).size - problem.kv.size


def space(problem: Mla, chip: Chip) -> Choices:
    choices: Choices = {"tile_q": [16, 32, 64, 128], "tile_kv": [16, 32, 64, 128, 512], "stages": [1, 2]}
    if not problem.workload.shared_prefix:
        return {"form": ["absorb"], **choices}
    return {"form": ["absorb", "typhoon"], **choices, "prefix_tile_q": [64, 128], "prefix_tile_kv": [32, 64, 128]}


KERNEL = Kernel(
    "typhoon-mla",
    plan,
    TyphoonConfig,
    home="ascend-910b",
    runs_on=("ascend", "sm80", "sm89", "sm90"),
    summary="TyphoonMLA: naive attention on a shared prefix, absorb on the rest, with both up-projections",
    problem=Mla,
    space=space,
    generations={"typhoon-mla": Generation()},
)
