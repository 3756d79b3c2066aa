"""A call's hardware counters, from Nsight Compute's `ncu`.

This has never run on a GPU. The flags, the metrics' names and units, the layout of the CSV and the wording of ncu's
errors are all assumed, so output that is not as assumed is refused.
"""

import csv
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from itertools import dropwhile
from typing import Self

from hwspecs.support.errors import InputError, shown
from kernels_ref.problems.workload import Workload
from perfsim._tools.calibration import torch_call
from perfsim._tools.calibration.counters import COUNTERS
from perfsim._tools.calibration.local_gpu import LocalGpu

# Assumed: each metric with its base unit. The last is what the cores read from the L2.
_METRICS = {
    "dram__bytes_read.sum": "byte",
    "dram__bytes_write.sum": "byte",
    "lts__t_sectors_srcunit_tex_op_read.sum": "sector",
}
_SECTOR_BYTES = 32
# Assumed: by default ncu would scale its units, profile the warming calls too, and lock the clocks.
_FLAGS = ("--csv", "--print-units", "base", "--profile-from-start", "off", "--clock-control", "none")
# Assumed: replaying a kernel saves and restores memory, which would spoil a warm cache. Replaying the program does not.
_CACHE_FLAGS = {
    "warm": ("--cache-control", "none", "--replay-mode", "application"),
    "cold": ("--cache-control", "all", "--replay-mode", "kernel"),
}
# Assumed: a row for each kernel and metric, under a header that has these columns.
_KERNEL, _NAME, _UNIT, _VALUE = "ID", "Metric Name", "Metric Unit", "Metric Value"
_COUNT = re.compile(r"(\d{1,20}|\d{1,3}(,\d{3}){1,6})(\.0{1,2})?", re.ASCII)
_NO_PERMISSION = "ERR_NVGPUCTRPERM"

_LIMIT_S = 300
_TRIAL = {"heads_q": 1, "seq_kv": 128, "dtype": "fp16"}
_OR_WITHOUT = "or leave out --counters to take times only."


@dataclass(frozen=True)
class Nsight:
    program: str
    device: str

    @classmethod
    def tried_on(cls, gpu: LocalGpu | None) -> Self:
        """One that has counted a tiny call, since nothing less shows that counters are permitted."""
        if gpu is None or not gpu.is_nvidia:
            device = gpu.card.name if gpu else "the CPU"
            raise InputError(f"Counters need an NVIDIA GPU, and the device is {device}. Measure on one, {_OR_WITHOUT}")
        if (program := shutil.which("ncu")) is None:
            raise InputError(
                "Counters need Nsight Compute, and no `ncu` is on the PATH. Install it, or add its folder (often "
                f"/usr/local/cuda/bin) to the PATH, {_OR_WITHOUT}"
            )
        found = cls(program, gpu.device)
        try:
            found.count(Workload.parse(_TRIAL), "warm")
        except InputError as error:
            raise InputError(f"A trial of {program} failed. {error} Mend that, {_OR_WITHOUT}") from None
        return found

    def count(self, shape: Workload, cache: str) -> dict[str, float | None]:
        """The counters of one call, over all its kernels, from a `cache` that is warm or cold."""
        read, written, sectors = _totals(self._run(shape, cache))
        # As a result defines it. ncu's own rate counts writes too, and a read twice if it crosses a split L2.
        hit = round(100 * max(0, 1 - read / (sectors * _SECTOR_BYTES)), 2) if sectors else None
        return dict(zip(COUNTERS, (read, written, hit), strict=True))

    def _run(self, shape: Workload, cache: str) -> str:
        child = [sys.executable, "-P", "-m", torch_call.__name__, shape.model_dump_json(), self.device]
        command = [self.program, *_FLAGS, *_CACHE_FLAGS[cache], "--metrics", ",".join(_METRICS), *child]
        # ncu groups digits by the locale, and the child must import what we did.
        environment = os.environ | {"LC_ALL": "C", "PYTHONPATH": os.pathsep.join(sys.path)}
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                env=environment,
                timeout=_LIMIT_S,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"ncu ran past the limit of {_LIMIT_S} s. See that nothing else holds the GPU.") from None
        except OSError as error:
            raise InputError(f"ncu cannot be started: {error.strerror or error}.") from None
        if _NO_PERMISSION in done.stdout + done.stderr:
            raise InputError(
                f"This user may not read the GPU's counters ({_NO_PERMISSION}). Run as root, in a container with "
                "--cap-add SYS_ADMIN, or have the nvidia module loaded with NVreg_RestrictProfilingToAdminUsers=0."
            )
        errors = re.findall(r"^==ERROR==\s*(.*\S)", f"{done.stdout}\n{done.stderr}", re.MULTILINE)
        if done.returncode or errors:
            # The end of the child's traceback says more than ncu's remark that it failed.
            said = dict.fromkeys([*errors[:1], *done.stderr.strip().splitlines()[-1:]])
            raise InputError(f"ncu ended with status {done.returncode}: {shown(' '.join(said), 400)}.")
        return done.stdout


def _totals(output: str) -> list[int]:
    """Each metric's sum over the kernels."""
    lines = (line for line in output.splitlines() if not line.startswith("=="))
    kernels: dict[str, dict[str, int]] = {}
    for row in csv.DictReader(dropwhile(lambda line: _VALUE not in line, lines), restval=""):
        if (name := row.get(_NAME, "")) in _METRICS:
            value, unit = row.get(_VALUE, ""), row.get(_UNIT, "")
            if unit.removesuffix("s") != _METRICS[name] or not _COUNT.fullmatch(value):
                raise InputError(f"ncu gave {name} as {shown(f'{value} {unit}')}, not a count of {_METRICS[name]}s.")
            kernels.setdefault(row.get(_KERNEL, ""), {})[name] = round(float(value.replace(",", "")))
    if not kernels:
        raise InputError(f"ncu gave no counters for any kernel. It ended with {shown(output.strip()[-200:], 250)}.")
    if missing := [name for name in _METRICS if any(name not in own for own in kernels.values())]:
        raise InputError(f"ncu gave no {missing[0]} for a kernel. See that `ncu --query-metrics` lists it.")
    return [sum(own[name] for own in kernels.values()) for name in _METRICS]
