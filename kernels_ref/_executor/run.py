"""Running a launch's work items in turn, with those that send to each other side by side."""

from collections.abc import Callable
from functools import partial

import numpy as np

from kernels_ref._executor.teams import Team
from kernels_ref.ir import Launch


def run_items(launch: Launch, run: Callable[[int, Team], None]) -> None:
    """Call `run` with each item and its team."""
    alone = Team("no team")
    if launch.teams is None:
        for item in range(len(launch)):
            run(item, alone)
        return
    teams: dict[int, tuple[Team, dict[int, Callable[[], None]]]] = {}
    for item in np.argsort(~launch.talks, kind="stable").tolist():  # a silent item yields its rank
        number, rank = int(launch.teams.team[item]), int(launch.teams.rank[item])
        if number not in teams:
            teams[number] = Team(f"the team of {launch.label(item)}"), {}
        team, members = teams[number]
        if rank in members:
            run(item, alone)
        else:
            members[rank] = partial(run, item, team)
    for team, members in teams.values():
        team.run(members)
