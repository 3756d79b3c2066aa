"""What NVIDIA's plans tell the user: a key that did not act as given, or a plan that the shipped kernel has not."""

from collections.abc import Collection, Mapping
from typing import Any

from hwspecs.interface import Chip
from kernels_ref._kernel import Config
from kernels_ref._kernels.nvidia.common import GpuConfig
from kernels_ref._library.idle_keys import idle_keys
from kernels_ref._library.tiling import Tiling
from kernels_ref._vendor import needs_rebuild, said


def no_effect(config: Config, keys: Collection[str], why: str) -> list[str]:
    """A note for each of these keys that the config moves from its default."""
    fields = type(config).model_fields
    return idle_keys(config, **{key: why for key in keys if getattr(config, key) != fields[key].default})


def fewer_splits(config: GpuConfig, splits: int, why: str) -> list[str]:
    """A note if the keys are not cut as often as the config asks."""
    if config.splits in (None, splits):
        return []
    return [f"splits={config.splits} gives {splits} here, because {why}."]


def departures(
    kernel: str,
    config: GpuConfig,
    tiling: Tiling,
    chip: Chip,
    chosen: Mapping[str, Any],
    shipped: Mapping[str, Any],
    settable: Collection[str] = (),
) -> list[str]:
    """Where the `chosen` values of keys are not the `shipped` ones. A real caller can change only the `settable`."""
    notes = []
    changed = [key for key in shipped if chosen[key] != shipped[key]]
    if "pack_gqa" in changed and tiling.problem.workload.group == 1:
        changed.remove("pack_gqa")
        notes += no_effect(config, ["pack_gqa"], "each KV head has only one query head")
    if rebuilt := [key for key in changed if getattr(config, key) is not None and key not in settable]:
        notes.append(needs_rebuild(kernel, rebuilt, chosen, shipped))
    if shrunk := [key for key in changed if key.startswith("tile") and getattr(config, key) is None]:
        notes.append(
            f"With the real {kernel}'s {said(shipped, shrunk)}, this call does not fit a core of {chip.name}, "
            f"so the plan uses {said(chosen, shrunk)}."
        )
    if tiling.style.q_space == "registers":
        notes.append(
            f"Q is kept in {chip.memory_name(tiling.style.q_space)}, where {chip.name} has far more room than in "
            f"{chip.memory_name('scratch')}. The real {kernel} keeps it in shared memory."
        )
    return notes
