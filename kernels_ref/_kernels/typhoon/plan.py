"""TyphoonMLA (arXiv:2509.21081): naive attention on a shared prefix, and absorb on each request's own tokens."""

import math
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.work import Launch, Plan
from kernels_ref._kernel import Choices, Config, Count, Kernel, Stages, Switch, TileSize
from kernels_ref._kernels.nvidia.common import GpuConfig, gpu_style
from kernels_ref._kernels.typhoon import stages
from kernels_ref._kernels.typhoon.dataflow import Dataflow, common_keys
from kernels_ref._kernels.typhoon.stages import STAGE_KEYS
from kernels_ref._kernels.typhoon.threshold import expanded_bytes, roofline_tokens
from kernels_ref._library.copy import append_launches
from kernels_ref._library.idle_keys import fewer_parts, idle_keys
from kernels_ref._library.tiling import query_facts
from kernels_ref._marks import Generation
from kernels_ref.problems.mla import Mla

# The batch from which the authors' GPU code expands the prefix, whatever the chip and the lengths.
_AUTHORS_BATCH = 128


class TyphoonConfig(Config):
    form: Literal["auto", "naive", "absorb", "typhoon", "authors"] = Field(
        "auto",
        description="auto is the fastest when simulated; authors is typhoon from batch 128, as in their GPU code",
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
    absorb_kernel: Literal["flashinfer", "flashmla", "catlass"] | None = Field(
        None, description="The kernel for latents; by default flashinfer on a GPU, catlass on Ascend, else flashmla"
    )


def plan(problem: Mla, config: TyphoonConfig, chip: Chip) -> Plan:
    common = common_keys(problem)
    roofline = roofline_tokens(problem, chip) / max(1, *problem.workload.queries)
    threshold = math.ceil(roofline) if common else None
    authors = "typhoon" if common and problem.workload.batch >= _AUTHORS_BATCH else "absorb"
    named = authors if config.form == "authors" else config.form
    form, *others = _forms(problem, chip, threshold) if named == "auto" else [named]
    flow = Dataflow(problem, chip, 0 if form == "absorb" else common)

    backend = config.backend or ("fa3" if chip.has("warpgroups") else "fa2")
    kernel = config.absorb_kernel or (
        "catlass" if chip.hands_over else "flashinfer" if chip.has("warps") else "flashmla"
    )
    first = stages.naive(flow.prefix(), _keys(config, "prefix_"), chip, backend)
    if form == "naive":
        second = stages.naive(flow.naive(), _keys(config, ""), chip, backend)
    else:
        second = stages.absorb(flow.absorb(config.private_prefix), _keys(config, ""), chip, kernel)

    launches: list[Launch] = [*first.launches]
    if any(flow.rest):
        if form == "naive":
            launches += [*flow.expand_new_tokens(), *second.launches]
        else:
            launches += append_launches(problem.absorbed, chip)
            launches += [flow.project_queries(), *second.launches, flow.project_outputs()]
        if flow.common:
            launches += flow.combine()

    chosen = {"form": form, "backend": backend, "absorb_kernel": kernel, **second.config}
    chosen |= {f"prefix_{key}": value for key, value in first.config.items()}
    facts = {
        "threshold_batch": threshold,
        "roofline_threshold_batch": roofline,
        "latent_cache_bytes": problem.kv.size,
        "extra_hbm_bytes": _extra_bytes(problem, form, config.private_prefix),
        **query_facts(gpu_style(problem.absorbed, chip), chip),
    }
    notes = _idle_keys(config, chosen, flow)
    if chip.has("warps") and common and {form, authors} == {"absorb", "typhoon"}:
        notes.append(
            f"This is the {form} form. The authors' GPU code switches to typhoon at a batch of {_AUTHORS_BATCH}, "
            f"so it would run {authors} here, as form=authors does."
        )
    return Plan(launches, chosen, facts, alternatives=[{"form": other} for other in others], notes=notes)


def _idle_keys(config: TyphoonConfig, chosen: dict[str, Any], flow: Dataflow) -> list[str]:
    form, chip, prefix = chosen["form"], flow.chip, flow.problem.workload.shared_prefix
    unshared = not common_keys(flow.problem) and "no keys are shared by all queries"
    no_first = unshared or (form == "absorb" and "the absorb form has no stage 1")
    no_second = not any(flow.rest) and "no request has keys of its own for stage 2"
    no_latents = no_second or (form == "naive" and "the naive form does not attend to latents")
    no_expanded = (form != "naive" or no_second) and no_first
    notes = idle_keys(
        config,
        form={
            "typhoon": unshared and f"{unshared}, which leaves the absorb form",
            "naive": no_second and f"{no_second}, which is where it differs from typhoon",
        }.get(config.form),
        private_prefix=no_latents or (prefix <= flow.common and "stage 2 reads no part of a shared prefix"),
        backend=no_expanded or (config.backend == "fa2" and not chip.has("warps") and f"{chip.name} has no warps"),
        absorb_kernel=no_latents,
        **dict.fromkeys(STAGE_KEYS, no_second),
        **{f"prefix_{key}": no_first for key in STAGE_KEYS},
    )
    for key, idle in (("splits", no_second), ("prefix_splits", no_first)):
        notes += [] if idle else fewer_parts(key, getattr(config, key), chosen[key])
    return notes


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
    return GpuConfig(**{key: getattr(config, prefix + key) for key in STAGE_KEYS})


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
    optional_space={"absorb_kernel": ["flashinfer", "flashmla"]},
    generations={"typhoon-mla": Generation()},
)
