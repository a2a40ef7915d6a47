"""The unconstrained softmax transformer that the stable models are set beside."""

from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import training
from measureformer._base import generator
from measureformer.core import (
    MLP,
    Attention,
    Cloud,
    Layer,
    Linear,
    Measure,
    Norm,
    Pool,
    Residual,
    Transformer,
)

WIDTH, DEPTH = 32, 2
_BATCH, _ATOMS = 32, 64


def encoder(key: jax.Array, dim: int) -> Transformer:
    """Draw an MLP that lifts each point, and pre-norm blocks after it."""
    keys = iter(jax.random.split(key, 1 + 2 * DEPTH))
    layers: list[Layer] = [MLP.init(next(keys), dim=dim, hidden=128, out_dim=WIDTH)]
    norm = Norm.init(key, dim=WIDTH)
    for _ in range(DEPTH):
        layers.append(Residual(norm, Attention.init(next(keys), dim=WIDTH, heads=2, bias=True)))
        layers.append(Residual(norm, MLP.init(next(keys), dim=WIDTH, hidden=2 * WIDTH)))
    return Transformer(*layers)


def train_classifier(
    key: jax.Array, clouds: Sequence[Measure], labels: np.ndarray, steps: int, folder: Path | None
) -> Layer:
    """Train by cross-entropy. A cloud of over 64 atoms is sampled afresh for each batch."""
    import optax

    hosted = list(map(Cloud.of, clouds))
    atoms = np.concatenate([cloud.points for cloud in hosted])
    mean, spread, dim = atoms.mean(axis=0), atoms.var(axis=0).mean() ** 0.5, atoms.shape[1]
    standardise = Linear(np.eye(dim) / spread, -mean / spread)
    size = min(max(map(len, hosted)), _ATOMS)

    def draw(key: jax.Array, _: int) -> tuple[np.ndarray, ...]:
        rng = generator(key)
        chosen = rng.integers(len(hosted), size=_BATCH)
        points, weights = zip(*(hosted[k].resized(size, rng) for k in chosen), strict=True)
        return np.stack(points), np.stack(weights), labels[chosen]

    def loss(model: Layer, batch: tuple[jax.Array, ...]) -> jax.Array:
        def of_cloud(points: jax.Array, weights: jax.Array, label: jax.Array) -> jax.Array:
            logits = model(standardise(Measure(points, weights))).points[0]
            return -jax.nn.log_softmax(logits)[label]

        return jnp.mean(jax.vmap(of_cloud)(*batch))

    keys = jax.random.split(key, 3)
    head = Linear.init(keys[0], dim=WIDTH, out_dim=int(labels.max()) + 1)
    model = Transformer(encoder(keys[1], dim), Norm.init(key, dim=WIDTH), Pool(), head)
    rate = optax.warmup_cosine_decay_schedule(0, 1e-2, steps // 10, steps)
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(rate, weight_decay=0.05))
    fit = training.fit(
        keys[2], model, loss, draw, optimizer=optimizer, steps=steps, directory=folder
    )
    return Transformer(standardise, fit.model)
