"""A tiling whose heads are padded, and whose queries and output may stand in for the problem's own."""

from dataclasses import dataclass
from functools import cached_property

from kernels_ref._frontends.tiles.tensors import Tensor, View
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

    @cached_property
    def _views(self) -> tuple[View, View, View | None, View]:
        problem, share = self.problem, self.problem.workload.group // self.pack

        def padded(view: View, width: int | None) -> View:
            return view.columns(0, view.shape[1], tile=width)

        return (
            padded((self.source or problem.q).at(pack=self.pack), self.width),
            padded(problem.k.at(share=share), self.width),
            None if problem.v is None else padded(problem.v.at(share=share), self.style.width_v),
            padded((self.target or problem.out).at(pack=self.pack), self.style.width_v),
        )
