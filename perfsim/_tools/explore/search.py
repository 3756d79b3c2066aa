"""The order in which a tuner tries configs, and when it has tried enough."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kernels_ref.ir.formats import Array

Config = Mapping[str, Any]

# Rounds have one size whatever the number of workers, so that the answer does not depend on that.
_ROUND = 8
# Changing one key of a config is as promising as changing two of one that is this much faster.
_A_KEY = 1.03
# Of two values of a key, the nearer in its list goes first.
_A_PLACE = 0.05
# A config this close to the best will do as the one whose neighbours have all been tried.
_AS_GOOD = 1.005


class Search:
    """Best first: the next configs are those that differ least from the fastest so far.

    It goes on until `effort` is spent and no change of one key improves on the best. So a space that is cheap to play
    is tried whole.
    """

    def __init__(
        self, space: Mapping[str, Sequence[Any]], configs: Sequence[Config], chosen: Config, effort: float
    ) -> None:
        """`chosen` is what the plan makes of a key that a config leaves out."""
        self._effort = effort
        places = {key: _places(values, chosen.get(key)) for key, values in space.items()}
        self._at = np.array([[places[key][repr(own.get(key, ...))] for key in space] for own in configs], int)
        self._scores = np.full(len(configs), np.inf)
        self._promise = np.full(len(configs), np.inf)
        self._open = np.ones(len(configs), bool)

    def learn(self, number: int, score: float | None, effort: float) -> None:
        """How one of the configs did. A refused one has no score."""
        self._open[number] = False
        self._effort -= effort
        if score is not None:
            apart = np.abs(self._at - self._at[number])
            self._scores[number] = score
            self._promise = np.minimum(self._promise, score * _A_KEY ** ((apart > 0) + _A_PLACE * apart).sum(axis=1))

    def next_round(self) -> list[int]:
        """The numbers of the configs to try now. With none, the search is over."""
        coming = np.flatnonzero(self._open)
        if self._effort <= 0 and np.isfinite(best := self._scores.min()):
            coming = min(map(self._untried_beside, np.flatnonzero(self._scores <= _AS_GOOD * best).tolist()), key=len)
        return list(map(int, coming[np.argsort(self._promise[coming], kind="stable")][:_ROUND]))

    def _untried_beside(self, number: int) -> Array:
        return np.flatnonzero(self._open & ((self._at != self._at[number]).sum(axis=1) <= 1))


def _places(values: Sequence[Any], chosen: Any) -> dict[str, int]:
    """Each value's place in its list. A key that is left out has that of None, or of the plan's choice."""
    places = {repr(value): place for place, value in enumerate(values)}
    return places | {repr(...): places.get(repr(None), places.get(repr(chosen), len(values)))}
