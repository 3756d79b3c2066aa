"""The range of timings behind a generation's constants, and what a call has that none of them had."""

from collections.abc import Iterable, Sequence
from typing import Literal

from hwspecs.support.records import Model
from kernels_ref.interface import Call, is_built_in
from kernels_ref.problems.workload import MAX_LENGTH

_OPTIONS = {
    "latent": "a latent cache",
    "window": "a window",
    "shared_prefix": "a shared prefix",
    "softcap": "a cap on scores",
    "top_k": "a selection of keys",
    "attention_chunk": "a chunked mask",
}
# They have one size, and every chip multiplies them at one rate.
_TIMED_ALIKE = {"fp16": "bf16"}


class Range(Model):
    """Calls of one kind. `sizes` are the least and the most that they had of each size."""

    kernel: str
    built_in: bool = True
    phase: Literal["decode", "prefill"]
    dtype: str
    kv_dtype: str
    paged: bool
    options: tuple[str, ...] = ()
    sizes: dict[str, tuple[int, int]] = {}

    def kind(self) -> tuple[str, ...]:
        """A phrase for each feature. Calls are of one kind if these are the same."""
        dtype, kv_dtype = (_TIMED_ALIKE.get(name, name) for name in (self.dtype, self.kv_dtype))
        return (
            f"the kernel {self.kernel}" if self.built_in else f"your own kernel {self.kernel}",
            self.phase,
            f"{dtype} queries",
            f"{kv_dtype} keys",
            "a paged cache" if self.paged else "an unpaged cache",
            *(phrase if name in self.options else f"no {phrase[2:]}" for name, phrase in _OPTIONS.items()),
        )


def range_of(call: Call) -> Range:
    """The range that holds just one call. A ragged batch counts as its longest sequence."""
    w = call.problem.workload
    sizes = {"head_dim": w.head_dim, "head_dim_v": w.head_dim_v, "batch": w.batch, "heads_q": w.heads_q}
    sizes |= {"heads_kv": w.heads_kv, "seq_q": max(w.queries), "seq_kv": max(w.keys_each)}
    return Range(
        kernel=call.kernel.name,
        built_in=is_built_in(call.kernel),
        phase="decode" if sizes["seq_q"] == 1 else "prefill",
        dtype=w.dtype,
        kv_dtype=w.kv_dtype,
        paged=w.page_size is not None,
        options=tuple(name for name in _OPTIONS if getattr(w, name)),
        # Without the FLOPs, a call could have every size at its largest, as no timing did.
        sizes={name: (size, size) for name, size in (sizes | {"flops": int(call.problem.flops)}).items()},
    )


def joined(ranges: Iterable[Range]) -> tuple[Range, ...]:
    """One range for each kind among some."""
    kinds: dict[tuple[str, ...], Range] = {}
    for own in ranges:
        seen = kinds.setdefault(own.kind(), own)
        ends = {name: (*span, *own.sizes[name]) for name, span in seen.sizes.items()}
        kinds[own.kind()] = seen.model_copy(update={"sizes": {name: (min(e), max(e)) for name, e in ends.items()}})
    return tuple(kinds.values())


def uncovered(call: Range, ranges: Sequence[Range]) -> str:
    """What sets a call apart from all of some ranges, as a clause; or nothing, if one of them holds it."""
    kind, kinds = call.kind(), [own.kind() for own in ranges]
    if kind in kinds:
        spans = ranges[kinds.index(kind)].sizes
        outside = [
            f"{name} {_number(size)} (they had {' to '.join(map(_number, dict.fromkeys(spans[name])))})"
            for name, (size, _) in call.sizes.items()
            if name in spans and not spans[name][0] <= size <= spans[name][1]
        ]
        return f"no timing of this kind had {' or '.join(outside)}" if outside else ""
    if unseen := [phrase for phrase in kind if all(phrase not in own for own in kinds)]:
        # Beside another kernel's timings, the call's own features say little.
        return f"no timing had {' or '.join(unseen[:1] if kind[0] in unseen else unseen)}"
    differences = ([ours for ours, theirs in zip(kind, own, strict=True) if ours != theirs] for own in kinds)
    fewest = min(differences, key=len)
    return f"no timing had {' and '.join(fewest)} in a call that was otherwise like this one"


def _number(size: int) -> str:
    return f"{size:,}" if size <= MAX_LENGTH else f"{size:.3g}"
