"""How long an attention kernel takes on a chip, and why. Names are imported on first use, so startup is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwspecs import InputError, Refusal, load_chip
    from kernels_ref import Workload
    from perfsim._calibration.profile import Profile
    from perfsim._models.catalog import model_names
    from perfsim._results.result import Result, load_results
    from perfsim._simulate import simulate

_HOMES = {
    "InputError": "hwspecs",
    "Refusal": "hwspecs",
    "load_chip": "hwspecs",
    "Workload": "kernels_ref",
    "Profile": "perfsim._calibration.profile",
    "model_names": "perfsim._models.catalog",
    "Result": "perfsim._results.result",
    "load_results": "perfsim._results.result",
    "simulate": "perfsim._simulate",
}
__all__ = ["InputError", "Profile", "Refusal", "Result", "Workload", "load_chip", "load_results", "model_names", "simulate"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'perfsim' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)
