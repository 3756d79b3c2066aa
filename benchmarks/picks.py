"""Where a table has several configs for one shape: how much slower than the best is the one that perfsim picks?

python benchmarks/picks.py CASES.csv...
"""

import statistics
import sys
from collections import defaultdict

from perfsim._tools.calibration.cases import Measured, read_cases
from perfsim._tools.calibration.validate import predict_all

# These change the numbers or the kernel's generation, so a tuner would not choose among them.
FIXED = ("rounding", "fidelity", "fp32_acc", "exact_exp", "order", "reduce", "varlen", "stack", "split_slots")


def main() -> None:
    shapes: dict[str, dict[str, Measured]] = defaultdict(dict)
    for case in read_cases(sys.argv[1:]).rows:
        shape = case.suite, case.hardware, case.workload, [case.config.get(key) for key in FIXED]
        shapes[repr(shape)][repr(case.config)] = case
    losses = defaultdict(list)
    for configs in (list(own.values()) for own in shapes.values() if len(own) > 1):
        pick = min(predict_all(configs, None, 1), key=lambda prediction: prediction.predicted_us).case
        losses[pick.suite].append(100 * (pick.time_us / min(case.time_us for case in configs) - 1))
    losses["all"] = [loss for part in losses.values() for loss in part]
    for suite, own in losses.items():
        print(f"{suite:20} {len(own):3} shapes: mean {statistics.fmean(own):.1f}%, worst {max(own):.1f}%")


if __name__ == "__main__":
    main()
