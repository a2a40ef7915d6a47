"""The exact worst risk over a Wasserstein ball of laws, and the layers that minimize it."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from measureformer._base import Result, axes, require_not_negative, require_sizes
from measureformer.control._actions import Actions
from measureformer.control._ensemble import Ensemble, Model, require_ensemble
from measureformer.control._space import MAX_ENTRIES, Space, reachable_maps, space_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False)
class WorstCase(Result):
    """The outcome of `worst_case`.

    Attributes:
        value: The largest quantized risk in the ball: proven from above by the dual, and
            witnessed by `law`.
        law: An ensemble in the ball whose risk is `value`.
        nominal_risk: The quantized risk at the ball's centre.
        multiplier: The optimal γ, which is the rate at which `value` grows with `epsilon`.
        epsilon: The ball's radius.
    """

    value: float
    law: Ensemble
    nominal_risk: float
    multiplier: float
    epsilon: float

    def to_dict(self) -> dict[str, Any]:
        """Return the numbers and the worst law as plain data."""
        law = {
            "inputs": self.law.inputs.points.tolist(),
            "targets": self.law.targets.points.tolist(),
            "weights": self.law.weights.tolist(),
        }
        return vars(self) | {"law": law}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the worst risk beside the nominal one."""
        ax = axes(ax)
        labels = ["nominal", f"worst within {self.epsilon:g}"]
        ax.bar_label(ax.bar(labels, [self.nominal_risk, self.value]), fmt="%.3g")
        ax.set(ylabel="quantized risk")
        return ax


def worst_case(model: Model, data: Ensemble, *, epsilon: float, cells: int) -> WorstCase:
    """Find the largest quantized risk over the laws within W1 distance `epsilon` of `data`.

    The laws range over all quantized pairs z, and the ground metric ρ is the rms distance between
    the inputs' tokens plus that between the targets'. By linear programming duality the value is

        min over γ ≥ 0 of  γ ε + Σₖ wₖ max over z of [loss(z) - γ ρ(zₖ, z)],

    which is solved by bisection in float64. Every pair is visited, so `cells`^(N d) may be 1024
    at most, and its square times the number of distinct pairs in `data` 2²⁴ at most.

    Args:
        model: Any map from a Measure to a Measure, rounded as in `Ensemble.push`.
        data: The ball's centre, whose tokens have equal masses and are in order.
        epsilon: The ball's radius.
        cells: Cell centres per axis of [-1, 1]ᵈ.

    Examples:
        >>> data = Ensemble([[[0.5]]], [[[0.5]]])
        >>> round(worst_case(lambda mu: mu, data, epsilon=0.25, cells=2).value, 6)
        0.25
    """
    require_ensemble(data)
    require_sizes(cells=cells)
    require_not_negative(epsilon=epsilon)
    space = space_of(data, cells)
    _require_in_order(data)
    ball = _Ball(space, data, float(epsilon))
    outputs = Ensemble(space.points, space.points).push(model, cells=cells)
    if not np.isfinite(outputs.losses()).all():
        raise ValueError("The model gives NaN on some sequence of cell centres; check its weights.")
    losses = space.costs[space.index(np.asarray(outputs.inputs.points))]
    worst = ball.maximize(losses)
    return WorstCase(
        value=worst.value,
        law=space.ensemble(worst.law),
        nominal_risk=float(np.sum(ball.centre * losses)),
        multiplier=worst.multiplier,
        epsilon=float(epsilon),
    )


def robust_search(
    actions: Actions, data: Ensemble, depth: int, cells: int, epsilon: float
) -> tuple[float, tuple[int, ...]]:
    """Return the least worst-case risk that `depth` layers reach, and a sequence that reaches it.

    The adversary moves before the first layer, so the state is the image of every possible input.
    """
    space = space_of(data, cells)
    ball = _Ball(space, data, epsilon)
    maps, choices = reachable_maps(space, actions, depth)

    def risks(law: np.ndarray) -> np.ndarray:
        by_input_and_output = law @ space.costs
        return by_input_and_output[np.arange(len(law)), maps].sum(axis=1)

    # Any law in the ball bounds every map's worst case from below, so few need their own dual.
    floors = risks(ball.centre)
    best, winner = np.inf, 0
    while floors[candidate := int(floors.argmin())] < best:
        worst = ball.maximize(space.costs[maps[candidate]])
        best, winner = min((best, winner), (worst.value, candidate))
        floors = np.maximum(floors, risks(worst.law))
        floors[candidate] = np.inf
    return best, tuple(choices[winner].tolist())


def _require_in_order(data: Ensemble) -> None:
    positions = data.inputs.positions
    if positions is None:
        return
    if positions.ndim != 2 or np.any(np.asarray(positions) != np.arange(positions.shape[1])):
        raise ValueError(
            "worst_case runs the model on tokens at the positions 0 to N - 1, but the data have "
            "others. Put each sequence in order, and build the Ensemble from arrays [n, N, d]."
        )


class _Maximum(NamedTuple):
    value: float
    law: np.ndarray
    multiplier: float


class _Reply(NamedTuple):
    """Where each atom goes when moving costs `price` per unit of distance."""

    price: float
    destinations: np.ndarray
    distance: float
    dual: float


class _Ball:
    """The laws on `space` within W1 distance `epsilon` of the rounded `data`."""

    def __init__(self, space: Space, data: Ensemble, epsilon: float) -> None:
        self.centre, self.epsilon = space.law(data), epsilon
        inputs, targets = np.nonzero(self.centre)
        if len(inputs) * self.centre.size > MAX_ENTRIES:
            raise ValueError(
                f"An exact worst case weighs {len(inputs)} distinct pairs against "
                f"{self.centre.size} destinations, past the limit of {MAX_ENTRIES} moves. "
                "Use fewer pairs or cells, or train with control.robust_loss."
            )
        self.weights = self.centre[inputs, targets]
        moves = space.distances[inputs, :, None] + space.distances[targets, None, :]
        self.distances = moves.reshape(len(inputs), -1)
        self.shortest = np.min(space.distances, where=space.distances > 0, initial=np.inf)

    def maximize(self, losses: np.ndarray) -> _Maximum:
        """Return the largest mean of `losses`, `[m, m]`, under a law in the ball."""
        if np.ptp(losses) == 0:
            return _Maximum(float(losses.max()), self.centre, 0.0)
        far = self._reply(losses, 0.0)
        if far.distance <= self.epsilon:
            return _Maximum(far.dual, self._law(far), 0.0)
        # At half this price a move could still tie with staying put.
        near = self._reply(losses, 2 * np.ptp(losses) / self.shortest)
        for _ in range(52):
            middle = self._reply(losses, (far.price + near.price) / 2)
            far, near = (middle, near) if middle.distance > self.epsilon else (far, middle)
        share = (self.epsilon - near.distance) / (far.distance - near.distance)
        law = share * self._law(far) + (1 - share) * self._law(near)
        return _Maximum(min(far.dual, near.dual), law, float(near.price))

    def _reply(self, losses: np.ndarray, price: float) -> _Reply:
        destinations = np.argmax(losses.reshape(1, -1) - price * self.distances, axis=1)
        distance = self.weights @ self.distances[np.arange(len(destinations)), destinations]
        dual = self.weights @ losses.ravel()[destinations] + price * (self.epsilon - distance)
        return _Reply(price, destinations, float(distance), float(dual))

    def _law(self, reply: _Reply) -> np.ndarray:
        masses = np.bincount(reply.destinations, self.weights, minlength=self.centre.size)
        return masses.reshape(self.centre.shape)
