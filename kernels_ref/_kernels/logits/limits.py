"""The calls that the real kernels take. Either schedule can be played on any other, with a note."""

from kernels_ref.problems.workload import Workload

ARCHITECTURES = {"sme": ("sme",), "deepgemm": ("sm90", "sm100", "sm103")}


def limit_notes(schedule: str, w: Workload) -> list[str]:
    """Why the real code of a schedule could not run a call."""
    limits = _deepgemm_limits(w) if schedule == "deepgemm" else []
    return [f"The real kernel cannot run this: DeepGEMM takes only {'; '.join(limits)}."] if limits else []


def _deepgemm_limits(w: Workload) -> list[str]:
    taken: list[tuple[str, object, tuple[object, ...]]] = [
        ("dtype", w.dtype, ("fp8",)),
        ("heads_q", w.heads_q, (32, 64)),
    ]
    if w.kv_dtype != w.dtype:
        taken.append(("kv_dtype", w.kv_dtype, ("fp8",)))
    if w.page_size:
        taken += [("page_size", w.page_size, (64,)), ("a paged seq_q of", max(1, *w.queries), (1, 2))]
    return [f"{name} {' or '.join(map(str, own))}, not {value}" for name, value, own in taken if value not in own]
