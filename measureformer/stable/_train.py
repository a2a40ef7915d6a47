"""From labelled clouds to a certified classifier, with every length taken from the data."""

import functools
import math
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import training
from measureformer._base import generator, require_positive, require_sizes
from measureformer.core import Layer, Measure, Transformer, walk
from measureformer.stable._examples import Examples
from measureformer.stable._loss import certified_scores, shortfall
from measureformer.stable._readout import MaxMin, Potentials

# Lengths are in units of the spread: the atoms' root mean square distance from their mean.
_CONE_TEMPERATURE, _HEAD_TEMPERATURE, _RATE, _JITTER = 0.033, 0.006, 0.012, 0.07
_AMBITION = 0.45  # without a margin, the share of the batch's mean margin to aim for


class _Weights(NamedTuple):
    """What is trained. In the data's own frame, one learning rate suits any unit."""

    body: tuple[Layer, ...]
    anchors: jax.Array
    offsets: jax.Array
    bias: jax.Array


class _Frame(NamedTuple):
    """Where the atoms that reach the potentials lie, and how widely.

    Their mean is given from the body's image of the input's mean. So the anchors follow if training
    shifts all the clouds, as a change in a `Centre` does.
    """

    input_mean: Measure
    shift: np.ndarray
    spread: float

    def potentials(self, weights: _Weights) -> Potentials:
        """Return the layer in the data's unit."""
        anchors, offsets, bias = (self.spread * array for array in weights[1:])
        origin = Transformer(*weights.body)(self.input_mean).points + self.shift[None]
        return Potentials(origin + anchors, offsets, bias, self.spread * _CONE_TEMPERATURE)


def train_classifier(
    key: jax.Array,
    clouds: Sequence[Measure],
    labels: Any,
    *,
    margin: float | None = None,
    body: Layer | None = None,
    anchors: int = 128,
    maxima: int = 8,
    minima: int = 4,
    steps: int = 1500,
    batch_size: int | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> training.Fit:
    """Train a classifier of clouds for its certified margin in W1.

    The model is `Transformer(Potentials, MaxMin)`, so each logit has the constant 1. It is trained
    by Adam on `margin_loss`. Every length is in proportion to the clouds' spread, so the points may
    be in any unit. Coordinates are not scaled one by one, since that would change what W1 means.

    Training is several times quicker if the clouds share their points, as pictures do. A cloud of
    over 512 atoms, or three times the median number, is otherwise sampled afresh for each batch.

    Args:
        key: A random key.
        clouds: Measures of one dimension and of any sizes. Their positions are ignored.
        labels: An integer for each cloud. Every number from 0 to the largest must occur.
        margin: The W1 distance to aim for. A larger one trades accuracy for certified margin. By
            default it follows the model, at a little under half of the mean margin reached so far.
        body: Layers with a global constant, such as `Centre` or `GaussianAttention`, that go before
            the potentials and are trained with them. Their constant divides the margin.
        anchors: The number of anchors.
        maxima: As in `MaxMin`. Each class has `maxima` × `minima` potentials.
        minima: Likewise.
        steps: The number of updates.
        batch_size: The number of clouds in each: 128 by default if they share points, and else 32.
        directory: Keeps a checkpoint from which a killed run resumes, as in `training.fit`.

    Returns:
        The classifier as `.model`, and each update's loss as a share of the margin aimed for.

    Examples:
        >>> from measureformer import bounds
        >>> narrow, wide = Measure([-1.0, 0.0, 1.0]), Measure([-3.0, 3.0])
        >>> model = train_classifier(jax.random.key(0), [narrow, wide], [0, 1], steps=200).model
        >>> round(bounds.certified_margin(model, wide, metric="w1"), 1)  # they are 7/3 apart
        1.2
    """
    import optax

    require_sizes(anchors=anchors, maxima=maxima, minima=minima, steps=steps)
    if batch_size is not None:
        require_sizes(batch_size=batch_size)
    if margin is not None:
        require_positive(margin=margin)
    if not isinstance(body, Layer | None):
        raise TypeError(f"body must be a Layer, not a {type(body).__name__}; see mf.Transformer.")
    if body is not None and walk.reads_positions(body):
        raise ValueError("A body that reads positions has no constant in W1; remove its mask.")
    examples = Examples(clouds, labels, batch_size, share=body is None)
    start_key, batch_key = jax.random.split(key)
    frame, weights = _start(generator(start_key), examples, body, anchors, maxima * minima)
    head = MaxMin(examples.classes, maxima, minima, frame.spread * _HEAD_TEMPERATURE)

    def classifier(weights: _Weights) -> Transformer:
        return Transformer(*weights.body, frame.potentials(weights), head)

    if body is not None:
        certified_scores(classifier(weights), frame.input_mean)  # raises if there is no constant

    def loss(weights: _Weights, batch: tuple[jax.Array, ...]) -> jax.Array:
        model, (points, log_weights, labels) = classifier(weights), batch

        def of_cloud(points: jax.Array, log_weights: jax.Array) -> jax.Array:
            return certified_scores(model, _measure(points, log_weights)) / frame.spread

        scores = jax.vmap(of_cloud, (0 if points.ndim == 3 else None, 0))(points, log_weights)
        first, second = jax.lax.top_k(jax.lax.stop_gradient(scores), 2)[0].T
        reached = _AMBITION * jnp.mean(first - second) + 1e-6
        aim = reached if margin is None else margin / frame.spread
        value = jax.vmap(shortfall, (0, 0, None, None))(scores, labels, aim, aim / 2).mean()
        # Only the record is divided: an early, tiny aim would leave Adam with huge moments.
        return value + jax.lax.stop_gradient(value / aim - value)

    warm_up = min(20, steps // 2)
    rates = [
        optax.linear_schedule(_RATE / 20, _RATE, warm_up),
        optax.linear_schedule(_RATE, 0, steps - warm_up),
    ]
    fit = training.fit(
        batch_key,
        weights,
        loss,
        lambda key, _: examples.draw(generator(key)),
        optimizer=optax.adam(optax.join_schedules(rates, [warm_up]), b2=0.99),
        steps=steps,
        directory=directory,
    )
    return training.Fit(model=classifier(fit.model), losses=fit.losses)


def _measure(points: Any, log_weights: Any) -> Measure:
    # The constructor would clean the points by their weights, and so copy a grid for each cloud.
    return Measure(points).replace(log_weights=jnp.asarray(log_weights))


def _start(
    rng: np.random.Generator, examples: Examples, body: Layer | None, anchors: int, per_class: int
) -> tuple[_Frame, _Weights]:
    """Put the anchors on atoms, and give each potential a mean of 0."""
    points, log_weights, _ = examples.draw(rng, least=32)
    points = np.broadcast_to(points, (*log_weights.shape, points.shape[-1]))
    layers = () if body is None else (body,)
    input_mean = Measure(np.tensordot(np.exp(log_weights) / len(points), points, 2)[None])
    if body is not None:
        image = jax.jit(jax.vmap(lambda *cloud: body(_measure(*cloud)).points))
        points = np.asarray(image(points, log_weights), float)
    points, masses = _bulk(points.reshape(log_weights.size, -1), np.exp(log_weights).ravel())
    origin = masses @ points
    spread = float(np.hypot.reduce((np.sqrt(masses)[:, None] * (points - origin)).ravel()))
    shift = origin - np.asarray(Transformer(*layers)(input_mean).points[0])
    frame, dim, size = _Frame(input_mean, shift, spread), len(origin), examples.classes * per_class
    # Places that are seldom used tell classes apart, so they get more than their share.
    chosen = points[rng.choice(len(points), anchors, p=masses**0.25 / np.sum(masses**0.25))]
    weights = _Weights(
        layers,
        jnp.asarray((chosen - origin) / spread + rng.normal(0, _JITTER / dim**0.5, chosen.shape)),
        jnp.asarray(rng.normal(0, _CONE_TEMPERATURE, (anchors, size))),
        jnp.zeros(size),
    )
    sample = Measure(points[rng.choice(len(points), 1024, p=masses)])
    means = jax.jit(Potentials.at)(frame.potentials(weights), sample, sample.points[:1])[0]
    return frame, weights._replace(bias=-means / spread)


def _bulk(points: np.ndarray, masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge equal atoms, and leave out strays, which would set every length."""
    points, rows = np.unique(points[masses > 0], axis=0, return_inverse=True)
    masses = np.bincount(rows.ravel(), masses[masses > 0])
    if len(points) == 1 or not np.isfinite(points).all():
        raise ValueError(
            "The atoms that reach the potentials all lie at one point, or are not finite, so "
            "there is nothing to learn. Check the clouds, and the body if there is one."
        )
    quantile = functools.partial(np.quantile, axis=0, weights=masses, method="inverted_cdf")
    distances = np.hypot.reduce(points - quantile(points, 0.5), axis=1, initial=0)
    near = distances <= (10 * quantile(distances, 0.95) or math.inf)
    return points[near], masses[near] / masses[near].sum()
