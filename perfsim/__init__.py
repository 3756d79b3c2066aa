"""How long an attention kernel takes on a chip, and why. Names are imported on first use, so startup is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwspecs import InputError, Refusal, load_chip
    from kernels_ref import Workload
    from perfsim import plot
    from perfsim._calibration.calibrate import calibrate
    from perfsim._calibration.measure import measure
    from perfsim._calibration.profile import Profile
    from perfsim._calibration.validate import validate
    from perfsim._charts.report import report
    from perfsim._claims.run import assert_claim, check_claims
    from perfsim._explore.rows import Sweep
    from perfsim._explore.sweep import sweep
    from perfsim._explore.tune import tune
    from perfsim._models.catalog import model_names
    from perfsim._results.result import Result, load_results
    from perfsim._simulate import simulate

__all__ = [
    "InputError",
    "Profile",
    "Refusal",
    "Result",
    "Sweep",
    "Workload",
    "assert_claim",
    "calibrate",
    "check_claims",
    "load_chip",
    "load_results",
    "measure",
    "model_names",
    "plot",
    "report",
    "simulate",
    "sweep",
    "tune",
    "validate",
]
_HOMES = {
    "InputError": "hwspecs",
    "Refusal": "hwspecs",
    "load_chip": "hwspecs",
    "Workload": "kernels_ref",
    "calibrate": "perfsim._calibration.calibrate",
    "measure": "perfsim._calibration.measure",
    "Profile": "perfsim._calibration.profile",
    "validate": "perfsim._calibration.validate",
    "report": "perfsim._charts.report",
    "assert_claim": "perfsim._claims.run",
    "check_claims": "perfsim._claims.run",
    "Sweep": "perfsim._explore.rows",
    "sweep": "perfsim._explore.sweep",
    "tune": "perfsim._explore.tune",
    "model_names": "perfsim._models.catalog",
    "Result": "perfsim._results.result",
    "load_results": "perfsim._results.result",
    "simulate": "perfsim._simulate",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("perfsim.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'perfsim' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
