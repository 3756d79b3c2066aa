"""Comparing windows of a run."""

import numpy as np

from kernels_ref.ir import Array
from perfsim._folding.budget import Budget
from perfsim._model.run import Run

# For 2, 3, ... samples.
_STUDENT = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31)


def apart(first: Array | float, second: Array | float, least: float = 1e-300) -> Array:
    """How far apart two measurements are, as a share of the larger, or of `least` if both are smaller."""
    return np.asarray(np.abs(first - second) / np.maximum(np.maximum(np.abs(first), np.abs(second)), least))


def margin(samples: Array) -> Array:
    """How far the true mean may be from that of two or more samples along the first axis, as a share of it.

    This is Student's interval at 95%, so two samples have to agree far more closely than many.
    """
    count, mean = len(samples), samples.mean(axis=0)
    factor = _STUDENT[min(count - 2, len(_STUDENT) - 1)]
    return np.asarray(factor * samples.std(axis=0, ddof=1) / np.sqrt(count) / np.maximum(np.abs(mean), 1e-300))


def unseen(budget: Budget) -> float:
    """The share by which windows that agree may still be off, through a drift that is too slow to show in them."""
    return budget.tolerance / 2


def lasting(first: Array, second: Array) -> Array:
    """Of how far each seat or queue strayed from the mean in two windows, the part that is not luck.

    Luck would not have lasted, so a deviation counts only as far as the two windows agree on them all.
    """
    both = (first + second) / 2
    return np.asarray(both * np.clip(first @ second / max(both @ both, 1e-300), 0, 1))


def backlog(run: Run) -> float:
    """The cycles for which the busiest pipe is spoken for. Stores and most sends never wait, so it can grow."""
    return max(0.0, float(np.asarray(run.machine.pipes)["free"].max()) - run.now)
