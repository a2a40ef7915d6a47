"""Progress bars, on stderr and only on a terminal."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from measureformer._base._printing import printable

T = TypeVar("T")


def track(items: Iterable[T], label: str, *, total: int | None = None) -> Iterator[T]:
    """Yield `items` under a progress bar. Bars may nest."""
    if total is None and hasattr(items, "__len__"):
        total = len(items)  # type: ignore[arg-type]
    with _task(label, total) as advance:
        for item in items:
            yield item
            advance()


def stage(label: str) -> contextlib.AbstractContextManager[Any]:
    """Show `label` with a clock while a block of unknown length runs."""
    return _task(label, None)


@contextlib.contextmanager
def _task(label: str, total: int | None) -> Iterator[Any]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda: None
        return
    display = _display()
    task = display.add_task(printable(label), total=total)
    display.start()
    try:
        yield lambda: display.advance(task)
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


@functools.cache
def _display() -> Any:
    from rich import console, progress

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
