"""Training by dynamic programming."""

from __future__ import annotations

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

from measureformer._base import Result, axes, require_not_negative, require_numbers, require_sizes
from measureformer.control._actions import Actions, rounding_error
from measureformer.control._ensemble import Ensemble, require_ensemble
from measureformer.control._search import require_feasible, search
from measureformer.control._worst_case import robust_search
from measureformer.core import Transformer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_DEPTH = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Plan(Result):
    """The outcome of `solve`: the value, the policy and the open-loop weights.

    Attributes:
        value: V₀, the exact minimum of the training risk, or of its worst case if `epsilon` > 0.
        choices: The action that each layer takes.
        actions: The list that was searched.
        data: The training ensemble.
        cells: The grid's cells per axis, or None without rounding.
        epsilon: The radius of the Wasserstein ball.
    """

    value: float
    choices: tuple[int, ...]
    actions: Actions = dataclasses.field(repr=False)
    data: Ensemble = dataclasses.field(repr=False)
    cells: int | None
    epsilon: float

    @functools.cached_property
    def model(self) -> Transformer:
        """The open-loop weights, as an ordinary model that does no rounding."""
        return self.actions[self.choices].model()

    @property
    def rounding_error(self) -> float:
        """A proven bound on the distance between any token's rounded and exact outputs."""
        return rounding_error(self.actions[self.choices], self.cells)

    def policy(self, layer: int, state: Ensemble) -> int:
        """Return the best action for `state` when `layer` layers have been used.

        Any state will do, since its value is found by a search of the remaining layers. Along
        the training trajectory the policy gives `choices`.
        """
        if self.epsilon > 0:
            raise ValueError(
                "A robust plan has no policy on ensembles, because its adversary moves before "
                "the first layer. Read plan.choices instead."
            )
        depth = len(self.choices)
        if not hasattr(layer, "__index__") or not 0 <= layer < depth:
            raise ValueError(f"layer must be from 0 to {depth - 1}, but got {layer!r}.")
        _require_fitting(self.actions, state)
        return search(self.actions, state, depth - int(layer), self.cells)[1][0]

    def to_dict(self) -> dict[str, Any]:
        """Return the value, the choices and the problem's sizes as plain data."""
        return {
            "value": self.value,
            "choices": list(self.choices),
            "pairs": len(self.data),
            "actions": len(self.actions),
            "cells": self.cells,
            "epsilon": self.epsilon,
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the training risk after each layer."""
        layers = range(len(self.choices) + 1)
        ax = axes(ax)
        ax.plot([self.data.risk(self.model[:used], cells=self.cells) for used in layers], "o-")
        ax.set(xlabel="layers used", ylabel="training risk", xticks=layers)
        return ax


def solve(
    actions: Actions,
    data: Ensemble,
    *,
    depth: int,
    cells: int | None = None,
    epsilon: float = 0.0,
    limit: float = 1e11,
) -> Plan:
    """Find the best `depth` layers among `actions` exactly, by dynamic programming.

    The recursion is V_T(P) = the risk of P, and Vₜ(P) = min over actions u of Vₜ₊₁(Φ(P, u)). Its
    dynamics are deterministic, so the policy's choices from `data` are weights that attain V₀.
    Ties go to the lowest index. The formulation is that of Akman, Saldi and Yüksel
    (arXiv:2603.09571). The search runs on the host, so it cannot be traced by `jit`.

    Args:
        actions: The layers to choose from, with repetition.
        data: Inputs and targets in the box [-1, 1]ᵈ.
        depth: The number of layers T, at most 256.
        cells: Round the inputs, the targets and each layer's output to this many cell centres
            per axis. States that become equal are solved once.
        epsilon: If positive, minimize `worst_case` at this radius. That needs `cells`, and has
            the size limits of `worst_case`.
        limit: Refuse a plain search if |actions|^T n N d max(N, d) exceeds this. The default
            allows some minutes of CPU time. A coarse grid merges most states, and may be given
            `math.inf`.

    Examples:
        >>> import jax
        >>> actions = Actions.sample(jax.random.key(0), 5, dim=2)
        >>> x = jax.random.uniform(jax.random.key(1), (6, 3, 2), minval=-1, maxval=1)
        >>> y = Ensemble(x, x).push(actions[[3, 1]].model()).inputs
        >>> solve(actions, Ensemble(x, y), depth=2).choices
        (3, 1)
    """
    _require_fitting(actions, data)
    require_sizes(depth=depth)
    require_not_negative(epsilon=epsilon)
    if cells is not None:
        require_sizes(cells=cells)
        cells = int(cells)
    require_numbers(limit=limit)
    if not limit > 0:
        raise ValueError(f"limit must be positive, but got {limit!r}.")
    if epsilon == 0:
        require_feasible(actions, data, depth, limit)
    if depth > _MAX_DEPTH:
        raise ValueError(f"depth may be {_MAX_DEPTH} at most, but got {depth}.")

    if epsilon == 0:
        value, choices = search(actions, data, int(depth), cells)
    elif cells is None:
        raise ValueError("A robust search (epsilon > 0) runs on a finite grid; pass cells.")
    else:
        value, choices = robust_search(actions, data, int(depth), cells, float(epsilon))
    return Plan(value, choices, actions, data, cells, float(epsilon))


def _require_fitting(actions: Actions, data: Ensemble) -> None:
    if not isinstance(actions, Actions):
        raise TypeError(
            f"actions must be control.Actions, but got {type(actions).__name__}. "
            "Draw some with control.Actions.sample(key, count, dim=d)."
        )
    require_ensemble(data)
    if (dim := data.inputs.points.shape[2]) != actions.dim:
        raise ValueError(f"The tokens have dimension {dim}, but the actions {actions.dim}.")
