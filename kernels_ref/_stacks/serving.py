"""The small launches that serving frameworks put around an attention kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from pydantic import Field

from hwspecs.interface import Chip
from hwspecs.support.errors import Refusal
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref._frontends.tiles.work import Items, Launch
from kernels_ref._kernel import Switch
from kernels_ref._kernels.nvidia.common import GpuConfig, GpuTiling
from kernels_ref._library.copy import append_launches, copy_tasks
from kernels_ref.problems.attention import Attention

Stack = Literal["none", "vllm", "sglang"]

# From this many tokens on, one head of a sequence is enough to fill a copying work item.
_TOKENS_A_HEAD = 64


class StackConfig(GpuConfig):
    varlen: Switch | None = Field(
        default=None, description="Use the variable-length entry point; by default, if the batch needs it"
    )
    stack: Stack = Field(default="none", description="The serving framework whose fork and extra launches are used")


def variable_length(kernel: str, config: StackConfig, **lengths: Sequence[int]) -> bool:
    """Whether the call needs the variable-length entry point for these `lengths`, or is told to use it."""
    for name, each in lengths.items():
        if min(each) != max(each):
            if config.varlen is False:
                raise Refusal(
                    f"{name} runs from {min(each)} to {max(each)}, but without varlen {kernel} takes one length "
                    "for all sequences. Set varlen=true."
                )
            return True
    return bool(config.varlen)


def stack_appends(problem: Attention, stack: Stack, chip: Chip) -> list[Launch]:
    """The launches that write new tokens to the cache.

    SGLang's fused write needs K and V of one width. Otherwise each is made contiguous, then scattered.
    """
    if stack != "sglang" or len({tensor.shape[3] for tensor in problem.new}) < 2:
        return append_launches(problem, chip)
    launches = []
    for new, cache in zip(problem.new, problem.cache, strict=True):
        staged = _twin(new, f"{cache.name}_staged")
        launches += [
            _copy(f"stage {cache.name}", problem, new, staged, chip),
            _copy(f"append {cache.name}", problem, staged, cache, chip),
        ]
    return launches


def regrouped(tiling: GpuTiling, chip: Chip) -> tuple[list[Launch], GpuTiling, list[Launch]]:
    """The copies before and after a packed decode call in vLLM, and the tiling that runs between them.

    The call sees a group's heads as tokens. With one sequence or one KV head, that is a view of the same memory.
    """
    problem = tiling.problem
    result = _twin(problem.out, "out_result")
    deliver = _copy("copy out", problem, result, problem.out, chip)
    if problem.workload.batch == 1 or problem.workload.heads_kv == 1:
        return [], replace(tiling, target=result), [deliver]
    q, out = _twin(problem.q, "q_grouped"), _twin(problem.out, "out_grouped")
    return (
        [_copy("group q", problem, problem.q, q, chip)],
        replace(tiling, source=q, target=out),
        [_copy("ungroup out", problem, out, result, chip), deliver],
    )


def _twin(tensor: Tensor, name: str) -> Tensor:
    return Tensor(name, tensor.shape, tensor.format, lengths=tensor.lengths)


def _copy(name: str, problem: Attention, source: Tensor, target: Tensor, chip: Chip) -> Launch:
    """Copy each sequence's query tokens. In a cache, they go last."""
    heads, items = source.shape[1], []
    for (queries, keys), sequences in problem.sequences.items():
        pack = heads if queries < _TOKENS_A_HEAD else 1
        first = keys - queries if target in problem.cache else 0
        pair = source.at(pack=pack).rows(0, queries * pack), target.at(pack=pack).rows(first * pack, queries * pack)
        items.append(Items.grid(copy_tasks([pair], chip), sequences, heads // pack))
    return Launch(name, Items.join(items))
