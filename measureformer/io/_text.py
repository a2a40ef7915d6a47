"""Points from a text table."""

import itertools
import re
from collections.abc import Iterator

import numpy as np

from measureformer.io._cells import complaint, decimal_mark, parse
from measureformer.io._columns import Cloud, Request, choose, label, quote, require_size
from measureformer.io._layout import Layout, find_layout
from measureformer.io._rows import Row, find_delimiter, rows, sample

_CELLS_AT_ONCE = 2**14


def read_text(
    data: bytes,
    request: Request,
    *,
    delimiter: str | None,
    decimal: str | None,
    header: bool | None,
) -> Cloud:
    """Tell the layout from the first rows, then convert the chosen columns a chunk at a time."""
    lines = max(data.count(b"\n"), data.count(b"\r"))
    require_size(lines, 1)
    guessing = delimiter is None and decimal is None
    delimiter = delimiter or find_delimiter(data, decimal)
    head = sample(rows(data, delimiter))
    require_size(1, max((len(row.cells) for row in head), default=1))
    if guessing and delimiter == ",":
        _require_two_columns(head, request)
    layout = find_layout(head, delimiter, header, request)
    require_size(lines, len(layout.names))
    chosen, weights = choose(layout.names, layout.unfit, request)
    order = chosen if weights is None else [*chosen, weights]
    if decimal is None:
        cells = [(row.number, row.cells[j]) for row in _even(layout.body, layout) for j in order]
        decimal = decimal_mark(cells, delimiter)

    body = _even(_data(rows(data, delimiter), layout, request), layout)
    blocks: list[np.ndarray] = []
    numbers, grouped = [], None
    while chunk := list(itertools.islice(body, 1 + _CELLS_AT_ONCE // len(layout.names))):
        block, example = parse([row.cells[j] for row in chunk for j in order], decimal)
        block, grouped, last = block.reshape(len(chunk), -1), grouped or example, chunk[-1]
        for i, j in np.argwhere(~np.isfinite(block))[:1]:
            cause = complaint(chunk[i].cells[order[j]].strip())
            if header is None and not any(layout.names) and not blocks and i == 0:
                cause += " If this row names the columns, turn the header option on."
            raise ValueError(f"row {chunk[i].number}, {label(layout.names, order[j])}: {cause}")
        blocks.append(block)
        numbers += [row.number for row in chunk]
    if grouped:
        request.notices.append(f"took {quote(grouped)} and its like to have thousands separators.")
    values = np.concatenate(blocks)
    if _is_total(last, values):
        request.notices.append(f"left out row {last.number}, which holds the totals.")
        values = values[:-1]
    return Cloud(
        values,
        weights is not None,
        lambda i, j: f"row {numbers[i]}, {label(layout.names, order[j])}",
    )


def _data(source: Iterator[Row], layout: Layout, request: Request) -> Iterator[Row]:
    reported = False
    for row in itertools.dropwhile(lambda row: row.number < layout.body[0].number, source):
        if row.cells:
            yield row
        elif not reported and re.match(r"\s*#[^\s#].*\d", row.line):
            # A label such as #ff0000 starts a comment too, and its row must not vanish unseen.
            request.notices.append(f"skipped row {row.number} and any others that start with #.")
            reported = True


def _even(source: Iterator[Row] | list[Row], layout: Layout) -> Iterator[Row]:
    """Yield rows of the table's width. Only empty cells may be extra, and only text be absent."""
    width = len(layout.names)
    for row in source:
        if len(row.cells) == width:
            yield row
        elif len(row.cells) > layout.numeric[-1] and not "".join(row.cells[width:]).strip():
            yield row._replace(cells=row.cells + [""] * width)
        else:
            raise ValueError(
                f"row {row.number}, {quote(row.line.strip())}, has {len(row.cells)} "
                f"cell{'s' * (len(row.cells) > 1)}, but other rows have {width}. Give every point "
                "the same dimension, and start a remark with #."
            )


def _require_two_columns(head: list[Row], request: Request) -> None:
    """Raise where rows such as `1,5` may well be one column with decimal commas."""
    table = [row for row in head if row.cells]
    pairs = [row for row in table if re.fullmatch(r"[-+]?\d+,\d+", row.line.strip())]
    others = [row for row in table if not re.fullmatch(r"[-+]?\d+,\d+", row.line.strip())]
    if not pairs or any(len(row.cells) > 1 for row in others):
        return
    if any(not row.cells and len(re.findall(r"\w+", row.line)) == 2 for row in head):
        return
    odd = [row for row in pairs if re.search(r"^-0,|,0\d", row.line.strip())]
    if odd or any(len(row.line.split()) == 1 for row in others):
        row = (odd or pairs)[0]
        raise ValueError(
            f"row {row.number}: {quote(row.line.strip())} is ambiguous, as it may be one number "
            "or two. Set the decimal option to ',' for one, or to '.' for two."
        )
    request.notices.append(
        f"read {quote(pairs[0].line.strip())} as two numbers; if it is one, set the decimal "
        "option to ','."
    )


def _is_total(last: Row, values: np.ndarray) -> bool:
    if not any(re.fullmatch(r"(?i)(grand )?totals?:?|sum", cell.strip()) for cell in last.cells):
        return False
    return len(values) > 2 and np.allclose(values[:-1].sum(axis=0), values[-1], rtol=1e-3)
