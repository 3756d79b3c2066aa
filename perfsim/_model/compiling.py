"""Compiling the rules with Numba, once there is enough work to repay loading it."""

import hashlib
import inspect
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from perfsim._model.rules.records import RULES

# Plain Python plays this many steps in about the time that loading the compiled rules takes.
PLAIN_STEPS = 24_000
# The rules allocate nothing, and counting references to their arrays would cost more than they do.
_OPTIONS = {"_nrt": False, "error_model": "numpy"}

_log = logging.getLogger("perfsim")
_asked = 0
_registered: set[Callable[..., Any]] = set()
_entries: dict[Callable[..., Any], Callable[..., Any]] = {}


def worth_compiling(steps: int) -> bool:
    """Whether to play these steps compiled, given all that this process has played. The answer is the same."""
    global _asked
    _asked += steps
    return _asked > PLAIN_STEPS


def prefer_compiled() -> None:
    """For a process that is about to play many calls."""
    worth_compiling(PLAIN_STEPS)


def compiled(function: Callable[..., Any], *example: Any) -> Callable[..., Any]:
    """A function of rules as machine code, for arguments of the very types of `example`."""
    if function not in _entries:
        import numba
        from numba.core import event
        from numba.extending import register_jitable

        for rule in set(RULES) - _registered:
            register_jitable(forceinline=True, **_OPTIONS)(rule)
            _registered.add(rule)
        # Numba names its cache file after the function, and would not notice a change in a rule that it calls.
        function.__qualname__ = f"{function.__name__}_{_digest(function)}"
        try:
            dispatcher = numba.njit(cache=True, **_OPTIONS)(function)
        except RuntimeError:  # neither the package's folder nor the user's cache can be written
            dispatcher = numba.njit(**_OPTIONS)(function)

        class Announcer(event.Listener):  # type: ignore[misc]
            def on_start(self, event: object) -> None:
                _announce()

            def on_end(self, event: object) -> None:
                pass

        with event.install_listener("numba:compile", Announcer()):
            _entries[function] = dispatcher.compile(tuple(map(numba.typeof, example)))
    return _entries[function]


@cache
def _announce() -> None:
    _log.warning("Compiling the timing rules. This takes some seconds, and is kept for later runs.")


def _digest(function: Callable[..., Any]) -> str:
    files = {Path(inspect.getfile(own)) for own in (function, *RULES)} | set(Path(__file__).parent.glob("rules/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files))).hexdigest()[:12]
