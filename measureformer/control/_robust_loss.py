"""Wasserstein-robust training by gradient, for any model."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from measureformer._base import require_not_negative, require_sizes
from measureformer.control._ensemble import Ensemble
from measureformer.core import Measure

Loss = Callable[[Any, Any], jax.Array]


def robust_loss(loss: Loss, *, epsilon: float, steps: int = 5, box: float | None = None) -> Loss:
    """Return `loss` taken on the batch that `perturb` finds, for training with any optimizer.

    Minimizing it approximates the minimum of the largest risk over a W2 ball of radius `epsilon`
    around the inputs' law. It is a witnessed lower bound on that risk, and no certificate. A step
    costs about `steps` + 1 plain ones. Choose `epsilon` on held-out data, and compare with plain
    input noise, which can do as well.

    Args:
        loss: `loss(model, batch)`, a scalar mean over the batch.
        epsilon: As in `perturb`.
        steps: As in `perturb`.
        box: As in `perturb`.

    Examples:
        >>> def loss(w, batch):
        ...     x, y = batch
        ...     return jnp.mean((w * x - y) ** 2)
        >>> print(robust_loss(loss, epsilon=0.5)(1.0, (jnp.ones((4, 1)), 0.0)))
        2.25
    """
    _check(epsilon, steps, box)

    def robust(model: Any, batch: Any) -> jax.Array:
        return loss(model, perturb(loss, model, batch, epsilon=epsilon, steps=steps, box=box))

    return robust


def perturb(
    loss: Loss, model: Any, batch: Any, *, epsilon: float, steps: int = 5, box: float | None = None
) -> Any:
    """Move a batch's inputs to raise the loss, by projected gradient ascent in a W2 ball.

    All samples share one budget: the rms displacement of a token, over the whole batch and
    weighted by mass, is at most `epsilon`. Each step has length `epsilon` / 2. The displacement
    is a constant to `jax.grad`. Nothing moves where the gradient is zero or not finite.

    Args:
        loss: `loss(model, batch)`, a scalar.
        model: Passed to `loss` as it is.
        batch: An `Ensemble`, a tuple `(inputs, ...)`, a dict with the key "inputs", or inputs
            alone. Inputs are a float array `[..., d]`, a Measure or a stack. Nothing else moves.
        epsilon: The ball's radius.
        steps: The number of ascent steps.
        box: Keep every coordinate in [-box, box]; one that starts outside moves no farther out.

    Returns:
        A batch of the same form.
    """
    _check(epsilon, steps, box)
    x, masses, rebuild = _open(batch)
    start = jax.lax.stop_gradient(x)
    slope = jax.grad(lambda shift: loss(model, rebuild(start + shift)))

    def size(shift: jax.Array) -> jax.Array:
        return jnp.sqrt(jnp.sum(masses * shift**2))

    def ascend(_: int, shift: jax.Array) -> jax.Array:
        # The gradient in the W2 metric is the Euclidean one per unit of mass.
        direction = _ratio(jax.lax.stop_gradient(slope(shift)), masses)
        # A kink, such as that of |x| at 0, must not turn the whole batch to NaN.
        direction = jnp.where(jnp.isfinite(direction), direction, 0)
        # Scaling first keeps the squares of a tiny gradient from underflowing.
        direction = _ratio(direction, jnp.max(jnp.abs(direction)))
        shift = shift + epsilon / 2 * _ratio(direction, size(direction))
        shift = shift * jnp.minimum(1, _ratio(epsilon, size(shift)))
        if box is not None:
            shift = jnp.clip(shift, jnp.minimum(-box - start, 0), jnp.maximum(box - start, 0))
        return shift.astype(x.dtype)

    shift = jax.lax.fori_loop(0, steps, ascend, jnp.zeros_like(x))
    return rebuild(x + jax.lax.stop_gradient(shift))


def _ratio(numerator: Any, denominator: jax.Array) -> jax.Array:
    empty = denominator == 0
    return jnp.where(empty, 0, numerator / jnp.where(empty, 1, denominator))


def _open(batch: Any) -> tuple[jax.Array, jax.Array, Callable[[jax.Array], Any]]:
    """Return the input tokens, their masses in the batch, and a way to put new tokens in."""
    if isinstance(batch, Ensemble):
        masses = batch.weights[:, None, None] * batch.inputs.weights[..., None]
        inputs = batch.inputs
        return inputs.points, masses, lambda x: batch.replace(inputs=inputs.replace(points=x))
    if isinstance(batch, Measure):
        masses = batch.weights[..., None]
        return batch.points, masses / masses.sum(), lambda x: batch.replace(points=x)
    if isinstance(batch, tuple | list) and batch:
        tokens, masses, rebuild = _open(batch[0])
        make = getattr(batch, "_make", type(batch))
        return tokens, masses, lambda x: make([rebuild(x), *batch[1:]])
    if isinstance(batch, dict) and "inputs" in batch:
        tokens, masses, rebuild = _open(batch["inputs"])
        return tokens, masses, lambda x: batch | {"inputs": rebuild(x)}
    if not hasattr(batch, "dtype") or not jnp.issubdtype(batch.dtype, jnp.floating):
        raise TypeError(
            "The batch must be an Ensemble, a tuple (inputs, ...) or a dict with 'inputs', and "
            f"its inputs floats or measures, but got {getattr(batch, 'dtype', type(batch))}. "
            "For token ids, perturb their embeddings."
        )
    if batch.ndim < 2:
        raise ValueError(f"Inputs must have shape [..., d], but got {batch.shape}; add an axis.")
    tokens = jnp.asarray(batch)
    mass = jnp.asarray(1 / math.prod(batch.shape[:-1]), jnp.promote_types(tokens.dtype, "float32"))
    return tokens, mass, lambda x: x


def _check(epsilon: float, steps: int, box: float | None) -> None:
    require_not_negative(epsilon=epsilon, box=0 if box is None else box)
    require_sizes(steps=steps)
