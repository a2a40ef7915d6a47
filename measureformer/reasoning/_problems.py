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
    """Return `problems` as arrays, with state 0 at unused slots, or raise if they do not fit."""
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
    _require_below("slots", slots, length, least=-1)
    real = np.any(tokens != -1, axis=-1)
    for factor, size in enumerate(sizes):
        _require_below(f"Factor {factor} of tokens", tokens[real, factor], size)
    live, ordered = slots >= 0, np.sort(slots, axis=1)
    if not np.all(np.any(live, axis=1)):
        raise ValueError("A problem has no slot. Each needs a token that holds its state.")
    repeated = (ordered[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    if np.any(repeated) or np.any(live & ~np.take_along_axis(real, slots, axis=1)):
        raise ValueError("A slot is repeated or points at padding. Mark an unused slot with -1.")
    if problems.states is None:
        return Problems(tokens, slots)

    def valid(name: str, values: object, layout: str, *shape: int | None) -> np.ndarray:
        ids = _ids(name, values, layout, shape)
        ids = np.where(live[:, None] if ids.ndim == 3 else live, ids, 0)
        _require_below(name, ids, sizes[-1])
        return ids

    def step(state: np.ndarray) -> np.ndarray:
        assert problems.step is not None
        return valid("What step returns", problems.step(state), "[count, n]", *slots.shape)

    layout = "[count, steps + 1, n]"
    states = valid("states", problems.states, layout, count, None, slots.shape[1])
    parsed = Problems(tokens, slots, states, None if problems.step is None else step)
    if np.any((states[:, 0] != first_state(parsed)) & live):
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


def _require_below(name: str, ids: np.ndarray, size: int, *, least: int = 0) -> None:
    if np.any((ids < least) | (ids >= size)):
        raise ValueError(
            f"{name} must lie from 0 to {size - 1}; got {ids.min()} to {ids.max()}. Are the "
            "problems and the reasoner from the same task? Only a whole token or a slot may be -1."
        )
