"""What a reasoner needs to know of a task."""

import dataclasses
from collections.abc import Callable

import numpy as np

from measureformer.reasoning._reasoner import Reasoner
from measureformer.tasks import Graphs


@dataclasses.dataclass(frozen=True, eq=False)
class Problems:
    """A batch of problems from a task of your own. `tasks.Graphs` serves in the same places.

    Attributes:
        tokens: `[count, length, factors]` ids. Rows of -1 pad a short problem.
        slots: `[count, n]`, the indices of the tokens that hold the state, with -1 for padding.
            Their last factor is the first state. Attention is causal, so a slot must come after
            all that it depends on.
        states: `[count, steps + 1, n]`, the last factor at the slots before any step and after
            each. A problem that ends early repeats its last state. None if they are unknown.
        step: The task's rule, from any `[count, n]` states to the next. With it, a corrupted state
            is trained towards what the rule makes of it; without it, towards the true next state.
    """

    tokens: np.ndarray
    slots: np.ndarray
    states: np.ndarray | None = None
    step: Callable[[np.ndarray], np.ndarray] | None = None


def checked(problems: Problems | Graphs, reasoner: Reasoner) -> Problems:
    """Return `problems` as arrays, or raise if `reasoner` cannot read them."""
    if not isinstance(reasoner, Reasoner):
        raise TypeError(f"Expected a reasoning.Reasoner, but got a {type(reasoner).__name__}.")
    if not isinstance(problems, Problems | Graphs):
        raise TypeError(
            f"Expected tasks.Graphs or reasoning.Problems, but got a {type(problems).__name__}."
        )
    sizes = reasoner.vocabulary
    tokens = _ids("tokens", problems.tokens, "[count, length, factors]", (None, None, len(sizes)))
    count, length, _ = tokens.shape
    slots = _ids("slots", problems.slots, "[count, n]", (count, None))
    for factor, size in enumerate(sizes):
        _require_below(f"Factor {factor} of tokens", tokens[..., factor], size)
    _require_below("slots", slots, length)
    if np.any(np.all(slots < 0, axis=1)):
        raise ValueError("A problem has no slot. Each needs a token that holds its state.")
    if problems.states is None:
        return Problems(tokens, slots)
    shape = (count, None, slots.shape[1])
    states = _ids("states", problems.states, "[count, steps + 1, n]", shape)
    _require_below("states", states, sizes[-1])
    parsed = Problems(tokens, slots, states, problems.step)
    if np.any((states[:, 0] != first_state(parsed)) & (slots >= 0)):
        raise ValueError(
            "states[:, 0] differs from the last factor of the tokens at the slots. "
            "Begin the states with the one before any step."
        )
    return parsed


def first_state(problems: Problems) -> np.ndarray:
    """Return the state before any step, `[count, n]`."""
    return np.take_along_axis(problems.tokens[..., -1], problems.slots, axis=1)


def steps_needed(states: np.ndarray) -> np.ndarray:
    """Return the number of steps after which each problem's state stays as it is, `[count]`."""
    unfinished = np.any(states != states[:, -1:], axis=2)
    return np.max(unfinished * np.arange(1, states.shape[1] + 1), axis=1)


def _ids(name: str, values: object, layout: str, shape: tuple[int | None, ...]) -> np.ndarray:
    ids = np.asarray(values)
    sizes = zip(ids.shape, shape, strict=False)
    fits = ids.ndim == len(shape) and all(wanted in (None, size) for size, wanted in sizes)
    if not fits or ids.dtype.kind not in "iu" or not ids.size:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(
            f"{name} must be integers of shape {layout}, here [{wanted}]; "
            f"got {ids.dtype}{list(ids.shape)}."
        )
    return ids.astype(np.int32, copy=False)


def _require_below(name: str, ids: np.ndarray, size: int) -> None:
    if ids.min() < -1 or ids.max() >= size:
        raise ValueError(
            f"{name} must lie from 0 to {size - 1}, or be -1 for padding; got {ids.min()} to "
            f"{ids.max()}. Are the problems and the reasoner from the same task?"
        )
