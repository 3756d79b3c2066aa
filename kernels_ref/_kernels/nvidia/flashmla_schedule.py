"""FlashMLA's schedule: requests laid end to end, and cut into one equal part for each group of SMs."""

from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from kernels_ref._kernels.nvidia.common import least_loaded
from kernels_ref._library.tiling import cdiv, cut

PAGE = 64
# What the scheduler charges, in pages, for starting a request or a piece of one.
_OVERHEAD = 5


class Piece(NamedTuple):
    """A run of one request's pages, and the part that computes it."""

    request: int
    pages: range
    part: int
    number: int | None = None
    """Its place among the pieces of its request, if there are several."""


def schedule(pages: Sequence[int], parts: int, splits: int | None) -> tuple[list[Piece], dict[str, int]]:
    """The pieces, and facts for a plan. `splits`, unless it is what the rule arrives at, cuts every request evenly."""
    pieces = fill_parts(pages, parts)
    if splits and min(splits, max(pages)) != most_pieces(pieces):
        pieces = _even_pieces(pages, parts, splits)
    numbered = []
    for _, group in groupby(pieces, lambda piece: piece.request):
        own = list(group)
        numbered += own if len(own) == 1 else [piece._replace(number=n) for n, piece in enumerate(own)]
    return numbered, {"parts": parts, "budget_pages": budget(pages, parts)}


def busy(pieces: Sequence[Piece]) -> dict[str, int]:
    return {"busy_parts": len({piece.part for piece in pieces}), "pieces": len(pieces)}


def most_pieces(pieces: Sequence[Piece]) -> int:
    """The pieces of the request that has most."""
    return max(Counter(piece.request for piece in pieces).values(), default=1)


def budget(pages: Sequence[int], parts: int) -> int:
    """What one part may take on, in pages."""
    return cdiv(sum(pages) + _OVERHEAD * len(pages), parts) + _OVERHEAD


def fill_parts(pages: Sequence[int], parts: int) -> list[Piece]:
    """Fill the parts in request order. A request is cut where a part's budget runs out."""
    pieces, part = [], 0
    left = full = budget(pages, parts)
    for request, count in enumerate(pages):
        start = 0
        while count - start + _OVERHEAD > left:
            if left > _OVERHEAD:
                pieces.append(Piece(request, range(start, start + left - _OVERHEAD), part))
                start += left - _OVERHEAD
            part, left = part + 1, full
        pieces.append(Piece(request, range(start, count), part))
        left -= count - start + _OVERHEAD
    return pieces


def _even_pieces(pages: Sequence[int], parts: int, splits: int) -> list[Piece]:
    runs = [(request, run) for request, count in enumerate(pages) for run in cut(range(count), splits)]
    owners = least_loaded((len(run) + _OVERHEAD for _, run in runs), parts)
    return [Piece(request, run, part) for (request, run), part in zip(runs, owners, strict=True)]
