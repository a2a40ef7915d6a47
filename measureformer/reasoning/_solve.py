"""Running a reasoner for as long as each problem needs."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import WITNESSED, Result, axes, require_sizes
from measureformer.reasoning._problems import Problems, checked, first_state, steps_needed
from measureformer.reasoning._reasoner import Reasoner
from measureformer.tasks import Graphs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Problems run together until they hold about this many tokens, which bounds the memory.
_TOKENS = 8192


@dataclasses.dataclass(frozen=True, eq=False)
class Solution(Result):
    """What a reasoner made of a batch of problems.

    Attributes:
        state: `[count, n]`, the last state.
        steps: `[count]`, the number of steps taken.
        settled: `[count]`, whether the last step left the state as it was.
        solved: `[count]`, whether every slot is right. None for problems without states.
    """

    state: np.ndarray
    steps: np.ndarray
    settled: np.ndarray
    solved: np.ndarray | None

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw how many problems took each number of steps."""
        ax = axes(ax)
        ax.bar(*np.unique(self.steps, return_counts=True), color=WITNESSED)
        ax.set(xlabel="steps taken", ylabel="problems")
        return ax


def solve(
    reasoner: Reasoner,
    problems: Problems | Graphs,
    *,
    steps: int | Literal["depth"] | None = None,
    max_steps: int | None = None,
    start: Any = None,
) -> Solution:
    """Apply a reasoner to each problem, by default until its state stops changing.

    Args:
        reasoner: The model.
        problems: A batch of problems.
        steps: A number of steps, or "depth" for as many as each problem's states take. By default,
            the reasoner's fixed number if it has one.
        max_steps: With no number of steps, where to give up on a state that keeps changing. By
            default, 2 more than there are slots or than the problems' states take.
        start: A state to begin from, `[count, n]`, in place of the problems' first.
    """
    problems = checked(problems, reasoner)
    (count, n), length = problems.slots.shape, problems.tokens.shape[1]
    steps = reasoner.steps if steps is None else steps
    if steps == "depth":
        if problems.states is None:
            raise ValueError('steps="depth" needs the problems\' states. Leave steps out.')
        limit = steps_needed(problems.states)
    else:
        if max_steps is None:
            max_steps = 2 + max(n, 0 if problems.states is None else problems.states.shape[1] - 1)
        require_sizes(max_steps=max_steps, steps=1 if steps is None else steps)
        limit = np.full(count, steps or max_steps)
    state = first_state(problems) if start is None else _start(start, problems, reasoner)

    group = min(count, max(1, _TOKENS // length))
    rows = np.resize(np.arange(count), (-(-count // group), group))  # repeats fill the last group
    arrays = problems.tokens, problems.slots, state, limit.astype(np.int32)
    parts = [_run(reasoner, steps is None, *(x[chosen] for x in arrays)) for chosen in rows]
    state, taken, settled = (np.concatenate(part)[:count] for part in zip(*parts, strict=True))
    solved = None
    if problems.states is not None:
        solved = np.all((state == problems.states[:, -1]) | (problems.slots < 0), axis=1)
    return Solution(np.where(problems.slots < 0, -1, state), taken, settled, solved)


def _start(start: Any, problems: Problems, reasoner: Reasoner) -> np.ndarray:
    state, ids = np.asarray(start), reasoner.vocabulary[-1]
    fits = state.shape == problems.slots.shape and state.dtype.kind in "iu"
    if not fits or np.any((problems.slots >= 0) & ((state < 0) | (state >= ids))):
        raise ValueError(
            f"start must be a state of shape {problems.slots.shape}, with ids from 0 to {ids - 1}; "
            f"got {state.dtype}{list(state.shape)}."
        )
    return state.astype(np.int32)


@jax.jit
def _run(
    reasoner: Reasoner,
    halts: bool,
    tokens: jax.Array,
    slots: jax.Array,
    state: jax.Array,
    limit: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def one(tokens: jax.Array, slots: jax.Array, state: jax.Array, limit: jax.Array) -> Any:
        def unfinished(carry: Any) -> jax.Array:
            _, _, taken, settled = carry
            return (taken < limit) & ~(halts & settled)

        def advance(carry: Any) -> Any:
            latent, before, taken, _ = carry
            latent, logits = reasoner.step(tokens, slots, latent)
            after = logits.argmax(axis=-1).astype(before.dtype)
            return latent, after, taken + 1, jnp.all((after == before) | (slots < 0))

        return jax.lax.while_loop(unfinished, advance, (reasoner.embed(state), state, 0, False))[1:]

    return jax.vmap(one)(tokens, slots, state, limit)
