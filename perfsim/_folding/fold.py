"""Playing a call within a budget."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

from perfsim._folding.budget import Budget
from perfsim._folding.items import skip_items
from perfsim._folding.iterations import skip_iterations
from perfsim._model.call import Conditions, Timed, Watcher, play
from perfsim._model.recording import LaunchRecording, Recording


@dataclass(frozen=True)
class Folder:
    """Watches each long launch for items that repeat and for iterations that do."""

    budget: Budget

    def wants(self, launch: LaunchRecording) -> bool:
        """Any shortcut adds doubt, so one has to promise to save at least as much as it plays."""
        return launch.steps > 2 * self.budget.steps

    def watchers(self) -> Iterable[Watcher]:
        return partial(skip_items, self.budget), partial(skip_iterations, self.budget)


def play_within(recording: Recording, conditions: Conditions, budget: Budget, watcher: Watcher | None = None) -> Timed:
    """Time a recording. If what it skipped leaves too much in doubt, it plays more."""
    while True:
        timed = play(recording, conditions, Folder(budget), watcher=watcher)
        moved = sum(reach[-1] for launch in timed.launches for reach in launch.reads.values())
        moved += sum(launch.counts.written.total() for launch in recording.launches)
        if max(timed.error, sum(launch.byte_doubt for launch in timed.launches) / (moved or 1)) <= budget.most_error:
            return timed
        budget = budget.enlarged()
