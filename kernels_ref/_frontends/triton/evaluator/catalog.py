"""Lists of integers, each kept once however often it comes."""

from functools import cached_property

import numpy as np

from kernels_ref._frontends.triton.ragged import edges_of, factorize, select, spread, sums
from kernels_ref.ir import Array

_ODD = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], np.uint64)


class Catalog:
    """Lists of rows of `width` integers, told apart by a 64-bit hash. Number 0 is the empty list."""

    def __init__(self, width: int) -> None:
        self._numbers = {0: 0}
        self._lengths = [np.zeros(1, np.int64)]
        self._columns = [[np.zeros(0, np.int64)] for _ in range(width)]

    def add(self, lengths: Array, *columns: Array) -> Array:
        """The number of each of some lists, which lie end to end."""
        edges, mixed = edges_of(lengths), spread(lengths)[1].view(np.uint64) + np.uint64(1)
        for column in columns:
            mixed *= _ODD[0]
            mixed += column.view(np.uint64) * _ODD[1]
            mixed ^= mixed >> np.uint64(32)
        mixed *= _ODD[2]
        mixed ^= mixed >> np.uint64(29)
        hashes = sums(mixed, edges).view(np.int64)
        alike, samples = factorize(hashes)
        known = len(self._numbers)
        numbers = np.array([self._numbers.setdefault(own, len(self._numbers)) for own in hashes[samples].tolist()])
        if len(new := samples[numbers >= known]):
            places = select(edges, new)[1]
            self._lengths.append(lengths[new])
            for kept, column in zip(self._columns, columns, strict=True):
                kept.append(column[places])
        return np.asarray(numbers[alike], np.int64)

    @cached_property
    def edges(self) -> Array:
        """Of all lists. Nothing may be added once this or `columns` has been read."""
        return edges_of(np.concatenate(self._lengths))

    @cached_property
    def columns(self) -> list[Array]:
        return [np.concatenate(self._columns.pop(0)) for _ in range(len(self._columns))]
