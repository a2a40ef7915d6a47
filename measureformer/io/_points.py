"""Read a measure from a point file."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from measureformer._base import read_within
from measureformer.core import Measure
from measureformer.io._arrays import gunzip, read_numpy, read_parquet, zip_members
from measureformer.io._columns import (
    MAX_BYTES,
    Column,
    Request,
    Selection,
    fold,
    label,
    listing,
    review,
)
from measureformer.io._tables import read_delimited
from measureformer.io._text import decode, is_binary
from measureformer.io._vertices import read_binary_vertices, read_text_vertices
from measureformer.io._workbooks import read_workbook

_FORMATS = "Unpack it, or save the points as CSV, .xlsx, Parquet, PLY or with numpy.save."


@dataclasses.dataclass(frozen=True)
class PointFile:
    """A measure, and the columns that it came from: each a name, or a number if it has none."""

    path: str | os.PathLike[str]
    measure: Measure
    columns: list[Column]
    weights: Column | None

    def __str__(self) -> str:
        n, d = self.measure.points.shape
        weights = "equal weights" if self.weights is None else f"weights in {label(self.weights)}"
        return (
            f"{self.path}: read {n:,} point{'s' * (n > 1)} from column{'s' * (d > 1)} "
            f"{listing(self.columns)}, with {weights}."
        )


def read(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str | int] | None = None,
    weights: str | int | bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> Measure:
    r"""Read a table, an array or the vertices of a mesh or scan, with one point on each row.

    The formats are text tables, .npy, .npz and PTS, and with the `files` extra .xlsx, Parquet, PLY,
    OBJ, OFF and PCD; any may be gzipped. The content decides the format, and nothing is unpickled.
    Whatever is left out, or kept in doubt, is named in a `UserWarning`. Points come in JAX's
    default float type, with a warning if float32 blurs them. The limits are 512 MiB, 5 million
    rows, 65,536 columns and 2²⁶ values.

    Args:
        path: The file.
        columns: The coordinates, by name or by number from 0; in an archive, the arrays. By
            default, every column of numbers except the weights and an index; of a mesh or a scan,
            x, y and z.
        weights: The column of weights; by default one named "weight" or "weights", in any
            letter case. False gives every point the same weight.
        delimiter: The character between cells, where " " means any run of spaces and tabs.
            Detected by default.
        decimal: "." or ",". Detected by default.
        header: Whether a row names the columns. Detected by default.

    Raises:
        ValueError: For a hole, a NaN, a negative weight, rows of unequal length, or a file that
            is ambiguous or too large. The message gives the row and the cause.
        ImportError: If the format needs the `files` extra, and it is not installed.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "cloud.csv")
        ...     _ = path.write_text("x;y;Weight\n0,5;1;3\n2,5;0;1\n")
        ...     mu = read(path)
        >>> print(mu.points[:, 0], mu.weights.round(2))
        [0.5 2.5] [0.75 0.25]
    """
    return _read(path, columns, weights, delimiter, decimal, header).measure


def read_matched(paths: Sequence[str | os.PathLike[str]], **options: Any) -> list[PointFile]:
    """Read files as `read` does, and put the columns of each in the order of the first."""
    first, *others = [_read(path, **options) for path in paths]
    return [first, *(_matched(other, first, options.get("columns") is None) for other in others)]


def _matched(file: PointFile, first: PointFile, may_reorder: bool) -> PointFile:
    wanted, names = ([fold(c) for c in f.columns if isinstance(c, str)] for f in (first, file))
    if not (names and wanted) or names == wanted or len(file.columns) != len(first.columns):
        return file
    ours, theirs = listing(file.columns), f"{listing(first.columns)} of {first.path}"
    if not may_reorder or set(names) != set(wanted) or len(set(names)) < len(file.columns):
        warnings.warn(
            f"{file.path}: its columns {ours} are paired in this order with {theirs}.", stacklevel=4
        )
        return file
    warnings.warn(f"{file.path}: its columns {ours} are matched by name to {theirs}.", stacklevel=4)
    order = [names.index(name) for name in wanted]
    measure = file.measure.replace(points=file.measure.points[:, np.array(order)])
    return dataclasses.replace(file, measure=measure, columns=[file.columns[j] for j in order])


def _read(
    path: str | os.PathLike[str],
    columns: Sequence[Column] | None = None,
    weights: Column | bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> PointFile:
    if columns is not None:
        columns = [columns] if isinstance(columns, str | int) else list(columns)
    delimiter = "\t" if delimiter in (r"\t", "tab") else delimiter
    _check_options(columns, weights, delimiter, decimal)
    request = Request(columns, weights, delimiter, decimal, header)
    data = read_within(
        path, MAX_BYTES, "Save a subsample, or load the array yourself and call mf.Measure."
    )
    try:
        found = _select(data, Path(str(path).lower().removesuffix(".gz")).suffix, request)
        _check_values(found)
        found = review(found, request)
        mu = _measure(found, request)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    for notice in request.notices:
        warnings.warn(f"{path}: {notice}", stacklevel=3)
    d = len(found.columns) - found.weighted
    return PointFile(path, mu, found.columns[:d], found.columns[d] if found.weighted else None)


def _select(data: bytes, suffix: str, request: Request) -> Selection:
    """Hand the content to the reader of its format."""
    if data.startswith(b"\x1f\x8b"):
        data = gunzip(data)
    if not data:
        raise ValueError("it is empty. Save the points again.")
    if data.startswith(np.lib.format.MAGIC_PREFIX):
        return read_numpy(data, request)
    if data.startswith(b"PAR1\x15"):
        return read_parquet(data, request)
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        members = zip_members(data)
        if any(name.endswith(".npy") for name in members):
            return read_numpy(data, request)
        if "xl/workbook.xml" in members and "[Content_Types].xml" in members:
            return read_workbook(data, request)
        raise ValueError(f"this zip archive is neither a .npz nor an .xlsx file. {_FORMATS}")
    if found := read_binary_vertices(data, request):
        return found
    text, encoding = decode(data)
    if is_binary(text):
        raise ValueError(f"it is neither text nor a format that can be read. {_FORMATS}")
    if found := read_text_vertices(text, suffix, request):
        return found
    try:
        found = read_delimited(text, request)
    except ValueError as error:
        if not encoding.startswith("utf_16_"):
            raise
        hint = f"It was read as {encoding}; if that is wrong, save it as UTF-8 with a BOM."
        raise ValueError(f"{error} {hint}") from error.__cause__
    if suffix in (".pts", ".xyz") and not request.columns and found.columns[:4] == [0, 1, 2, 3]:
        request.notices.append(
            "kept the columns after the third as coordinates, though a scan has colours or normals "
            "there; the columns option decides."
        )
    return found


def _check_options(
    columns: Sequence[str | int] | None, weights: object, delimiter: str | None, decimal: str | None
) -> None:
    if columns is not None and not columns:
        raise ValueError("columns is empty; name at least one, or leave the option out.")
    if weights is True:
        raise ValueError("weights must be a column's name or number, or False, but got True.")
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, such as ';', but got {delimiter!r}.")
    if decimal not in (None, ".", ","):
        raise ValueError(f"decimal must be '.' or ',', but got {decimal!r}.")


def _refuse(found: Selection, faults: np.ndarray, cause: str, offset: int = 0) -> None:
    if faults.any():
        i, j = divmod(int(faults.argmax()), faults.shape[1])
        place = f"{found.row(i)}, {label(found.columns[j + offset])}"
        raise ValueError(f"{place}: {found.values[i, j + offset]} {cause}")


def _check_values(found: Selection) -> None:
    if not len(found.values):
        raise ValueError("it has no rows of numbers. Write one point on each row.")
    cause = "is not a finite number. Replace it or delete the row."
    _refuse(found, ~np.isfinite(found.values), cause)
    if found.weighted:
        cause = "is a negative weight. Correct it, or set the weights option to another column."
        _refuse(found, found.values[:, -1:] < 0, cause, offset=-1)


def _measure(found: Selection, request: Request) -> Measure:
    points, weights = found.values, None
    if found.weighted:
        points, weights = found.values[:, :-1], found.values[:, -1]
    dtype = jax.dtypes.canonicalize_dtype(float)
    remedy = "Centre and rescale the points, or read them under jax.enable_x64(True)."
    with np.errstate(over="ignore"):
        rounded = points.astype(dtype)
        _refuse(found, np.isinf(rounded), f"is too large for {dtype}. {remedy}")
        spread = np.ptp(points, axis=0).max()
    error = np.abs(rounded - points).max()
    if 0 < spread < 1e4 * error:
        request.notices.append(
            f"{dtype} moves these points by up to {error:.2g}, and they span {spread:.2g}. {remedy}"
        )
    return Measure(rounded, weights)
