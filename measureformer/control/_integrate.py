"""Solve an autonomous ODE, and tell a blow-up from fast growth."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete, require_numbers, require_sizes
from measureformer.core import as_floats


class Solution(NamedTuple):
    """The states at the times asked for, which are infinite where `reached` is false."""

    states: Any
    reached: jax.Array
    blow_up_time: jax.Array


def integrate(
    velocity: Callable[[Any], Any],
    size: Callable[[Any], jax.Array],
    start: Any,
    times: jax.Array,
    tolerance: float | None,
    max_steps: int,
) -> Solution:
    """Follow state' = velocity(state) from time 0, until the last time or a pole of `size`.

    Near a pole, size / size' is about the time left. Once that is below √eps of the time spent we
    stop and add it on. Exponential growth overflows long before it could pass this test.
    """
    import diffrax

    precision = float(jnp.finfo(times.dtype).eps)
    tolerance = precision**0.7 if tolerance is None else tolerance

    def growth(state: Any) -> tuple[jax.Array, jax.Array]:
        return jax.jvp(size, (state,), (velocity(state),))

    def at_pole(t: jax.Array, y: Any, args: Any, **_: Any) -> jax.Array:
        value, rate = growth(y)
        # The starting size keeps a passage through zero from looking like a pole.
        return jnp.isfinite(rate) & (precision**0.5 * t * rate > value + size(start))

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda t, state, args: velocity(state)),
        diffrax.Tsit5(),
        t0=jnp.zeros((), times.dtype),
        t1=times[-1],
        dt0=None,
        y0=start,
        saveat=diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=times), diffrax.SubSaveAt(t1=True)]),
        stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance),
        event=diffrax.Event(at_pole),
        max_steps=max_steps,
        throw=False,
    )
    states, last = solution.ys
    stopped = solution.ts[1][0]
    value, rate = growth(jax.tree.map(lambda leaf: jax.lax.stop_gradient(leaf[0]), last))
    blew_up = solution.result == diffrax.RESULTS.event_occurred
    finite = [jnp.isfinite(x).reshape(len(times), -1).all(1) for x in jax.tree.leaves(states)]
    reached = jnp.stack(finite).all(axis=0)
    return Solution(
        states=jax.tree.map(lambda leaf: mask(leaf, reached), states),
        reached=reached,
        blow_up_time=jnp.where(blew_up, stopped + value / jnp.where(blew_up, rate, 1), jnp.inf),
    )


def mask(states: jax.Array, reached: jax.Array) -> jax.Array:
    """Make the states at times that were not reached infinite."""
    return jnp.where(jnp.expand_dims(reached, range(1, states.ndim)), states, jnp.inf)


def checked_times(times: Any, tolerance: float | None, max_steps: int) -> jax.Array:
    """Return `times` as a `[k]` array, having checked them and the solver's options."""
    require_sizes(max_steps=max_steps)
    require_numbers(tolerance=0 if tolerance is None else tolerance)
    if tolerance is not None and not 0 < tolerance < 1:
        raise ValueError(f"tolerance must lie between 0 and 1, but got {tolerance!r}.")
    times = as_floats(times, "times")
    if times.ndim > 1 or times.size == 0:
        raise ValueError(f"times must be one time or a flat list, but got shape {times.shape}.")
    times = times.reshape(-1)
    if is_concrete(times):
        gaps = np.diff(np.asarray(times), prepend=0)
        if not np.all(np.isfinite(gaps) & (gaps >= 0)):
            raise ValueError("times must be finite, not negative and in rising order; sort them.")
    return jnp.asarray(times)
