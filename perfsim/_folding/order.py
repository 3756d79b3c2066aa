"""The order in which a launch's items start."""

import numpy as np

from kernels_ref.ir import Array
from perfsim._model.run import Run


def first_order(run: Run) -> Array:
    """Dispatch order; or, for items that are fixed to cores, by the iterations that come before each on its core."""
    launch, deal = run.recording.launch, run.recording.deal
    if launch.core is None:
        return np.arange(len(launch))
    return np.argsort(_starts(run, run.recording.lengths[launch.task] + 1, deal.queues["next"]), kind="stable")


def reordered(run: Run, order: Array, paces: Array) -> Array:
    """The items that have started, as they were, and then the rest as they will start at each queue's pace."""
    launch, deal = run.recording.launch, run.recording.deal
    cycles = run.point.cycles[launch.task] * (np.asarray(run.machine.skipped) == 0) * paces[deal.owner]
    starts = _starts(run, cycles, np.asarray(run.machine.queues)["next"])
    starts[np.asarray(run.machine.skipped) > 0] = -1
    return order[np.argsort(np.maximum(starts, -1e-9)[order], kind="stable")]


def _starts(run: Run, lengths: Array, fronts: Array) -> Array:
    """When each item starts, if the one at the front of each queue does so at 0. A team waits for its last member."""
    launch, deal = run.recording.launch, run.recording.deal
    before, starts = np.append(0, np.cumsum(lengths[deal.queued])), np.empty(len(launch))
    starts[deal.queued] = before[:-1] - before[fronts][deal.owner[deal.queued]]
    if launch.teams is not None:
        team, last = launch.teams.team[launch.talks], np.full(launch.teams.team.max() + 1, -np.inf)
        np.maximum.at(last, team, starts[launch.talks])
        starts[launch.talks] = last[team]
    return starts
