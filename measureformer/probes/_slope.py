"""The local Lipschitz constant as a function that JAX can transform."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from measureformer._base import float_limits, is_concrete, keeps_float64, require_key, require_sizes
from measureformer.core import Measure, require_measure, unfrozen
from measureformer.probes._checks import differentiating, holds_tracers
from measureformer.probes._distance import POWERS
from measureformer.probes._maps import Map, as_pytree, compiled, is_argument
from measureformer.probes._particles import (
    Noise,
    default_tries,
    lengths,
    linearize,
    worst_in_w1,
    worst_in_w2,
)


@keeps_float64
def slope(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    metric: Literal["w1", "w2"] = "w1",
    freeze: Sequence[int] | None = None,
    tries: int | None = None,
) -> jax.Array:
    """Return the steepest rate found at which `f(mu)` moves as the atoms of `mu` move.

    This is the search of `lipschitz` for particle moves, without the exact transport that confirms
    it. It runs in the precision of `mu`, and works under `jax.jit`, `jax.vmap` and `jax.grad`. The
    gradient, in `mu` and in whatever `f` holds, is that of the rate along the worst move, which is
    the gradient of the maximum wherever that move is unique. A derivative that is not finite gives
    NaN.

    Args:
        key: A random key.
        f: Any map from a Measure to a Measure that JAX can differentiate. If it changes weights,
            the result is only an estimate.
        mu: Where to probe.
        metric: "w1" or "w2".
        freeze: Indices of atoms that may not move. They cannot be traced.
        tries: How many tokens to try one by one in W1, as in `lipschitz`.

    Examples:
        >>> import measureformer as mf
        >>> def steepness(gain):
        ...     square = lambda mu: mu.map(lambda x: gain * x**2)
        ...     return slope(jax.random.key(0), square, mf.Measure([1.0, 3.0]))
        >>> [round(float(x), 3) for x in jax.value_and_grad(steepness)(0.5)]
        [3.0, 6.0]
    """
    if is_concrete(key):
        require_key(key)
    require_measure(mu)
    if metric not in POWERS:
        raise ValueError(f"Unknown metric {metric!r}; choose from {list(POWERS)}.")
    free = unfrozen(mu, freeze)
    tries = default_tries(*mu.points.shape) if tries is None else tries
    require_sizes(tries=tries)
    arguments = key, mu, free, metric, min(int(tries), int(free.sum())), bool(tries < free.sum())
    with jax.default_matmul_precision("highest"), differentiating("slope"):
        if not is_argument(f) and holds_tracers(f, mu):
            return _slope(f, *arguments)  # A cache of compiled code must not keep a tracer.
        return _compiled_slope(as_pytree(f), *arguments)


def _slope(
    f: Map, key: jax.Array, mu: Measure, free: Any, metric: str, tries: int, screened: bool
) -> jax.Array:
    dtype = jnp.promote_types(mu.points.dtype, jnp.float32)
    mu, kind = mu.replace(points=mu.points.astype(dtype)), float_limits(dtype)
    # Lighter atoms would overflow the rates' squares.
    jacobian = linearize(f, mu, free & (mu.weights > kind.tiny ** (1 / 3)))
    fixed = lax.stop_gradient(jacobian)
    noise = Noise.draw(lambda size: jax.random.normal(key, (size,), dtype), *mu.points.shape)
    # The gradient is off by as much as the direction is, so these searches run on for longer.
    if metric == "w2":
        found, top = worst_in_w2(fixed, noise, max(1e-6, 100 * float(kind.eps)))
        moved = lengths(jacobian.shifts(top / jnp.sqrt(jacobian.masses)))
        square = jacobian.output_weights @ moved**2
        rate = jnp.where(square != 0, jnp.sqrt(jnp.where(square != 0, square, 1)), 0)
    else:
        leads = worst_in_w1(fixed, noise, tries, max(1e-10, float(kind.eps)), screened=screened)
        found, token = leads.rates.max(), leads.rates.argmax()
        velocity = jnp.zeros_like(mu.points).at[token].set(leads.directions[token])
        moved = lengths(jacobian.shifts(velocity))
        rate = jacobian.output_weights @ moved / jacobian.masses[token, 0]
    return jnp.where(jnp.isfinite(found), rate, jnp.nan)


_compiled_slope = compiled(_slope, static_argnums=(4, 5, 6))
