"""A tiling whose heads are padded, and whose queries and output may stand in for the problem's own."""

from dataclasses import dataclass, replace
from functools import cached_property

from kernels_ref._frontends.tiles.tensors import Tensor, View
from kernels_ref._library.softmax import Output
from kernels_ref._library.tiling import Tiling


@dataclass(frozen=True, eq=False)
class PaddedTiling(Tiling):
    """A tiling for code that is compiled for a few widths, to which narrower heads are padded."""

    width: int | None = None
    """The padded width of Q and K. That of V is in the style."""
    source: Tensor | None = None
    """Read in place of Q."""
    target: Tensor | None = None
    """Written in place of the output."""
    stages_queries: bool = True
    """The core's threads move a query tile's real rows in and out, where otherwise a copy engine would."""

    def __post_init__(self) -> None:
        super().__post_init__()
        each = [(lengths, len(group)) for lengths, group in self.problem.sequences.items()]
        real = sum(lengths.queries * self.pack * count for lengths, count in each)
        padded = sum(self.tiles(lengths) * self.tile_q * count for lengths, count in each)
        object.__setattr__(self, "style", replace(self.style, staged=self.stages_queries * real / (padded or 1)))

    @cached_property
    def _views(self) -> tuple[View, View, View | None, Output]:
        problem = self.problem

        def padded(view: View, width: int | None) -> View:
            return view.columns(0, view.shape[1], tile=width)

        return (
            padded((self.source or problem.q).at(pack=self.pack), self.width),
            padded(self._cached(problem.k), self.width),
            None if problem.v is None else padded(self._cached(problem.v), self.style.width_v),
            self._output(padded((self.target or problem.out).at(pack=self.pack), self.style.width_v)),
        )
