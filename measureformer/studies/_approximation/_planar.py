"""Two maps of planar measures, one with cross-attention, trained on the Sinkhorn divergence."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from measureformer import sampling, training, transport
from measureformer.core import Measure, Transformer, mix
from measureformer.studies._approximation._trial import Settings, near_identity, optimizer

# "whiten" moves a law by its own moments. "recolour" gives other queries those of the context.
TARGETS = ("whiten", "recolour")
TOKENS = 32  # in each training sample
SIZES = (TOKENS, 10 * TOKENS, 100 * TOKENS)
_QUERIES = 128  # at which held-out maps are compared
_BLUR = 0.1  # of the Sinkhorn divergence; less of it takes more iterations


class Law(NamedTuple):
    """The planar law Σ shareₖ N(meanₖ, factorₖ factorₖᵀ), of two components."""

    shares: np.ndarray
    means: np.ndarray
    factors: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "Law":
        """Draw the parameters uniformly from a box, and turn each component at random."""
        share, turns = rng.uniform(0.2, 0.8), np.linalg.qr(rng.normal(size=(2, 2, 2))).Q
        factors = turns * rng.uniform(0.4, 1, (2, 1, 2))
        return cls(np.array([share, 1 - share]), rng.uniform(-1.5, 1.5, (2, 2)), factors)

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Return `[n, 2]` independent draws."""
        labels = (rng.random(n) > self.shares[0]).astype(int)
        return self.means[labels] + (self.factors[labels] @ rng.normal(size=(n, 2, 1)))[..., 0]

    def measure(self) -> Measure:
        """Return the law as weighted quadrature nodes."""
        parts = zip(self.means, self.factors @ self.factors.mT, strict=True)
        return mix([sampling.quadrature(*moments) for moments in parts], self.shares)


def image(target: str, context: Any, queries: np.ndarray, weights: Any = None) -> np.ndarray:
    """Move the queries by the context's mean m and covariance Σ: to Σ^(-½)(x - m) or m + Σ^½ x."""
    mean = np.average(context, axis=0, weights=weights)
    variances, axes = np.linalg.eigh(np.cov(np.transpose(context), aweights=weights, bias=True))
    if target == "whiten":
        return (queries - mean) @ (axes / np.sqrt(variances)) @ axes.T
    return mean + queries @ (axes * np.sqrt(variances)) @ axes.T


def run(
    settings: Settings, seed: int, target: str, attends: bool, directory: Path | None
) -> dict[str, Any]:
    """Train the widest transformer, or the same network without attention, and evaluate it."""

    def example(rng: np.random.Generator) -> tuple[np.ndarray, ...]:
        context = Law.draw(rng).sample(rng, TOKENS)
        queries = context if target == "whiten" else Law.draw(rng).sample(rng, TOKENS)
        return context, queries, image(target, context, queries)

    def batches(key: jax.Array, step: int) -> np.ndarray:
        rng = np.random.default_rng([seed, 3, step])
        return np.array([example(rng) for _ in range(settings.batch)], np.float32)

    width, rng = settings.widths[-1], np.random.default_rng([seed, 4])
    fit = training.fit(
        jax.random.key(seed),
        near_identity(rng, width, settings.depth, attends, dim=2),
        _loss,
        batches,
        optimizer=optimizer(settings.steps, settings.rate),
        steps=settings.steps,
        directory=directory,
        label=target,
    )
    result = {"target": target, "width": width, "loss": fit.losses[-50:].mean()}
    return result | _evaluate(fit.model, target, settings.held_out // 4, seed)


def _loss(model: Transformer, batch: jax.Array) -> jax.Array:
    def divergence(example: jax.Array) -> jax.Array:
        context, queries, wanted = map(Measure, example)
        return transport.sinkhorn(model(context, queries), wanted, epsilon=_BLUR)

    return jax.vmap(divergence)(batch).mean()


@jax.jit
def _output(model: Transformer, context: Measure, queries: np.ndarray) -> jax.Array:
    return model(context, Measure(queries)).points


def _evaluate(model: Transformer, target: str, laws: int, seed: int) -> dict[str, Any]:
    """Compare maps on the same queries, so that only the context's sample makes them differ."""

    def w1(first: Any, second: Any) -> float:
        return float(transport.w1(Measure(first), Measure(second), method="exact").value)

    rng, errors = np.random.default_rng([seed, 5]), list[dict[str, Any]]()
    for _ in range(laws):
        law = Law.draw(rng)
        queries = (law if target == "whiten" else Law.draw(rng)).sample(rng, _QUERIES)
        mu, samples = law.measure(), [law.sample(rng, n) for n in SIZES]
        wanted = image(target, mu.points, queries, np.asarray(mu.weights, float))
        moved = functools.partial(_output, model, queries=queries)
        limit, outputs = moved(mu), [moved(Measure(sample)) for sample in samples]
        errors.append(
            {
                "approximation": w1(limit, wanted),
                "total": [w1(output, wanted) for output in outputs],
                "sampling": [w1(output, limit) for output in outputs],
                "plug_in": [w1(image(target, sample, queries), wanted) for sample in samples],
            }
        )
    return {name: np.mean([error[name] for error in errors], axis=0) for name in errors[0]}
