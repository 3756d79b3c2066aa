"""Finding the settings that make no difference to a call, by playing it without each."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from hwspecs.interface import ChipLike, load_chip
from hwspecs.support.errors import InputError
from kernels_ref.interface import Inputs, Kernel, prepare
from kernels_ref.problems.workload import WorkloadLike
from perfsim._folding.budget import ROUGH
from perfsim._pipeline import play_fastest
from perfsim._profiles.profile import ProfileLike, load_profile
from perfsim._request.case import read_case

Changes = Mapping[str, Any]


def unfelt(
    kernel: Kernel,
    hardware: ChipLike,
    workload: WorkloadLike,
    config: Changes,
    changes: Changes,
    *,
    profile: ProfileLike,
    inputs: Inputs,
    notes: Sequence[str],
) -> list[str]:
    """A note for each such key of a config, or change to a chip, that none of `notes` speaks of yet."""

    def noted(*names: str) -> bool:
        return any(re.search(rf"(?<![\w.]){re.escape(name)}(=| does not)", note) for name in names for note in notes)

    keys = [key for key in config if not noted(key, kernel.key(key))]
    figures = {path.lower() for path in load_chip(hardware, changes).overridden}
    paths = [path for path in changes if path.lower() in figures and not noted(path)]
    if not (keys or paths):
        return []
    case, constants = read_case(kernel, workload), load_profile(profile)

    def outcome(config: Changes, changes: Changes) -> tuple[object, dict[str, Any]]:
        """What a user would see of a call, and its config."""
        chip, timing = load_chip(hardware, changes), case.settings.timing
        try:
            call = prepare(kernel, chip, case.fields(), config, inputs=inputs, advise=False, timing=timing)
            done = play_fastest(call, constants, case.settings, ROUGH)
        except InputError:  # it takes that setting to run at all
            return None, {}
        counted = [(own.read, own.written, own.flops, own.sent) for own in done.call.counts]
        reads = [launch.reads for launch in done.timed.launches]
        return (done.timed.seconds, reads, counted, done.call.scratch_bytes), done.call.config

    seen, resolved = outcome(config, changes)
    idle = [path for path in paths if outcome(config, _without(changes, path))[0] == seen]
    for key in keys:
        other, usual = outcome(_without(config, key), changes)
        if other == seen and usual != resolved:  # a key that is set to its default needs no note
            idle.append(f"{key}={config[key]}")
    return [
        f"{setting} makes no difference to this call's time or traffic: the call does not use it, or something "
        "else is the limit."
        for setting in idle
    ]


def _without(settings: Changes, key: str) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name != key}
