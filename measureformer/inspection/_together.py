"""Independent searches side by side.

A small model's programs keep one core busy at most, and so does compiling them.
"""

from collections.abc import Callable
from typing import Any

from measureformer import probes
from measureformer._base import side_by_side, stage
from measureformer.core import Layer
from measureformer.inspection._findings import affordable
from measureformer.inspection._tokens import is_small


def together(model: Layer, label: str, *jobs: Callable[[], Any]) -> list[Any]:
    """Run jobs that probe `model`, and return their results in order. Put the longest first."""
    import ot  # noqa: F401  It loads SciPy, which two threads must not import at once.

    def run(job: Callable[[], Any]) -> Any:
        with probes.precise():
            return job()

    # The warning filters belong to the process, so they are set and restored from here.
    with stage(label), affordable():
        return side_by_side(run, jobs) if is_small(model) else [run(job) for job in jobs]
