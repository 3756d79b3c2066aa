"""A kernel's refusal may name a field that the model set, which the user cannot simply leave out."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import TypeVar

from hwspecs.support.errors import InputError, Refusal
from perfsim._request.case import OPTIONAL, Case
from perfsim._request.forms import Fields
from perfsim._request.remarks import flag

Done = TypeVar("Done")


def with_advice(case: Case, attempt: Callable[[Fields], Done]) -> Done:
    """Try a case's fields. A refusal gains the flags with which the same attempt succeeds, if there are any."""
    fields = case.fields()
    try:
        return attempt(fields)
    except Refusal as refusal:
        for advice, other in _changes(case):
            with suppress(InputError):
                attempt(other.fields())
                refusal.args = (f"{refusal} {advice}",)
                break
        raise


def _changes(case: Case) -> Iterator[tuple[str, Case]]:
    if case.model is None:
        return
    layer = case.layer[1]
    if layer.latent:
        form = "absorbed" if case.settings.mla_form == "expanded" else "expanded"
        yield f"It runs {case.model.name} with --mla-form {form}.", case.changed(mla_form=form)
    set_by_model = [name for name in OPTIONAL if case.fields().get(name) and name not in case.own]
    for names in (own for size in range(len(set_by_model)) for own in combinations(set_by_model, size + 1)):
        flags = " ".join(f"{flag(name)} off" for name in names)
        advice = f"{case.model.name} has a {' and a '.join(names)}; to run it without, add {flags}."
        yield advice, replace(case, own=case.own | dict.fromkeys(names))
