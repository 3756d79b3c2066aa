"""One run of a block in many lanes, and how many lanes to take at a time."""

from collections.abc import Iterator

from kernels_ref._frontends.triton.evaluator.values import Value
from kernels_ref._frontends.triton.ttir.tree import Var
from kernels_ref.ir import Array

# Of the largest array that a piece of the work should need. Each lane counts as a few elements, for its scalars.
ELEMENTS = 2**21
LANE = 8
_GROWTH = 8


class Frame(dict[Var, Value]):
    """Values by variable. What it lacks, it takes from the frame around it, whose `lanes` it has.

    Its lanes are the runs of its block from number `first` on.
    """

    def __init__(self, size: int, first: int, outer: "Frame | None" = None, lanes: Array | None = None) -> None:
        self.size, self.first, self._outer, self._lanes = size, first, outer, lanes

    def __missing__(self, var: Var) -> Value:
        if self._outer is None:
            raise KeyError(var)
        value = self._outer[var]
        self[var] = value = value if self._lanes is None else value.take(self._lanes)
        return value


class Pace:
    """Cuts lanes into pieces that fit in memory, by what the pieces before them needed."""

    def __init__(self, first: int) -> None:
        self._first, self._peak = first, 0
        self._sizes: dict[object, int] = {}

    def need(self, elements: int) -> None:
        self._peak = max(self._peak, elements)

    def pieces(self, what: object, total: int) -> Iterator[range]:
        outer, start = self._peak, 0
        while start < total:
            piece = range(start, start := min(total, start + self._sizes.get(what, self._first)))
            self._peak = LANE * len(piece)
            yield piece
            fits = max(1, len(piece) * ELEMENTS // self._peak)
            self._sizes[what] = min(fits, max(self._sizes.get(what, self._first), _GROWTH * len(piece)))
        self._peak = outer
