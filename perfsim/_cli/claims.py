"""`perfsim claims`."""

from collections import Counter
from typing import Annotated

from typer import Argument, Option

from perfsim._cli import options
from perfsim._cli.options import Jobs, Json, ProfileFile
from perfsim._cli.output import progress_bar, remark, show, show_json


def claims(
    names: Annotated[
        list[str] | None,
        Argument(
            metavar="[NAME or FILE]...", help="Formula files, built-in claims or their systems; default: all built in"
        ),
    ] = None,
    profile: ProfileFile = None,
    jobs: Jobs = None,
    markdown: Annotated[bool, Option("--markdown", help="Print a Markdown page")] = False,
    json: Json = False,
) -> None:
    """Check published claims, or your own formulas, against what the kernels do."""
    from perfsim._tools.claims.page import page
    from perfsim._tools.claims.run import check_claims

    with progress_bar("Checking") as progress:
        outcomes = check_claims(*names or (), profile=profile, jobs=jobs, progress=progress)
    surprises = [outcome.name for outcome in outcomes if not outcome.passed]
    if json or markdown:
        for outcome in outcomes:
            for warning in outcome.warnings:
                remark(f"Warning: {outcome.name}: {warning}")
    if json:
        show_json([outcome.to_dict() for outcome in outcomes])
    elif markdown:
        print(page(outcomes), end="")
    else:
        tally = "; ".join(f"{finding}: {count}" for finding, count in Counter(o.finding for o in outcomes).items())
        warned = [outcome.name for outcome in outcomes if outcome.warnings]
        named = {"FAILED": surprises, "With warnings": warned}
        ending = ". ".join(f"{title}: {', '.join(own)}" for title, own in named.items() if own) or "All as expected"
        show(*map(str, outcomes), f"{tally}. {ending}.")
    if surprises:
        options.fail()
