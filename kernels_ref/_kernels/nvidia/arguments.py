"""A config as the arguments of FlashAttention and FlashInfer. The names of the functions are assumed."""

from kernels_ref._library.tiling import cdiv
from kernels_ref._vendor import Choice, assignment


def for_fa2(choice: Choice) -> str:
    if choice.config["varlen"]:
        return (
            f"# flash_attn.flash_attn_varlen_func(..., **kwargs). Only vLLM's copy has num_splits.\n{_kwargs(choice)}"
        )
    return f"# flash_attn.flash_attn_with_kvcache(..., **kwargs). flash_attn_func has no num_splits.\n{_kwargs(choice)}"


def for_fa3(choice: Choice) -> str:
    w = choice.workload
    function = "flash_attn_with_kvcache" if w.page_size or w.kv_append else _plain_call(choice)
    # In a variable-length call, num_splits is the ceiling.
    choice = choice._replace(config={**choice.config, "splits": choice.facts["split_ceiling"]})
    return f"# flash_attn_interface.{function}(..., **kwargs)\n{_kwargs(choice, pack_gqa='pack_gqa')}"


def for_fa4(choice: Choice) -> str:
    function = "flash_attn_varlen_func" if choice.workload.page_size else _plain_call(choice)
    return f"# flash_attn.cute.{function}(..., **kwargs)\n{_kwargs(choice, pack_gqa='pack_gqa')}"


def for_flashinfer(choice: Choice) -> str:
    w, config = choice.workload, choice.config
    wrapper, plan = choice.arguments(backend="backend", use_cuda_graph="use_cuda_graph"), {}
    if w.latent:
        name = "mla.BatchMLAPagedAttentionWrapper"
    elif max(w.queries) == 1:
        name, wrapper["use_tensor_cores"] = "BatchDecodeWithPagedKVCacheWrapper", config["use_tensor_cores"]
    else:
        name = f"BatchPrefillWith{'Paged' if w.page_size else 'Ragged'}KVCacheWrapper"
    if config["backend"] == "fa2" and not w.latent:
        plan = _chunks(choice)
    return "\n".join(
        [
            f"# wrapper = flashinfer.{name}(..., **wrapper_kwargs)",
            "# wrapper.plan(..., **plan_kwargs)",
            assignment("wrapper_kwargs", "dict", wrapper),
            assignment("plan_kwargs", "dict", plan),
        ]
    )


def _chunks(choice: Choice) -> dict[str, int]:
    """FlashInfer has no argument for a number of splits, but has one for their length, in pages."""
    config = choice.config
    if config["disable_split_kv"]:
        return {"disable_split_kv": True}
    if config["fixed_split_size"]:
        return {"fixed_split_size": config["fixed_split_size"]}
    if "splits" in choice.left_open:
        return {}
    if config["splits"] == 1:
        return {"disable_split_kv": True}
    return {"fixed_split_size": cdiv(choice.facts["chunk_keys"], choice.workload.page_size or 1)}


def _plain_call(choice: Choice) -> str:
    return "flash_attn_varlen_func" if choice.config["varlen"] else "flash_attn_func"


def _kwargs(choice: Choice, **more: str) -> str:
    return assignment("kwargs", "dict", choice.arguments(num_splits="splits", **more))
