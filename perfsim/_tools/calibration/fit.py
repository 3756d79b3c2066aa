"""Fitting constants to timings.

Time is close to linear in the constants. So a round takes slopes from a rough play of each row, lets SciPy solve that
linear model within bounds, and keeps the step if a rough play agrees that it helps. Now and then each row is played
at the default budget, and its rough time is corrected by that ratio.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from kernels_ref.ir.formats import Array
from perfsim._folding.budget import DEFAULT, ROUGH, Budget
from perfsim._profiles.constants import Constant
from perfsim._tools.calibration.retime import Request, Retimer, Values

ROUNDS = 7
# Slopes and corrections are dear, and change slowly.
_SLOPED_ROUNDS, _CORRECTED_ROUNDS = (1, 3, 5), (2, 5)
# Errors beyond this count linearly, so that the fit minimises about the mean absolute error.
_SMOOTH_BELOW = 0.02
# Moving a constant by its typical size must gain this much mean error. It settles what the data leave open.
_PULL = 0.0002
# Waves make time jagged, so slopes are taken over a wide step.
_STEP = 0.3
# How far a first step may go, in typical sizes.
_REACH = 4.0


class Unknown(NamedTuple):
    """A chip's figure, if `generation` is empty, or else a kernel's constant."""

    generation: str
    name: str
    constant: Constant
    start: float


@dataclass
class Fit:
    """The state of one chip's fit. `weights` sum to 1, and give each suite an equal say."""

    timer: Retimer
    rows: list[int]
    measured: Array
    weights: Array
    unknowns: list[Unknown]
    base: Values

    def __post_init__(self) -> None:
        self.point = np.array([unknown.start for unknown in self.unknowns])
        self.slopes = np.zeros((len(self.rows), len(self.unknowns)))
        self.predicted = self._rough = self.predict(self.point, self.rows, ROUGH)

    def values(self, point: Array) -> Values:
        values = Values(dict(self.base.figures), {name: dict(own) for name, own in self.base.constants.items()})
        for unknown, value in zip(self.unknowns, point.tolist(), strict=True):
            table = values.constants.setdefault(unknown.generation, {}) if unknown.generation else values.figures
            table[unknown.name] = value
        return values

    def predict(self, point: Array, rows: Sequence[int], budget: Budget = DEFAULT) -> Array:
        return self.timer.time([Request(rows, self.values(point), budget)])[0]

    def measure_slopes(self) -> None:
        """The change in each row's relative error for a unit change in each unknown."""
        requests, steps = [Request(self.rows, self.values(self.point), ROUGH)], []
        for column, (generation, name, constant, _) in enumerate(self.unknowns):
            step = _STEP * constant.typical
            steps.append(-step if self.point[column] + step > constant.high else step)
            moved = self.point + steps[-1] * (np.arange(len(self.point)) == column)
            rows = [row for row in self.rows if name in self.timer.uses[row].reach(generation)]
            requests.append(Request(rows, self.values(moved), ROUGH))
        self._rough, *moved_times = self.timer.time(requests)
        for column, (request, times) in enumerate(zip(requests[1:], moved_times, strict=True)):
            at = np.searchsorted(self.rows, request.rows)
            self.slopes[at, column] = (
                (times / self._rough[at] - 1) / steps[column] * (self.predicted / self.measured)[at]
            )

    def keep(self, columns: Sequence[int]) -> None:
        self.unknowns = [self.unknowns[column] for column in columns]
        self.point, self.slopes = self.point[columns], self.slopes[:, columns]

    def run(self, advance: Callable[[], None]) -> None:
        """Improve the point. The slopes at the start must have been measured."""
        reach = _REACH
        for round in range(ROUNDS if self.unknowns else 0):
            if round in _CORRECTED_ROUNDS:
                self.predicted, reach = self.predict(self.point, self.rows), max(reach, 1.0)
            if round in _SLOPED_ROUNDS:
                self.measure_slopes()
            reach = self._step(reach)
            advance()
        self.predicted = self.predict(self.point, self.rows)

    def without(self, rows: Sequence[int]) -> Array:
        """The point that the fit moves to once some rows no longer count."""
        other, reach = copy.copy(self), _REACH
        other.weights = self.weights * ~np.isin(self.rows, rows)
        for _ in range(2):
            reach = other._step(reach)
        return other.point

    def _step(self, reach: float) -> float:
        """Move to a better point, if one is found within `reach`. Returns the reach that is left."""
        before = self._score(self.point, self.predicted)
        for _ in range(2):
            trial = self.solve(self.weights, reach)
            rough = self.predict(trial, self.rows, ROUGH)
            predicted = rough * self.predicted / self._rough
            if self._score(trial, predicted) < before:
                self.point, self.predicted, self._rough = trial, predicted, rough
                break
            reach = min(reach, float(np.abs((trial - self.point) / self._typical).max(initial=0))) / 3 + 1e-9
        return reach

    def solve(self, weights: Array, reach: float) -> Array:
        """The best point of the linear model, within `reach` typical sizes of the present one."""
        if not self.unknowns:
            return self.point
        typical, errors = self._typical, self.predicted / self.measured - 1
        low = np.array([min(u.constant.low, u.start) for u in self.unknowns])
        high = np.array([max(u.constant.high, u.start) for u in self.unknowns])
        # A rate acts through its inverse, so the linear model holds only while it changes by a modest factor.
        rates = np.array([u.constant.low > 0 for u in self.unknowns])
        low, high = (
            np.maximum(low, rates * self.point * 0.65),
            np.where(rates, np.minimum(high, self.point * 1.6 + 0.1), high),
        )
        bounds = Bounds(
            np.maximum((low - self.point) / typical, -reach), np.minimum((high - self.point) / typical, reach)
        )
        slopes = self.slopes * typical

        def loss(step: Array) -> tuple[float, Array]:
            value, by_error, by_step = self._loss(self.point + step * typical, errors + slopes @ step, weights)
            return value, by_error @ slopes + by_step

        options = {"ftol": 1e-12, "gtol": 1e-8}
        step = minimize(loss, np.zeros(len(typical)), jac=True, method="L-BFGS-B", bounds=bounds, options=options).x
        return np.asarray(np.clip(self.point + step * typical, low, high))

    def undetermined(self) -> list[Unknown]:
        """Those that could move by their typical size, with others making up for it, at almost no cost."""
        scaled = self.slopes * self._typical * np.sqrt(self.weights)[:, None]
        spread = np.diag(np.linalg.inv(scaled.T @ scaled + 1e-10 * np.eye(len(self.unknowns))))
        return [unknown for unknown, own in zip(self.unknowns, spread, strict=True) if own**-0.5 < 0.002]

    @property
    def _typical(self) -> Array:
        return np.array([unknown.constant.typical for unknown in self.unknowns])

    def _score(self, point: Array, predicted: Array) -> float:
        return self._loss(point, predicted / self.measured - 1, self.weights)[0]

    def _loss(self, point: Array, errors: Array, weights: Array) -> tuple[float, Array, Array]:
        """The loss, and its slopes by each error and by a typical step of each unknown."""
        away = (point - [unknown.start for unknown in self.unknowns]) / self._typical
        misfit, pull = np.hypot(errors, _SMOOTH_BELOW), np.hypot(away, 1)
        return float(weights @ misfit + _PULL * pull.sum()), weights * errors / misfit, _PULL * away / pull
