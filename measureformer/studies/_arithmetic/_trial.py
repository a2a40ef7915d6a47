"""One trial of the arithmetic study: train one model, and test it at every length."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import training
from measureformer.core import TokenModel
from measureformer.studies._decoder import decoder, last_logits, parameter_count
from measureformer.tasks import Arithmetic, Key, generator


@dataclasses.dataclass(frozen=True)
class Trial:
    """What one model is trained on, and how."""

    task: Arithmetic
    encoding: str
    digits: int
    steps: int
    decay: float
    layers: int
    dim: int
    rate: float = 0.02  # Muon's; Adam's is half of it
    dropout: float = 0.0  # on the embeddings, so that attention does not rest on the padding
    gated: bool = False  # this and the next are options of `decoder`
    local: bool = False
    batch: int = 64
    both: bool = False  # train on D_abn, not D_n
    examples: int | None = None  # the size of a fixed training set; None draws fresh problems
    problems: int = 1000  # test problems per length


def run_trial(key: jax.Array, trial: Trial, directory: Path | None) -> dict[str, Any]:
    """Train the trial's model, and return its scores at each length from 1 to the width."""
    model_key, data_key, train_key, test_key = jax.random.split(key, 4)
    task = trial.task
    model = decoder(
        model_key,
        encoding=trial.encoding,
        vocabulary=task.vocabulary,
        length=len(task.positions()),
        layers=trial.layers,
        dim=trial.dim,
        gated=trial.gated,
        local=trial.local,
    )
    result = training.fit(
        train_key,
        model,
        _loss,
        _batches(data_key, trial),
        optimizer=training.muon(
            trial.steps, rate=trial.rate, adam_rate=trial.rate / 2, decay=trial.decay
        ),
        steps=trial.steps,
        directory=directory,
    )
    return _scores(test_key, result.model, trial) | {"parameters": parameter_count(model)}


def _batch(task: Arithmetic, operands: np.ndarray, answers: Any = None) -> tuple[np.ndarray, ...]:
    tokens = task.tokens(operands, answers)
    return tokens[:, :-1], task.positions()[:-1], tokens[:, -task.answer_length :]


def _draw(key: Key, trial: Trial, count: int) -> np.ndarray:
    return trial.task.sample(key, count, digits=trial.digits, both=trial.both)


def _batches(key: jax.Array, trial: Trial) -> Callable[[jax.Array, int], Any]:
    """Return the source of training batches, each with a dropout mask for its embeddings."""
    fixed = None if trial.examples is None else _draw(key, trial, trial.examples)

    def batches(key: jax.Array, step: int) -> Any:
        rng = generator(key)
        if fixed is None:
            operands = _draw(rng, trial, trial.batch)
        else:
            operands = fixed[(step * trial.batch + np.arange(trial.batch)) % len(fixed)]
        batch = _batch(trial.task, operands)
        if not trial.dropout:
            return batch, None
        kept = rng.random((*batch[0].shape, trial.dim), np.float32) >= trial.dropout
        return batch, kept * np.float32(1 / (1 - trial.dropout))

    return batches


def _answer_logits(model: TokenModel, batch: Any, mask: jax.Array | None = None) -> jax.Array:
    inputs, positions, targets = batch

    def logits(ids: jax.Array, mask: jax.Array | None) -> jax.Array:
        embedded = model.embed(ids, positions=positions)
        if mask is not None:
            embedded = embedded.replace(points=embedded.points * mask)
        return last_logits(model, embedded, targets.shape[1])

    return jax.vmap(logits)(inputs, mask)


def _loss(model: TokenModel, masked_batch: Any) -> jax.Array:
    batch, mask = masked_batch
    logits = _answer_logits(model, batch, mask)
    chosen = jax.nn.one_hot(batch[2], logits.shape[-1])
    return -jnp.mean(jnp.sum(chosen * jax.nn.log_softmax(logits), axis=-1))


@jax.jit
def _exact_match(model: TokenModel, batch: Any) -> jax.Array:
    # Greedy decoding writes an answer exactly when each of its digits is the argmax given those
    # before it, so no decoding loop is needed.
    return jnp.all(_answer_logits(model, batch).argmax(-1) == batch[2], axis=-1)


def _scores(key: jax.Array, model: TokenModel, trial: Trial) -> dict[str, Any]:
    task = trial.task

    def match(operands: np.ndarray, answers: Any = None) -> float:
        return float(np.mean(np.asarray(_exact_match(model, _batch(task, operands, answers)))))

    fit_key, *length_keys = jax.random.split(key, 1 + task.width)
    accuracy, agreement, truncation = [], [], []
    for length, length_key in enumerate(length_keys, start=1):
        operands = task.sample(length_key, trial.problems, digits=length)
        truncated = task.truncated(operands, digits=trial.digits)
        accuracy.append(match(operands))
        agreement.append(match(operands, truncated) if length > trial.digits else accuracy[-1])
        truncation.append(float(np.mean(truncated == task.answer(operands))))
    return {
        "fit": match(_draw(fit_key, trial, trial.problems)),
        "accuracy": accuracy,
        "agreement": agreement,
        "truncation_accuracy": truncation,
    }
