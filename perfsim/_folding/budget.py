"""How much of a call is played, and how sure a shortcut has to be."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Budget:
    steps: float
    """A long launch is watched for about this many."""
    tolerance: float = 0.01
    """Windows show a steady state if they agree to this share, in time and in bytes at every level."""
    most_error: float = 0.05
    """A call that may be further off than this, in time or in DRAM bytes, is played again with a larger budget."""

    def enlarged(self) -> "Budget":
        return replace(self, steps=8 * max(1, self.steps), tolerance=self.tolerance / 2)


EXACT = Budget(math.inf)
DEFAULT = Budget(300_000)
# For ranking configs, and for the slopes of a fit.
ROUGH = Budget(20_000, tolerance=0.05, most_error=math.inf)
