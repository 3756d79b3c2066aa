"""Cutting any mask into pieces that a kernel can express: full, causal, or causal with a window."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kernels_ref.ir.formats import Array


class Piece(NamedTuple):
    """Some queries, and the keys that any of them sees. If it is `causal`, the last query sees the last key."""

    queries: Array
    keys: Array
    causal: bool = False
    window: int | None = None


def plain_pieces(queries: int, keys: int, causal: bool) -> list[Piece]:
    """With no mask. PyTorch's `causal` starts at the top left, so queries beyond the last key see all keys."""
    rising = min(queries, keys) if causal else 0
    both = [Piece(np.arange(rising), np.arange(rising), True), Piece(np.arange(rising, queries), np.arange(keys))]
    return [piece for piece in both if len(piece.queries)]


def pieces(seen: Array) -> Iterator[Piece]:
    """For a boolean [queries, keys]. A query that sees no key is in no piece."""
    rows = np.flatnonzero(seen.any(axis=1))
    start = 0
    while start < len(rows):
        yield (piece := _longest(seen, rows[start:]))
        start += len(piece.queries)


def _longest(seen: Array, rows: Array) -> Piece:
    """The piece that takes the most of `rows`, from the first on."""
    count, causal, window = 1, False, None
    before = np.flatnonzero(seen[rows[0]])
    for row in rows[1:]:
        now = np.flatnonzero(seen[row])
        if np.array_equal(now, before):
            if causal:
                break
        elif count > 1 and not causal:
            break
        elif window is None and np.array_equal(now[:-1], before):
            causal = True
        elif now[-1] > before[-1] and np.array_equal(now[:-1], before[1:]):
            causal, window = True, len(now)
        else:
            break
        count, before = count + 1, now
    return Piece(rows[:count], np.flatnonzero(seen[rows[:count]].any(axis=0)), causal, window)
