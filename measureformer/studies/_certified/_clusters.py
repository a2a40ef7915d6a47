"""A map from measures to measures: send each point to the centre of its cluster."""

import math
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import bounds, stable, training
from measureformer._base import generator
from measureformer.core import MLP, Layer, Linear, Measure, Residual
from measureformer.studies._certified import _softmax

POINTS, MORE_POINTS, NOISE = 48, 512, 0.12
Batch = tuple[Any, Any]


def draw(rng: np.random.Generator, count: int, size: int = POINTS) -> Batch:
    """Return clouds of two to four clusters in [-1, 1]², and each point's centre."""
    centres = rng.uniform(-1, 1, (count, 4, 2))
    members = rng.integers(rng.integers(2, 5, (count, 1)), size=(count, size))
    targets = np.take_along_axis(centres, members[..., None], axis=1)
    return targets + rng.normal(0, NOISE, targets.shape), targets


def error(model: Layer, batch: Batch) -> jax.Array:
    """Return the mean distance to the centres, over that of the input."""
    points, targets = batch
    moved = jax.lax.map(lambda x: model(Measure(x)).points, points, batch_size=16)
    return jnp.divide(*(jnp.linalg.norm(x - targets, axis=-1).mean() for x in (moved, points)))


def run(
    key: jax.Array, kind: str, budget: float, steps: int, held_out: int, folder: Path | None
) -> dict[str, float]:
    """Train one model, and return its proven constant and its held-out error at two sizes."""
    import optax

    model_key, batch_key, test_key = jax.random.split(key, 3)
    rate = 0.04 if kind == "attention" else 0.005
    model = training.fit(
        batch_key,
        _start(model_key, kind, budget),
        error,
        lambda key, _: draw(generator(key), 16),
        optimizer=optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 10, steps)),
        steps=steps,
        directory=folder,
    ).model
    rng, score = generator(test_key), jax.jit(error)
    return {
        "log_constant": bounds.log_lipschitz(model, radius=math.inf),
        "error": float(score(model, draw(rng, held_out))),
        "error_on_more": float(score(model, draw(rng, held_out // 8, MORE_POINTS))),
    }


def _start(key: jax.Array, kind: str, budget: float) -> Layer:
    if kind == "attention":
        layer = stable.GaussianAttention.init(key, dim=2, bandwidth=0.3, step=1.0)
        return stable.Capped(layer, budget)
    if kind == "pointwise":
        return Residual(stable.Capped(MLP.init(key, dim=2, hidden=64), budget - 1))
    return Residual(_softmax.encoder(key, 2), Linear(jnp.zeros((_softmax.WIDTH, 2))))
