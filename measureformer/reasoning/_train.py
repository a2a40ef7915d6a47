"""Training, with or without supervision of each step and corrupted states."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import training
from measureformer._base import generator
from measureformer.reasoning._problems import Problems, checked, steps_needed
from measureformer.reasoning._reasoner import Reasoner
from measureformer.tasks import Graphs

if TYPE_CHECKING:
    import optax


class Lesson(NamedTuple):
    """Where to start, and what the next k steps should give: NumPy arrays, traced in `loss`."""

    tokens: Any
    slots: Any
    start: Any  # [count, n]
    targets: Any  # [count, k, n]
    graded: Any  # [count, k], whether a step counts


def train(
    key: jax.Array,
    reasoner: Reasoner,
    batches: Callable[[jax.Array, int], Problems | Graphs],
    *,
    steps: int,
    supervised: bool = True,
    corruption: float = 0.5,
    optimizer: optax.GradientTransformation | None = None,
    directory: str | os.PathLike[str] | None = None,
) -> training.Fit:
    """Train a reasoner by cross-entropy on its states.

    An anchored, supervised reasoner learns one step at a time, from a random state of each problem.
    Any other is unrolled, and so costs as many times more as it takes steps.

    Args:
        key: The source of every batch's key.
        reasoner: The model to start from.
        batches: `batches(key, step)` gives that update's problems, with their states.
        steps: The number of updates.
        supervised: Whether the loss falls on the state after every step, or on the last alone.
        corruption: The probability that a slot which earlier steps have changed gets a random value
            before the reasoner sees it. Values are drawn from the batch's answers. 0 turns it off.
            Corruption starts from the states after any step, even if `supervised` is off.
        optimizer: `training.muon(steps, decay=0.03)` by default.
        directory: Keeps a checkpoint from which a killed run resumes, as in `training.fit`.

    Returns:
        The trained reasoner as `.model`, and the loss at each update.
    """
    if not 0 <= corruption <= 1:
        raise ValueError(f"corruption is a probability, from 0 to 1; got {corruption!r}.")

    def lessons(key: jax.Array, step: int) -> Lesson:
        problems = checked(batches(key, step), reasoner)
        # A child stream, so that it is independent of what `batches` drew from the same key.
        rng = generator(key).spawn(1)[0]
        return lesson(rng, problems, reasoner, supervised=supervised, corruption=corruption)

    return training.fit(
        key,
        reasoner,
        loss,
        lessons,
        optimizer=training.muon(steps, decay=0.03) if optimizer is None else optimizer,
        steps=steps,
        directory=directory,
    )


def lesson(
    rng: np.random.Generator,
    problems: Problems,
    reasoner: Reasoner,
    *,
    supervised: bool,
    corruption: float,
) -> Lesson:
    """Choose the first state and the targets of one update."""
    states = problems.states
    if states is None:
        raise ValueError("Training needs the problems' states; pass Problems(states=...).")
    rows, last, needed = np.arange(len(states)), states.shape[1] - 1, steps_needed(states)
    # An anchored step sees only the state before it, which the task can supply.
    forced = reasoner.anchored and supervised
    # Some problem must go one step past its end, or the reasoner would never learn to stop.
    horizon = 1 if forced else reasoner.steps or max(last, needed.min() + 1)
    time = rng.integers(needed + 1) if forced else np.zeros_like(needed)
    if corruption:
        # Half are last states, in which every slot has something to mend or to confirm.
        time = np.minimum(rng.integers(2 * needed + 1), needed)
    start = states[rows, time]
    if corruption:
        start = corrupt(rng, start, problems, corruption)

    ahead = np.arange(1, horizon + 1)
    if not supervised:
        targets = np.repeat(states[:, -1:], horizon, axis=1)
        due = np.full_like(needed, horizon) if reasoner.steps else needed
        return Lesson(problems.tokens, problems.slots, start, targets, ahead[None] >= due[:, None])
    if corruption and problems.step is not None:
        path = [start]
        for _ in ahead:
            path.append(problems.step(path[-1]))
        targets = np.stack(path[1:], axis=1)
    else:
        targets = states[rows[:, None], np.minimum(time[:, None] + ahead[None], last)]
    return Lesson(problems.tokens, problems.slots, start, targets, np.ones(targets.shape[:2], bool))


def corrupt(
    rng: np.random.Generator, state: np.ndarray, problems: Problems, probability: float
) -> np.ndarray:
    """Give each slot that has changed, with this probability, one of the batch's answers."""
    assert problems.states is not None
    answers = problems.states[:, -1][problems.slots >= 0]
    hit = (state != problems.states[:, 0]) & (rng.random(state.shape) < probability)
    return np.where(hit, rng.choice(answers, state.shape), state)


def loss(reasoner: Reasoner, batch: Lesson) -> jax.Array:
    """Return the mean cross-entropy over the slots of the graded steps."""

    def advance(latent: jax.Array, targets: jax.Array) -> tuple[jax.Array, jax.Array]:
        latent, logits = jax.vmap(reasoner.step)(batch.tokens, batch.slots, latent)
        wanted = jax.nn.one_hot(targets, logits.shape[-1])
        return latent, -jnp.sum(wanted * jax.nn.log_softmax(logits), axis=-1)

    latent, targets = jax.vmap(reasoner.embed)(batch.start), batch.targets.swapaxes(0, 1)
    if len(targets) == 1:  # outside a loop, the unused anchor is compiled away
        losses = advance(latent, targets[0])[1][None]
    else:
        _, losses = jax.lax.scan(advance, latent, targets)
    return jnp.mean(losses, where=batch.graded.T[:, :, None] & (batch.slots >= 0)[None])
