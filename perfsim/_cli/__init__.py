"""The command line. Each command imports what it needs when it runs, so that a small run starts quickly."""

import os
import signal
import sys

from perfsim._tools import interrupts

INTERRUPTED = 130


def main() -> None:
    try:
        try:
            interrupts.remember()
            from perfsim._cli.app import app

            app(prog_name="perfsim")
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)  # there is nothing left to stop
    except BrokenPipeError:  # the reader, such as head, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except BaseException as error:
        if not (interrupts.pressed() or isinstance(error, KeyboardInterrupt)):
            raise
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
