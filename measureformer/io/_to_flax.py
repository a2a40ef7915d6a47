"""The NNX module that holds a layer."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from measureformer._base import is_concrete
from measureformer.core import Layer, Measure


class LayerModule(nnx.Module):
    """A layer, with each weight a parameter named by its path. See `to_flax`."""

    def __init__(self, layer: Layer) -> None:
        leaves, structure = jax.tree.flatten_with_path(layer)
        self.structure = nnx.static(structure)
        self.names = tuple(jax.tree_util.keystr(path).removeprefix(".") for path, _ in leaves)
        variables = [_variable(leaf) for _, leaf in leaves]
        self.params = nnx.Dict(dict(zip(self.names, variables, strict=True)))

    @property
    def layer(self) -> Layer:
        """The layer, with the weights as they are now."""
        return jax.tree.unflatten(self.structure, [self.params[name][...] for name in self.names])

    def __call__(
        self,
        x: Any,
        *,
        context: Any = None,
        weights: Any = None,
        positions: Any = None,
        context_positions: Any = None,
    ) -> Any:
        """Move the tokens `x`, `[..., n, d]`."""
        if isinstance(x, Measure):
            if not (weights is positions is context_positions is None):
                raise ValueError("A Measure carries its weights and positions; pass them there.")
            return self.layer(x) if context is None else self.layer(context, x)
        if context is None and context_positions is not None:
            raise ValueError("Got context_positions but no context; pass positions instead.")
        batch = jnp.shape(x)[:-2]
        if context is None:
            mu, queries = _measures(batch, x, weights, positions), None
        else:
            mu = _measures(batch, context, weights, context_positions)
            queries = _measures(batch, x, None, positions)
        apply = self.layer.__call__
        for _ in batch:
            apply = jax.vmap(apply)
        return apply(mu, queries).points


def _variable(leaf: Any) -> nnx.Variable:
    # Flax may donate a parameter's buffer, and the layer it came from must outlive that.
    array = jnp.array(leaf, copy=True)
    return nnx.Param(array) if jnp.issubdtype(array.dtype, jnp.floating) else nnx.Variable(array)


def _measures(batch: tuple[int, ...], points: Any, weights: Any, positions: Any) -> Measure:
    """Return a stack of measures with the given batch axes."""
    points = jnp.asarray(points)
    if points.ndim < 2:
        raise ValueError(f"Tokens must have shape [..., n, d], but got {points.shape}.")
    n = points.shape[-2]
    positions = jnp.arange(n) if positions is None else jnp.asarray(positions)
    columns = positions.shape[-1:] if positions.ndim == len(batch) + 2 else ()
    points = _broadcast(points, (*batch, *points.shape[-2:]), "context")
    positions = _broadcast(positions, (*batch, n, *columns), "positions")
    if weights is not None:
        weights = _broadcast(_masses(weights), (*batch, n), "weights")
    build = _measure
    for _ in batch:
        build = jax.vmap(build)
    return build(points, weights, positions)


def _measure(points: jax.Array, weights: Any, positions: jax.Array) -> Measure:
    if weights is None:
        return Measure(points, positions=positions)
    # Padding alone cannot be normalised, and its NaN would reach every weight's gradient.
    empty = (weights == 0).all()
    points = jnp.where(empty & ~jnp.isfinite(points), 0, points)
    mu = Measure(points, jnp.where(empty, jnp.ones_like(weights), weights), positions=positions)
    return mu.replace(log_weights=jnp.where(empty, -jnp.inf, mu.log_weights))


def _masses(weights: Any) -> jax.Array:
    """Check weights while they can be read, since `Measure` sees a batch only under `vmap`."""
    if not is_concrete(weights) or np.asarray(weights).dtype == bool:
        return jnp.asarray(weights)
    masses = np.atleast_1d(np.asarray(weights, np.float64))
    if not (np.isfinite(masses) & (masses >= 0)).all():
        raise ValueError("weights must be finite and not negative. Use 0 or False for padding.")
    # Without this, a row of tiny masses would round to a row of padding.
    largest = masses.max(axis=-1, keepdims=True, initial=0)
    return jnp.asarray(masses / np.where(largest > 0, largest, 1))


def _broadcast(array: jax.Array, shape: tuple[int, ...], name: str) -> jax.Array:
    try:
        return jnp.broadcast_to(array, shape)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{name} must broadcast to {shape}, but got {array.shape}.") from error
