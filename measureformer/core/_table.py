"""The first few atoms of a measure, as a table of text."""

import numpy as np

_ROWS, _COLUMNS = 8, 6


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
