"""Charts. Each takes results, sweeps or their files, and an optional `ax`, and returns the axes."""

from perfsim._tools.charts.noc import noc
from perfsim._tools.charts.roofline import roofline
from perfsim._tools.charts.sweep import sweep
from perfsim._tools.charts.timeline import timeline
from perfsim._tools.charts.traffic import traffic
from perfsim._tools.charts.validation import validation
from perfsim._tools.charts.winners import winners

__all__ = ["noc", "roofline", "sweep", "timeline", "traffic", "validation", "winners"]
