"""Where tensors lie: each name is one buffer, and sequences, heads, pages and prefixes become its rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kernels_ref._frontends.tiles.tensors import Picks, Place, Tensor, View
from kernels_ref.ir import Array, Buffer, Table

Shape = tuple[int, int, int, int]


@dataclass(eq=False)
class Layout:
    """A plain tensor lies as [sequence, head, row]. One with pages or a shared prefix is a pool for each head.

    A pool has the prefix, or each sequence's copy of it, and then the pages. Without a `block_table` those are
    handed out in order. A tensor's order of axes in the user's arrays changes no count, so it is left out.
    """

    tensor: Tensor
    shape: Shape
    copies: int
    block_table: Array | None
    woven: int = 1
    """Heads that are only ever used together. Their rows lie token by token, so that a tile of them is one run."""
    _tables: dict[tuple[Tensor, bool | Picks], Table | None] = field(default_factory=dict)

    @property
    def pooled(self) -> bool:
        return bool(self.tensor.page_size or self.tensor.shared)

    @cached_property
    def head_stride(self) -> int:
        if not self.pooled:
            return self.shape[2]
        return self.copies * self.tensor.shared + self.pages * self.page_rows

    @property
    def sequence_stride(self) -> int:
        return self.shape[1] * self.shape[2]

    @property
    def page_rows(self) -> int:
        """In a pool with no pages, a sequence's own rows are one."""
        return self.tensor.page_size or max(1, self.shape[2] - self.tensor.shared)

    @cached_property
    def pages(self) -> int:
        if self.block_table is not None:
            return int(self.block_table.max(initial=0, where=self._used(self.block_table))) + 1
        return int(self._page_counts.sum())

    def buffer(self, tensor: Tensor) -> Buffer:
        sequences, heads, _, width = self.shape
        rows = heads * self.head_stride * (1 if self.pooled else sequences)
        about = (tensor.role, tensor.label, tensor.row_extra, tensor.on_chip)
        return Buffer(tensor.name, rows, width, tensor.format, tensor.size, *about)

    def table(self, tensor: Tensor, joined: bool) -> Table | None:
        """From a sequence's tokens, or from those of all sequences `joined`, to the rows of head 0.

        A sequence's entries start at its number times the tensor's rows. There is no table where strides will do.
        """
        if (tensor, joined) not in self._tables:
            self._tables[tensor, joined] = self._table(tensor, joined)
        return self._tables[tensor, joined]

    def picked(self, tensor: Tensor, picks: Picks) -> Table:
        """From the positions of some lists to the rows of head 0. A run is cut wherever it leaves a page."""
        if (known := self._tables.get((tensor, picks))) is not None:
            return known
        starts, counts, sequence = picks.starts, picks.counts, picks.starts // picks.length
        if table := self.table(tensor, False):
            first = sequence * tensor.shape[2] + picks.rows
            lowest = table.run(first)
            pieces = table.run(first + counts - 1) + 1 - lowest
            owner = np.repeat(np.arange(len(first)), pieces)
            run = lowest[owner] + np.arange(len(owner)) - (np.cumsum(pieces) - pieces)[owner]
            begin = np.maximum(first[owner], table.starts[run])
            starts, rows = starts[owner] + begin - first[owner], table.rows[run] + begin - table.starts[run]
        else:
            rows = sequence * self.sequence_stride + picks.rows
        # Where a list's runs end early, or it has none, a run of no memory follows.
        lists = np.arange(tensor.shape[0] * picks.lists + 1) * picks.size
        filled = np.bincount(picks.starts // picks.size, counts, len(lists)).astype(np.int64)
        gaps = (lists + filled)[filled < picks.size]
        at = np.searchsorted(starts, gaps)
        made = self._tables[tensor, picks] = Table(np.insert(starts, at, gaps), np.insert(rows, at, -1), 1, picks.size)
        return made

    def _table(self, tensor: Tensor, joined: bool) -> Table | None:
        sequences, _, rows, _ = tensor.shape
        lengths = _lengths(tensor)
        if not self.pooled and lengths.min() == rows and (sequences == 1 or not joined):
            return None
        sequence = np.arange(sequences)
        entries = np.cumsum(lengths) - lengths if joined else sequence * rows
        # Runs, as their sequence, first token and first row.
        runs = [(sequence, 0 * sequence, sequence * self.sequence_stride)]
        if self.pooled:
            prefix = (sequence, 0 * sequence, sequence * tensor.shared * tensor.copied)
            runs = [prefix, self._own_runs()]
        owner, token, row = np.concatenate([*runs, (sequence, lengths, 0 * sequence - 1)], axis=1)
        order = np.argsort(owner, kind="stable")
        starts = entries[owner] + np.minimum(token, lengths[owner])
        return Table.of(starts[order], row[order], tensor.page_size or 0)

    def _own_runs(self) -> tuple[Array, Array, Array]:
        shared = self.tensor.shared
        if self.block_table is None:
            sequence, pages = np.arange(len(self._page_counts)), np.cumsum(self._page_counts) - self._page_counts
            place = 0 * sequence
        else:
            sequence, place = np.nonzero(self._used(self.block_table))
            pages = self.block_table[sequence, place].astype(np.int64)
        return sequence, shared + place * self.page_rows, self.copies * shared + pages * self.page_rows

    @cached_property
    def _page_counts(self) -> Array:
        if not self.tensor.page_size:
            return np.ones(self.shape[0], np.int64)
        return np.asarray(-(-np.maximum(_lengths(self.tensor) - self.tensor.shared, 0) // self.page_rows))

    def _used(self, table: Array) -> Array:
        return np.asarray(np.arange(table.shape[1]) < self._page_counts[:, None])


def lay_out(views: Iterable[View], least: Mapping[str, Shape], block_table: Array | None) -> dict[str, Layout]:
    """A layout for each name, with room for every tensor of that name, and for its shape in `least`."""
    named: dict[str, dict[Place, None]] = {}
    for view in views:
        named.setdefault(view.name, {})[view._place] = None
    layouts = {}
    for name, places in named.items():
        first, *rest = dict.fromkeys(place.tensor for place in places)
        shapes = [first.shape, *(tensor.shape for tensor in rest), least.get(name, first.shape)]
        sequences, heads, rows, width = map(max, *shapes)
        copies = sequences if any(tensor.copied for tensor in (first, *rest)) else 1
        layouts[name] = Layout(first, (sequences, heads, rows, width), copies, block_table if first.page_size else None)
        layouts[name].woven = _woven(layouts[name], list(places))
    return layouts


def _woven(layout: Layout, places: list[Place]) -> int:
    pack = places[0].pack
    alike = all(own.pack == own.stride == pack and own.aligned and not own.joined for own in places)
    whole = not layout.pooled and all(_lengths(own.tensor).min() == own.tensor.shape[2] for own in places)
    return pack if alike and whole and layout.shape[1] % pack == 0 else 1


def _lengths(tensor: Tensor) -> Array:
    return np.array(tensor.lengths) if tensor.lengths else np.full(tensor.shape[0], tensor.shape[2])
