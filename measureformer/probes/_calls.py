"""Evaluate a map of measures many times, whether or not JAX can trace it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from measureformer.core import Measure
from measureformer.probes import _maps
from measureformer.probes._clouds import Cloud, on_host


class Calls:
    """Calls `f` compiled, once for each shape, or directly if it turns out to need real values."""

    def __init__(self, f: _maps.Map) -> None:
        self._f = _maps.as_pytree(f)
        self.traceable = True

    def __call__(self, mu: Measure) -> Measure:
        """Return f(μ)."""
        image = self._compiled(_maps.apply, mu)
        return _maps.checked(self._f, mu) if image is None else image

    def each(self, batch: Cloud) -> Cloud:
        """Return the image of every cloud in a batch, padded to one size."""
        images = self._compiled(_apply_to_each, batch)
        if images is not None:
            return on_host(images)
        clouds = [
            on_host(self(Measure(points, log_weights=log_weights)))
            for points, log_weights in zip(*batch, strict=True)
        ]
        n = max(len(cloud.points) for cloud in clouds)
        padded = [_pad(cloud, n) for cloud in clouds]
        return Cloud(*map(np.stack, zip(*padded, strict=True)))

    def _compiled(self, apply: Callable[..., Measure], argument: Any) -> Measure | None:
        if self.traceable:
            try:
                return apply(self._f, argument)
            except Exception:
                # Code that reads a tracer can fail in any way. A real fault in f comes up again,
                # with a plainer traceback, in the direct call.
                self.traceable = False
        return None


@jax.jit
def _apply_to_each(f: _maps.Map, batch: Cloud) -> Measure:
    def apply(cloud: Cloud) -> Measure:
        return _maps.checked(f, Measure(cloud.points, log_weights=cloud.log_weights))

    return jax.vmap(apply)(batch)


def _pad(cloud: Cloud, n: int) -> Cloud:
    extra = n - len(cloud.points)
    if extra == 0:
        return cloud
    return Cloud(
        np.pad(cloud.points, ((0, extra), (0, 0)), mode="edge"),
        np.pad(cloud.log_weights, (0, extra), constant_values=-np.inf),
    )
