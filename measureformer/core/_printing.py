"""Layers and measures as text."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

_ROWS, _COLUMNS = 8, 6


def brief(value: Any) -> str:
    """Write an array as its type and shape, also inside a list, a tuple or a dict."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) in (list, tuple):
        items = ", ".join(map(brief, value))
        return f"[{items}]" if type(value) is list else f"({items}{',' * (len(value) == 1)})"
    if type(value) is dict:
        return "{" + ", ".join(f"{key!r}: {brief(item)}" for key, item in value.items()) + "}"
    return repr(value)


def counted(parts: Iterable[str]) -> list[str]:
    """Write each run of equal parts once, after its length."""
    runs = [(part, len(list(run))) for part, run in itertools.groupby(parts)]
    return [part if count == 1 else f"{count} × {part}" for part, count in runs]


def atom_table(
    points: np.ndarray, log_weights: np.ndarray, positions: np.ndarray | None = None
) -> str:
    """List the first few atoms of a concrete measure."""
    (n, dim), weights = points.shape, np.exp(log_weights[:_ROWS].astype(float))
    columns = {"": [str(row) for row in range(len(weights))], "weight": _cells(weights)}
    if positions is not None:
        columns["position"] = [str(label) for label in positions[:_ROWS].tolist()]
    for axis, values in enumerate(points[:_ROWS, :_COLUMNS].astype(float).T):
        columns[f"x{axis}"] = _cells(values)
    if dim > _COLUMNS:
        columns["…"] = len(weights) * ["…"]
    justified = [
        [cell.rjust(max(map(len, (name, *cells)))) for cell in (name, *cells)]
        for name, cells in columns.items()
    ]
    lines = ["  ".join(row) for row in zip(*justified, strict=True)]
    return "\n".join(lines + [f"… and {n - _ROWS:,} more"] * (n > _ROWS))


def _cells(values: np.ndarray) -> list[str]:
    return [f"{value:.4g}" for value in values]
