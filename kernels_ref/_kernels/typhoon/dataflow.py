"""Which keys each stage takes, the tensors between the stages, and the launches that project and combine."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._frontends.tiles.work import Body, Items, Launch, Task
from kernels_ref._kernels.typhoon.combine import add_lses, add_outputs, combine_by_lse, weigh
from kernels_ref._kernels.typhoon.stages import Stage
from kernels_ref._library.copy import append_launches, copy_tasks
from kernels_ref._library.projection import projection_tasks
from kernels_ref._library.softmax import WithLse
from kernels_ref.problems.attention import Attention
from kernels_ref.problems.mla import Mla


def common_keys(problem: Mla) -> int:
    """The leading keys that stage 1 can take: those of the prefix that every query sees."""
    sequences, prefix = problem.sequences, problem.workload.shared_prefix
    keys = min([prefix, *(problem.expanded.visible(lengths, 0)[1] for lengths in sequences)]) if sequences else 0
    # Stage 2 runs for every sequence or for none, so one with no keys of its own leaves it the last shared key.
    ended = [lengths.keys == keys for lengths in sequences]
    return keys - (any(ended) and not all(ended))


@dataclass(frozen=True)
class Dataflow:
    """Stage 1 takes the first `common` keys, for all sequences at once. Stage 2 takes the rest of each sequence."""

    problem: Mla
    chip: Chip
    common: int

    @cached_property
    def rest(self) -> tuple[int, ...]:
        """The keys that each sequence leaves to stage 2."""
        w = self.problem.workload
        return tuple(n - self.common if queries and n else 0 for queries, n in zip(w.queries, w.keys_each, strict=True))

    def prefix(self) -> Stage:
        """Stage 1: the tokens of all sequences are the rows of one attention with no mask."""
        problem, w = self.problem, self.problem.expanded.workload
        fields = {"batch": 1, "seq_q": problem.tokens, "seq_kv": self.common, "causal": False}
        k, v = (
            Tensor(f"{t.name}_prefix", (1, w.heads_q, w.shared_prefix, t.shape[3]), t.format, "input", label=t.name)
            for t in problem.expanded.cache
        )
        out, lse = self._results["prefix"]
        to = WithLse(out.at(), lse.at()) if any(self.rest) else problem.out.at(joined=True)
        return Stage("prefix", _reshaped(problem.expanded, **fields), problem.q.at(joined=True), k.at(), v.at(), to)

    def naive(self) -> Stage:
        """Stage 2 on an expanded cache."""
        problem, (out, lse) = self.problem, self._results["own"]
        k, v = (self._after_common(tensor) for tensor in problem.expanded.cache)
        to = WithLse(out.at(), lse.at()) if self.common else problem.out.at()
        return Stage("naive", _reshaped(problem.expanded, seq_kv=self.rest), problem.q.at(), k, v, to)

    def absorb(self, private_prefix: bool) -> Stage:
        """Stage 2 on latents. It lies between `project_queries` and `project_outputs`."""
        absorbed, heads = self.problem.absorbed, self.problem.workload.heads_q
        copied = private_prefix and self.common < self.problem.workload.shared_prefix
        k, out = self._after_common(replace(absorbed.k, copied=copied)), absorbed.out.at(pack=heads)
        to = WithLse(out, self._results["own"][1].at(pack=heads)) if self.common else out
        return Stage("absorb", _reshaped(absorbed, seq_kv=self.rest), absorbed.q.at(pack=heads), k, None, to)

    def project_queries(self) -> Launch:
        problem = self.problem
        q, latent = problem.q.at(joined=True), problem.absorbed.q.at(joined=True)
        plain = problem.workload.head_dim
        tasks = projection_tasks(q.columns(0, plain), problem.w_uk.at(), latent.columns(0, problem.rank), self.chip)
        tasks += copy_tasks([(q.columns(plain, problem.rope), latent.columns(problem.rank, problem.rope))], self.chip)
        return self._on_each_head("project q", tasks)

    def project_outputs(self) -> Launch:
        problem = self.problem
        out = (self._results["own"][0] if self.common else problem.out).at(joined=True)
        latent = problem.absorbed.out.at(joined=True)
        return self._on_each_head(
            "project out", projection_tasks(latent, problem.w_uv.at(), out, self.chip, transposed=True)
        )

    def expand_new_tokens(self) -> list[Launch]:
        """With kv_append: the new latents become each head's K and V, which go into the expanded cache."""
        problem, plain = self.problem, self.problem.workload.head_dim
        if not problem.expanded.new:
            return []
        new, k, v = (tensor.at(joined=True) for tensor in (*problem.absorbed.new, *problem.expanded.new))
        latent, rotated = new.columns(0, problem.rank), new.columns(problem.rank, problem.rope)
        tasks = [
            *projection_tasks(latent, problem.w_uk.at(), k.columns(0, plain), self.chip, transposed=True),
            *projection_tasks(latent, problem.w_uv.at(), v, self.chip, transposed=True),
            *copy_tasks([(rotated, k.columns(plain, problem.rope))], self.chip),
        ]
        return [self._on_each_head("expand", tasks), *append_launches(problem.expanded, self.chip)]

    def combine(self) -> list[Launch]:
        """One launch; or on a GPU, where the authors' code leaves this to PyTorch, one for each operation."""
        prefix, own = (WithLse(out.at(joined=True), lse.at(joined=True)) for out, lse in self._results.values())
        out = self.problem.out.at(joined=True)
        if not self.chip.has("warps"):
            return [self._by_rows("combine", combine_by_lse, first=prefix, second=own, out=out)]
        output, lse = self._results["own"]
        whole = replace(lse, name="lse_whole").at(joined=True)
        first, second = (replace(output, name=f"weighed_{n}", format=lse.format).at(joined=True) for n in self._results)
        return [
            self._by_rows("combine lse", add_lses, first=prefix.lse, second=own.lse, out=whole),
            self._by_rows("weigh prefix", weigh, part=prefix, whole=whole, out=first),
            self._by_rows("weigh own", weigh, part=own, whole=whole, out=second),
            self._by_rows("combine", add_outputs, first=first, second=second, out=out),
        ]

    def _by_rows(self, name: str, body: Body, **views: View | WithLse) -> Launch:
        """A body on each head's tokens, as many at a time as the registers hold."""
        tokens, chip = self.problem.tokens, self.chip
        room = int(chip.capacity("registers") // (32 * chip.resident * self.problem.out.shape[3]))
        tile = max(1, min(tokens, room))
        pieces = [(start, min(tile, tokens - start)) for start in range(0, tokens, tile)]
        rows: list[dict[str, Any]] = [{key: view.rows(*at, tile=tile) for key, view in views.items()} for at in pieces]
        return self._on_each_head(name, [Task(body, **own) for own in rows])

    @cached_property
    def _results(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Each stage's output and log-sum-exp, where there are two to combine."""
        out, results = self.problem.out, {}
        batch, heads, tokens, width = out.shape
        for name, shape, lengths in (
            ("prefix", (1, heads, self.problem.tokens), None),
            ("own", (batch, heads, tokens), out.lengths),
        ):
            results[name] = (
                Tensor(f"out_{name}", (*shape, width), out.format, lengths=lengths),
                Tensor(f"lse_{name}", (*shape, 1), "fp64" if out.format == "fp64" else "fp32", lengths=lengths),
            )
        return results

    def _after_common(self, cache: Tensor) -> View:
        return cache.at().rows(self.common, cache.shape[2] - self.common)

    def _on_each_head(self, name: str, tasks: list[Task]) -> Launch:
        return Launch(name, Items.grid(tasks, 1, self.problem.workload.heads_q), overlap=True)


def _reshaped(attention: Attention, **fields: object) -> Attention:
    """An attention with other lengths. A stage's views, not its shapes, know of pages, the prefix and appends."""
    plain = {"shared_prefix": 0, "kv_append": False, "page_size": None}
    return Attention(attention.workload.model_copy(update=plain | fields))
