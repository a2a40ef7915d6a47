"""The constant of a step x - ∫ F(x - y) dμ(y), where F is odd and -push ⪯ F' ⪯ pull.

Self-attention multiplies the cost of a coupling by at most the largest |u - Mu| + |Mu|, over unit
vectors u and such matrices M. Mu fills a ball, so that is the major axis of the least ellipsoid
with foci 0 and u that holds the ball. The two touch on a ring or at an end of the axis.
"""

import jax
import jax.numpy as jnp

from measureformer.stable._numbers import share_within


def step_constant(push: jax.Array, pull: jax.Array) -> jax.Array:
    """Return the constant in self-attention."""
    centre, radius = (pull - push) / 2, (pull + push) / 2
    on_ring = _touch_on_a_ring(centre, radius)
    room = jnp.where(on_ring, centre * (1 - centre), 1)
    at_an_end = jnp.maximum(2 * pull - 1, 1 + 2 * push)
    return jnp.where(on_ring, jnp.hypot(1, radius * jax.lax.rsqrt(room)), at_an_end)


def step_share(push: jax.Array, pull: jax.Array, budget: float) -> jax.Array:
    """Return the largest share of the step, up to all of it, whose constant is within `budget`."""
    ends = jnp.minimum(share_within(pull, (budget + 1) / 2), share_within(push, (budget - 1) / 2))
    # The ends are necessary conditions, and they leave a step whose squares are in range.
    centre, radius = ends * (pull - push) / 2, ends * (pull + push) / 2
    excess = budget**2 - 1
    divisor = radius**2 + excess * centre**2
    share = excess * centre / jnp.where(divisor > 0, divisor, 1)
    binds = (share > 0) & (share < 1) & _touch_on_a_ring(share * centre, share * radius)
    return ends * jnp.where(binds, share, 1)


def _touch_on_a_ring(centre: jax.Array, radius: jax.Array) -> jax.Array:
    return radius * abs(2 * centre - 1) < 2 * centre * (1 - centre)
