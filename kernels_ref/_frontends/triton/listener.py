"""The front end's door. It needs neither Triton nor PyTorch until it is opened."""

import importlib.util
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from hwspecs.interface import Chip
from hwspecs.support.errors import InputError

if TYPE_CHECKING:
    from kernels_ref._frontends.triton.call import TritonCall

_OLDEST = (3, 4)


@dataclass
class Trial:
    """One of an autotuner's configs, with why it cannot run, or with what a listener has found of it."""

    config: dict[str, Any]
    refusal: str = ""
    found: dict[str, Any] = field(default_factory=dict)


class Listener(Protocol):
    """The first two return a call's seconds. `uncounted` are PyTorch's operations since the last launch."""

    def tried(self, call: "TritonCall", trial: Trial) -> float: ...
    def launched(self, call: "TritonCall", trials: Sequence[Trial], uncounted: Counter[str]) -> float: ...
    def ended(self, uncounted: Counter[str]) -> None: ...


def catch_launches(chip: Chip, values: bool, listener: Listener) -> AbstractContextManager[None]:
    """Inside, Triton's launches go to a listener. Without `values`, no floats are computed."""
    from kernels_ref._frontends.triton.compiled.binary import target_of

    target_of(chip)
    remedy = 'In a clone of perfsim, run: pip install ".[triton]"'
    if missing := [name for name in ("triton", "torch") if not importlib.util.find_spec(name)]:
        raise InputError(
            f"Running Triton kernels needs {' and '.join(missing)}. {remedy} (Triton has wheels only for Linux)."
        )
    if tuple(map(int, triton_version().split(".")[:2])) < _OLDEST:
        raise InputError(
            f"Triton is at {triton_version()}, and perfsim needs {_OLDEST[0]}.{_OLDEST[1]} or later. {remedy}"
        )
    from kernels_ref._frontends.triton.host.session import catching

    return catching(chip, values, listener)


def triton_version() -> str:
    return str(importlib.import_module("triton").__version__)
