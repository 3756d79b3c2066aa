"""Charts. Each takes results, sweeps or their files, and an optional `ax`, and returns the axes."""

from perfsim._charts.noc import noc
from perfsim._charts.roofline import roofline
from perfsim._charts.sweep import sweep
from perfsim._charts.timeline import timeline
from perfsim._charts.traffic import traffic
from perfsim._charts.validation import validation

__all__ = ["noc", "roofline", "sweep", "timeline", "traffic", "validation"]
