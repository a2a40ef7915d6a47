"""Read a measure from a point file."""

import os
import warnings
from collections.abc import Sequence

import jax
import numpy as np

from measureformer.core import Measure
from measureformer.io._arrays import read_npy, read_npz
from measureformer.io._columns import MAX_BYTES, Cloud, Request
from measureformer.io._text import read_text
from measureformer.results._files import read_within


def read(
    path: str | os.PathLike[str],
    *,
    columns: Sequence[str | int] | None = None,
    weights: str | int | bool | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: bool | None = None,
) -> Measure:
    r"""Read a .npy file, a .npz archive or a text table, with one point on each row.

    The content decides the format, and nothing is unpickled. Whatever is left out, such as a
    title or a column of text, is named in a `UserWarning`. Points come in JAX's default float
    type, with a warning if float32 blurs them. The limits are 512 MiB, 5 million rows, 65,536
    columns and 2²⁶ values.

    Args:
        path: The file.
        columns: The coordinates, by name or by number from 0; in an archive, the arrays. By
            default, every column of numbers except the weights and an index.
        weights: The column of weights; by default one named "weight" or "weights", in any
            letter case. False gives every point the same weight.
        delimiter: The character between cells, where " " means any run of spaces and tabs.
            Detected by default.
        decimal: "." or ",". Detected by default.
        header: Whether a row names the columns. Detected by default.

    Raises:
        ValueError: For a hole, a NaN, a negative weight, rows of unequal length, or a file that
            is ambiguous or too large. The message gives the row and the cause.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "cloud.csv")
        ...     _ = path.write_text("x;y;Weight\n0,5;1;3\n2,5;0;1\n")
        ...     mu = read(path)
        >>> print(mu.points[:, 0], mu.weights.round(2))
        [0.5 2.5] [0.75 0.25]
    """
    if columns is not None:
        columns = [columns] if isinstance(columns, str | int) else list(columns)
    delimiter = "\t" if delimiter in (r"\t", "tab") else delimiter
    _check_options(columns, weights, delimiter, decimal)
    request = Request(columns, weights)
    data = read_within(
        path, MAX_BYTES, "Save a subsample, or load the array yourself and call mf.Measure."
    )
    try:
        if not data:
            raise ValueError("it is empty. Save the points again.")
        if data.startswith(np.lib.format.MAGIC_PREFIX):
            cloud = read_npy(data, request)
        elif data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
            cloud = read_npz(data, request)
        else:
            cloud = read_text(data, request, delimiter=delimiter, decimal=decimal, header=header)
        mu = _measure(cloud, request)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error.__cause__
    for notice in request.notices:
        warnings.warn(f"{path}: {notice}", stacklevel=2)
    return mu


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


def _measure(cloud: Cloud, request: Request) -> Measure:
    def refuse(faults: np.ndarray, cause: str, offset: int = 0) -> None:
        if faults.any():
            i, j = divmod(int(faults.argmax()), faults.shape[1])
            raise ValueError(
                f"{cloud.locate(i, j + offset)}: {cloud.values[i, j + offset]} {cause}"
            )

    refuse(~np.isfinite(cloud.values), "is not a finite number. Replace it or delete the row.")
    points, weights = cloud.values, None
    if cloud.weighted:
        points, weights = cloud.values[:, :-1], cloud.values[:, -1]
        cause = "is a negative weight. Correct it, or set the weights option to another column."
        refuse(weights[:, None] < 0, cause, offset=points.shape[1])

    dtype = jax.dtypes.canonicalize_dtype(float)
    remedy = "Centre and rescale the points, or read them under jax.enable_x64(True)."
    with np.errstate(over="ignore"):
        rounded = points.astype(dtype)
        refuse(np.isinf(rounded), f"is too large for {dtype}. {remedy}")
        spread = np.ptp(points, axis=0).max()
    error = np.abs(rounded - points).max()
    if 0 < spread < 1e4 * error:
        request.notices.append(
            f"{dtype} moves these points by up to {error:.2g}, and they span {spread:.2g}. {remedy}"
        )
    return Measure(rounded, weights)
