"""The errors that users see, and the wording that they share."""

import difflib
import re
from collections.abc import Iterable

_NUMBERED = re.compile(r"[a-z]*\d[a-z\d]*")


class InputError(ValueError):
    """Bad input. The message gives the value, the limit and the remedy."""


class Refusal(InputError):
    """A well-formed request that the kernel or the chip cannot run."""


def shown(value: object, limit: int = 60) -> str:
    """A value as a message quotes it, cut short so that a huge input makes a small error."""
    try:
        text = repr(value)
    except ValueError:  # an integer of thousands of digits
        text = "a huge number"
    return text if len(text) <= limit else text[: limit - 3] + "..."


def suggestion(name: object, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else lists them."""
    names, given = list(known), str(name)[:100].lower()
    # Another model number is another thing, not a slip: b200 is no h200, and fp4 no fp64.
    alike = [own for own in names if _NUMBERED.findall(own.lower()) == _NUMBERED.findall(given)]
    near = difflib.get_close_matches(given, alike, n=1, cutoff=0.7)
    if near:
        return f"Did you mean '{near[0]}'?"
    listed = ", ".join(names[:40]) + (", ..." if len(names) > 40 else "")
    return f"Choose from: {listed}." if names else "There are none to choose from."


def unknown(what: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a name that is not among `known`."""
    return InputError(f"Unknown {what} {shown(name)}. {suggestion(name, known)}")
