"""An injected error, followed through the steps in W1."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import reasoning
from measureformer._base import generator
from measureformer.core import Measure
from measureformer.studies._latent_reasoning._recipe import MAX_DEPTH, Recipe
from measureformer.transport import w1

NOISE = 0.1  # of a latent vector's length
_FOLLOWED = MAX_DEPTH + 1


def errors(
    key: jax.Array, model: reasoning.Reasoner, recipe: Recipe, *, count: int
) -> dict[str, Any]:
    """Disturb the latent state after two steps, and measure its W1 from an undisturbed run.

    "noise" moves every slot a little. "wrong value" gives the first node after the leaves the
    latent vector that it has in a graph with other numbers. Distances are means over graphs, in
    units of a latent vector's length, from the injection on.
    """
    rng, task = generator(key), recipe.task
    graphs = task.sample(rng, count, nodes=recipe.nodes, max_depth=MAX_DEPTH)
    # Only the node's first operand changes, so its value does too.
    numbers, operand = graphs.numbers.copy(), graphs.parents[:, task.leaves, 0]
    numbers[np.arange(count), operand] += rng.integers(1, task.modulus, size=count)
    other = dataclasses.replace(graphs, numbers=numbers % task.modulus)

    empty = model.embed(jnp.asarray(graphs.states[:, 0]))
    clean = np.asarray(_path(model, graphs.tokens, graphs.slots, empty))
    altered = np.asarray(_path(model, other.tokens, other.slots, empty))
    length = np.sqrt(np.mean(np.sum(clean[2:] ** 2, axis=-1)))
    wrong = clean[2].copy()
    wrong[:, task.leaves] = altered[2, :, task.leaves]
    kick = rng.normal(size=wrong.shape)
    noisy = clean[2] + NOISE * length * kick / np.linalg.norm(kick, axis=-1, keepdims=True)

    def follow(latent: np.ndarray) -> np.ndarray:
        return np.asarray(_path(model, graphs.tokens, graphs.slots, latent.astype(clean.dtype)))

    reference = follow(clean[2]) / length
    return {
        name: np.mean(_distances(reference, follow(latent) / length), axis=1)
        for name, latent in (("noise", noisy), ("wrong value", wrong))
    }


@jax.jit
def _path(
    model: reasoning.Reasoner, tokens: jax.Array, slots: jax.Array, latent: jax.Array
) -> jax.Array:
    """The latent states from `latent` on, `[steps + 1, count, n, d]`."""

    def advance(latent: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        return jax.vmap(model.step)(tokens, slots, latent)[0], latent

    return jax.lax.scan(advance, latent, length=_FOLLOWED + 1)[1]


@jax.jit
@jax.vmap
@jax.vmap
def _distances(first: jax.Array, second: jax.Array) -> jax.Array:
    mu, nu = (Measure(points, positions=jnp.arange(len(points))) for points in (first, second))
    # Vectors have length about 1, so at this cost W1 is the mean distance between equal slots.
    return w1(mu, nu, method="exact", position_cost=10.0).value
