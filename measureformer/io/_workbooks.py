"""Points from a sheet of an .xlsx workbook, which is read as a table in text is."""

import io
import warnings
from collections.abc import Iterator
from typing import Any

from measureformer.io._arrays import damage, optional
from measureformer.io._columns import Request, Selection, listing, quote, require_size
from measureformer.io._tables import Row, is_number, read_rows, sample

_UNIT_SEPARATOR = "\x1f"  # A delimiter that says nothing about the decimal mark.


def read_workbook(data: bytes, request: Request) -> Selection:
    """Read the first visible sheet that has rows of numbers."""
    openpyxl = optional("openpyxl", "a workbook")

    def merit(sheet: Any) -> tuple[int, bool]:
        valued = sum(any(map(is_number, row.cells)) for row in sample(_rows(sheet, 0, request)))
        return min(valued, 2) * (sheet.sheet_state == "visible"), valued > 0

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # They are about styles.
        with damage():
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        if not book.worksheets:
            raise ValueError("it has no sheet. Save the workbook again.")
        sheet = max(book.worksheets, key=merit)
        if others := [other.title for other in book.worksheets if other is not sheet]:
            request.notices.append(
                f"read the sheet {quote(sheet.title)}, and left out {listing(others)}."
            )
        width = max((len(row.cells) for row in sample(_rows(sheet, 0, request))), default=0)
        return read_rows(_rows(sheet, width, request), 0, _UNIT_SEPARATOR, request)


def _rows(sheet: Any, width: int, request: Request) -> Iterator[Row]:
    """Yield the rows as text, padded to `width`: a sheet stores no empty cells at a row's end."""

    def stored() -> Iterator[tuple[Any, ...]]:
        with damage():
            sheet.reset_dimensions()  # Some programs declare too few rows.
            yield from sheet.values

    def spell(value: Any) -> str:
        text = "" if value is None else str(value)
        return text.replace(".", request.decimal or ".") if isinstance(value, float) else text

    for number, values in enumerate(stored(), 1):
        require_size(number, max(width, len(values)))
        cells = [*map(spell, values), *[""] * (width - len(values))]
        yield Row(number, cells, ",".join(cells).strip())
