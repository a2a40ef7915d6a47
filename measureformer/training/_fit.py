"""The training loop."""

from __future__ import annotations

import dataclasses
import functools
import numbers
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer._base import Result, axes, digest, program_text, require_writable, track
from measureformer.training._checkpoints import Checkpoints

if TYPE_CHECKING:
    import optax
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False)
class Fit(Result):
    """The outcome of `fit`.

    Attributes:
        model: The trained model. `to_dict` leaves it out.
        losses: `[steps]`, the loss on each step's batch before that step's update. A run that
            diverged shows here as infinities or NaN.
    """

    model: Any = dataclasses.field(repr=False, metadata={"json": False})
    losses: np.ndarray

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the loss against the step."""
        ax = axes(ax)
        ax.plot(self.losses, linewidth=1)
        ax.set(xlabel="step", ylabel="loss", yscale="log" if np.all(self.losses > 0) else "linear")
        return ax


def fit(
    key: jax.Array,
    model: Any,
    loss: Callable[[Any, Any], jax.Array],
    batches: Callable[[jax.Array, int], Any],
    *,
    optimizer: optax.GradientTransformation,
    steps: int,
    directory: str | os.PathLike[str] | None = None,
    label: str = "training",
    save_every: float = 30.0,
) -> Fit:
    """Minimize `loss` by `steps` updates, resuming from `directory` if a run was cut short.

    Step t trains on `batches(jax.random.fold_in(key, t), t)`, so a resumed run sees the batches
    of an uninterrupted one and, on the same machine, ends with the same bits. Calls that pass the
    same `loss` and `optimizer` objects share one compiled update per shape.

    Args:
        key: The source of every batch's key.
        model: Any pytree of float arrays. It is not modified.
        loss: `loss(model, batch)`, a scalar. It runs under `jit` and `grad`.
        batches: `batches(key, step)`, a pytree of arrays that depends on its arguments alone.
            It runs on the host with a Python `step`, so it may use NumPy; jit it if it uses JAX.
        optimizer: An optax optimizer, such as `muon(steps)` or `optax.adam(1e-3)`.
        steps: The number of updates.
        directory: Where to keep the latest checkpoint. A finished run is read back, not repeated.
        label: The text beside the progress bar, which shows on a terminal only.
        save_every: Seconds between checkpoints. The last step is always saved.

    Returns:
        The trained model and the loss at every step.

    Raises:
        ValueError: If `directory` holds a run with another key, step count, initial model, data,
            loss or optimizer. The checkpoint is left as it is.
        OSError: Before the first step, if `directory` cannot be written; or when the disk fills.

    Examples:
        >>> import jax, optax
        >>> from measureformer import training
        >>> result = training.fit(
        ...     jax.random.key(0), 0.0, lambda w, y: (w - y) ** 2, lambda key, step: 3.0,
        ...     optimizer=optax.sgd(0.25), steps=30)
        >>> round(float(result.model), 3), float(result.losses[0])
        (3.0, 9.0)
    """
    _check(model, optimizer, steps)
    # A weakly typed leaf would change type in the first update, and compile it twice.
    model = jax.tree.map(lambda x: jax.numpy.asarray(x, jax.numpy.result_type(x)), model)
    state = (model, _start(optimizer, model))
    losses = np.zeros(steps)
    done = 0

    def batch_at(step: int) -> Any:
        return batches(_fold_in(key, step), step)

    checkpoints = None
    if directory is not None and steps > 0:
        first = batch_at(0)
        program = program_text(_update.trace(_ByIdentity(loss), optimizer, state, first))
        run = {
            "key": digest(key),
            "step count": str(steps),
            "initial model": digest(model),
            "data": digest(first),
            "loss, optimizer or JAX version": digest(np.frombuffer(program.encode(), np.uint8)),
        }
        checkpoints = Checkpoints(directory, run, batch_at)
        done, state, losses = checkpoints.restore(state, losses)
        if done < steps:
            require_writable(checkpoints.folder)

    objective, saved_at = _ByIdentity(loss), time.monotonic()
    pending = []
    for step in track(range(done, steps), label):
        state, value = _update(objective, optimizer, state, batch_at(step))
        pending.append(value)
        save = step + 1 == steps or time.monotonic() - saved_at >= save_every
        # Fetching in groups lets the host draw the next batch while the device works.
        if save or len(pending) == 16:
            losses[step + 1 - len(pending) : step + 1] = jax.device_get(pending)
            pending.clear()
        if save:
            if checkpoints is not None:
                checkpoints.save(step + 1, state, losses)
            saved_at = time.monotonic()
    return Fit(model=state[0], losses=losses)


class _ByIdentity:
    """Lets any callable, hashable or not, be a static argument of `jit`."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.function is self.function


_fold_in = jax.jit(jax.random.fold_in)


@functools.partial(jax.jit, static_argnums=0)
def _start(optimizer: Any, model: Any) -> Any:
    return optimizer.init(model)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _update(loss: _ByIdentity, optimizer: Any, state: Any, batch: Any) -> tuple[Any, jax.Array]:
    import optax

    model, moments = state
    value, gradient = jax.value_and_grad(loss.function)(model, batch)
    updates, moments = optimizer.update(gradient, moments, model)
    return (optax.apply_updates(model, updates), moments), value


def _check(model: Any, optimizer: Any, steps: int) -> None:
    if not isinstance(steps, numbers.Integral) or steps < 0:
        raise ValueError(f"steps must be a whole number, 0 or more; got {steps!r}.")
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an optax optimizer, such as optax.adam(1e-3); got {optimizer!r}."
        )
    for path, leaf in jax.tree.leaves_with_path(model):
        dtype = getattr(leaf, "dtype", type(leaf))
        if not jax.numpy.issubdtype(dtype, jax.numpy.inexact):
            raise TypeError(
                f"Every leaf of the model is trained, so it must be a float array, but "
                f"model{jax.tree_util.keystr(path)} is {dtype}. Move it into the loss or the batch."
            )
