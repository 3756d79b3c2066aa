"""The command line. Each command imports what it needs when it runs, so that a small run starts quickly."""

import gc
import os
import signal
import sys

from perfsim._tools import interrupts

INTERRUPTED = 130


def main() -> None:
    try:
        try:
            interrupts.remember()
            gc.disable()  # imports make many objects and no garbage, and a small run is mostly imports
            from perfsim._cli.app import app

            gc.freeze()
            gc.enable()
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
