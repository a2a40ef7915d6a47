"""Bicubic resampling as PyTorch does it. `jax.image.resize` uses another cubic, and other edges."""

import math

import jax
import jax.numpy as jnp
import numpy as np

_SLOPE = -0.75  # of Keys' kernel, at a distance of 1


def resampled(table: jax.Array, rows: int, columns: int) -> jax.Array:
    """Take vectors on a square grid, listed row by row, to a grid of another shape."""
    side = math.isqrt(len(table))
    if side**2 != len(table) or not side:
        raise ValueError(
            f"Only a square grid of positions can be interpolated, but there are {len(table)}."
        )
    dtype = jnp.promote_types(table.dtype, jnp.float32)
    down, across = (jnp.asarray(_weights(side, size), dtype) for size in (rows, columns))
    grid = table.reshape(side, side, -1).astype(dtype)
    grid = jnp.einsum("ia,jb,abd->ijd", down, across, grid, precision="highest")
    return grid.reshape(rows * columns, -1).astype(table.dtype)


def _weights(old: int, new: int) -> np.ndarray:
    """Return `[new, old]`. Past an edge, the last sample is repeated."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    t = np.abs(taps - centres[:, None])
    inner = (t - 1) * ((_SLOPE + 2) * t**2 - t - 1)
    kernel = np.where(t < 1, inner, _SLOPE * (t - 1) * (t - 2) ** 2)
    return np.einsum("it,ita->ia", kernel, np.eye(old)[taps.clip(0, old - 1)])
