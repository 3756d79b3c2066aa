"""Pages that do not fill whole tiles. Each is padded in memory, and the padding is read, multiplied and masked."""

from dataclasses import dataclass

import numpy as np

from kernels_ref._kernels.tenstorrent.bodies import TILE
from kernels_ref._library.tiling import cdiv, round_up
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention, Lengths
from kernels_ref.problems.problem import Arrays
from kernels_ref.problems.workload import Workload


@dataclass(frozen=True)
class Padding:
    """Where keys lie when each `page` of them takes `rows`. A shared `prefix` has pages of its own."""

    page: int
    rows: int
    prefix: int

    @staticmethod
    def of(workload: Workload) -> "Padding | None":
        page = workload.page_size
        return Padding(page, round_up(page, TILE), workload.shared_prefix) if page and page % TILE else None

    @property
    def prefix_rows(self) -> int:
        return cdiv(self.prefix, self.page) * self.rows

    def row(self, key: int) -> int:
        pages, rest = divmod(key - self.prefix * (key >= self.prefix), self.page)
        return self.prefix_rows * (key >= self.prefix) + pages * self.rows + rest

    def length(self, keys: int) -> int:
        """The rows that a sequence spans."""
        return max(self.row(keys - 1) + 1, self.prefix_rows) if keys else 0

    def holds_key(self, rows: Array) -> Array:
        pages, rest = np.divmod(rows, self.rows)
        return np.asarray((rest < self.page) & ((rows >= self.prefix_rows) | (pages * self.page + rest < self.prefix)))


class PaddedAttention(Attention):
    """A decode problem as the kernel sees it, in which each row of padding counts as a key."""

    def __init__(self, problem: Attention, padding: Padding) -> None:
        w = problem.workload
        rows = tuple(map(padding.length, w.keys_each))
        changes = {"seq_kv": rows, "page_size": padding.rows, "shared_prefix": padding.prefix_rows}
        super().__init__(w.model_copy(update=changes))
        self._firsts = {
            padding.length(lengths.keys): padding.row(problem.visible(lengths, 0)[0]) for lengths in problem.sequences
        }

    def visible(self, lengths: Lengths, token: int) -> tuple[int, int]:
        return self._firsts[lengths.keys], lengths.keys


class TiledPages(Attention):
    """The same arrays and answer as `Attention`. Only in memory are its pages padded."""

    def memory(self, arrays: Arrays) -> Arrays:
        memory = dict(super().memory(arrays))
        if padding := Padding.of(self.workload):
            for name in (tensor.name for tensor in self.cache):
                memory[name] = _spread(memory[name], np.arange(padding.page), padding.rows)
                if padding.prefix:
                    rows = np.flatnonzero(padding.holds_key(np.arange(padding.prefix_rows)))
                    memory[f"{name}_prefix"] = _spread(memory[f"{name}_prefix"], rows, padding.prefix_rows)
        return memory


def _spread(keys: Array, rows: Array, height: int) -> Array:
    """An array of `height` rows, with its first keys in `rows` and zeros in the rest."""
    padded = np.zeros((*keys.shape[:2], height, keys.shape[3]), keys.dtype)
    padded[:, :, rows] = keys[:, :, : len(rows)]
    return padded
