"""Checks that the probes over several sizes share."""

from collections.abc import Iterable

import numpy as np

from measureformer.core import Measure
from measureformer.core._pointwise import require_sizes
from measureformer.probes._clouds import Cloud, support


def distinct_sizes(sizes: Iterable[int]) -> list[int]:
    """Return positive integers in order, each once."""
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    require_sizes(**{f"sizes[{k}]": size for k, size in enumerate(given)})
    return sorted({int(size) for size in given})


def finite_support(image: Measure) -> Cloud:
    """Return an output of `f` on the host, raising if it holds NaN or an infinity."""
    cloud = support(image)
    if not all(np.isfinite(field).all() for field in cloud):
        raise ValueError(
            "f returned NaN or an infinity, so its output is not finite. Check its weights, or "
            "rescale the points."
        )
    return cloud
