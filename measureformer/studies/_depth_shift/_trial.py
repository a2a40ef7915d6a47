"""One trial of the depth-shift study: train on shallow Dyck words, and test on deeper ones."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import probes, tasks, training
from measureformer.core import TokenModel
from measureformer.studies._decoder import decoder, parameter_count

KINDS, LENGTH, BATCH = 4, 48, 32
# Each test law: what it adds to the training depth cap, and its push probability.
TESTS = ((0, 0.5), (2, 0.6), (4, 0.7), (8, 0.8), (12, 0.9))
# Depth and position have the same parity, so an odd cap also moves the turns to other positions.
ODD = (1, 0.6)
SHIFT = 16


@dataclasses.dataclass(frozen=True)
class Trial:
    """One configuration: a shape, the deepest nesting seen in training, and an encoding."""

    layers: int
    dim: int
    max_depth: int
    encoding: str
    steps: int
    words: int = 400  # per test law


def run_trial(key: jax.Array, trial: Trial, directory: Path | None) -> dict[str, Any]:
    """Train the trial's model, and measure it under shifts of depth and of position."""
    model_key, train_key, source_key, *test_keys, odd_key = jax.random.split(key, 4 + len(TESTS))

    def draw(key: jax.Array, count: int, deeper: int = 0, push: float = 0.5) -> np.ndarray:
        cap = trial.max_depth + deeper
        return tasks.dyck(key, count, length=LENGTH, kinds=KINDS, max_depth=cap, push=push)

    model = decoder(
        model_key,
        encoding=trial.encoding,
        vocabulary=2 * KINDS,
        length=LENGTH - 1,
        layers=trial.layers,
        dim=trial.dim,
    )
    model = training.fit(
        train_key,
        model,
        _loss,
        lambda key, step: draw(key, BATCH),
        optimizer=training.muon(trial.steps, decay=0.03),
        steps=trial.steps,
        directory=directory,
    ).model

    source = draw(source_key, trial.words)
    targets = {
        f"depth {trial.max_depth + deeper}": draw(test_key, trial.words, deeper, push)
        for test_key, (deeper, push) in zip(test_keys, TESTS, strict=True)
    }
    measure = functools.partial(
        probes.shift, source, features=tasks.dyck_features, risk=lambda words: _risk(model, words)
    )
    odd = {f"depth {trial.max_depth + ODD[0]}": draw(odd_key, trial.words, *ODD)}
    # A prefix, so that every shifted position is one that the model was trained on.
    prefix = LENGTH - 1 - SHIFT
    ids, closing = source[:, :prefix], source[:, 1 : prefix + 1] % 2 == 1
    everywhere = probes.position_sensitivity(model, ids, shifts=[SHIFT])
    at_closers = probes.position_sensitivity(model, ids, shifts=[SHIFT], mask=closing)
    return {
        "parameters": parameter_count(model),
        "shift": measure(targets),
        "shift_with_odd_cap": measure(targets | odd),
        "flips": everywhere.flips[0],
        "closing_flips": at_closers.flips[0],
    }


def _loss(model: TokenModel, words: jax.Array) -> jax.Array:
    log_probabilities = jax.nn.log_softmax(jax.vmap(model)(words[:, :-1]))
    return -jnp.mean(jnp.sum(jax.nn.one_hot(words[:, 1:], 2 * KINDS) * log_probabilities, axis=-1))


@jax.jit
def _risk(model: TokenModel, words: jax.Array) -> jax.Array:
    """The share of each word's closing brackets for which the model favours another kind."""
    favoured = jax.vmap(model)(words[:, :-1])[..., 1::2].argmax(axis=-1)
    kind, closes = jnp.divmod(words[:, 1:], 2)
    return jnp.sum(closes * (favoured != kind), axis=1) / jnp.sum(closes, axis=1)
