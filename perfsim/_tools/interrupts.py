"""Ctrl-C. A library may turn it into an error of its own, or swallow it, so it is remembered."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_pressed = False


def remember() -> None:
    """From now on. It is for a command line, which ends at the first Ctrl-C."""

    def press(*_: object) -> None:
        global _pressed
        _pressed = True
        raise KeyboardInterrupt

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # a shell's background jobs ignore it
        signal.signal(signal.SIGINT, press)
        report = sys.unraisablehook
        sys.unraisablehook = lambda fault: None if _pressed else report(fault)


def pressed() -> bool:
    return _pressed


def check() -> None:
    """Stop if Ctrl-C was pressed: whatever has been worked out since cannot be trusted."""
    if _pressed:
        raise KeyboardInterrupt


@contextmanager
def held() -> Iterator[None]:
    """Ctrl-C waits until the block ends, and never reaches a process that is started inside it."""
    if threading.current_thread() is not threading.main_thread() or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    waiting = []
    handler = signal.signal(signal.SIGINT, lambda *_: waiting.append(True))
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        signal.signal(signal.SIGINT, handler)
        if waiting:
            signal.raise_signal(signal.SIGINT)
