"""Spreading a measure's atoms over devices."""

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from measureformer._base import is_concrete
from measureformer.core._measure import Measure, require_measure


def shard(mu: Measure, mesh: Mesh, axis: str) -> Measure:
    """Return `mu` with its atoms spread evenly over the devices along one axis of a mesh.

    The measure is padded with atoms of weight 0 to a multiple of the number of devices, and
    remembers the mesh. Attention to it then runs on all the devices, each holding its share of the
    tokens, under `jax.jit`, `jax.grad` and `jax.jvp` alike. With several processes, each one passes
    the same `mu`.

    Args:
        mu: The measure, of any length.
        mesh: The devices, as from `jax.make_mesh`.
        axis: The name of the axis of `mesh` that carries the tokens.

    Examples:
        >>> mesh = jax.make_mesh((jax.device_count(),), ("tokens",))
        >>> shard(Measure([0.0, 1.0, 2.0]), mesh, "tokens").axis
        'tokens'
    """
    require_measure(mu)
    if not isinstance(mesh, Mesh):
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, but got {type(mesh).__name__}. "
            'Make one with jax.make_mesh((jax.device_count(),), ("tokens",)).'
        )
    if axis not in mesh.axis_names:
        raise ValueError(f"The mesh has no axis {axis!r}; choose from {list(mesh.axis_names)}.")
    # On explicit axes, every operation of every layer would have to state its output's sharding.
    automatic = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=automatic)
    padded = mu.pad(len(mu.points) + -len(mu.points) % mesh.shape[axis])
    place = jax.device_put if is_concrete(padded) else jax.lax.with_sharding_constraint
    return place(padded, NamedSharding(mesh, PartitionSpec(axis))).replace(mesh=mesh, axis=axis)
