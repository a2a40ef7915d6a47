"""The least move that changes a label, in about a hundred gradients: for costly models.

Every token moves equally far. Each step turns the moves towards their gradients, and then sets
their length to where the linearised lead vanishes, so that the path follows the label's boundary.
The idea is that of Croce and Hein's FAB attack (arXiv:1907.02044).
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import kernels
from measureformer.core import Cloud, Measure
from measureformer.probes._maps import Map, checked, compiled, with_dtype
from measureformer.probes._moves import unit

_RIVALS = 4
_APPROACH, _CHALLENGE = 60, 10  # steps in which to reach a boundary, or to beat an earlier one
_TURNS = np.geomspace(1.5, 0.1, 60)  # the size of each turn along it
_TRUST = np.geomspace(0.2, 0.02, 60)  # and the share by which that step may shorten the move
_GAIN = 1e-3  # the least share worth having
_PATIENCE = 8  # steps within a few such shares of the best, after which it stops

# Takes the tokens' moves to a rival's lead over the label, and its gradient.
_Lead = Callable[[np.ndarray], tuple[float, np.ndarray]]


class Crossing(NamedTuple):
    """A move that changes the label in the model's own precision, and is yet to be confirmed."""

    margin: float
    moves: np.ndarray  # [n, d]
    rates: np.ndarray  # [n], the length of the lead's gradient in each token


def descend(
    f: Map, mu: Measure, movable: np.ndarray, label: int, rivals: list[int]
) -> Crossing | None:
    """Return the shortest crossing into one of the first few rivals, if any is found."""
    cloud, dtype = Cloud.with_padding(mu), jnp.promote_types(mu.points.dtype, jnp.float32)

    def lead_at(rival: int, moves: np.ndarray) -> tuple[float, np.ndarray]:
        with kernels.reference(True):
            nu = mu.replace(points=jnp.asarray(cloud.points + moves, dtype))
            lead, gradient = _lead(f, nu, label, rival)
        return float(lead), np.asarray(gradient, float) * movable[:, None]

    best = None
    for rival in rivals[:_RIVALS]:
        to_beat = None if best is None else (1 - _GAIN) * best.margin
        best = _follow(functools.partial(lead_at, rival), cloud, to_beat) or best
    return best


def _follow(lead_at: _Lead, cloud: Cloud, to_beat: float | None) -> Crossing | None:
    best, along, steady = None, 0, 0
    margin, ways = 0.0, np.zeros_like(cloud.points)
    for step in range(_APPROACH + len(_TURNS)):
        lead, gradient = lead_at(margin * ways)
        if not (math.isfinite(lead) and np.isfinite(gradient).all() and gradient.any()):
            break
        if best:
            along += 1
            steady = steady + 1 if margin > (1 - 3 * _GAIN) * best.margin else 0
        if lead > 0 and margin:
            best = Crossing(margin, margin * ways, np.linalg.norm(gradient, axis=1))
        is_lost = not best and step == (_CHALLENGE if to_beat else _APPROACH)
        if is_lost or steady == _PATIENCE or along == len(_TURNS):
            break
        missing = margin * np.vdot(gradient, ways) - lead
        ways = unit(ways + _TURNS[along] * unit(gradient))
        slope = np.vdot(gradient, ways)
        wanted = (1 + _GAIN) * float(missing / slope) if slope > 0 else math.inf
        # Confident logits are flat, so the linear guess is trusted only so far. Once it has
        # crossed, the move grows more slowly than it shrinks, or it would swing to and fro.
        if best:
            most = min((1 + 0.4 * _TRUST[along]) * margin, (1 - _GAIN) * best.margin)
        elif to_beat:
            most = to_beat
        else:
            most = 1.25 * margin if step else 0.01 * (cloud.radius or 1)
        margin = float(np.clip(wanted, (1 - _TRUST[along]) * margin, most))
    return best


@compiled
def _lead(f: Map, mu: Measure, label: Any, rival: Any) -> tuple[jax.Array, jax.Array]:
    def lead(points: jax.Array) -> jax.Array:
        logits = checked(with_dtype(f, points.dtype), mu.replace(points=points)).points[0]
        return logits[rival] - logits[label]

    return jax.value_and_grad(lead)(mu.points)
