"""Layers that act on each token alone."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from measureformer._base import require_sizes, static
from measureformer.core._atoms import as_floats
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "silu": jax.nn.silu,
    "tanh": jnp.tanh,
}


class Pointwise(Layer):
    """A layer that ignores its context. Subclasses write `_apply`."""

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Apply the layer to each row of `x`."""
        return self._apply(jnp.asarray(x))

    def _apply(self, x: jax.Array) -> jax.Array:
        raise NotImplementedError

    @property
    def _reads_context(self) -> bool:
        return False


class Linear(Pointwise, tag="linear"):
    """The affine map x ↦ x W + b.

    Args:
        weight: `[d, d']`, inputs first as in Flax. Inside `Attention` it is `[d, h, e]` or
            `[h, e, d]`.
        bias: The shape of one output, or None.
    """

    weight: jax.Array
    bias: jax.Array | None = None

    def __post_init__(self) -> None:
        weight, bias = as_weight(self.weight, "weight"), as_weight(self.bias, "bias")
        if weight.ndim < 2:
            raise ValueError(f"weight must have shape [d, d'], but got {weight.shape}.")
        if bias is not None and bias.shape not in (weight.shape[1:], weight.shape[-1:]):
            raise ValueError(
                f"A bias of shape {bias.shape} does not fit a weight of shape {weight.shape}, "
                "whose input axes come first."
            )
        self._assign(weight=weight, bias=bias)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        out_dim: int | None = None,
        bias: bool = True,
        dtype: Any = float,
    ) -> "Linear":
        """Draw weights of variance 1/`dim`, with a zero bias. `out_dim` defaults to `dim`."""
        out_dim = dim if out_dim is None else out_dim
        require_sizes(dim=dim, out_dim=out_dim)
        return random_linear(key, (dim,), (out_dim,), bias=bias, dtype=dtype)

    def _apply(self, x: jax.Array) -> jax.Array:
        axes = x.ndim - 1
        if not 0 < axes < self.weight.ndim or x.shape[1:] != self.weight.shape[:axes]:
            raise ValueError(
                f"Tokens of shape {x.shape} do not fit a weight of shape {self.weight.shape}; "
                f"this layer takes [n, {self.weight.shape[0]}]."
            )
        if len(x) == 1:  # XLA multiplies a vector faster than a matrix of one row
            y = jnp.tensordot(x[0], self.weight, axes)[None]
        else:
            y = jnp.tensordot(x, self.weight, axes)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias, y.shape)


class MLP(Pointwise, tag="mlp"):
    """The map x ↦ down(act(up(x))), or down(act(gate(x)) ⊙ up(x)) with a gate.

    Args:
        up: Into the hidden width.
        down: Out of it.
        activation: "relu", "gelu" (by erf), "gelu_tanh", "silu" or "tanh".
        gate: Shaped as `up`. With "silu" this gives SwiGLU.
    """

    up: Linear
    down: Linear
    activation: str = "relu"
    gate: Linear | None = None

    def __post_init__(self) -> None:
        if self.activation not in ACTIVATIONS:
            raise ValueError(
                f"Unknown activation {self.activation!r}; choose from {list(ACTIVATIONS)}."
            )
        gate = self.up if self.gate is None else self.gate
        require_linears(2, up=self.up, down=self.down, gate=gate)
        up, down = self.up.weight.shape, self.down.weight.shape
        if up[1] != down[0] or gate.weight.shape != up:
            raise ValueError(
                f"An MLP needs up and gate of shape [d, k] and down of shape [k, d'], but got "
                f"up {up}, gate {None if self.gate is None else gate.weight.shape}, down {down}."
            )

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        hidden: int | None = None,
        out_dim: int | None = None,
        activation: str = "relu",
        gated: bool = False,
        bias: bool = True,
        dtype: Any = float,
    ) -> "MLP":
        """Draw He-scaled weights. `hidden` defaults to 4 × `dim`, and `out_dim` to `dim`."""
        hidden = 4 * dim if hidden is None else hidden
        out_dim = dim if out_dim is None else out_dim
        require_sizes(dim=dim, hidden=hidden, out_dim=out_dim)
        up, down, gate = jax.random.split(key, 3)
        draw = functools.partial(random_linear, bias=bias, dtype=dtype)
        return cls(
            up=draw(up, (dim,), (hidden,), gain=2.0),
            down=draw(down, (hidden,), (out_dim,)),
            activation=activation,
            gate=draw(gate, (dim,), (hidden,)) if gated else None,
        )

    def _apply(self, x: jax.Array) -> jax.Array:
        activation = ACTIVATIONS[self.activation]
        if self.gate is None:
            return self.down._apply(activation(self.up._apply(x)))
        return self.down._apply(activation(self.gate._apply(x)) * self.up._apply(x))


class Norm(Pointwise, tag="norm"):
    """LayerNorm, x ↦ scale ⊙ Px / √(|Px|²/d + eps) + bias, where P centres the coordinates.

    Args:
        scale: `[d]`.
        bias: `[d]`, or None.
        eps: At 0 the map is discontinuous; it then sends Px = 0 to `bias`.
        rms: Skip the centring, which gives RMSNorm.
    """

    scale: jax.Array
    bias: jax.Array | None = None
    eps: float = static(1e-5)
    rms: bool = False

    def __post_init__(self) -> None:
        scale, bias = as_weight(self.scale, "scale"), as_weight(self.bias, "bias")
        if scale.ndim != 1 or (bias is not None and bias.shape != scale.shape):
            raise ValueError(
                f"scale and bias must both have shape [d], but got {scale.shape} "
                f"and {None if bias is None else bias.shape}."
            )
        if not 0 <= self.eps < math.inf:
            raise ValueError(f"eps must be finite and not negative, but got {self.eps}.")
        self._assign(scale=scale, bias=bias, eps=float(self.eps))

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        eps: float = 1e-5,
        rms: bool = False,
        bias: bool = True,
        dtype: Any = float,
    ) -> "Norm":
        """Return unit scale and zero bias. `key` is unused, and there to match the other layers."""
        require_sizes(dim=dim)
        return cls(jnp.ones(dim, dtype), jnp.zeros(dim, dtype) if bias else None, eps, rms)

    def _apply(self, x: jax.Array) -> jax.Array:
        if x.shape[1:] != self.scale.shape:
            raise ValueError(f"This norm takes tokens [n, {len(self.scale)}], not {x.shape}.")
        dtype = jnp.result_type(x, self.scale)
        x = x.astype(jnp.promote_types(dtype, jnp.float32))
        if not self.rms:
            x = x - x.mean(axis=1, keepdims=True)
        if self.eps == 0:
            # The map then ignores scale, and without one the squares stay in range.
            largest = jax.lax.stop_gradient(jnp.abs(x).max(axis=1, keepdims=True))
            x = x / jnp.where(largest == 0, 1, largest)
        variance = jnp.mean(x * x, axis=1, keepdims=True) + self.eps
        y = (x * jax.lax.rsqrt(jnp.where(variance == 0, 1, variance))).astype(dtype)
        y = y * self.scale[None]
        return y if self.bias is None else y + self.bias[None]


def random_linear(
    key: jax.Array,
    inputs: tuple[int, ...],
    outputs: tuple[int, ...],
    *,
    bias: bool,
    dtype: Any,
    gain: float = 1.0,
) -> Linear:
    """Draw a `Linear` with normal weights of variance `gain` / fan-in, and a zero bias."""
    weight = jax.random.normal(key, inputs + outputs, dtype) * math.sqrt(gain / math.prod(inputs))
    return Linear(weight, jnp.zeros(outputs, dtype) if bias else None)


def as_weight(values: Any, name: str) -> Any:
    """Return `values` as a trainable leaf: a float JAX array. None stays None."""
    return None if values is None else jnp.asarray(as_floats(values, name))


def require_linears(ndim: int, **linears: Any) -> None:
    """Raise unless each argument is a `Linear` whose weight has `ndim` axes."""
    for name, linear in linears.items():
        if not isinstance(linear, Linear):
            raise TypeError(
                f"{name} must be a Linear, but got {type(linear).__name__}. "
                "Wrap the array: mf.Linear(weight)."
            )
        if linear.weight.ndim != ndim:
            raise ValueError(f"{name} needs a weight with {ndim} axes, not {linear.weight.shape}.")
