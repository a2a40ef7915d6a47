"""How much attention each token receives."""

import jax
import jax.numpy as jnp

from measureformer.core import Attention, Measure


@jax.jit
def received(attention: Attention, mu: Measure, queries: Measure) -> jax.Array:
    """Return `[g, n]`: each token's mean share over the queries, summed over a group's heads."""
    attention = attention.replace(backend="auto")
    q, k, _ = attention._project(mu, queries.points, queries.positions)

    def total(marks: jax.Array) -> jax.Array:
        return queries.weights @ attention._attend(q, k, marks, mu, queries.positions).sum((1, 2))

    # A value's gradient is the attention that it receives, and needs no array of all the pairs.
    return jax.grad(total)(jnp.zeros((*k.shape[:2], 1), k.dtype))[..., 0].T
