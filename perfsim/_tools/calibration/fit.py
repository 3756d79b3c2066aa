"""Fitting constants to measurements.

Time is close to linear in the constants. So a round plays each row, takes its slopes, and lets SciPy solve that linear
model within bounds. The step is kept if the next round's plays agree that it helps.
"""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize

from kernels_ref.ir.formats import Array
from perfsim._profiles.constants import Constant
from perfsim._tools.calibration.retime import Nudge, Request, Retimer, Values

ROUNDS, _FOLD_ROUNDS = 8, 2
# Errors beyond this count linearly, so that the fit minimises about the mean absolute error.
_SMOOTH_BELOW = 0.02
# Moving a constant by its typical size must gain this much mean error. It settles what the data leave open.
_PULL = 0.0002
# A step that promises less than this is not worth a round.
_LEAST_GAIN = 0.0005
# Waves make time jagged, so slopes are taken over a wide step.
_STEP = 0.3
# How far a first step may go, in typical sizes; and a last one, which is not followed up.
_REACH, _NEARBY = 4.0, 0.5
# A constant has to save this much mean error to be kept, and dropping all others may really cost this much.
_LEAST_USE, _MOST_LOST = 0.0001, 0.002
# A constant is undetermined if it can move by its typical size, with others making up for it, at this cost in error.
_LEAST_COST = 0.002


class Unknown(NamedTuple):
    """A chip's figure, if `generation` is empty, or else a kernel's constant."""

    generation: str
    name: str
    constant: Constant
    start: float


class Observations(NamedTuple):
    """What was measured, as arrays: each one's row, its place in `retime.QUANTITIES`, and its value.

    An error is the miss over `scale`. The `weights` sum to 1.
    """

    row: Array
    quantity: Array
    value: Array
    scale: Array
    weights: Array


class _Linear(NamedTuple):
    """The errors at a point, and their slopes by a typical step of each unknown."""

    point: Array
    errors: Array
    slopes: Array


@dataclass
class Fit:
    """The state of one chip's fit."""

    timer: Retimer
    seen: Observations
    unknowns: list[Unknown]
    base: Values
    hasty: bool = False

    def __post_init__(self) -> None:
        self.best = self._linear(self._start)
        self.dropped: list[Unknown] = []
        """Those that stay at their start, since no row needs them elsewhere."""

    def values(self, point: Array) -> Values:
        values = Values(dict(self.base.figures), {name: dict(own) for name, own in self.base.constants.items()})
        for unknown, value in zip(self.unknowns, point.tolist(), strict=True):
            values = values.changed(unknown.generation, unknown.name, value)
        return values

    def keep(self, columns: Sequence[int]) -> None:
        self.unknowns = [self.unknowns[column] for column in columns]
        self.best = self.best._replace(point=self.best.point[columns], slopes=self.best.slopes[:, columns])

    def run(self, advance: Callable[[], None], rounds: int = ROUNDS) -> None:
        reach, weights = _REACH, self.seen.weights
        for _ in range(rounds if self.unknowns else 0):
            before = self._loss(self.best.point, self.best.errors, weights)[0]
            point, promised = self._solve(weights, reach, self.best.point)
            if before - promised < _LEAST_GAIN:
                break
            trial = self._linear(point)
            if self._loss(point, trial.errors, weights)[0] < before:
                self.best = trial
            else:
                reach = float(np.abs((point - self.best.point) / self._typical).max()) / 3
            advance()

    def drop_idle(self) -> None:
        """Put each constant back to its start if the others can make up for that, the least determined first."""
        weights, before = self.seen.weights, self.best
        point, loss = before.point, self._loss(before.point, before.errors, weights)[0]
        for number in np.argsort(self.costs(), kind="stable").tolist():
            self.dropped.append(self.unknowns[number])
            moved, now = self._solve(weights, _NEARBY, point)
            if now > loss + _LEAST_USE:
                self.dropped.pop()
            else:
                point, loss = moved, min(loss, now)
        if (point != before.point).any():
            self.best = self._linear(point)
        if weights @ (np.abs(self.best.errors) - np.abs(before.errors)) > _MOST_LOST:  # the slopes have misled
            self.best, self.dropped = before, []

    def without(self, rows: Sequence[int]) -> Array:
        """The fit from the start, with no say for some rows. To save time, it is steered by the plays of this one."""
        other, weights = copy.copy(self), self.seen.weights * ~np.isin(self.seen.row, rows)
        other.dropped = []
        other.seen, other.hasty = self.seen._replace(weights=weights), True
        other.best = other._linear(self._solve(weights, _REACH, self._start)[0])
        other.run(lambda: None, _FOLD_ROUNDS)
        return other.best.point

    def costs(self) -> Array:
        """For each unknown: the error that moving it by its typical size adds, if the others make up for it."""
        scaled = self.best.slopes * np.sqrt(self.seen.weights)[:, None]
        spread: Array = np.diag(np.linalg.inv(scaled.T @ scaled + 1e-10 * np.eye(len(self.unknowns))))
        return spread**-0.5

    def undetermined(self) -> list[Unknown]:
        costs = zip(self.unknowns, self.costs(), strict=True)
        return [unknown for unknown, cost in costs if cost < _LEAST_COST or unknown in self.dropped]

    def _linear(self, point: Array) -> _Linear:
        highs, sizes = np.array([unknown.constant.high for unknown in self.unknowns]), _STEP * self._typical
        signs = np.where(point + sizes > highs, -1, 1)
        nudges = [Nudge(*own[:2], value) for own, value in zip(self.unknowns, point + signs * sizes, strict=True)]
        rows, at = np.unique(self.seen.row, return_inverse=True)
        request = Request(rows.tolist(), self.values(point), nudges, self.hasty)
        found = self.timer.predict(request)[at, :, self.seen.quantity]
        errors = (found - self.seen.value[:, None]) / self.seen.scale[:, None]
        return _Linear(point, errors[:, 0], (errors[:, 1:] - errors[:, :1]) * signs / _STEP)

    def _solve(self, weights: Array, reach: float, start: Array) -> tuple[Array, float]:
        """The best point of the linear model, within `reach` typical sizes of where that was taken; and its loss."""
        (point, errors, slopes), typical = self.best, self._typical
        if not self.unknowns:
            return point, 0.0
        low = np.array([min(u.constant.low, u.start) for u in self.unknowns])
        high = np.array([max(u.constant.high, u.start) for u in self.unknowns])
        # A rate acts through its inverse, so the linear model holds only while it changes by a modest factor.
        rates = np.array([u.constant.low > 0 for u in self.unknowns])
        low, high = np.maximum(low, rates * point * 0.65), np.where(rates, np.minimum(high, point * 1.6 + 0.1), high)
        free = reach * slopes.any(axis=0)
        dropped, back = [own in self.dropped for own in self.unknowns], (self._start - point) / typical
        ends = np.maximum((low - point) / typical, -free), np.minimum((high - point) / typical, free)
        bounds = Bounds(*(np.where(dropped, back, end) for end in ends))

        def loss(step: Array) -> tuple[float, Array]:
            value, by_error, by_step = self._loss(point + step * typical, errors + slopes @ step, weights)
            return value, by_error @ slopes + by_step

        first, options = np.clip((start - point) / typical, bounds.lb, bounds.ub), {"ftol": 1e-12, "gtol": 1e-8}
        found = minimize(loss, first, jac=True, method="L-BFGS-B", bounds=bounds, options=options)
        # As a profile will hold it, which also keeps the last digits of a computer's arithmetic out of the next round.
        rounded = [float(f"{value:.4g}") for value in point + np.round(found.x, 3) * typical]
        inside = np.clip(np.where(np.abs(rounded - low) < 1e-3 * typical, low, rounded), low, high)
        return np.where(dropped, self._start, inside), float(found.fun)

    @property
    def _start(self) -> Array:
        return np.array([unknown.start for unknown in self.unknowns])

    @property
    def _typical(self) -> Array:
        return np.array([unknown.constant.typical for unknown in self.unknowns])

    def _loss(self, point: Array, errors: Array, weights: Array) -> tuple[float, Array, Array]:
        """The loss, and its slopes by each error and by a typical step of each unknown."""
        away = (point - self._start) / self._typical
        misfit, pull = np.hypot(errors, _SMOOTH_BELOW), np.hypot(away, 1)
        return float(weights @ misfit + _PULL * pull.sum()), weights * errors / misfit, _PULL * away / pull
