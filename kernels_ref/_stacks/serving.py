"""vLLM's and SGLang's attention layers: the small launches around a kernel, and what their forks of it change."""

from dataclasses import replace
from typing import Literal

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Tensor
from kernels_ref._frontends.tiles.work import Launch
from kernels_ref._library.copy import append_launches, copy_tokens
from kernels_ref._library.padded import PaddedTiling
from kernels_ref._stacks.cache_write import token_launch
from kernels_ref.problems.attention import Attention

StackName = Literal["none", "vllm", "sglang"]
Wrapped = tuple[list[Launch], PaddedTiling, list[Launch]]

_SHORT_TILE, _WIDEST_SHORT_TILE = 64, 128


class Stack:
    """A kernel that is called directly."""

    lags = False
    """Its fork of FlashAttention-2 is older than the source that the plan follows."""
    splits_automatically = False
    """It asks FlashAttention-4 to choose a number of splits."""
    knows_no_lengths = False
    """It gives a decode kernel the model's limit as the longest length."""

    def has_own_append(self, problem: Attention) -> bool:
        """Whether its `appends` are other than a plain copy."""
        return False

    def appends(self, problem: Attention, chip: Chip) -> list[Launch]:
        """The launches that write new tokens to the cache."""
        return append_launches(problem, chip)

    def around_packed_decode(self, tiling: PaddedTiling, chip: Chip) -> Wrapped:
        """The launches before a call that sees a group's heads as tokens, its tiling, and the launches after."""
        return [], tiling, []

    def latent_queries(self, problem: Attention, chip: Chip) -> tuple[list[Launch], Tensor | None]:
        """The launches that put MLA's two parts of Q side by side, for a kernel that takes them so, and where."""
        return [], None

    def tile_rows(self, shipped: int, rows: int, width: int) -> int:
        """The height of a persistent kernel's tile, for `rows` packed query rows of this width."""
        return shipped


class _Fork(Stack):
    """Both frameworks' forks have a short tile for decode."""

    def tile_rows(self, shipped: int, rows: int, width: int) -> int:
        return _SHORT_TILE if rows <= _SHORT_TILE and width <= _WIDEST_SHORT_TILE else shipped


class _Vllm(_Fork):
    lags = splits_automatically = True

    def has_own_append(self, problem: Attention) -> bool:
        return bool(problem.new)

    def appends(self, problem: Attention, chip: Chip) -> list[Launch]:
        return [token_launch(problem, chip)] if problem.new else []

    def around_packed_decode(self, tiling: PaddedTiling, chip: Chip) -> Wrapped:
        """With one sequence or one KV head, the regrouped queries are a view of the same memory."""
        problem = tiling.problem
        result = _twin(problem.out, "out_result")
        deliver = copy_tokens("copy out", problem, [(result, problem.out)], chip)
        if problem.workload.batch == 1 or problem.workload.heads_kv == 1:
            return [], replace(tiling, target=result), [deliver]
        q, out = _twin(problem.q, "q_grouped"), _twin(problem.out, "out_grouped")
        return (
            [copy_tokens("group q", problem, [(problem.q, q)], chip)],
            replace(tiling, source=q, target=out),
            [copy_tokens("ungroup out", problem, [(out, result)], chip), deliver],
        )


class _Sglang(_Fork):
    knows_no_lengths = True

    def latent_queries(self, problem: Attention, chip: Chip) -> tuple[list[Launch], Tensor | None]:
        joined = _twin(problem.q, "q_joined")
        return [replace(copy_tokens("join q", problem, [(problem.q, joined)], chip), chained=True)], joined

    def has_own_append(self, problem: Attention) -> bool:
        """Its fused write needs K and V of one width. Otherwise each is made contiguous, then scattered."""
        return len({tensor.shape[3] for tensor in problem.new}) > 1

    def appends(self, problem: Attention, chip: Chip) -> list[Launch]:
        if not self.has_own_append(problem):
            return super().appends(problem, chip)
        launches = []
        for new, cache in zip(problem.new, problem.cache, strict=True):
            staged = _twin(new, f"{cache.name}_staged")
            launches += [
                copy_tokens(f"stage {cache.name}", problem, [(new, staged)], chip),
                copy_tokens(f"append {cache.name}", problem, [(staged, cache)], chip),
            ]
        return launches


STACKS: dict[StackName, Stack] = {"none": Stack(), "vllm": _Vllm(), "sglang": _Sglang()}


def _twin(tensor: Tensor, name: str) -> Tensor:
    return Tensor(name, tensor.shape, tensor.format, lengths=tensor.lengths)
