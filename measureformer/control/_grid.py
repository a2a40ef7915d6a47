"""The box [-1, 1]ᵈ and its grid of cell centres. Each function takes NumPy or JAX arrays."""

import math
from typing import Any

import numpy as np

from measureformer._base import is_concrete


def cell_index(x: Any, cells: int) -> Any:
    """Return each coordinate's cell, from 0 to `cells` - 1, as a float."""
    xp = x.__array_namespace__()
    return xp.clip(xp.floor((x + 1) * (cells / 2)), 0, cells - 1)


def cell_centre(index: Any, cells: int) -> Any:
    """Return the coordinate in the middle of each cell."""
    return (2 * index + 1 - cells) * (1 / cells)


def snap(x: Any, cells: int | None) -> Any:
    """Round each coordinate to the nearest cell centre. None leaves `x` as it is."""
    return x if cells is None else cell_centre(cell_index(x, cells), cells)


def diameter(dim: int, cells: int | None) -> float:
    """Return the largest distance between two cell centres, or two points of the box."""
    return math.sqrt(dim) * (2 if cells is None else 2 - 2 / cells)


def require_in_box(**arrays: Any) -> None:
    """Raise if a concrete array leaves the box, where neither the grid nor the bounds hold."""
    for name, x in arrays.items():
        if is_concrete(x) and not (largest := np.abs(np.asarray(x)).max()) <= 1:
            raise ValueError(
                f"The {name} must lie in the box [-1, 1], but a coordinate has size {largest:g}. "
                "Rescale or clip them."
            )
