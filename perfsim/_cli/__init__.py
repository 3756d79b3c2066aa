"""The command line. Each command imports what it needs when it runs, so that a small run starts quickly."""

import os
import sys

INTERRUPTED = 130


def main() -> None:
    try:
        from perfsim._cli.app import app

        app(prog_name="perfsim")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED)
    except BrokenPipeError:  # the reader, such as head, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
