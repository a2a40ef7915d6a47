"""A report as an HTML page, and as tables for a terminal."""

import base64
import io
from typing import TYPE_CHECKING, Any

from measureformer.results._claim import Claim
from measureformer.results._figures import png
from measureformer.results._sections import Table, show

if TYPE_CHECKING:
    from measureformer.results._report import Report


def page(report: "Report", *, standalone: bool = True) -> str:
    """Fill the template, which escapes every string that it is given."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("measureformer.results", "."),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["png"] = lambda figure: base64.b64encode(png(figure)).decode()
    claims = [
        [claim.statement, claim.source, _expected(claim), claim.measured, _verdict(claim)]
        for claim in report.claims
    ]
    return environment.get_template("_report.html").render(
        report=report,
        standalone=standalone,
        claims=Table(["Claim", "Source", "Expected", "Measured", "Verdict"], claims),
        setup=Table(["Setting", "Value"], [*report.config.items(), *report.environment.items()]),
    )


def summary(report: "Report") -> Any:
    """Return the tables that a terminal shows, for rich to print."""
    from rich.console import Group

    tables = [
        _rich_table(section.title, section.table)
        for section in report.sections
        if section.summary and section.table is not None
    ]
    # A failed claim is never left to the page alone.
    claims = [claim for claim in report.claims if not tables or claim.holds is False]
    if claims or not tables:
        rows = [[c.name, _expected(c), c.measured, _verdict(c)] for c in claims]
        table = Table(["Claim", "Expected", "Measured", "Verdict"], rows)
        tables.append(_rich_table(report.name, table))
    return Group(*tables)


def text(report: "Report") -> str:
    """Return the summary as plain text."""
    from rich.console import Console

    buffer = io.StringIO()
    Console(file=buffer, width=100, color_system=None, force_jupyter=False).print(summary(report))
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
    return {True: "holds", False: "FAILS", None: "finding"}[claim.holds]
