"""FlashInfer's config keys: the back end that they choose, what it refuses, and which keys it does not read."""

from typing import Annotated, Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._kernel import Switch
from kernels_ref._kernels.nvidia.common import HALVES, GpuConfig, check_mla, check_types
from kernels_ref._kernels.nvidia.notes import no_effect
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.workload import MAX_LENGTH, Whole

Backend = Literal["fa2", "fa3"]

_UNEQUAL = (192, 128)
_WIDTHS = ((64, 64), (128, 128), _UNEQUAL, (256, 256))
_FA2_KEYS = ("use_tensor_cores", "fixed_split_size", "disable_split_kv", "use_cuda_graph")


class FlashInferConfig(GpuConfig):
    backend: Backend | None = Field(
        default=None, description="mma.sync or Hopper code; by default fa3 for prefill and MLA on a chip with wgmma"
    )
    use_tensor_cores: Switch = Field(default=True, description="With false, decode multiplies on the CUDA cores")
    fixed_split_size: Annotated[Whole, Field(ge=0, le=MAX_LENGTH)] = Field(
        default=0, description="Pages a chunk of keys, or keys if the cache is not paged; with 0, the planner's choice"
    )
    disable_split_kv: Switch = Field(default=False, description="Never cut a sequence's keys into chunks")
    use_cuda_graph: Switch | None = Field(
        default=None, description="Plan for a CUDA graph, which always merges; by default, if the timing is graph"
    )


def multiplies_by_warpgroup(chip: Chip) -> bool:
    """As Hopper does, into registers."""
    return chip.has("warpgroups") and chip.accumulators is None


def choose_backend(problem: Attention, config: FlashInferConfig, chip: Chip) -> tuple[Backend, list[str]]:
    """The back end that runs the call, and notes on that choice. It refuses a call that this one has no kernel for."""
    w, notes = problem.workload, []
    hopper = multiplies_by_warpgroup(chip) and (
        w.latent or w.dtype == "fp8" or (max(w.queries) > 1 and w.kv_dtype == w.dtype)
    )
    backend = config.backend or ("fa3" if hopper else "fa2")
    if backend == "fa3" and not w.latent and (w.head_dim, w.head_dim_v) == _UNEQUAL:
        lacks = "flashinfer's fa3 back end has no kernel for head_dim 192 and head_dim_v 128"
        if w.dtype == "fp8":
            raise Refusal(f"dtype is fp8, but {lacks} in fp8. Use the kernel fa3, which has one.")
        if w.page_size and config.backend:
            raise Refusal(f"page_size is {w.page_size}, but {lacks} with pages. Set backend=fa2.")
        if w.page_size:
            backend, notes = "fa2", [f"This call takes the fa2 back end, because {lacks} with pages."]
    _check(problem, backend)
    if w.latent or backend == "fa3":
        planner = "the MLA kernel" if w.latent else "the fa3 back end"
        notes += no_effect(config, _FA2_KEYS, f"{planner} runs this call, and it has no such setting")
    return backend, notes


def _check(problem: Attention, backend: Backend) -> None:
    w = problem.workload
    if w.latent:
        check_mla("flashinfer", problem, lacks=("window", "softcap"))
        check_types("flashinfer's MLA kernel", problem, HALVES, fp8_cache=True)
        if w.kv_dtype == "fp8" and (w.dtype, backend) != ("bf16", "fa3"):
            raise Refusal(
                f"kv_dtype is fp8 with dtype {w.dtype} and backend {backend}, but flashinfer's MLA kernel takes an "
                f"fp8 cache only with dtype bf16 and Hopper's backend, fa3. Use kv_dtype {w.dtype}."
            )
        return
    if (w.head_dim, w.head_dim_v) not in _WIDTHS:
        raise Refusal(
            f"head_dim is {w.head_dim} and head_dim_v {w.head_dim_v}, but flashinfer takes "
            f"{', '.join(f'{keys}/{values}' for keys, values in _WIDTHS)}. Use one of those, or fa3 or flash."
        )
    types = (*HALVES, "fp8") if backend == "fa3" else HALVES
    check_types(f"flashinfer's {backend} back end", problem, types, fp8_cache=backend == "fa2")
