"""The state and measure quantizers."""

from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from measureformer._base import require_sizes
from measureformer.control._ensemble import Ensemble
from measureformer.control._grid import require_in_box, snap
from measureformer.core import Measure

State = TypeVar("State", Measure, Ensemble)


def quantize(state: State, *, cells: int | None = None, levels: int | None = None) -> State:
    """Round the tokens to a grid on [-1, 1]ᵈ, their masses to a lattice, or both.

    A token moves by at most √d / `cells`, and the m masses of a measure by at most
    m / (2 `levels`) in L1 (both proven). Layers never change masses, so rounding them once is
    enough, and N equal masses stay as they are when N divides `levels`.

    Args:
        state: A measure, a stack of them, or an ensemble, whose targets are rounded too.
        cells: Round each coordinate to the nearest of this many cell centres.
        levels: Round each mass to a multiple of 1 / `levels`, by largest remainders.

    Examples:
        >>> mu = quantize(Measure([-0.9, 0.2], [0.3, 0.7]), cells=2, levels=4)
        >>> print(mu.points.ravel(), mu.weights.round(2))
        [-0.5  0.5] [0.25 0.75]
    """
    if isinstance(state, Ensemble):
        return state.replace(
            inputs=quantize(state.inputs, cells=cells, levels=levels),
            targets=quantize(state.targets, cells=cells, levels=levels),
        )
    if not isinstance(state, Measure):
        raise TypeError(f"quantize takes a Measure or an Ensemble, not {type(state).__name__}.")
    if cells is not None:
        require_sizes(cells=cells)
        require_in_box(tokens=state.points)
        state = state.replace(points=snap(state.points, cells))
    if levels is not None:
        require_sizes(levels=levels)
        state = state.replace(log_weights=jnp.log(_apportion(state.weights, levels) / levels))
    return state


def _apportion(weights: Any, levels: int) -> Any:
    # Beyond this, rounding errors in the shares could add up to a whole unit.
    if levels > (most := int(0.01 / np.finfo(weights.dtype).eps)):
        raise ValueError(f"{weights.dtype} masses allow at most {most} levels, but got {levels}.")
    shares = weights * levels
    units = jnp.floor(shares)
    spare = levels - units.sum(axis=-1, keepdims=True)
    rank = jnp.argsort(jnp.argsort(units - shares, axis=-1), axis=-1)
    return units + (rank < spare)
