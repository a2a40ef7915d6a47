"""W1 along random lines."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete, keeps_float64, require_sizes
from measureformer.core import Measure, near_origin, power_of_two
from measureformer.transport._measures import BAD_POINT, cast, checked, working_dtype

_BATCH = 16  # directions sorted at a time


@keeps_float64
def sliced_w1(key: jax.Array, mu: Measure, nu: Measure, *, directions: int = 128) -> jax.Array:
    """Return the mean W1 between the measures' projections on random lines: a lower bound on W1.

    A projection shortens every distance, so the bound is proven for any key, up to rounding. It is
    not an estimate of W1: for a translation it is smaller by about √(2 / πd), and only for d = 1
    are the two equal. It takes O(n log n) time, is differentiable, and ignores positions.

    Args:
        key: Draws the lines.
        mu: A measure.
        nu: Another, in the same dimension.
        directions: How many lines.

    Examples:
        >>> import measureformer as mf
        >>> print(sliced_w1(jax.random.key(0), mf.Measure([0, 1]), mf.Measure([2, 3])))
        2.0
    """
    require_sizes(directions=directions)
    mu, nu = checked(mu, nu, 0.0)
    dtype = working_dtype(mu, nu)
    value = _sliced(key, cast(mu, dtype), cast(nu, dtype), int(directions))
    if is_concrete(value) and not np.isfinite(value):
        raise ValueError(BAD_POINT)
    return value


@functools.partial(jax.jit, static_argnums=3)
def _sliced(key: jax.Array, x: Measure, y: Measure, directions: int) -> jax.Array:
    # The stored weights sum to 1 only roughly, and the excess would be carried across the clouds.
    a, b = (jax.nn.softmax(side.log_weights) for side in (x, y))
    signed = jnp.concatenate([a, -b])
    points = near_origin(jnp.concatenate([x.points, y.points]), signed != 0)
    unit = power_of_two(jnp.abs(points).max())
    points /= unit

    def along(line: jax.Array) -> jax.Array:
        spots = jnp.matmul(points, line / jnp.linalg.norm(line), precision="highest")
        spots, mass = jax.lax.sort((spots, signed), num_keys=1)
        # Each tail is summed from its own end, so that a wide gap there meets little rounding.
        from_left, from_right = jnp.cumsum(mass)[:-1], jax.lax.cumsum(mass, reverse=True)[1:]
        excess = jnp.where(jnp.cumsum(jnp.abs(mass))[:-1] < 1, from_left, from_right)
        return jnp.sum(jnp.abs(excess) * jnp.diff(spots))

    dim = points.shape[1]
    if dim == 1:
        return unit * along(jnp.ones(1, points.dtype))
    lines = jax.random.normal(key, (directions, dim), points.dtype)
    return unit * jax.lax.map(along, lines, batch_size=min(_BATCH, directions)).mean()
