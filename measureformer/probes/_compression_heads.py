"""The context as each head of an attention sees it, to be compressed head by head."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from measureformer import kernels
from measureformer.core import Attention, Layer, Measure
from measureformer.sampling import find_clusters as find_cells
from measureformer.sampling import merge_clusters as merge


class Cached(Layer):
    """Attention to a measure of each head's own, whose atoms are a key and a value end to end."""

    attention: Attention
    heads: Measure

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Attend to the stored keys, whatever `mu` is."""
        q = self.attention._queries(x)
        k, v = jnp.split(self.heads.points.swapaxes(0, 1), [q.shape[2]], axis=2)
        mixed = kernels.attend(q, k, v, self.heads.log_weights, scale=self.attention.scale)
        return self.attention.out._apply(mixed)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadMeasures:
    """The context as each of the g key heads sees it.

    Attributes:
        atoms: A stack of g measures, on keys and values end to end.
        features: `[g, n, e]`. The distance between two rows is the root mean square, over the
            queries, of the difference between the two keys' scores.
        received: The attention that each token receives, `[g, n]`.
    """

    atoms: Measure
    features: jax.Array
    received: jax.Array

    @functools.partial(jax.jit, static_argnames="capacity")
    def quantize(self, key: jax.Array, keep: jax.Array, size: int, capacity: int) -> Measure:
        """Quantize each head apart, keeping the atoms `keep[g]`."""

        def one(key: jax.Array, mu: Measure, features: jax.Array, keep: jax.Array) -> Measure:
            cells = find_cells(key, features, mu.log_weights, keep, size, capacity)
            return merge(mu, cells, capacity)

        return jax.vmap(one)(jax.random.split(key, len(keep)), self.atoms, self.features, keep)


@jax.jit
def received(attention: Attention, mu: Measure, queries: Measure) -> jax.Array:
    """Return `[g, n]`: each token's mean share over the queries, summed over a group's heads."""
    attention = attention.replace(backend="auto")
    q, k, _ = attention._project(mu, queries.points, queries.positions)

    def total(marks: jax.Array) -> jax.Array:
        return queries.weights @ attention._attend(q, k, marks, mu, queries.positions).sum((1, 2))

    # A value's gradient is the attention that it receives, and needs no array of all the pairs.
    return jax.grad(total)(jnp.zeros((*k.shape[:2], 1), k.dtype))[..., 0].T


@jax.jit
def read_heads(attention: Attention, mu: Measure, queries: Measure) -> HeadMeasures:
    """Project the context into each head."""
    q, k, v = attention._project(mu, queries.points, None)
    _, groups, dim = k.shape
    grouped = q.reshape(len(q), groups, -1, dim)
    moments = jnp.einsum("m,mgri,mgrj->gij", queries.weights, grouped, grouped)
    variances, axes = jnp.linalg.eigh(moments)
    features = jnp.einsum("ngi,gij,gj->gnj", k, axes, jnp.sqrt(jnp.maximum(variances, 0)))
    points = jnp.concatenate([k, v], axis=2).swapaxes(0, 1)
    atoms = jax.vmap(lambda points: Measure(points, log_weights=mu.log_weights))(points)
    return HeadMeasures(atoms, features, received(attention, mu, queries))
