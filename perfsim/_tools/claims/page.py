"""The outcomes of claims as a Markdown page."""

import re
from collections.abc import Sequence

from perfsim._tools.claims.claim import published
from perfsim._tools.claims.outcome import Outcome

_OPENING = """\
# Published claims, checked

A claim is something that a paper or a vendor says of a kernel. Each verdict below comes from running that kernel in
perfsim, and `perfsim claims --markdown` writes this page. `perfsim claims NAME` shows one claim with its smallest
failing case, and [formulas.md](formulas.md) shows how to check your own. The [kernels' pages](kernels/README.md) define
the terms.

| Verdict | Means |
|---|---|
| holds | Every case agrees with the claim, within the tolerance |
| holds only when | The cases that meet a condition agree, and others do not |
| not reproduced | The claim is about real hardware, and perfsim predicts something else. Either may be wrong |
| does not hold | Counting bytes and operations, or computing the output, refutes it |
| cannot be checked | It is about something that perfsim does not model |
| not tested | It passes, but nothing could have made it fail |

A verdict that rests on predicted times gives the model's own [error](accuracy.md): the mean error of that kernel's
times on that chip, against measurements. The error is unknown where no like measurement stands behind the prediction.
The model's constants were fitted to published timings. Where a claim's figures were among those, agreement shows that
the model can express them, and is no independent confirmation.
"""


def page(outcomes: Sequence[Outcome]) -> str:
    systems = {claim.name: claim.system for claim in published()}
    lines = [_OPENING]
    for system, source in dict.fromkeys((systems.get(o.name, "Other claims"), o.source) for o in outcomes):
        own = [o for o in outcomes if (systems.get(o.name, "Other claims"), o.source) == (system, source)]
        lines += [f"## {system}\n", *([f"Source: {_plain(source)}\n"] if source else []), *map(_entry, own), ""]
    return "\n".join(lines)


def _entry(outcome: Outcome) -> str:
    remarks = [
        *(f"Warning: {warning}" for warning in outcome.warnings),
        outcome.note,
        outcome.fitted and f"Figures fitted to: {outcome.fitted}",
        *(f"Basis of {ground}" for ground in outcome.bases() if outcome.predicted or outcome.what_if),
        *outcome.notes,
    ]
    name = " ".join(outcome.name.replace("`", "'").split())
    head = f"- `{name}` **{_plain(outcome.headline)}**: {_plain(outcome.comparison)}"
    return "\n".join([head, *(f"  - {_plain(remark).removesuffix('.')}." for remark in remarks if remark)])


def _plain(text: str) -> str:
    """Text on one line, with nothing left that Markdown would take for a tag, a link or emphasis."""
    return re.sub(r"[\\`*\[\]<&~]|(?<!\w)_|_(?!\w)|^[#>+-]", r"\\\g<0>", " ".join(text.split()))
