"""The two measures of a transport problem: checked, cast to one type, and padded."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from measureformer._base import is_concrete, require_not_negative
from measureformer.core import Measure, require_measure

BAD_POINT = "A point of positive weight is NaN or infinite; give it weight 0."


def checked(mu: Measure, nu: Measure, position_cost: Any) -> tuple[Measure, Measure]:
    """Return two single measures on one space, with their positions only if those have a cost."""
    require_measure(mu, "mu")
    require_measure(nu, "nu")
    if mu.points.shape[1] != nu.points.shape[1]:
        raise ValueError(
            f"mu has points of dimension {mu.points.shape[1]} and nu of dimension "
            f"{nu.points.shape[1]}; a distance needs both in one space."
        )
    positioned = mu.positions is not None or nu.positions is not None
    if position_cost is not None:
        require_not_negative(position_cost=position_cost)
    elif positioned:
        raise ValueError(
            "These measures have positions, so say what moving one costs: position_cost=c gives "
            "the cost |x - y| + c·|p - q|, and position_cost=0 ignores them."
        )
    if not positioned or (is_concrete(position_cost) and position_cost == 0):
        return mu.replace(positions=None), nu.replace(positions=None)

    p, q = mu.positions, nu.positions
    if p is None or q is None or p.size // len(p) != q.size // len(q):
        shapes = [None if side is None else side.shape for side in (p, q)]
        raise ValueError(
            f"A position_cost needs the same kind of positions on both measures, but their shapes "
            f"are {shapes[0]} and {shapes[1]}. Pass position_cost=0 to ignore them."
        )
    return mu, nu


def placement_of(mu: Measure, nu: Measure) -> tuple[Mesh, str] | None:
    """The mesh and axis of whichever measures are sharded."""
    found = {(side.mesh, side.axis) for side in (mu, nu) if side.mesh is not None}
    if len(found) > 1:
        raise ValueError("mu and nu are sharded differently; give mf.shard one mesh and axis.")
    return found.pop() if found else None  # type: ignore[return-value]


def working_dtype(mu: Measure, nu: Measure) -> np.dtype:
    """The measures' common float type, and at least float32."""
    return jnp.result_type(jnp.float32, mu.points, nu.points, mu.log_weights, nu.log_weights)


def cast(mu: Measure, dtype: Any) -> Measure:
    """The measure in `dtype`, with its positions as columns."""
    return mu.replace(
        points=mu.points.astype(dtype),
        log_weights=mu.log_weights.astype(dtype),
        positions=None if mu.positions is None else mu.positions.reshape(len(mu.points), -1),
    )


def padded_to_multiple(mu: Measure, factor: int, xp: Any = jnp) -> Measure:
    """Adds atoms of weight 0. Unlike `Measure.pad` it reads no atom, so it suits a mesh."""

    def extend(array: Any, value: float = 0) -> Any:
        widths = [(0, -len(array) % factor)] + [(0, 0)] * (array.ndim - 1)
        return xp.pad(xp.asarray(array), widths, constant_values=value)

    points, positions = jax.tree.map(extend, (mu.points, mu.positions))
    log_weights = extend(mu.log_weights, -np.inf)
    return mu.replace(points=points, log_weights=log_weights, positions=positions)


def bucketed(mu: Measure) -> Measure:
    """Pads to one of four sizes in each doubling, so that eager calls share compiled programs."""
    step = max(32, 2 ** (len(mu.points).bit_length() - 3))
    return padded_to_multiple(mu, step, np) if len(mu.points) % step else mu
