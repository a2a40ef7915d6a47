"""Figures, with matplotlib loaded only when one is drawn."""

import io
import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from measureformer._base._printing import printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# One colour for each kind of number, in every figure.
PROVEN, WITNESSED, FITTED, REFERENCE = "#D55E00", "#0072B2", "#009E73", "#777777"


def axes(ax: "Axes | None" = None) -> "Axes":
    """Return `ax`, or the axes of a new pyplot figure, which notebooks and `plt.show` display."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return _tidy(pyplot.subplots(figsize=(5.2, 3.6), layout="constrained")[1])


def panels(
    columns: int = 1, rows: int = 1, *, width: float = 4.6, height: float = 3.4, **options: Any
) -> "tuple[Figure, list[Axes]]":
    """Return a figure for a report, unknown to pyplot, and its axes row by row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width * columns, height * rows), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **options)
    return figure, [_tidy(ax) for ax in grid.flat]


def tick_at(ax: "Axes", places: Iterable[float], label: str = "{}") -> None:
    """Tick the x axis only at `places`. A narrow log axis's own labels would collide."""
    ticks = list(places)
    ax.set_xticks(ticks, map(label.format, ticks))
    ax.set_xticks([], minor=True)


def literal(text: str) -> str:
    """Escape a user's text, so that matplotlib does not read `$` in it as mathematics."""
    return printable(text).replace("$", r"\$")


def png(figure: "Figure") -> bytes:
    """Render `figure`."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A user's tokens may be in any script; the tables beside the figure show them in full.
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format="png", dpi=120, metadata={"Software": None})
    return buffer.getvalue()


def _tidy(ax: "Axes") -> "Axes":
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    ax.grid(alpha=0.25, linewidth=0.6)
    return ax
