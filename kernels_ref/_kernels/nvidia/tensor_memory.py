"""Online softmax as Blackwell's kernels run it: products stay in tensor memory, and are rescaled only when need be."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwspecs.interface import Chip
from kernels_ref._frontends.tiles.core import Core
from kernels_ref._frontends.tiles.tiles import Tile
from kernels_ref._kernels.nvidia.common import gpu_style
from kernels_ref._library.softmax import Softmax, Style
from kernels_ref.ir.formats import Array
from kernels_ref.problems.attention import Attention

BLACKWELL = ("sm100", "sm103")
TILE = 128
"""The rows of tensor memory, and the keys of a tile."""
# The maximum takes three operands, and sums and multiply-adds are two wide.
_TWO_AT_ONCE = 0.5
# 2^f on [0, 1), highest power first, and the instructions that take a value through it.
_POLYNOMIAL, _POLYNOMIAL_INSTRUCTIONS = (0.077119, 0.227564, 0.695146, 1.0), 6
_LEAST_EXPONENT = -126


@dataclass(frozen=True, eq=False)
class TensorStyle(Style):
    lag: float = 0.0
    """A row keeps its maximum until a new one exceeds it by more than this, in log2 units."""
    software_exp: int = 0
    """Of each 128 scores of a row, those whose exp is a polynomial."""
    free_maximum: bool = False
    """Fetching scores from tensor memory gives their maximum too."""
    swapped: bool = False
    """Keys form the rows of each product, so that a few queries are not padded to the unit's height."""
    narrow_boxes: bool = False
    """A row of K or V is no whole number of 128-byte lines, so it is fetched in narrower boxes."""

    def multiply(self, core: Core, rows: Tile, operand: Tile, into: Tile | None = None) -> Tile:
        if self.narrow_boxes:
            core.mark("boxes", operand.size)
        if self.swapped:
            rows, operand, into = operand.T, rows.T, None if into is None else into.T
        # An instruction of half the rows takes as long as a whole one.
        mode = self.mode or "half" * (rows.rows <= TILE // 2)
        product = core.matmul(rows, operand, into=into, mode=mode, rereads=self.rereads, space=self.accumulators)
        return product.T if self.swapped else product

    def weigh(self, core: Core, state: Softmax, scores: Tile, scale: float) -> tuple[Softmax, Tile]:
        core.mark("scores", scores.size)
        highest = core.row_max(scores, instructions=0 if self.free_maximum else _TWO_AT_ONCE) * scale
        top = core.apply(lambda old, new: np.where(new - old > self.lag * math.log(2), new, old), state.top, highest)
        weights = self._exp(core, core.apply(lambda x, m: x * scale - m, scores, top, instructions=_TWO_AT_ONCE))
        if self.headroom != 1:
            weights = core.apply(np.multiply, weights, self.headroom, instructions=0)  # part of the exponent
        decay = core.exp(state.top, minus=top)
        total = state.total * decay + core.row_sum(weights, instructions=_TWO_AT_ONCE)
        weights = core.convert(weights, self.weight_format)
        return Softmax(top, total, core.rescale(state.output, decay)), weights

    def _exp(self, core: Core, exponents: Tile) -> Tile:
        if not (soft := exponents.width * self.software_exp // TILE):
            return core.exp(exponents)
        hard = exponents.width - soft
        last = core.apply(polynomial_exp, exponents.columns(hard, soft), instructions=_POLYNOMIAL_INSTRUCTIONS)
        return core.join(core.exp(exponents.columns(0, hard)), last) if hard else last


def polynomial_exp(x: Array) -> Array:
    """e^x as 2^n 2^f, where n goes into the exponent's bits."""
    power = np.maximum(x * np.float32(math.log2(math.e)), _LEAST_EXPONENT - 1)
    whole = np.floor(power)
    return np.where(whole < _LEAST_EXPONENT, 0, np.polyval(_POLYNOMIAL, power - whole) * np.exp2(whole))


def has_tensor_memory(chip: Chip) -> bool:
    return chip.accumulators is not None


def tensor_style(problem: Attention, chip: Chip, **choices: Any) -> TensorStyle:
    """On a chip with no tensor memory, products stay in registers."""
    plain, space = gpu_style(problem, chip), chip.accumulators.holds if chip.accumulators else "registers"
    own: dict[str, Any] = {"accumulators": space, "free_maximum": chip.has("reducing-loads")}
    return TensorStyle(**vars(plain) | own | choices)
