"""Decide which columns of a point file are coordinates, and which one holds the weights."""

import dataclasses
import operator
import re
import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

Column = str | int

MAX_BYTES = 512 * 2**20
MAX_ROWS = 5_000_000
MAX_COLUMNS = 2**16
MAX_VALUES = 2**26
WEIGHT_NAMES = ("weight", "weights")

_MAX_NAMED = 12
_INDEX = re.compile(r"unnamed: \d+(\.\d+)?|__index_level_\d+__|index|(.*[ _.])?id|row[ _.]?names?")
# These are matched against each word of a name.
_COUNTER = re.compile(
    r"|i|n|no|nr|num|number|idx|index|row(num|id)?|line|obs|observation|point|pt|sample|case|"
    r"record|item|entry|serial|seq|counter|key|subject"
)
_CLASS = re.compile(r"labels?|class|classification|category|cluster|target|group|species|type")
_WEIGHT = re.compile(r"w|wt|wgt|weights?|mass|prob|probability|count|freq|gewicht|poids|peso")


@dataclasses.dataclass(frozen=True)
class Request:
    """The options of `read`, and the notices to show once the file is read."""

    columns: Sequence[Column] | None
    weights: Column | bool | None
    delimiter: str | None
    decimal: str | None
    header: bool | None
    notices: list[str] = dataclasses.field(default_factory=list)
    _told: set[str] = dataclasses.field(default_factory=set)

    def tell_once(self, template: str, *values: object) -> None:
        """Add a notice, unless an earlier row gave one of this kind."""
        if template not in self._told:
            self._told.add(template)
            self.notices.append(template.format(*values))

    @property
    def names(self) -> set[str]:
        """The names whose presence marks a row as the header."""
        asked = [*(self.columns or ()), self.weights, *WEIGHT_NAMES]
        return {fold(name) for name in asked if isinstance(name, str) and not name.isdecimal()}


@dataclasses.dataclass(frozen=True)
class Selection:
    """The chosen columns of a file, before their values are checked.

    Attributes:
        values: `[n, d]` in float64, with the weights as one more column if `weighted`.
        weighted: Whether the last column holds weights.
        columns: The name of each, or its number if it has none.
        row: Says where in the file `values[i]` stands.
    """

    values: np.ndarray
    weighted: bool
    columns: list[Column]
    row: Callable[[int], str]


def choose(names: Sequence[str], unfit: dict[int, str], request: Request) -> tuple[list[int], bool]:
    """Return the indices of the columns to read, and whether the last holds the weights.

    Args:
        names: One for each column; empty where the file has none.
        unfit: Why each column that is no coordinate by default is left out. An empty reason
            needs no notice.
        request: The user's choice, which overrides the defaults.
    """
    asked = None if request.columns is None else [_find(names, c) for c in request.columns]
    named = [j for j, name in enumerate(names) if fold(name) in WEIGHT_NAMES]
    named = [j for j in named if j not in (asked or ())]
    if request.weights is not None:
        weights = [] if request.weights is False else [_find(names, request.weights)]
    elif len(weights := named) > 1:
        raise ValueError(
            f"columns {named[0]} and {named[1]} (counting from 0) are both named as weights. "
            "Give the right one's number in the weights option."
        )
    if asked is not None:
        return asked + weights, bool(weights)

    left_out = dict.fromkeys(named, "is not used as weights") | unfit
    rest = [j for j in range(len(names)) if j not in left_out and j not in weights]
    if len(rest) > 1:
        left_out |= {j: "is an index" for j in rest if _INDEX.fullmatch(fold(names[j]))}
    told = [j for j in sorted(left_out) if left_out[j] and j not in weights]
    notes = [f"left out {label(names[j] or j)}, which {left_out[j]}." for j in told]
    _tell_first(notes, "left out", request)
    if not (coordinates := [j for j in rest if j not in left_out]):
        raise ValueError(
            "no column of numbers is left to serve as coordinates. Name some in the columns option."
        )
    return coordinates + weights, bool(weights)


def review(found: Selection, request: Request) -> Selection:
    """Leave out a column that only counts the rows, and name those that may be no coordinates."""
    n, d = len(found.values), len(found.columns) - found.weighted
    if request.columns is not None or d == 1:
        return found
    points, steps = found.values[:, :d], np.arange(n)
    whole = (points == points.round()).all(axis=0)
    has_header = any(isinstance(column, str) for column in found.columns)
    may_weigh = request.weights is None and not found.weighted
    counters: list[int] = []
    doubts = []
    for j, column in enumerate(found.columns[:d]):
        name, values = fold(column) if isinstance(column, str) else "", points[:, j]
        words = re.findall(r"[^\W_]+", name) or [""]
        counts = n > 1 and values[0] in (0, 1) and (values == values[0] + steps).all()
        if counts and has_header and all(map(_COUNTER.fullmatch, words)) and len(counters) < d - 1:
            request.notices.append(f"left out {label(column)}, which is an index.")
            counters.append(j)
        elif column in ("x", "y", "z"):
            continue
        elif counts and n > (2 if has_header else 4):
            doubts.append((column, "counts the rows", "columns"))
        elif may_weigh and any(map(_WEIGHT.fullmatch, words)) and values.min() >= 0:
            doubts.append((column, "may hold weights", "weights"))
        elif whole[j] and (
            any(map(_CLASS.fullmatch, words))
            or (n >= 20 and not whole.all() and len(np.unique(values)) <= 10)
        ):
            doubts.append((column, "may hold class labels", "columns"))
    notes = [
        f"kept {label(column)} as a coordinate, though it {why}; the {option} option decides."
        for column, why, option in doubts
    ]
    _tell_first(notes, "kept", request)
    if not counters:
        return found
    columns = [column for j, column in enumerate(found.columns) if j not in counters]
    return dataclasses.replace(found, values=np.delete(found.values, counters, 1), columns=columns)


def label(column: Column) -> str:
    """Name a column for a message."""
    named = isinstance(column, str)
    return f"column {listing([column])}" if named else f"column {column} (counting from 0)"


def quote(text: str) -> str:
    """Quote a piece of the file for a message: short, and with no control characters."""
    return repr(text if len(text) <= 40 else text[:37] + "...")


def listing(columns: Sequence[Column]) -> str:
    """List the first few names or numbers."""
    shown = [quote(c) if isinstance(c, str) else str(c) for c in columns[:_MAX_NAMED]]
    more = len(columns) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more else "")


def fold(name: str) -> str:
    """Return the form in which names are compared."""
    return unicodedata.normalize("NFC", name.strip().casefold())


def require_size(rows: int, columns: int) -> None:
    """Raise if a table of this shape is past the limits."""
    if rows > MAX_ROWS or columns > MAX_COLUMNS or rows * columns > MAX_VALUES:
        raise ValueError(
            f"its {rows:,} rows of {columns:,} values are past the limit of {MAX_ROWS:,} rows, "
            f"{MAX_COLUMNS:,} columns and {MAX_VALUES:,} values. Save a subsample, with one row "
            "for each point, or load the array yourself and call mf.Measure."
        )


def _tell_first(notes: list[str], verb: str, request: Request) -> None:
    request.notices.extend(notes[:_MAX_NAMED])
    if len(notes) > _MAX_NAMED:
        request.notices.append(f"{verb} {len(notes) - _MAX_NAMED:,} more such columns.")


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
