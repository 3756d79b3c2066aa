"""What Tenstorrent's plans tell the user: keys that did nothing, and calls that a real card would not take."""

from collections.abc import Iterator

from hwspecs.interface import Chip
from kernels_ref._kernels.tenstorrent.common import rectangles
from kernels_ref._kernels.tenstorrent.config import FIDELITIES, TensixConfig
from kernels_ref._vendor import Untaken
from kernels_ref.problems.attention import Attention

NOTHING_TO_DO = "No sequence has both a query and a key, so nothing runs and the config has no effect."


def unreal_cores(cores: int, chip: Chip) -> dict[str, str]:
    """Why the real kernel cannot be offered so many cores, if that is so, under the key at fault."""
    if cores == chip.cores or rectangles(cores, chip):
        return {}
    fewer = next(n for n in range(cores, 0, -1) if rectangles(n, chip))
    return {
        "cores": f"The real kernel cannot run on cores={cores}: it takes a rectangle of cores, and {chip.name} has "
        f"none of that size. The next smaller one is cores={fewer}."
    }


def unreal_facts(unreal: dict[str, str]) -> dict[str, list[str]]:
    """The keys whose values the real kernel cannot run, for programs to read."""
    return {"what_if_keys": list(unreal)} if unreal else {}


def fidelity_notes(fidelity: str, format: str, chip: Chip) -> Iterator[str]:
    """For a fidelity that is not the default."""
    if len({chip.rate("matmul", format, mode).per_cycle for mode in FIDELITIES}) == 1:
        yield f"fidelity={fidelity} has no effect: {chip.name} multiplies {format} at one rate, whatever the fidelity."


def shared_notes(problem: Attention, config: TensixConfig, chip: Chip, active: int) -> Iterator[str]:
    """`active` is the number of cores that have work."""
    w = problem.workload
    yield from _grid_notes(config, chip, active)
    if config.fidelity != "hifi2":
        yield from fidelity_notes(config.fidelity, w.dtype, chip)
    if config.exact_exp and chip.rate("exp", "", "exact").per_cycle == chip.rate("exp").per_cycle:
        key = "exact_exp=true" if config.exp_approx_mode is None else "exp_approx_mode=false"
        yield f"{key} has no effect: {chip.name} has one rate for the exponential."
    for key in ("math_approx_mode", "packer_l1_acc"):
        if getattr(config, key) is not None:
            yield f"{key} has no effect here: it is not modelled."
    for name in ("softcap", "shared_prefix"):
        if getattr(w, name):
            yield Untaken(f"Tenstorrent's kernel is not known to take {name}. This is what it would cost if it did.")


def _grid_notes(config: TensixConfig, chip: Chip, active: int) -> Iterator[str]:
    cores, grid = config.cores or chip.cores, config.compute_with_storage_grid_size
    if active < cores < chip.cores:
        key = f"compute_with_storage_grid_size={grid}" if grid else f"cores={cores}"
        yield f"{key} offers more cores than this call has work for: it uses {active}."
    if grid and not chip.noc:
        yield f"compute_with_storage_grid_size={grid} only sets the number of cores, as {chip.name} has no grid."
