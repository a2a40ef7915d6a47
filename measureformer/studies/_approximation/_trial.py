"""Train one model on one target, and split its held-out error."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import training
from measureformer.core import MLP, Attention, Layer, Linear, Measure, Residual, Transformer
from measureformer.studies._approximation._task import (
    BLUR,
    Mixtures,
    image_of_samples,
    mean_w1,
    normal_quantiles,
)

SPREADS = (1.0, 0.3, 0.1, 0.03, 0.01, 0.0)  # of the normal inputs that shrink to a point mass


@dataclasses.dataclass(frozen=True)
class Settings:
    """The sizes of one run of the study."""

    widths: tuple[int, ...]
    steps: int
    sizes: tuple[int, ...]  # held-out sample sizes
    grid: int  # quantiles that stand for a law
    held_out: int  # laws
    depth: int = 2
    tokens: int = 64  # in each training sample
    batch: int = 8
    rate: float = 0.01
    planar: bool = False  # whether to train the maps in the plane too


def run(
    settings: Settings, seed: int, target: str, width: int, attends: bool, directory: Path | None
) -> dict[str, Any]:
    """Train a transformer, or the same network without attention, and evaluate it."""

    def batches(key: jax.Array, step: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng([seed, 1, step])
        samples = Mixtures.draw(rng, settings.batch).sample(rng, settings.tokens)
        return samples.astype(np.float32), image_of_samples(target, samples).astype(np.float32)

    fit = training.fit(
        jax.random.key(seed),
        near_identity(np.random.default_rng([seed, 0]), width, settings.depth, attends),
        _loss,
        batches,
        optimizer=optimizer(settings.steps, settings.rate),
        steps=settings.steps,
        directory=directory,
        label=f"{target}, width {width}",
    )
    result = {"target": target, "width": width, "loss": fit.losses[-50:].mean()}
    return result | _evaluate(fit.model, target, settings, seed, width == settings.widths[-1])


def near_identity(
    rng: np.random.Generator, width: int, depth: int, attends: bool, dim: int = 1
) -> Transformer:
    """Return a network near the identity: the loss ignores order, and folds are hard to undo."""

    def linear(inputs: tuple[int, ...], outputs: tuple[int, ...], gain: float = 1.0) -> Linear:
        weight = gain * rng.normal(size=inputs + outputs) / np.sqrt(np.prod(inputs))
        return Linear(jnp.asarray(weight), jnp.asarray(gain * rng.normal(size=outputs) / 2))

    lift = rng.normal(size=(dim, width))
    lift *= np.sqrt(width / 2) / np.linalg.norm(lift)
    layers: list[Layer] = [Linear(jnp.asarray(lift), jnp.zeros(width))]
    heads = (2, max(1, width // 2))
    for _ in range(depth):
        query, key, value = (linear((width,), heads, gain) for gain in (0.5, 0.5, 1.0))
        out = linear(heads, (width,), 0.1)
        mlp = MLP(linear((width,), (2 * width,)), linear((2 * width,), (width,), 0.1))
        if attends:
            layers.append(Residual(Attention(query=query, key=key, value=value, out=out)))
        layers.append(Residual(mlp))
    return Transformer(*layers, Linear(jnp.asarray(np.linalg.pinv(lift)), jnp.zeros(dim)))


@functools.cache  # one optimizer object lets all targets share a compiled update
def optimizer(steps: int, rate: float) -> Any:
    """Return Adam with clipping, a warm-up and a cosine decay."""
    import optax

    schedule = optax.warmup_cosine_decay_schedule(0.0, rate, steps // 20, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, b2=0.99))


def _output(model: Transformer, cloud: jax.Array) -> jax.Array:
    return model(Measure(cloud)).points[:, 0]


def _loss(model: Transformer, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    samples, targets = batch
    outputs = jax.vmap(_output, (None, 0))(model, samples)
    return jnp.abs(jnp.sort(outputs, axis=1) - targets).mean()


_compiled_output = jax.jit(_output)


def _outputs(model: Transformer, clouds: np.ndarray) -> np.ndarray:
    return np.array([_compiled_output(model, cloud) for cloud in clouds.astype(np.float32)], float)


def _evaluate(
    model: Transformer, target: str, settings: Settings, seed: int, sweep: bool
) -> dict[str, Any]:
    """Measure on laws that training never drew; with `sweep`, at every sample size too."""
    rng = np.random.default_rng([seed, 2])
    laws = Mixtures.draw(rng, settings.held_out)
    images = laws.image(target)
    wanted, limit = images.quantiles(settings.grid), _outputs(model, laws.quantiles(settings.grid))
    result: dict[str, Any] = {"approximation": mean_w1(limit, wanted)}
    if not sweep:
        return result
    outputs = [_outputs(model, laws.sample(rng, n)) for n in settings.sizes]
    result |= {
        "total": [mean_w1(output, wanted) for output in outputs],
        "sampling": [mean_w1(output, limit) for output in outputs],
        "iid": [mean_w1(images.sample(rng, n), wanted) for n in settings.sizes],
    }
    if target == "blur":
        normal = normal_quantiles(settings.grid)[None]
        result["shrinking"] = [
            mean_w1(_outputs(model, spread * normal), np.hypot(spread, BLUR) * normal)
            for spread in SPREADS
        ]
    return result
