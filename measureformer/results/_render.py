"""A report as an HTML page, and as tables for a terminal."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from measureformer._base import png
from measureformer.results._claim import Claim, alarm
from measureformer.results._sections import Section, Table, show


def page(
    name: str,
    sections: Sequence[Section],
    claims: Sequence[Claim],
    settings: Sequence[tuple[str, Any]],
    *,
    standalone: bool,
) -> str:
    """Fill the template, which escapes every string that it is given."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("measureformer.results", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png"] = lambda figure: base64.b64encode(png(figure)).decode()
    shown = [claim for claim in claims if not (claim._is_self_check and claim.holds)]
    rows = [[c.statement, c.source, _expected(c), c.measured, _verdict(c)] for c in shown]
    return environment.get_template("_report.html").render(
        name=name,
        alarm=alarm(claims),
        sections=sections,
        claims=Table(["Claim", "Source", "Expected", "Measured", "Verdict"], rows),
        setup=Table(["Setting", "Value"], settings),
        standalone=standalone,
    )


def summary(name: str, sections: Sequence[Section], claims: Sequence[Claim]) -> Any:
    """Return the tables that a terminal shows, for rich to print."""
    from rich.console import Group
    from rich.text import Text

    tables = [
        _rich_table(section.title, section.table)
        for section in sections
        if section.summary and section.table is not None
    ]
    # A failed claim is never left to the page alone.
    shown = [claim for claim in claims if not tables or claim.holds is False]
    if shown or not tables:
        rows = [[c.name, _expected(c), c.measured, _verdict(c)] for c in shown]
        table = Table(["Claim", "Expected", "Measured", "Verdict"], rows)
        tables.append(_rich_table(name, table))
    warning = alarm(claims)
    return Group(Text(f"{warning}\n", "bold red"), *tables) if warning else Group(*tables)


def text(summary: Any) -> str:
    """Return a summary as plain text."""
    from rich.console import Console

    buffer = io.StringIO()
    Console(file=buffer, width=100, color_system=None, force_jupyter=False).print(summary)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines()).strip()


def _rich_table(title: str, table: Table) -> Any:
    from rich import box
    from rich.table import Table as RichTable
    from rich.text import Text

    result = RichTable(title=Text(show(title), "bold"), title_justify="left", box=box.SIMPLE_HEAD)
    for column in table.columns:
        result.add_column(Text(show(column)), overflow="fold")
    for row in table.cells():
        result.add_row(*map(Text, row))
    return result


def _expected(claim: Claim) -> str:
    low, high = ((claim.expected or {}).get(end) for end in ("min", "max"))
    if low is None:
        return "–" if high is None else f"≤ {show(high)}"
    return f"≥ {show(low)}" if high is None else f"{show(low)} to {show(high)}"


def _verdict(claim: Claim) -> str:
    neither = "undecided" if claim.expected else "finding"
    return {True: "holds", False: "FAILS", None: neither}[claim.holds]
