"""Points from the files that a library reads as arrays, and the guards around such libraries."""

import contextlib
import gzip
import importlib
import io
import re
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from measureformer.io._columns import (
    MAX_BYTES,
    MAX_COLUMNS,
    WEIGHT_NAMES,
    Column,
    Request,
    Selection,
    choose,
    fold,
    listing,
    quote,
    require_size,
)

_MAX_NPY_HEADER = 2**21  # enough to name MAX_COLUMNS fields


def optional(module: str, kind: str) -> Any:
    """Import a library of the `files` extra."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"Reading {kind} needs {module.partition('.')[0]}. "
            'Install it with: pip install "measureformer[files]"'
        ) from error


@contextlib.contextmanager
def damage() -> Iterator[None]:
    """Explain whichever of a dozen unrelated types a library raises on a bad file."""
    remedy = "Copy or save it again."
    try:
        yield
    except MemoryError:
        raise ValueError(
            f"it is too short for the size that it declares, or memory is. {remedy}"
        ) from None
    except Exception as error:
        reason = str(error).partition("\n")[0][:120]
        cause = f"it is damaged or cut short ({reason!r}). {remedy}"
        if "allow_pickle" in reason:
            cause = (
                "it holds pickled Python objects, which are never loaded. "
                "Save an array of numbers whose rows have equal length."
            )
        elif "Header info length" in reason:
            cause = "its field names are past the limit of 2 MiB. Save a plain [n, d] array."
        raise ValueError(cause) from error


def gunzip(data: bytes) -> bytes:
    """Unpack a gzip file, within the limit."""
    with damage(), gzip.open(io.BytesIO(data)) as stream:
        data = stream.read(MAX_BYTES + 1)
    _require_unpacked(len(data))
    return data


def zip_members(data: bytes) -> list[str]:
    """Name what a zip archive holds, once it is known to unpack within the limit."""
    with damage():
        members = zipfile.ZipFile(io.BytesIO(data)).infolist()
    _require_unpacked(sum(member.file_size for member in members), len(members))
    # zipfile unpacks other methods without a bound, whatever size the archive declares.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is not compressed as NumPy does it. Save it with numpy.savez.")
    return [member.filename for member in members]


def _require_unpacked(size: int, members: int = 1) -> None:
    if size > MAX_BYTES or members > MAX_COLUMNS:
        raise ValueError(
            f"it unpacks to more than the limit of {MAX_BYTES >> 20} MiB or {MAX_COLUMNS:,} "
            "arrays. Save the points alone, or a subsample."
        )


def read_numpy(data: bytes, request: Request) -> Selection:
    """Read a .npy or .npz file. Each of several arrays counts as a column, or a block of them."""
    with damage():
        loaded = np.load(io.BytesIO(data), allow_pickle=False, max_header_size=_MAX_NPY_HEADER)
    if isinstance(loaded, np.ndarray):
        return _from_array(loaded, request)
    names = [name[:-4] for name in loaded.zip.namelist() if name.endswith(".npy")]

    def load(j: int) -> np.ndarray:
        with damage():
            return np.asarray(loaded[f"{names[j]}.npy"])

    if len(names) == 1:
        return _from_array(load(0), request)
    if request.columns is not None or "points" in map(fold, names):
        others = [j for j, name in enumerate(names) if fold(name) not in ("points", *WEIGHT_NAMES)]
        return join(names, load, dict.fromkeys(others, "is not named 'points'"), request)
    arrays = [load(j) for j in range(len(names))]
    return join(names, arrays.__getitem__, _unfit(arrays), request, one_block=True)


def read_parquet(data: bytes, request: Request) -> Selection:
    """Read a Parquet table. A column of lists, such as embeddings, is a block of coordinates."""
    arrow, parquet = optional("pyarrow", "Parquet"), optional("pyarrow.parquet", "Parquet")
    with damage():
        file = parquet.ParquetFile(arrow.BufferReader(data))
        groups = [file.metadata.row_group(i) for i in range(file.num_row_groups)]
        counts = [g.column(j).num_values for g in groups for j in range(g.num_columns)]
        index = (file.schema_arrow.pandas_metadata or {}).get("index_columns", [])
    rows = file.metadata.num_rows
    require_size(rows, sum(counts) // max(rows, 1))
    _require_unpacked(sum(group.total_byte_size for group in groups))
    with damage():
        table = file.read(use_threads=False)
    names, unfit = table.column_names, {}
    for j, field in enumerate(table.schema):
        kind = str(getattr(field.type, "value_type", field.type))
        if not re.match(r"u?int|(half)?float|double|decimal", kind):
            unfit[j] = f"holds {quote(str(field.type))}, not numbers"
        elif field.name in index:
            unfit[j] = "is an index"

    def load(j: int) -> np.ndarray:
        column, shape = table.column(j).combine_chunks(), [rows]
        if hasattr(column, "value_lengths"):
            if len(lengths := column.value_lengths().unique()) != 1:
                raise ValueError(f"the lists in {quote(names[j])} differ in length. Pad them.")
            column, shape = column.flatten(), [rows, lengths[0].as_py() or 0]
        if arrow.types.is_decimal(column.type):
            column = column.cast(arrow.float64())
        return column.to_numpy(zero_copy_only=False).reshape(shape)

    return join(names, load, unfit, request)


def _from_array(array: np.ndarray, request: Request) -> Selection:
    if names := array.dtype.names:
        fields = [array[name] for name in names]
        return join(names, fields.__getitem__, _unfit(fields), request)
    table = _as_table(array, "the array")
    order, weighted = choose([""] * table.shape[1], {}, request)
    return _selection(table[:, order], weighted, [*order])


def join(
    names: Sequence[str],
    load: Callable[[int], np.ndarray],
    unfit: dict[int, str],
    request: Request,
    *,
    one_block: bool = False,
) -> Selection:
    """Set the chosen arrays side by side. With `one_block`, only named vectors go together."""
    order, weighted = choose(names, unfit, request)
    chosen = order[: len(order) - weighted]
    if one_block and chosen[1:] and any(load(j).ndim > 1 or "arr_" in names[j][:4] for j in chosen):
        raise ValueError(
            f"it is ambiguous which of the arrays {listing(names)} holds the points. "
            "Name it in the columns option, or save it as 'points'."
        )
    blocks = [_as_table(load(j), f"array {quote(names[j])}") for j in order]
    columns: list[Column] = []
    for j, block in zip(order, blocks, strict=True):
        rows, width = block.shape
        if rows != len(blocks[0]):
            raise ValueError(
                f"array {quote(names[j])} has {rows} rows, but {quote(names[order[0]])} has "
                f"{len(blocks[0])}. Choose arrays of one length in the columns option."
            )
        columns += [names[j]] if width == 1 else [f"{names[j]}[{k}]" for k in range(width)]
        require_size(rows, len(columns))
    if weighted and blocks[-1].shape[1] > 1:
        raise ValueError(f"the weights have shape {blocks[-1].shape}; save one for each point.")
    with np.errstate(invalid="ignore"):
        return _selection(np.hstack(blocks), weighted, columns)


def _selection(values: np.ndarray, weighted: bool, columns: list[Column]) -> Selection:
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.astype(np.float64)
    return Selection(values, weighted, columns, lambda i: f"row {i} (counting from 0)")


def _as_table(array: np.ndarray, name: str) -> np.ndarray:
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} holds {array.dtype}, not real numbers. Save it as floats.")
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(
            f"{name} has shape {array.shape}. Save one or more points as [n, d] or [n]."
        )
    table = array.reshape(len(array), -1)
    require_size(*table.shape)
    return table


def _unfit(arrays: Sequence[np.ndarray]) -> dict[int, str]:
    scalars = {j: "is a single value" for j, array in enumerate(arrays) if array.ndim == 0}
    return scalars | {j: "holds text" for j, array in enumerate(arrays) if array.dtype.kind in "SU"}
