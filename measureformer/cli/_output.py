"""What reaches the terminal and the output folder."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path

import measureformer as mf


class BoundExceeded(Exception):
    """A report was made and saved, but one of its witnesses exceeds a proven bound."""


def tell(message: str) -> None:
    """Print a message on stderr. A file's name or content in it cannot steer the terminal."""
    from measureformer._base import printable

    print(printable(message), file=sys.stderr)


def announce(sentence: str) -> None:
    """Print a result at once, also into a pipe."""
    from measureformer._base import printable

    print(printable(sentence), flush=True)


def deliver(run: Callable[[], mf.Report], directory: Path, *, json: bool) -> None:
    """Check that the report can be saved, make it, print it and save it."""
    from rich.console import Console

    from measureformer._base import printable, require_writable
    from measureformer.results import alarm

    require_writable(directory, "report.json", "report.html")
    report = run()
    # Printing comes first, so that a disk that filled meanwhile does not take the result with it.
    try:
        if json:
            print(report.to_json(), flush=True)
        else:
            Console(width=None if sys.stdout.isatty() else 120).print(report)
    finally:
        page = report.save(directory)
    if not json:
        print(printable(f"Wrote {page} and report.json."))
    if warning := alarm(report.claims):
        raise BoundExceeded(warning)
