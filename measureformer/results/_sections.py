"""What a report shows a reader: text, tables and figures."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from measureformer._base import plain, printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows under column names. Cells are text, numbers, booleans or None."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Any]]

    def cells(self) -> list[list[str]]:
        """Return the rows as text, with numbers to four significant digits."""
        return [[show(cell) for cell in row] for row in self.rows]


@dataclasses.dataclass(frozen=True)
class Section:
    """One part of a report's page. All of its strings are shown as plain text.

    Attributes:
        title: The heading.
        text: Paragraphs, separated by blank lines.
        table: Shown under the text.
        figure: A matplotlib figure.
        tokens: Pieces of a text, each with a shade from 0 to 1.
        summary: Whether a terminal shows the table too. If no section says so, it shows the claims.
    """

    title: str
    text: str = ""
    table: Table | None = None
    figure: "Figure | None" = None
    tokens: Sequence[tuple[str, float]] = ()
    summary: bool = False


def show(value: Any) -> str:
    """Write a value for a reader."""
    value = plain(value)
    if value is None:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"
    if isinstance(value, list):
        return ", ".join(map(show, value))
    if isinstance(value, dict):
        return ", ".join(f"{show(key)}: {show(item)}" for key, item in value.items())
    return printable(str(value))


def show_log(log_value: float) -> str:
    """Write e^`log_value`, which may be far outside the range of a float."""
    if abs(log_value) < 13 or not math.isfinite(log_value):
        return show(math.exp(log_value))
    return f"10^{show(log_value / math.log(10))}"
