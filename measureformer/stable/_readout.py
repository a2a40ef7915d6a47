"""From a cloud to logits, each of which has the W1 constant 1 for all values of the weights."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from measureformer._base import require_sizes, static
from measureformer.bounds import Constants, EntryConstants
from measureformer.core import Layer, Measure, Pointwise, as_weight, require_measure, weighted_sum
from measureformer.stable._numbers import as_length, length, widest

# Offsets are cut off at this many temperatures, so that their exponentials fit float32.
_REACH = 35.0
_TIP = 0.1  # temperatures, over which the tip of each cone is rounded


class Potentials(Layer, tag="potentials"):
    """Give every query the integrals of J functions of slope at most 1: a pooled token.

    Each function is a soft minimum of cones, which stand on K shared anchors z:

        φⱼ(y) = -τ log Σₖ exp(-(|y - zₖ| + Bₖⱼ) / τ),      Γ(μ, x)ⱼ = ∫ φⱼ dμ + cⱼ.

    Optimal transport's own potentials have that form. By Kantorovich duality **each entry moves by
    at most W1**. The whole vector can move √J times as far, so follow the layer with `MaxMin`,
    which keeps the smaller constant. Each cone's tip is rounded over τ/10.

    Args:
        anchors: z, `[K, d]`.
        offsets: B, `[K, J]`. Those beyond ±35τ act as ±35τ.
        bias: c, `[J]`.
        temperature: τ, a length in the points' unit.

    Examples:
        >>> distance_to_3 = Potentials([[3.0]], [[0.0]], [0.0], temperature=0.01)
        >>> round(distance_to_3(Measure([1.0, 7.0])).points[0].item(), 3)
        3.0
    """

    anchors: jax.Array
    offsets: jax.Array
    bias: jax.Array
    temperature: float = static(0.1)

    def __post_init__(self) -> None:
        anchors, offsets, bias = (as_weight(getattr(self, n), n) for n in self._data_fields)
        if (anchors.ndim, bias.ndim) != (2, 1) or offsets.shape != (len(anchors), len(bias)):
            raise ValueError(
                "Potentials needs anchors [K, d], offsets [K, J] and bias [J], but got "
                f"{anchors.shape}, {offsets.shape} and {bias.shape}."
            )
        require_sizes(anchors=len(anchors), potentials=len(bias))
        temperature = as_length(self.temperature, "temperature")
        self._assign(anchors=anchors, offsets=offsets, bias=bias, temperature=temperature)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        out_dim: int = 64,
        anchors: int = 64,
        temperature: float = 0.1,
        dtype: Any = float,
    ) -> "Potentials":
        """Draw standard normal anchors, and offsets of about one temperature.

        That suits points of about unit size. `train_classifier` takes both from the data.
        """
        require_sizes(dim=dim, out_dim=out_dim, anchors=anchors)
        temperature, (first, second) = as_length(temperature, "temperature"), jax.random.split(key)
        return cls(
            jax.random.normal(first, (anchors, dim), dtype),
            temperature * jax.random.normal(second, (anchors, out_dim), dtype),
            jnp.zeros(out_dim, dtype),
            temperature,
        )

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Return the integrals, once for each query."""
        require_measure(mu)
        if mu.points.shape[1] != self.anchors.shape[1]:
            raise ValueError(
                f"These potentials take tokens [n, {self.anchors.shape[1]}], not {mu.points.shape}."
            )
        # Unlike `expect`, this computes φ only once for a batch of measures on the same points.
        pooled = weighted_sum(mu.weights, self._values(mu.points)) + self.bias
        pooled = pooled.astype(jnp.result_type(mu.points, self.anchors))
        return jnp.broadcast_to(pooled[None], (len(x), len(pooled)))

    def _values(self, points: jax.Array) -> jax.Array:
        """Return φ at each point, by one matrix product."""
        dtype, temperature = widest(self, points), self.temperature
        gaps = points.astype(dtype).T[:, :, None] - self.anchors.T[:, None]
        unit = jax.lax.stop_gradient(abs(gaps).max(axis=0)) + temperature  # keeps squares in range
        squares = jnp.sum((gaps / unit[None]) ** 2, axis=0) + (_TIP * temperature / unit) ** 2
        cones = unit * jnp.sqrt(squares)
        nearest = jax.lax.stop_gradient(cones.min(axis=1, keepdims=True))
        shares = jnp.exp(-jnp.clip(self.offsets.astype(dtype) / temperature, -_REACH, _REACH))
        sums = jnp.matmul(jnp.exp((nearest - cones) / temperature), shares, precision="highest")
        return nearest - temperature * jnp.log(sums)

    def global_constants(self) -> Constants:
        """Return the layer's proven constants."""
        # The terms count in full, so that the certificates allow for rounding if they cancel.
        at_origin = abs(self._values(jnp.zeros_like(self.anchors[:1]))[0]) + abs(self.bias)
        return EntryConstants(
            queries=0.0,
            context=math.sqrt(len(self.bias)),
            offset=length(at_origin),
            entries=len(self.bias),
            entry_queries=0.0,
            entry_context=1.0,
        )


class MaxMin(Pointwise, tag="max-min"):
    """Give each class a soft maximum of soft minima of its own share of a token's entries.

    With the entries arranged as `[classes, maxima, minima]`,

        Γ(x)_y = θ log Σᵣ 1 / Σₛ exp(-x_yrs / θ).

    No logit moves further than the entry that moves most. After `Potentials`, a label is therefore
    proven to stay while W1 is under half of its lead. The layer has no weights.

    Args:
        classes: The number of logits.
        maxima: The number of alternatives in each class.
        minima: The number of entries that each alternative needs to be high.
        temperature: θ, in the entries' unit.

    Examples:
        >>> head = MaxMin(classes=1, maxima=2, minima=2, temperature=0.01)
        >>> round(head(Measure([[1.0, 9.0, 3.0, 4.0]])).points.item(), 3)
        3.0
    """

    classes: int
    maxima: int
    minima: int
    temperature: float = static(0.02)

    def __post_init__(self) -> None:
        sizes = {"classes": self.classes, "maxima": self.maxima, "minima": self.minima}
        require_sizes(**sizes)
        self._assign(**{name: int(size) for name, size in sizes.items()})
        self._assign(temperature=as_length(self.temperature, "temperature"))

    @classmethod
    def init(
        cls, key: jax.Array, *, dim: int, classes: int, minima: int = 4, temperature: float = 0.02
    ) -> "MaxMin":
        """Share `dim` entries among the classes. `key` is unused, and there to match the others."""
        require_sizes(dim=dim, classes=classes, minima=minima)
        if dim % (classes * minima):
            raise ValueError(
                f"dim must be a multiple of classes × minima = {classes * minima}, but is {dim}."
            )
        return cls(classes, dim // (classes * minima), minima, temperature)

    def _apply(self, x: jax.Array) -> jax.Array:
        shape = self.classes, self.maxima, self.minima
        if x.shape[1:] != (math.prod(shape),):
            raise ValueError(f"This head takes tokens [n, {math.prod(shape)}], not {x.shape}.")
        entries = x.astype(widest(x)).reshape(len(x), *shape)
        return self._soft_max(-self._soft_max(-entries)).astype(jnp.result_type(x, 0.0))

    def _soft_max(self, x: jax.Array) -> jax.Array:
        top = jax.lax.stop_gradient(x.max(axis=-1, keepdims=True))
        return top[..., 0] + self.temperature * jnp.log(
            jnp.exp((x - top) / self.temperature).sum(axis=-1)
        )

    def global_constants(self) -> Constants:
        """Return the layer's proven constants."""
        at_origin = self.temperature * abs(math.log(self.maxima / self.minima))
        return EntryConstants(
            queries=1.0,
            context=0.0,
            offset=math.sqrt(self.classes) * at_origin,
            entries=self.classes,
            entry_queries=1.0,
            entry_context=0.0,
        )
