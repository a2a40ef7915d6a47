"""The two measures of a transport problem as bare arrays, and the checks on them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.core import Measure
from measureformer.core._measure import require_measure
from measureformer.core._numbers import require_not_negative
from measureformer.core._pytree import is_concrete

BAD_POINT = "A point of positive weight is NaN or infinite; give it weight 0."


class Atoms(NamedTuple):
    """A measure's arrays, in JAX or NumPy."""

    points: Any  # [n, d]
    log_weights: Any  # [n]
    positions: Any  # [n, k], or None when they cost nothing


def atoms_of(mu: Measure, nu: Measure, position_cost: Any) -> tuple[Atoms, Atoms]:
    """Both measures' arrays, with their positions if those have a cost."""
    _check_pair(mu, nu)
    positioned = mu.positions is not None or nu.positions is not None
    if position_cost is not None:
        require_not_negative(position_cost=position_cost)
    elif positioned:
        raise ValueError(
            "These measures have positions, so say what moving one costs: position_cost=c gives "
            "the cost |x - y| + c·|p - q|, and position_cost=0 ignores them."
        )
    if not positioned or (is_concrete(position_cost) and position_cost == 0):
        return Atoms(mu.points, mu.log_weights, None), Atoms(nu.points, nu.log_weights, None)

    p, q = mu.positions, nu.positions
    if p is None or q is None or p.size // len(p) != q.size // len(q):
        shapes = [None if side is None else side.shape for side in (p, q)]
        raise ValueError(
            f"A position_cost needs the same kind of positions on both measures, but their shapes "
            f"are {shapes[0]} and {shapes[1]}. Pass position_cost=0 to ignore them."
        )
    return Atoms(mu.points, mu.log_weights, p), Atoms(nu.points, nu.log_weights, q)


def working_dtype(x: Atoms, y: Atoms) -> np.dtype:
    """The measures' common float type, and at least float32."""
    return jnp.result_type(jnp.float32, x.points, y.points, x.log_weights, y.log_weights)


def cast(atoms: Atoms, dtype: Any) -> Atoms:
    """The atoms in `dtype`, with positions as columns."""
    points, log_weights, positions = atoms
    if positions is not None:
        positions = positions.reshape(len(points), -1)
    return Atoms(points.astype(dtype), log_weights.astype(dtype), positions)


def weight_margin(mass: Any, log_weights: Any, reach: Any, eps: float, total: Callable) -> Any:
    """How far W1 may have moved when weights were stored as logarithms: `(likely, at most)`.

    Bounds are proven for the measures as stored. Widening them by `likely`, which adds the atoms'
    errors as independent ones, lets them cover the weights that the user wrote too.

    Args:
        mass: The atoms' masses, or 0 for those whose rounding cannot matter.
        log_weights: Finite, as stored.
        reach: The cost of moving each atom to some one place.
        eps: Of the type that stored them.
        total: Sums over atoms.
    """
    errors = eps * (1 + abs(log_weights)) * mass * reach
    return total(errors**2) ** 0.5, total(errors)


def pad(atoms: Atoms, size: int, xp: Any = jnp) -> Atoms:
    """Adds atoms of weight 0 up to `size`. With `xp=np` nothing is compiled."""

    def extend(array: Any, value: float) -> Any:
        widths = [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1)
        return xp.pad(xp.asarray(array), widths, constant_values=value)

    points, positions = jax.tree.map(lambda a: extend(a, 0), (atoms.points, atoms.positions))
    return Atoms(points, extend(atoms.log_weights, -np.inf), positions)


def bucketed(atoms: Atoms) -> Atoms:
    """Pads to one of four sizes in each doubling, so that eager calls share compiled programs."""
    size = len(atoms.points)
    step = max(32, 2 ** (size.bit_length() - 3))
    return atoms if size % step == 0 else pad(atoms, size + -size % step, np)


def _check_pair(mu: Measure, nu: Measure) -> None:
    """Raises unless these are two single measures on one space."""
    require_measure(mu, "mu")
    require_measure(nu, "nu")
    if mu.points.shape[1] != nu.points.shape[1]:
        raise ValueError(
            f"mu has points of dimension {mu.points.shape[1]} and nu of dimension "
            f"{nu.points.shape[1]}; a distance needs both in one space."
        )
