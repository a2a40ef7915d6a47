"""Reach the one attention inside a layer, to compress the tokens that it reads."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import kernels
from measureformer.core import Attention, Cross, Layer, Measure, Residual, Sum, Transformer
from measureformer.core._pointwise import Linear
from measureformer.core._pytree import static
from measureformer.probes._received import received
from measureformer.sampling._quantize import find_cells, merge

_COMPOSITES = (Transformer, Residual, Cross, Sum)


def readers(layer: Any) -> Iterator[Layer]:
    """Yield the parts of a layer that read the context, in order."""
    if type(layer) in _COMPOSITES:
        for child in layer.layers:
            yield from readers(child)
    elif layer._reads_context:
        yield layer


@jax.jit
def inputs(layer: Any, mu: Measure, queries: Measure) -> tuple[Measure, Measure]:
    """Return the context and the queries as they reach the layer's first attention."""
    while type(layer) in _COMPOSITES:
        first = next(i for i, child in enumerate(layer.layers) if child._reads_context)
        for child in () if type(layer) is Sum else layer.layers[:first]:
            mu, queries = mu if type(layer) is Cross else child(mu), child(mu, queries)
        layer = layer.layers[first]
    return mu, queries


def rewired(layer: Any, attention: Layer) -> Layer:
    """Return the layer with `attention` in place of its own, and handed the context as given."""
    if type(layer) not in _COMPOSITES:
        return attention if layer._reads_context else layer
    children = [rewired(child, attention) for child in layer.layers]
    if type(layer) is Sum:
        return Sum(*children)
    return Residual(Cross(*children)) if type(layer) is Residual else Cross(*children)


class Cached(Layer):
    """Attention to a measure of each head's own, whose atoms are a key and a value end to end."""

    query: Linear
    out: Linear
    heads: Measure
    scale: float | None = static(None)

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Attend to the stored keys, whatever `mu` is."""
        q = self.query._apply(x)
        k, v = jnp.split(self.heads.points.swapaxes(0, 1), [q.shape[2]], axis=2)
        return self.out._apply(kernels.attend(q, k, v, self.heads.log_weights, scale=self.scale))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Heads:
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
def read_heads(attention: Attention, mu: Measure, queries: Measure) -> Heads:
    """Project the context into each head."""
    q, k, v = attention._project(mu, queries.points, None)
    _, groups, dim = k.shape
    grouped = q.reshape(len(q), groups, -1, dim)
    moments = jnp.einsum("m,mgri,mgrj->gij", queries.weights, grouped, grouped)
    variances, axes = jnp.linalg.eigh(moments)
    features = jnp.einsum("ngi,gij,gj->gnj", k, axes, jnp.sqrt(jnp.maximum(variances, 0)))
    points = jnp.concatenate([k, v], axis=2).swapaxes(0, 1)
    atoms = jax.vmap(lambda points: Measure(points, log_weights=mu.log_weights))(points)
    return Heads(atoms, features, received(attention, mu, queries))
