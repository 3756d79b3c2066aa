"""How fast a Triton launch of production size is counted and timed, with its compile cached.

python benchmarks/launches.py
"""

import importlib
import json
import subprocess
import sys
from pathlib import Path

from speed import in_units, peak_bytes

import perfsim

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "triton"
CEILING = 1.5
# By the example's name: a title, and the call.
ROWS = {
    "prefill": ("causal prefill, 4 x 32 heads x 8,192", lambda own: own.attention(*own.inputs(4, 32, 8192), 1)),
    "paged_decode": ("paged decode, 64 x 8,192", lambda own: own.attention(*own.inputs([8192] * 64))),
    "matmul": ("matmul, 8,192 cubed", lambda own: own.multiply(*own.inputs(8192, 8192, 8192), own.CONFIGS[1])),
}


def one_row(name: str, chip: str) -> None:
    """In a process of its own, so that the peak memory is this row's."""
    sys.path.append(str(EXAMPLES))
    example, capture = importlib.import_module(name), perfsim.capture
    imports = peak_bytes()

    def work() -> None:
        with capture(chip, values=False):
            ROWS[name][1](example)

    work()
    print(json.dumps([in_units(work), peak_bytes() - imports]))


def main() -> None:
    print("| Triton, fp16 | Chip | Units | Ceiling | MB beyond the imports |\n|---|---|---|---|---|")
    for name, (title, _) in ROWS.items():
        for chip in ("h100", "mi300x"):
            units, peak = json.loads(subprocess.check_output([sys.executable, __file__, name, chip]))
            print(f"| {title} | {chip} | {units:.2f} | {CEILING} | {peak / 1e6:.0f} |", flush=True)


if __name__ == "__main__":
    one_row(*sys.argv[1:]) if sys.argv[1:] else main()
