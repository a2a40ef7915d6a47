"""The constant of a step x - ∫ F(x - y) dμ(y), where F is odd and -push ⪯ F' ⪯ pull.

Self-attention multiplies the cost of a coupling by at most the largest |u - Mu| + |Mu|, over unit
vectors u and such matrices M. Mu fills a ball, so that is the major axis of the least ellipsoid
with foci 0 and u that holds the ball. The two touch on a ring or at an end of the axis.
"""

import jax
import jax.numpy as jnp

from measureformer.stable._numbers import larger, share_within, smaller


def step_constant(push: jax.Array, pull: jax.Array) -> jax.Array:
    """Return the constant in self-attention."""
    radius, tilt = _ball(push, pull)
    on_ring = _touch_on_a_ring(radius, tilt)
    excess = jnp.where(on_ring, radius, 0) / jnp.where(on_ring, tilt * (1 - tilt * radius), 1)
    return jnp.where(on_ring, jnp.sqrt(1 + excess), larger(2 * pull - 1, 1 + 2 * push))


def step_share(push: jax.Array, pull: jax.Array, budget: float) -> jax.Array:
    """Return the largest share of the step, up to all of it, whose constant is within `budget`."""
    radius, tilt = _ball(push, pull)
    lean = jnp.where(tilt > 0, tilt, 1)  # Otherwise there is no ring.
    ring = (budget - 1) * lean / (1 / (budget + 1) + (budget - 1) * lean**2)
    ends = smaller(share_within(pull, (budget + 1) / 2), share_within(push, (budget - 1) / 2))
    return jnp.where(_touch_on_a_ring(ring, tilt), share_within(radius, ring), ends)


def _ball(push: jax.Array, pull: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the ball's radius, and its centre over that radius."""
    total = push + pull
    is_idle = total < 1e-15  # The ends then decide, and the tilt's derivative would overflow.
    return total / 2, jnp.where(is_idle, 0, (pull - push) / jnp.where(is_idle, 1, total))


def _touch_on_a_ring(radius: jax.Array, tilt: jax.Array) -> jax.Array:
    return abs(2 * tilt * radius - 1) < 2 * tilt * (1 - tilt * radius)
