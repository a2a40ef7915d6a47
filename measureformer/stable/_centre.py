"""The layer that takes away a cloud's mean."""

from typing import Any, Self

import jax
import jax.numpy as jnp

from measureformer.bounds import Constants
from measureformer.core import Layer, Measure, as_weight, require_measure
from measureformer.stable._numbers import share_within, widest


class Centre(Layer, tag="stable-centre"):
    """The map x ↦ x - η ∫ y dμ(y), whose constant is 1 + |η|.

    At η = 1 a model that follows it ignores where the cloud lies. Tied Gaussian attention cannot
    do that, since it moves with the cloud.

    Args:
        strength: η, one number.

    Examples:
        >>> print(Centre(1.0)(Measure([1.0, 3.0])).points.ravel())
        [-1.  1.]
    """

    strength: jax.Array

    def __post_init__(self) -> None:
        strength = as_weight(self.strength, "strength")
        if strength.ndim:
            raise ValueError(f"strength must be one number, but has shape {strength.shape}.")
        self._assign(strength=strength)

    @classmethod
    def init(
        cls, key: jax.Array, *, dim: int, strength: float = 1.0, dtype: Any = float
    ) -> "Centre":
        """Return the layer. `key` and `dim` are unused, and there to match the other layers."""
        return cls(jnp.asarray(strength, dtype))

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Take a share of the context's mean from each query."""
        require_measure(mu)
        x = jnp.asarray(x)
        if x.shape[1:] != mu.points.shape[1:]:
            raise ValueError(
                f"Centre needs queries of the context's dimension, but got {x.shape} and "
                f"{mu.points.shape}."
            )
        centred = x - self.strength * mu.expect(lambda y: y)[None]
        return centred.astype(jnp.result_type(x, mu.points, self.strength))

    def global_constants(self) -> Constants:
        """Return the layer's proven constants."""
        return Constants(1.0, abs(self.strength.astype(widest(self))), offset=0.0)

    def _within(self, budget: float) -> Self:
        strength = self.strength.astype(widest(self))
        return self.replace(strength=strength * share_within(abs(strength), budget - 1))

    @property
    def _least_constant(self) -> float:
        return 1.0
