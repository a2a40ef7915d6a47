"""Flax modules as layers, and layers as Flax modules. Flax is imported on first use."""

import importlib
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from measureformer.core import Layer

if TYPE_CHECKING:
    from flax import nnx


def from_flax(module: Any, params: Any = None) -> Layer:
    """Convert an NNX or Linen module to a layer with the same outputs on uniform weights.

    Attention becomes `Attention`, a dense module `Linear`, and `LayerNorm` or `RMSNorm` a `Norm`.
    `Sequential` becomes a `Transformer`, in which dense, activation, dense is an `MLP`. A module
    made by `to_flax` gives its layer back, with its present weights. Dropout is left out, as at
    inference. Flax takes masks at each call, so for a causal one use `.replace(causal=True)`.

    A warning names whatever else differs: a `dtype` that rounds, dropout that is switched on, or
    shared weights, which become separate copies.

    Args:
        module: The module.
        params: For Linen, what `module.init` returned, or its "params". A bound module needs none.

    Raises:
        TypeError: For a module of another kind.
        ValueError: Names an option that changes the mathematics, such as `normalize_qk`.

    Examples:
        >>> from flax import nnx
        >>> from_flax(nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
        Norm(scale=float32[4], eps=1e-06, rms=True)
    """
    _require_flax()
    from measureformer.io._from_flax import convert

    return convert(module, params)


def to_flax(layer: Layer) -> "nnx.Module":
    """Wrap a layer as an NNX module, whose `nnx.Param`s are the layer's weights.

    Call it as `module(x, *, context=None, weights=None, positions=None, context_positions=None)`.
    `x` is `[..., n, d]` with any batch axes, and attends to `context`, or else to itself.
    `weights` are the context's masses, `[..., n]`, and may be a boolean padding mask. Over a row of
    padding alone, attention averages to zero. Positions are `[..., n]` or `[..., n, k]`, and row
    numbers by default. A `Measure` as `x` gives a `Measure`.

    Examples:
        >>> import jax.numpy as jnp
        >>> from measureformer.core import Linear
        >>> to_flax(Linear(jnp.ones((3, 2))))(jnp.ones((8, 5, 3))).shape
        (8, 5, 2)
    """
    _require_flax()
    from measureformer.io._to_flax import LayerModule

    if not isinstance(layer, Layer):
        raise TypeError(
            f"to_flax takes a Layer, but got {type(layer).__name__}. Of a TokenModel, pass .body."
        )
    return LayerModule(layer)


def _require_flax() -> None:
    """Flax reads JAX's private modules, so a new JAX can break it for a while."""
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"flax {version('flax')} fails to import under jax {version('jax')}: {error}. Upgrade "
            "flax, or until it catches up use an earlier jax, as in pip install 'jax<0.12'. Only "
            "from_flax and to_flax need it."
        ) from error
