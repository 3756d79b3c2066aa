"""A result's config as Python to paste beside the vendor's own call."""

import textwrap

from hwspecs.support.errors import InputError
from kernels_ref.interface import Choice, KernelLike, assignment, kernel_names, load_kernel
from perfsim._results.display import format_settings, printable
from perfsim._results.result import Result, chip_of

_WIDTH = 110


def emit(result: Result, kernel: KernelLike | None = None) -> str:
    """The config of a result in the vendor's own terms. A result of your own kernel needs that `kernel` too."""
    if kernel is None and not (result.replay.built_in_kernel and result.kernel in kernel_names()):
        raise InputError(f"{result.kernel} is not built in, and a result never runs a file. Give the kernel too.")
    found, rebuilt = load_kernel(kernel or result.kernel), result.plan.get("rebuild_keys", [])
    # What the plan chose for one shape would not suit the others that a tuned config serves.
    several = len((result.tuning or {}).get("times_us", ())) > 1
    undecided = [key for key, value in found.configure(result.replay.config) if value is None and several]
    theirs = {key: found.vendor_names.get(key, key) for key in result.config}
    if found.emit:
        workload, chip = found.problem.workload_type.parse(result.workload), chip_of(result)
        code = found.emit(Choice(workload, chip, result.config, result.plan, [*undecided, *rebuilt]))
    else:
        keys = {theirs[key]: value for key, value in result.config.items() if key not in undecided}
        code = f"{_comment(f'No call of {found.name} is known to take these.')}\n{assignment('config', 'dict', keys)}"
    remarks = [note for note in result.notes if result.what_if and ("what-if" in note or "The real kernel" in note)]
    if rebuilt:
        changes = format_settings({theirs[key]: result.config[key] for key in rebuilt})
        remarks.append(f"For the predicted time, also rebuild the kernel with {changes}.")
    return "\n".join([code, *map(_comment, remarks)])


def _comment(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, initial_indent="# ", subsequent_indent="# ")
