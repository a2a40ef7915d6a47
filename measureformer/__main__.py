"""The `measureformer` program, which also runs as `python -m measureformer`."""

import os
import sys

from measureformer.cli import INTERRUPTED, main


def run() -> None:
    """Run the command line, and end the process with its status."""
    status = main()
    if status == INTERRUPTED:
        # XLA may still be compiling on another thread, which crashes if Python shuts down first.
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)
    sys.exit(status)


if __name__ == "__main__":
    run()
