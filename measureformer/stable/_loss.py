"""The loss that trains a classifier for its certificate."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import bounds
from measureformer._base import is_concrete, require_positive
from measureformer.core import Layer, Measure, require_measure
from measureformer.stable._numbers import widest


def margin_loss(
    model: Layer, mu: Measure, label: Any, *, margin: float, temperature: float | None = None
) -> jax.Array:
    """Return a smooth form of how far the certified margin of `label` falls short of `margin`.

    Let rₖ be the label's lead over class k, divided by that lead's proven constant: the W1 distance
    within which k cannot overtake it. The loss is a length,

        T log(1 + Σₖ exp((`margin` - rₖ) / T)).

    Its gradient passes through the constant too, so a layer grows steep only if that pays.

    Args:
        model: A classifier with a global constant, such as one that ends in `Potentials` and
            `MaxMin`.
        mu: One cloud. Use `jax.vmap` for a batch.
        label: Its class, counted from 0.
        margin: The W1 distance to aim for. A larger one trades accuracy for certified margin.
        temperature: T; half of `margin` by default.

    Returns:
        The loss. Under a trace it is NaN if the label is out of range or the model has no finite
        constant; otherwise those raise.

    Examples:
        >>> from measureformer.core import Linear, Pool, Transformer
        >>> sign_of_mean = Transformer(Pool(), Linear([[1.0, -1.0]]))
        >>> loss = margin_loss(sign_of_mean, Measure([1.0, 3.0]), 0, margin=5.0, temperature=0.1)
        >>> round(float(loss), 3)
        3.0
    """
    require_positive(margin=margin)
    temperature = margin / 2 if temperature is None else temperature
    require_positive(temperature=temperature)
    scores = certified_scores(model, mu)
    if jnp.ndim(label) or not jnp.issubdtype(jnp.result_type(label), jnp.integer):
        raise TypeError(f"label must be one integer, but got {label!r}. Use jax.vmap for a batch.")
    is_class = (label >= 0) & (label < len(scores))
    if len(scores) < 2 or (is_concrete(is_class) and not is_class):
        raise ValueError(
            f"The model gives {len(scores)} logits, and the label is {label}. It needs two or "
            "more, and labels counted from 0."
        )
    return shortfall(scores, label, margin, temperature) * jnp.where(is_class, 1, jnp.nan)


def certified_scores(model: Layer, mu: Measure) -> jax.Array:
    """Return the logits in units of W1, so that each lead is a certified margin."""
    require_measure(mu)
    log_constant = bounds.log_w1_constant(model, mu, None, math.inf, of_lead=True)
    if is_concrete(log_constant) and log_constant == math.inf:
        raise ValueError(
            "The model's logits have no global W1 constant, so there is no margin to train. Build "
            "it from the layers of `stable` without a causal mask, and pool its tokens."
        )
    # A constant of 0 belongs to a model that ignores its input, from which training can start.
    unit = jnp.exp(-jnp.where(log_constant == -math.inf, 0, log_constant))
    logits = bounds.logits(model, mu)
    return logits.astype(widest(logits)) * jnp.where(log_constant < math.inf, unit, jnp.nan)


def shortfall(scores: jax.Array, label: Any, margin: Any, temperature: Any) -> jax.Array:
    """Return the loss of `margin_loss` from the certified scores."""
    excess = (margin - (scores[label] - scores)) / temperature
    return temperature * jax.nn.logsumexp(jnp.where(jnp.arange(len(scores)) == label, 0, excess))
