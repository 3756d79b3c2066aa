"""Saying what takes so long. A compile cannot report on itself, so a thread does."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_QUIET_S, _EVERY_S = 2.0, 5.0

_log = logging.getLogger("perfsim")


class Status:
    """While `doing` is set, it is logged every few seconds."""

    def __init__(self) -> None:
        self.doing = ""

    @contextmanager
    def shown(self) -> Iterator[None]:
        ended = threading.Event()
        thread = threading.Thread(target=self._report, args=(ended,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _report(self, ended: threading.Event) -> None:
        due = time.monotonic() + _QUIET_S
        while not ended.wait(0.25):
            if not (doing := self.doing):
                due = max(due, time.monotonic() + _QUIET_S)
            elif time.monotonic() >= due:
                due = time.monotonic() + _EVERY_S
                _log.warning("%s ...", doing)
