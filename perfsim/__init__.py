"""How long an attention kernel takes on a chip, and why. Names are imported on first use, so startup is quick."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hwspecs import InputError, Refusal, load_chip
    from kernels_ref import Workload
    from perfsim import plot
    from perfsim._pipeline import simulate
    from perfsim._profiles.profile import Profile
    from perfsim._request.models.catalog import model_names
    from perfsim._results.emit import emit
    from perfsim._results.result import Result, load_results
    from perfsim._tools.calibration.calibrate import calibrate
    from perfsim._tools.calibration.measure import measure
    from perfsim._tools.calibration.validate import validate
    from perfsim._tools.capture import capture
    from perfsim._tools.charts.report import report
    from perfsim._tools.claims.run import assert_claim, check_claims
    from perfsim._tools.explore.rows import Sweep
    from perfsim._tools.explore.sweep import sweep
    from perfsim._tools.explore.tune import tune
    from perfsim._tools.serving.compare import compare
    from perfsim._tools.serving.step import step

__all__ = [
    "InputError",
    "Profile",
    "Refusal",
    "Result",
    "Sweep",
    "Workload",
    "assert_claim",
    "calibrate",
    "capture",
    "check_claims",
    "compare",
    "emit",
    "load_chip",
    "load_results",
    "measure",
    "model_names",
    "plot",
    "report",
    "simulate",
    "step",
    "sweep",
    "tune",
    "validate",
]
_HOMES = {
    "InputError": "hwspecs",
    "Refusal": "hwspecs",
    "load_chip": "hwspecs",
    "Workload": "kernels_ref",
    "calibrate": "perfsim._tools.calibration.calibrate",
    "capture": "perfsim._tools.capture",
    "measure": "perfsim._tools.calibration.measure",
    "Profile": "perfsim._profiles.profile",
    "validate": "perfsim._tools.calibration.validate",
    "report": "perfsim._tools.charts.report",
    "assert_claim": "perfsim._tools.claims.run",
    "check_claims": "perfsim._tools.claims.run",
    "Sweep": "perfsim._tools.explore.rows",
    "sweep": "perfsim._tools.explore.sweep",
    "tune": "perfsim._tools.explore.tune",
    "model_names": "perfsim._request.models.catalog",
    "Result": "perfsim._results.result",
    "load_results": "perfsim._results.result",
    "compare": "perfsim._tools.serving.compare",
    "step": "perfsim._tools.serving.step",
    "emit": "perfsim._results.emit",
    "simulate": "perfsim._pipeline",
}


def __getattr__(name: str) -> Any:
    if name == "plot":
        return importlib.import_module("perfsim.plot")
    if name not in _HOMES:
        raise AttributeError(f"module 'perfsim' has no attribute '{name}'")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return list(__all__)
