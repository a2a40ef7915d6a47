"""Holding a layer under a stated constant, whatever its weights become."""

from typing import Any

import jax
import jax.numpy as jnp

from measureformer import bounds
from measureformer._base import require_positive, static
from measureformer.core import MLP, Layer, Linear, Measure
from measureformer.stable._attention import GaussianAttention
from measureformer.stable._centre import Centre
from measureformer.stable._numbers import length, share_within, spectral_bound, widest

# This share of the budget is left for rounding, so that the bound that is reported is within it.
_SPARE = 1e-5


class Capped(Layer, tag="capped"):
    """A layer that is scaled down as far as it takes to keep its W1 constant within a budget.

    The scaling is part of the model, so any optimiser can train it, with no projection. A matrix's
    norm is bounded from above by Gram iteration, to within 0.7% up to rank 1,024. The more usual
    power iteration would bound it from below, and so prove nothing.

    Args:
        layer: A `Linear`, an `MLP` without a gate, a `GaussianAttention` or a `Centre`. Its last
            weight, its steps or its strength are scaled.
        budget: The constant in self-attention. A layer that includes a skip needs at least 1.

    Examples:
        >>> import math
        >>> layer = Capped(MLP.init(jax.random.key(0), dim=8), budget=0.5)
        >>> round(math.exp(bounds.log_lipschitz(layer, radius=math.inf)), 3)
        0.5
    """

    layer: Layer
    budget: float = static(1.0)

    def __post_init__(self) -> None:
        layer: Any = self.layer
        is_linear = type(layer) is Linear and layer.weight.ndim == 2
        is_mlp = type(layer) is MLP and layer.gate is None
        if not (is_linear or is_mlp or type(layer) in (GaussianAttention, Centre)):
            raise TypeError(
                "Capped takes a Linear, an MLP without a gate, a GaussianAttention or a Centre, "
                f"but got {layer!r:.200}. In a chain, cap each layer: the budgets multiply."
            )
        require_positive(budget=self.budget)
        if self.budget < getattr(layer, "_least_constant", 0):
            raise ValueError(
                f"{type(layer).__name__} includes a skip, so its constant is at least 1, but the "
                f"budget is {self.budget}. Raise it, or follow the layer with a capped Linear."
            )
        self._assign(budget=float(self.budget))

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Apply the scaled layer."""
        context = mu.points if self._reads_context else x
        dtype = jnp.result_type(x, context, *jax.tree.leaves(self))
        with jax.default_matmul_precision("highest"):
            return self._scaled().at(mu, x, positions).astype(dtype)

    def global_constants(self) -> bounds.Constants:
        """Return the scaled layer's proven constants."""
        layer = self._scaled()
        if not isinstance(layer, Linear | MLP):
            return layer.global_constants()
        first = layer if isinstance(layer, Linear) else layer.up
        offset = length(layer._apply(jnp.zeros((1, len(first.weight)), widest(layer))))
        return bounds.Constants(_steepest(layer), 0.0, offset=offset)

    def _scaled(self) -> Any:
        """Scale in float32 or wider, since rounding to bfloat16 could break the budget."""
        layer: Any = jax.tree.map(lambda leaf: leaf.astype(widest(self)), self.layer)
        budget = max(self.budget * (1 - _SPARE), getattr(layer, "_least_constant", 0))
        if not isinstance(layer, Linear | MLP):
            return layer._within(budget)
        last = layer if isinstance(layer, Linear) else layer.down
        last = last.replace(weight=last.weight * share_within(_steepest(layer), budget))
        return last if isinstance(layer, Linear) else layer.replace(down=last)

    @property
    def _reads_context(self) -> bool:
        return self.layer._reads_context


def _steepest(layer: Linear | MLP) -> jax.Array:
    if isinstance(layer, Linear):
        return spectral_bound(layer.weight)
    return (
        _steepest(layer.up) * bounds.ACTIVATIONS[layer.activation].steepest * _steepest(layer.down)
    )
