"""Catching Triton launches, and making a result of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from hwspecs.interface import ChipLike, load_chip
from hwspecs.support.errors import InputError
from kernels_ref.triton_interface import Trial, TritonCall, catch_launches
from perfsim._pipeline import simulate_launch
from perfsim._profiles.profile import Profile, ProfileLike, load_profile
from perfsim._request.case import Settings
from perfsim._results.launches import not_counted, ranking
from perfsim._results.result import Result

_RANKED = ("shared_bytes", "registers", "spills", "programs_per_core", "occupancy_limit")

_capturing: ContextVar[bool] = ContextVar("capturing", default=False)


@contextmanager
def capture(
    hardware: ChipLike, values: bool = True, cache: str = "cold", *, profile: ProfileLike = None, exact: bool = False
) -> Iterator[list[Result]]:
    """Run PyTorch and Triton code as if `hardware` were its GPU. The list gains a result for each launch.

    Without `values`, launches are counted and timed, but no floats are computed and large float tensors take no
    memory. `exact` plays every operation. An autotuner's trials are left out of the list; their ranking is in the
    `tuning` of the launch that follows them.
    """
    if _capturing.get():
        raise InputError("A capture cannot begin inside another. End the first, or run the script with plain Python.")
    chip = load_chip(hardware)
    collector = _Collector(load_profile(profile), Settings.parse({"cache": cache}, "capture"), exact)
    token = _capturing.set(True)
    try:
        with catch_launches(chip, values, collector):
            yield collector.results
    finally:
        _capturing.reset(token)


class _Collector:
    def __init__(self, profile: Profile, settings: Settings, exact: bool) -> None:
        self._profile, self._settings, self._exact = profile, settings, exact
        self.results: list[Result] = []

    def tried(self, call: TritonCall, trial: Trial) -> float:
        result = simulate_launch(call, self._profile, self._settings, self._exact, timeline=False)
        trial.found = {"time_us": result.time_us, "bound": result.bound} | {key: result.plan[key] for key in _RANKED}
        return result.time_us / 1e6

    def launched(self, call: TritonCall, trials: Sequence[Trial], uncounted: Counter[str]) -> float:
        result = simulate_launch(call, self._profile, self._settings, self._exact, timeline=True)
        tuning = {"ranking": ranking(trials)} if trials else None
        self.results.append(result.model_copy(update={"tuning": tuning}))
        self._note(not_counted(uncounted, "before"))
        return result.time_us / 1e6

    def ended(self, uncounted: Counter[str]) -> None:
        if self.results:
            self._note(not_counted(uncounted, "after"))

    def _note(self, notes: list[str]) -> None:
        self.results[-1] = self.results[-1].model_copy(update={"notes": [*self.results[-1].notes, *notes]})
