"""Points from a table: split its rows, find its header, and read its numbers."""

import collections
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from measureformer.io._columns import Request, Selection, choose, fold, label, quote, require_size

_MAX_LINE = 2**20
_SAMPLE_ROWS, _CELLS_AT_ONCE = 200, 2**14
_SPACES = " "

_SPELLINGS = {
    point: re.compile(
        rf"[-+−]?(?:(?:[1-9]\d{{0,2}}(?:[{group}'\xa0\u202f]\d{{3}})+|\d+)(?:[{point}]\d*)?"
        rf"|[{point}]\d+)(?:[eEdD][-+−]?\d+)?(?<!,)"
    )
    for point, group in (".,", ",.")
}
_MISSING = re.compile(r"(?i:[-+]?(nan|inf|infinity)|n/?a|null|none)|#(N/A|DIV/0!|[A-Z]{3,}[!?])")
_DECORATED = re.compile(r"[^\w#]{0,50}(\d[\d.,]{0,50}(?:[eE][-+]?\d+)?)\W*")
_REMARK = re.compile(r"(^|\s)#(\s|$)")
_TOTAL = re.compile(r"(?i)\s*((grand |sub)?totals?|sum|summe|gesamt|mean|average|median|std)[:\s]*")


class Row(NamedTuple):
    """A row's number from 1, its cells, and its first line without surrounding spaces."""

    number: int
    cells: list[str]
    line: str

    @property
    def commented(self) -> bool:
        """Whether it starts with a # that is no spreadsheet's error. It may still be a label."""
        return self.line.startswith("#") and not _MISSING.match(self.line)

    def cell(self, j: int) -> str:
        """Return cell `j`, which is empty if the row is too short."""
        return self.cells[j] if j < len(self.cells) else ""

    def __str__(self) -> str:
        return f"row {self.number}, {quote(self.line)}"


def read_delimited(text: str, request: Request) -> Selection:
    """Read a table in text."""
    require_size(length := text.count("\n"), 1)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        delimiter = request.delimiter or _find_delimiter(text, request)
        return read_rows(_split(text, delimiter, request), length, delimiter, request)
    finally:
        csv.field_size_limit(limit)


def read_rows(rows: Iterator[Row], length: int, delimiter: str, request: Request) -> Selection:
    """Tell the layout from the first of about `length` rows, then convert them chunk by chunk."""
    head = sample(rows)
    require_size(1, max((len(row.cells) for row in head), default=1))
    if delimiter == "," and not (request.delimiter or request.decimal):
        _require_two_columns(head, request)
    body, names, numeric = _layout(head, delimiter, request)
    require_size(length, len(names))
    unfit = {0: "is an index"} if any(names) and not names[0] and numeric[1:] else {}
    for j in set(range(len(names))).difference(numeric):
        text = next(filter(None, (row.cell(j) for row in body)), None)
        unfit[j] = f"holds text such as {quote(text)}" if text else "is empty" * bool(names[j])
    order, weighted = choose(names, unfit, request)
    columns: list[str | int] = [names[j] or j for j in order]

    rest = itertools.chain((row for row in head if row.number >= body[0].number), rows)
    blank = [j for j, reason in unfit.items() if not reason and request.columns is None]
    points = _points(rest, len(names), numeric, blank, request)
    blocks, decimal = [np.empty((0, len(order)))], request.decimal
    numbers: list[int] = []
    totals: dict[int, str] = {}
    while chunk := list(itertools.islice(points, 1 + _CELLS_AT_ONCE // len(names))):
        cells = [row.cells[j] for row in chunk for j in order]
        decimal = decimal or _decimal_mark(cells, chunk, delimiter, request)
        blocks.append(_parse(cells, decimal or ".", request).reshape(len(chunk), -1))
        for j in {0, *unfit}:
            totals |= {row.number: row.cells[j] for row in chunk if _TOTAL.fullmatch(row.cells[j])}
        for i, j in np.argwhere(~np.isfinite(blocks[-1])):
            if chunk[i].number not in totals:
                cause = _complaint(chunk[i].cells[order[j]].strip())
                if request.header is None and not any(names) and not numbers and i == 0:
                    cause += " If this row names the columns, turn the header option on."
                raise ValueError(f"row {chunk[i].number}, {label(columns[j])}: {cause}")
        numbers += [row.number for row in chunk]
    values = _without_totals(np.concatenate(blocks), numbers, totals, request)
    return Selection(values, weighted, columns, lambda i: f"row {numbers[i]}")


# Rows


def _split(text: str, delimiter: str, request: Request | None = None) -> Iterator[Row]:
    """Yield the rows that are not blank lines. Without a request, each line is one row."""
    taken: list[tuple[int, str]] = []  # The lines of the row in hand.

    def lines() -> Iterator[str]:
        for number, match in enumerate(re.finditer(r".*\n|.+", text), 1):
            if len(line := match[0]) > _MAX_LINE:
                raise ValueError(
                    f"row {number} is longer than the limit of {_MAX_LINE:,} characters. "
                    "Write one point on each row."
                )
            taken.append((number, line.strip()))
            if not request and re.search(r"\d", before := line.partition(" # ")[0]):
                line = before
            # A stray quote in a comment must not swallow the lines below.
            if line.count('"') % 2 and (not request or taken[0][1].startswith("#")):
                line = line.replace('"', "")
            yield line.replace("\t", " ").strip() + "\n" if delimiter == _SPACES else line
        if taken and request:
            raise ValueError(f"row {taken[0][0]} opens a quote that never closes. Close it.")

    for cells in csv.reader(lines(), delimiter=delimiter, skipinitialspace=True):
        (number, bare), last = taken[0], taken[-1][0]
        taken.clear()
        if request and last > number:
            request.tell_once("rows {} to {} count as one, as a quote joins them.", number, last)
        if "#" in bare:
            lone = delimiter == _SPACES and "#" in cells[1:] and '"#"' not in bare
            cells = _without_remark(cells, cells.index("#", 1) if lone else len(cells))
        if bare or len(cells) > 1:
            yield Row(number, cells, bare)


def _without_remark(cells: list[str], start: int) -> list[str]:
    """Cut at a lone # after a number, or from column `start` on. Elsewhere it is in a label."""
    for j, cell in enumerate(cells):
        if (mark := _REMARK.search(cell)) and (j >= start or is_number(cell[: mark.start()])):
            return [*cells[:j], cell[: mark.start()]] if mark.start() else cells[:j]
    return cells


def sample(rows: Iterable[Row]) -> list[Row]:
    """Take the first rows, from which the layout is told, and trim their cells."""
    taken, count, characters = [], 0, 0
    for row in itertools.islice(rows, 50 * _SAMPLE_ROWS):
        taken.append(row := row._replace(cells=[cell.strip() for cell in row.cells]))
        if any(row.cells) and not row.commented:
            count, characters = count + 1, characters + len(row.line)
        if count == _SAMPLE_ROWS or (count > 4 and characters > _MAX_LINE):
            break
    return taken


def _table(head: list[Row]) -> list[Row]:
    """Leave out empty rows and comments, unless every row of numbers has a label such as #ff0."""
    table = [row for row in head if any(row.cells) and not row.commented]
    if any(_is_value(cell) for row in table for cell in row.cells):
        return table
    return [row for row in head if row in table or re.match(r"#+[^\s#]", row.line)][-_SAMPLE_ROWS:]


def _find_delimiter(text: str, request: Request) -> str:
    """Return the first delimiter that sets the numbers apart, or one that only the header fits."""

    def joins_numbers(row: Row) -> bool:
        quoted = set(row.line.split('"')[1::2])
        cells = [cell for cell in set(row.cells) - quoted if not is_number(cell)]
        return any((p := re.findall(r'[^\s,;"]+', c)) and all(map(is_number, p)) for c in cells)

    fits: dict[str, bool] = {}
    for delimiter in ("\t", ";", ",", _SPACES, "|"):
        table = _table(head := sample(_split(text, delimiter)))
        valued = [row for row in table if row.cells[1:] and any(map(is_number, row.cells))]
        if not valued or (delimiter == request.decimal and '"' not in text):
            continue
        first = valued[0]
        above = [r for r in head[: head.index(first)] if ", " not in r.line or ", " in first.line]
        fits[delimiter] = any(len(row.cells) == len(first.cells) for row in above)
        apart = sum(not joins_numbers(row) for row in valued) > sum(map(joins_numbers, table))
        if apart and (fits[delimiter] or (table[-1] in valued and not any(fits.values()))):
            if delimiter == _SPACES and "\t" in fits:
                request.notices.append("split at spaces as at tabs; the delimiter option decides.")
            # Tabs that differ in number between rows of as many words only align the columns.
            shapes = {(len(row.cells), len(row.line.split())) for row in table}
            aligned = delimiter == "\t" and len(shapes) > len({words for _, words in shapes}) == 1
            return _SPACES if aligned else delimiter
    return max(fits, key=fits.__getitem__, default=_SPACES)


def _require_two_columns(head: list[Row], request: Request) -> None:
    """Raise where rows such as `1,5` may well be one column with decimal commas."""
    pairs = [row for row in head if re.fullmatch(r"[-+]?\d+,\d+([eE]\S+)?( # .*)?", row.line)]
    others = [row for row in _table(head) if row not in pairs]
    named = any(re.fullmatch(r"#\s*\w+[ ,]+\w+", row.line) for row in head)
    if not pairs or named or any(len(row.cells) > 1 for row in others):
        return
    odd = [row for row in pairs if re.search(r"^-0,|,0\d", row.line)]
    if odd or any(len(row.line.split()) == 1 for row in others):
        row = (odd or pairs)[0]
        raise ValueError(
            f"row {row.number}: {quote(row.line)} is ambiguous, as it may be one number or two. "
            "Set the decimal option to ',' for one, or to '.' for two."
        )
    request.notices.append(
        f"read {quote(pairs[0].line)} as two numbers; if it is one, set the decimal option to ','."
    )


def _points(
    rows: Iterable[Row], width: int, numeric: list[int], blank: list[int], request: Request
) -> Iterator[Row]:
    """Yield the rows of data at the table's width, and tell of others that may have held some."""
    gap = 0  # The first row of empty cells, which matters once a point follows it.
    for row in rows:
        if len(row.cells) == width and row.cells[0] and not (gap or blank or "#" in row.line):
            yield row
            continue
        cells = _without_remark(row.cells, width - 1) if "#" in row.line[1:] else row.cells
        if not "".join(cells).strip() and row.line != '""':
            gap = gap or row.number * (len(cells) > 1)
            continue
        if row.commented:
            if not _is_labelled(row, width, numeric):
                if re.search(r"\d", row.line):
                    request.tell_once("skipped {}, and any other comments.", row)
                continue
            request.tell_once("kept {}, and its like, as the # starts a label.", row)
        if gap:
            request.tell_once("skipped row {} and any others of empty cells.", gap)
        if len(cells) != width:
            if len(cells) <= numeric[-1] or "".join(cells[width:]).strip():
                raise ValueError(
                    f"{row}, has {len(cells)} cell{'s' * (len(cells) > 1)}, but other rows have "
                    f"{width}. Give every point the same dimension, and start a remark with #."
                )
            cells = cells + [""] * width
        for j in blank:
            if cells[j].strip():
                request.tell_once("left out {}, which is empty above row {}.", label(j), row.number)
        yield row._replace(cells=cells)


def _is_labelled(row: Row, width: int, numeric: list[int]) -> bool:
    """Whether a row that starts with # is a point, with the # in a column of labels."""
    fits = numeric[0] > 0 and not re.match(r"#+\s", row.cell(0)) and not "".join(row.cells[width:])
    return fits and all(_is_value(row.cell(j).strip()) for j in numeric)


def _without_totals(
    values: np.ndarray, numbers: list[int], totals: dict[int, str], request: Request
) -> np.ndarray:
    """Leave out last rows labelled "Total" or the like. A word in lower case may be a token."""

    def is_sum(i: int) -> bool:
        with np.errstate(all="ignore"):
            return i > 1 and values[i].any() and np.allclose(values[:i].sum(0), values[i], 1e-3)

    end, uses = len(values), collections.Counter(totals.values())
    while end > 1 and uses[word := totals.get(numbers[end - 1], "")] == 1:
        if word.islower() and not is_sum(end - 1):
            break
        end -= 1
        request.notices.append(f"left out row {numbers[end]}, {quote(word)}, which holds totals.")
    doubts = totals.keys() - numbers[end:] or ({numbers[end - 1]} if is_sum(end - 1) else ())
    if doubts and (totals or end > 4):
        request.notices.append(f"kept row {min(doubts)} as a point, though it may hold totals.")
    return values[:end]


# The header


def _layout(
    head: list[Row], delimiter: str, request: Request
) -> tuple[list[Row], list[str], list[int]]:
    """Return the first rows of data, a name for each column, and the columns that hold numbers."""
    table = _table(head)
    votes: collections.Counter[int] = collections.Counter()
    for row in table:
        # Rows of nothing but numbers count twice, so that a few titles cannot outvote them.
        values = [_is_value(cell) for cell in row.cells if cell]
        votes[len(row.cells)] += sum(values) * (1 + all(values))
    width = max(votes, key=votes.__getitem__, default=0)
    usual = [row for row in table if len(row.cells) == width and any(map(_is_value, row.cells))]
    if not (numeric := [j for j in range(width) if _holds_values([r.cells[j] for r in usual])]):
        raise ValueError(
            "it has no rows of numbers. Write one point on each row, with commas, semicolons, "
            "tabs or spaces between plain numbers, or set the delimiter option."
        )

    filled = [list(filter(None, map(row.cell, numeric))) for row in table]
    counts = [sum(map(_is_value, cells)) for cells in filled]
    start = counts.index(max(counts))
    # Rows just above that are at least half numbers are faulty data, which is no title to skip.
    while start and counts[start - 1] and 2 * counts[start - 1] >= len(filled[start - 1]):
        start -= 1
    if request.header is not False and start + 1 < len(table):
        named = bool(request.names.intersection(map(fold, filled[start])))
        start += named or (not request.header and _numbers_columns(table, start, numeric, request))
    below = [row for row in head if not start or row.number > table[start - 1].number]
    body = [r for r in below if (_is_labelled(r, width, numeric) if r.commented else any(r.cells))]
    body = body or table[start:]

    above = [row for row in head if row.number < body[0].number and any(row.cells)]
    header = _header(above, body, width, numeric, delimiter, request)
    if request.header and header is None:
        if len(body) == 1:
            raise ValueError("it has a header but no rows of numbers.")
        header, *body = body
    if titles := [r for r in above if not r.commented and r.number != (header and header.number)]:
        more = f", and {len(titles) - 1} more" * (len(titles) > 1)
        request.notices.append(f"skipped {titles[0]}{more}, as a title.")
    mentions = [row for row in above if re.search(r"(?i)\bweights?\b", row.line)]
    if mentions and header is None and request.weights is None:
        request.notices.append(
            f"row {mentions[0].number} speaks of weights but does not name each column, so the "
            "points weigh the same. If a column holds weights, set the weights option."
        )
    return body, [header.cell(j) if header else "" for j in range(width)], numeric


def _numbers_columns(table: list[Row], start: int, numeric: list[int], request: Request) -> bool:
    """Whether row `start` names the columns by numbers: 0, 1, 2 as pandas does, or years."""
    first, worded = table[start], any(table[start].cell(j)[:1].isalpha() for j in numeric)
    headed = start > 0 and all(map(table[start - 1].cell, numeric[1:] or numeric))
    numeric = [j for j in numeric if is_number(first.cell(j))]
    if not numeric or not all(re.fullmatch(r"\d{1,9}", first.cells[j]) for j in numeric):
        return False
    names = np.array([int(first.cells[j]) for j in numeric])
    below = [row.cell(j) for row in table[start + 1 :] for j in numeric]
    years = sum(bool(re.fullmatch(r"(19|20)\d\d", cell)) for cell in below)
    unlike = not any(cell.lstrip("-").isdecimal() for cell in below)
    # Among a few numbers typed by hand, those in the first row may be whole by chance.
    enough, labelled = len(below) >= 12, len(numeric) < len(first.cells)
    if (names == np.arange(len(names))).all() and not headed:
        is_header, in_doubt = not first.cells[0] or (unlike and enough), unlike or enough
    elif (abs(names - 2000) <= 100).all() and 2 * years < len(below) and not worded:
        is_header, in_doubt = not headed and (unlike or (labelled and len(set(names)) > 1)), True
    else:
        in_doubt = all(np.diff(names) > 0) and unlike and (enough or labelled) and not headed
        is_header = in_doubt and enough and labelled and len(names) > 2 and not worded
    if is_header or in_doubt:
        taken = "column names" if is_header else "a point"
        request.notices.append(f"took {first}, for {taken}; the header option decides otherwise.")
    return is_header


def _header(
    above: list[Row],
    body: list[Row],
    width: int,
    numeric: list[int],
    delimiter: str,
    request: Request,
) -> Row | None:
    """Return the row above the data that names the columns best, with its names as cells."""
    if request.header is False:
        return None
    filled = max(numeric[-1] + 1, _filled(body[0].cells[:width]))
    candidates = []
    for row in above[-100:]:
        ways = [_without_remark(row.cells, width - 1)]
        if row.commented:
            ways = _comment_names(row.line, delimiter)
        elif len(ways[0]) == filled - 1 and _has_row_names(ways[0], body, delimiter):
            ways = [["", *ways[0]]]
        for names in filter(any, ways):
            named = sum(bool(names[j]) for j in numeric if j < len(names))
            fits = len(names) >= filled and _filled(names) <= width
            if fits and named >= min(2, len(numeric) - (names[0] == "")):
                candidates.append(row._replace(cells=names))

    def merit(row: Row) -> tuple[int, bool, int, int]:
        names = {fold(name) for name in row.cells if name[:1] not in "(["}
        return len(names & request.names), not row.commented, len(names), row.number

    last = next((row for row in reversed(above) if not row.commented), None)
    if not candidates and last is not None and _filled(last.cells) > 1:
        is_title = delimiter == _SPACES or (", " in last.line and ", " not in body[0].line)
        if not is_title or (last is above[-1] and fold(last.cells[-1]) in request.names):
            raise ValueError(
                f"row {last.number} has {_filled(last.cells)} names, but row {body[0].number} has "
                f"{len(body[0].cells)} cells. Give each column one name, or turn the header "
                "option off if that row is a title."
            )
    return max(candidates, key=merit, default=None)


def _comment_names(line: str, delimiter: str) -> list[list[str]]:
    """Return the ways to read a comment as names. NumPy leaves their delimiter to the user."""
    text = line.lstrip("#").replace('"', "")
    ways = [
        [name.strip() for name in part.split(None if mark == _SPACES else mark)]
        for part in (text, text.partition(":")[2])
        for mark in dict.fromkeys([delimiter, ",", _SPACES])
    ]
    return [names for names in ways if not all(map(is_number, names))]


def _has_row_names(names: list[str], body: list[Row], delimiter: str) -> bool:
    """Whether the first column is the one that R's write.table leaves without a name."""
    labels = [row.cell(0) for row in body]
    if len(set(labels)) < len(labels) or (len(names) == 1 and delimiter == ","):
        return False
    quoted = body[0].line.startswith('"') and not body[0].line.endswith('"')
    counts = [str(i) for i in range(len(labels) + 1)]
    counted = len(labels) > 1 and labels in (counts[:-1], counts[1:])
    return counted or quoted or not any(map(_is_value, labels))


def _filled(cells: list[str]) -> int:
    return max((j + 1 for j, cell in enumerate(cells) if cell), default=0)


# Numbers


def is_number(cell: str) -> bool:
    """Whether `cell` is a finite number under either decimal mark."""
    return any(spelling.fullmatch(cell.strip()) for spelling in _SPELLINGS.values())


def _is_value(cell: str) -> bool:
    """Whether `cell` is meant as a number, though perhaps missing (NaN) or unreadable ($5)."""
    if is_number(cell) or _MISSING.fullmatch(cell):
        return True
    decorated = _DECORATED.fullmatch(cell)
    return bool(decorated and is_number(decorated[1].rstrip(",")))


def _holds_values(cells: list[str]) -> bool:
    """Whether a column is meant as numbers. A tie counts, so that a typo is reported, not lost."""
    values = [cell for cell in cells if _is_value(cell)]
    texts = sum(map(bool, cells)) - len(values)
    return sum(not _MISSING.fullmatch(cell) for cell in values) >= texts if texts else bool(values)


def _decimal_mark(
    cells: list[str], rows: list[Row], delimiter: str, request: Request
) -> str | None:
    """Tell the decimal mark from the chosen cells of some rows, if any of them has one."""
    seen: dict[str, str] = {}  # For the marks that a cell allows, where the first such cell is.
    for i, cell in enumerate(map(str.strip, cells)):
        if "," in cell or "." in cell:
            marks = "".join(mark for mark in _SPELLINGS if _SPELLINGS[mark].fullmatch(cell))
            marks = f"{',' if ',' in cell else '.'}?" if len(marks) == 2 else marks
            seen.setdefault(marks, f"row {rows[i * len(rows) // len(cells)].number}: {quote(cell)}")
    if "." in seen and "," in seen:
        places = " and ".join(seen[marks].replace(":", " has", 1) for marks in ".,")
        raise ValueError(f"decimal marks are mixed: {places}. Use one throughout.")
    # Spreadsheets separate by semicolons exactly where the comma is the decimal mark.
    best = next((marks for marks in (".", ",", ",?", ".?") if marks in seen), "")
    if best == ",?" and delimiter != ";":
        raise ValueError(
            f"{seen[best]} is ambiguous, as its comma may mark decimals or thousands. "
            "Set the decimal option to ',' or '.'."
        )
    if "?" in best and (delimiter == ";" or (delimiter == "\t" and any(map(str.isdecimal, cells)))):
        request.notices.append(
            f"{seen[best]} was read with {best[0]!r} as its decimal mark. If that marks thousands, "
            "set the decimal option to the other."
        )
    return best[:1] or None


def _parse(cells: list[str], decimal: str, request: Request) -> np.ndarray:
    """Return the cells as floats, with NaN where they are unreadable."""
    joined, thousands = "".join(cells), ",."[decimal == ","]
    if "_" not in joined and thousands not in joined:
        plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
        with contextlib.suppress(ValueError):
            return np.fromiter(map(float, plain), np.float64, len(cells))
    to_python = str.maketrans(f"{decimal}−dD", ".-ee", f"{thousands}'\xa0\u202f")
    values = np.full(len(cells), np.nan)
    for i, cell in enumerate(map(str.strip, cells)):
        if _SPELLINGS[decimal].fullmatch(cell):
            values[i] = float(number := cell.translate(to_python))
            if len(number) < len(cell):
                request.tell_once("took {} and its like to have thousands separators.", quote(cell))
    return values


def _complaint(cell: str) -> str:
    """Say why `cell` gave no finite number, and what to do."""
    if not cell:
        return "the cell is empty. Fill it or delete the row."
    if _MISSING.fullmatch(cell):
        return f"{quote(cell)} is not a finite number. Replace it or delete the row."
    if is_number(cell):
        return (
            f"{quote(cell)} is too large, or has another decimal mark than expected. "
            "Correct it, or set the decimal option."
        )
    return f"{quote(cell)} is not a number. Correct it, or choose others in the columns option."
