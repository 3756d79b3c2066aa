"""The outcomes of claims as a Markdown page."""

from collections.abc import Sequence

from perfsim._tools.claims.claim import published
from perfsim._tools.claims.verdict import Outcome

_OPENING = """\
# Published claims, checked

`perfsim claims --markdown` writes this page. Each verdict comes from running the kernels.
`perfsim claims NAME` shows one claim with its smallest failing case, and [formulas.md](formulas.md) shows how to
check your own.

A claim about time rests on predictions, so it is allowed about the model's [error](accuracy.md). Where its figures
were among those that the constants were fitted to, agreement shows that the model can express them, and is no
independent confirmation.
"""


def page(outcomes: Sequence[Outcome]) -> str:
    systems = {claim.name: claim.system for claim in published()}
    lines = [_OPENING]
    for system, source in dict.fromkeys((systems.get(o.name, "Other claims"), o.source) for o in outcomes):
        own = [o for o in outcomes if (systems.get(o.name, "Other claims"), o.source) == (system, source)]
        lines += [f"## {system}\n", *([f"Source: {source}\n"] if source else [])]
        lines += ["| Claim | Claimed | Ours | Verdict | Figures fitted to |", "|---|---|---|---|---|"]
        for o in own:
            cells = (o.claimed, o.ours, f"**{o.sentence}**" + (f". {o.note}" if o.note else ""), o.fitted)
            lines.append(f"| `{o.name}` | " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
        lines.append("")
    return "\n".join(lines)
