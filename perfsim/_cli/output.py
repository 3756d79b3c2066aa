"""Printing. Results go to standard output, and progress and remarks to standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from typing import Any, TextIO

from kernels_ref.interface import Kernel
from perfsim._results.display import Table, printable
from perfsim._results.emit import emit
from perfsim._results.result import Result, to_json
from perfsim._tools import interrupts

_QUIET_S = 1.0
_LINE_EVERY_S = 5.0
_PIPED_WIDTH = 120

_json_output: ContextVar[TextIO] = ContextVar("json_output")


def show(*parts: Any) -> None:
    """Print tables and plain text, with a blank line between."""
    from rich.console import Console
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else _PIPED_WIDTH, highlight=False)
    with console.capture() as captured:
        for number, part in enumerate(part for part in parts if part != ""):
            console.print("\n" * bool(number), end="")
            if isinstance(part, str):
                console.print(Text(printable(part)), soft_wrap=True)
            else:
                console.print(part.rich() if isinstance(part, Table) else part)
    text = "\n".join(line.rstrip() for line in captured.get().splitlines())
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "replace").decode(encoding))


def show_json(value: Any) -> None:
    print(to_json(value), file=_json_output.get(sys.stdout))


def show_config(result: Result, kernel: Kernel, json: bool) -> None:
    """What --emit prints. Beside JSON it is a remark."""
    (remark if json else show)("\n" + emit(result, kernel))


@contextmanager
def only_json() -> Iterator[None]:
    """Anything else that is printed, as by a user's kernel, goes to standard error."""
    token = _json_output.set(sys.stdout)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        _json_output.reset(token)


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A bar that appears once the work has lasted a second. Without a terminal, it is a line now and then."""
    due = time.monotonic() + _QUIET_S
    bars: list[Any] = []

    def advance(done: int, total: int) -> None:
        nonlocal due
        interrupts.check()
        if time.monotonic() < due:
            return
        if not sys.stderr.isatty():
            due = time.monotonic() + _LINE_EVERY_S
            remark(f"{title}: {done / total:.0%} ({done:,} of {total:,})")
            return
        if not bars:
            from rich.console import Console
            from rich.progress import Progress

            bars.append(Progress(console=Console(stderr=True), transient=True, redirect_stdout=False))
            bars[0].add_task(title)
            bars[0].start()
        due = time.monotonic() + 0.05
        bars[0].update(bars[0].task_ids[0], completed=done, total=total)

    try:
        yield advance
        interrupts.check()
    finally:
        for bar in bars:
            bar.stop()
