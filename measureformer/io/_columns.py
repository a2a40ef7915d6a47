"""Decide which columns of a point file are coordinates, and which one holds the weights."""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import numpy as np

Column = str | int

MAX_BYTES = 512 * 2**20
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2**16
MAX_VALUES = 2**26
WEIGHT_NAMES = ("weight", "weights")

_MAX_NAMED = 12


@dataclasses.dataclass(frozen=True)
class Request:
    """The columns that the user asked for, and the notices to show once the file is read."""

    columns: Sequence[Column] | None
    weights: Column | bool | None
    notices: list[str] = dataclasses.field(default_factory=list)

    @property
    def names(self) -> set[str]:
        """The names whose presence marks a row as the header."""
        asked = [*(self.columns or ()), self.weights, *WEIGHT_NAMES]
        return {fold(name) for name in asked if isinstance(name, str) and not name.isdecimal()}


@dataclasses.dataclass(frozen=True)
class Cloud:
    """The chosen values in float64, before they are checked.

    Attributes:
        values: `[n, d]`, with the weights as one more column if `weighted`.
        weighted: Whether the last column holds weights.
        locate: Says where in the file `values[i, j]` stands.
    """

    values: np.ndarray
    weighted: bool
    locate: Callable[[int, int], str]


def choose(
    names: Sequence[str], unfit: dict[int, str], request: Request
) -> tuple[list[int], int | None]:
    """Return the indices of the coordinates and of the weights.

    Args:
        names: One for each column; empty where the file has none.
        unfit: Why each column that is no coordinate by default is left out. An empty reason
            needs no notice.
        request: The user's choice, which overrides the defaults.
    """
    asked = None if request.columns is None else [_find(names, c) for c in request.columns]
    named = [j for j, name in enumerate(names) if fold(name) in WEIGHT_NAMES]
    named = [j for j in named if j not in (asked or ())]
    if request.weights is False:
        weights = None
    elif request.weights is not None:
        weights = _find(names, request.weights)
    elif len(named) > 1:
        raise ValueError(
            f"columns {named[0]} and {named[1]} (counting from 0) are both named as weights. "
            "Give the right one's number in the weights option."
        )
    else:
        weights = named[0] if named else None
    if asked is not None:
        return asked, weights

    left_out = dict.fromkeys(named, "is not used as weights") | unfit
    told = [j for j, reason in left_out.items() if reason and j != weights]
    request.notices.extend(
        f"left out {label(names, j)}, which {left_out[j]}." for j in told[:_MAX_NAMED]
    )
    if len(told) > _MAX_NAMED:
        request.notices.append(f"left out {len(told) - _MAX_NAMED:,} more such columns.")
    coordinates = [j for j in range(len(names)) if j not in left_out and j != weights]
    if not coordinates:
        raise ValueError(
            "no column of numbers is left to serve as coordinates. Name some in the columns option."
        )
    return coordinates, weights


def label(names: Sequence[str], j: int) -> str:
    """Name column `j` for a message."""
    return f"column {quote(names[j])}" if names[j] else f"column {j} (counting from 0)"


def quote(text: str) -> str:
    """Quote a piece of the file for a message: short, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(names: Sequence[str]) -> str:
    """Quote the first few of `names`."""
    return ", ".join(map(quote, names[:_MAX_NAMED])) + (", ..." if len(names) > _MAX_NAMED else "")


def fold(name: str) -> str:
    """Return the form in which names are compared."""
    return name.strip().casefold()


def require_size(rows: int, columns: int) -> None:
    """Raise if a table of this shape is past the limits."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_VALUES:
        raise ValueError(
            f"its {rows:,} rows of {columns:,} values are past the limit of {MAX_ROWS:,} rows, "
            f"{MAX_COLUMNS:,} columns and {MAX_VALUES:,} values. Save a subsample, with one row "
            "for each point, or load the array yourself and call mf.Measure."
        )


def _find(names: Sequence[str], column: Column) -> int:
    if isinstance(column, str):
        matches = [j for j, name in enumerate(names) if name == column]
        matches = matches or [j for j, name in enumerate(names) if fold(name) == fold(column)]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"several columns are named {column!r}. Choose one by its number.")
        if not column.strip().removeprefix("-").isdecimal():
            known = f"The columns are {listing(names)}"
            known = known if any(names) else "It has no header, so use numbers from 0"
            raise ValueError(f"no column is named {column!r}. {known}.")
        column = int(column)
    index = operator.index(column)
    if not -len(names) <= index < len(names):
        raise ValueError(f"there is no column {index}; the numbers run from 0 to {len(names) - 1}.")
    return index % len(names)
