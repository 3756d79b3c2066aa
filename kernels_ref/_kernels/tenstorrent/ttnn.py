"""A config as the two objects that ttnn's attention calls take."""

from typing import Any

from kernels_ref._kernels.tenstorrent.bodies import TILE
from kernels_ref._kernels.tenstorrent.common import grid_columns
from kernels_ref._kernels.tenstorrent.config import grid_sides
from kernels_ref._kernels.tenstorrent.notes import unreal_cores
from kernels_ref._vendor import Choice, Code, assignment

_FIDELITIES = {"lofi": "LoFi", "hifi2": "HiFi2", "hifi3": "HiFi3", "hifi4": "HiFi4"}


def for_prefill(choice: Choice) -> str:
    lines = _configs(choice, choice.config["tile_q"])
    if choice.config["order"] == "blocked":
        lines.append("# order=blocked is the kernel of 2024. No argument selects it.")
    return "\n".join(lines)


def for_decode(choice: Choice) -> str:
    config = choice.config
    lines = _configs(choice, config.get("q_chunk_size", TILE), max_cores_per_head_batch=config["max_cores_per_head"])
    if config["q_in_l1"]:
        slices = f", in {config['head_slices']} slices of its heads" * (config["head_slices"] > 1)
        lines.append(f"# Shard Q by height in L1{slices}.")
    if config["reduce"] == "serial":
        lines.append("# reduce=serial is the kernel of 2024. No argument selects it.")
    return "\n".join(lines)


def _configs(choice: Choice, q_chunk_size: int, **more: Any) -> list[str]:
    config = choice.config
    program = {
        "compute_with_storage_grid_size": _grid(choice),
        "q_chunk_size": q_chunk_size,
        "k_chunk_size": config["tile_kv"],
        "exp_approx_mode": not config["exact_exp"],
    }
    # The fidelity is always named, since that object's own default is LoFi.
    compute = {"math_fidelity": Code(f"ttnn.MathFidelity.{_FIDELITIES[config['fidelity']]}")}
    compute |= {key: config[key] for key in ("math_approx_mode", "packer_l1_acc") if key in config}
    return [
        "# Pass both under these names to the ttnn.transformer call.",
        assignment("program_config", "ttnn.SDPAProgramConfig", program | more),
        assignment(
            "compute_kernel_config",
            "ttnn.WormholeComputeKernelConfig",
            compute | {"fp32_dest_acc_en": config["fp32_acc"]},
        ),
    ]


def _grid(choice: Choice) -> tuple[int, int]:
    """Columns and rows. If the cores make no rectangle, it is the next smaller one."""
    if given := choice.config.get("compute_with_storage_grid_size"):
        return grid_sides(given)
    cores = next(n for n in range(choice.config["cores"], 0, -1) if not unreal_cores(n, choice.chip))
    columns = grid_columns(cores, choice.chip) or cores
    return columns, cores // columns
