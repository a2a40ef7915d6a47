"""Points from NumPy's .npy and .npz files, without unpickling."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np

from measureformer.io._columns import (
    MAX_BYTES,
    MAX_COLUMNS,
    WEIGHT_NAMES,
    Cloud,
    Request,
    choose,
    fold,
    label,
    listing,
    quote,
    require_size,
)


def read_npy(data: bytes, request: Request) -> Cloud:
    """Read one array: `[n, d]`, `[n]`, or `[n]` records."""
    return _from_array(_load(io.BytesIO(data), len(data)), request)


def read_npz(data: bytes, request: Request) -> Cloud:
    """Read an archive. With several arrays, each counts as a column or a block of columns."""
    with _damage():
        archive = zipfile.ZipFile(io.BytesIO(data))
    members = [member for member in archive.infolist() if member.filename.endswith(".npy")]
    if not members:
        raise ValueError("this zip archive holds no NumPy arrays. Save a spreadsheet as CSV.")
    if len(members) > MAX_COLUMNS or sum(member.file_size for member in members) > MAX_BYTES:
        raise ValueError(
            f"it unpacks to more than the limit of {MAX_BYTES >> 20} MiB or {MAX_COLUMNS:,} "
            "arrays. Save the points alone, or a subsample."
        )
    # zipfile unpacks other methods without a bound, whatever size the archive declares.
    if any(m.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for m in members):
        raise ValueError("it is not compressed as NumPy does it. Save it with numpy.savez.")

    def load(j: int) -> np.ndarray:
        with _damage():
            stream = archive.open(members[j])
        with stream:
            return _load(stream, members[j].file_size)

    if len(members) == 1:
        return _from_array(load(0), request)
    names = [member.filename.removesuffix(".npy") for member in members]
    if request.columns is not None or "points" in map(fold, names):
        others = [j for j, name in enumerate(names) if fold(name) not in ("points", *WEIGHT_NAMES)]
        chosen, weights = choose(names, dict.fromkeys(others, "is not named 'points'"), request)
        arrays = {j: load(j) for j in [*chosen, weights] if j is not None}
        return _join(names, arrays, chosen, weights)

    arrays = {j: load(j) for j in range(len(members))}
    chosen, weights = choose(names, _unfit(arrays), request)
    if len(chosen) > 1 and any(arrays[j].ndim > 1 or names[j].startswith("arr_") for j in chosen):
        raise ValueError(
            f"it is ambiguous which of the arrays {listing(names)} holds the points. "
            "Name it in the columns option, or save it as 'points'."
        )
    return _join(names, arrays, chosen, weights)


def _load(stream: IO[bytes], size: int) -> np.ndarray:
    # The header alone says how much NumPy will allocate, so it is checked first.
    with _damage():
        if np.lib.format.read_magic(stream) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise ValueError(
            "it holds pickled Python objects, which are never loaded. "
            "Save an array of numbers whose rows have equal length."
        )
    if min(shape, default=0) < 0 or math.prod(shape) * max(dtype.itemsize, 1) > size:
        raise ValueError(f"it is too short for its array of shape {shape}. Copy or save it again.")
    with _damage():
        stream.seek(0)
        return np.lib.format.read_array(stream, allow_pickle=False)


@contextlib.contextmanager
def _damage() -> Iterator[None]:
    # zipfile, its codecs and NumPy's header parser raise a dozen unrelated types.
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"it is damaged or cut short ({quote(str(error))}). Copy or save it again."
        ) from error


def _from_array(array: np.ndarray, request: Request) -> Cloud:
    if array.dtype.names:
        names = list(array.dtype.names)
        arrays = {j: array[name] for j, name in enumerate(names)}
        return _join(names, arrays, *choose(names, _unfit(arrays), request))
    table = _as_table(array, "the array")
    names = [""] * table.shape[1]
    chosen, weights = choose(names, {}, request)
    order = chosen if weights is None else [*chosen, weights]
    return _cloud(table[:, order], weights is not None, [label(names, j) for j in order])


def _join(
    names: list[str], arrays: dict[int, np.ndarray], chosen: list[int], weights: int | None
) -> Cloud:
    order = chosen if weights is None else [*chosen, weights]
    blocks = [_as_table(arrays[j], f"array {quote(names[j])}") for j in order]
    for j, block in zip(order, blocks, strict=True):
        if len(block) != len(blocks[0]):
            raise ValueError(
                f"array {quote(names[j])} has {len(block)} rows, but {quote(names[order[0]])} has "
                f"{len(blocks[0])}. Choose arrays of one length in the columns option."
            )
    if weights is not None and blocks[-1].shape[1] > 1:
        raise ValueError(f"the weights have shape {blocks[-1].shape}; save one for each point.")
    widths = [block.shape[1] for block in blocks]
    require_size(len(blocks[0]), sum(widths))
    labels = np.repeat([f"array {quote(names[j])}" for j in order], widths).tolist()
    return _cloud(np.hstack(blocks), weights is not None, labels)


def _cloud(values: np.ndarray, weighted: bool, labels: list[str]) -> Cloud:
    with np.errstate(over="ignore", invalid="ignore"):
        values = values.astype(np.float64)
    return Cloud(values, weighted, lambda i, j: f"row {i} (counting from 0), {labels[j]}")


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


def _unfit(arrays: dict[int, np.ndarray]) -> dict[int, str]:
    scalars = {j: "is a single value" for j, array in arrays.items() if array.ndim == 0}
    return scalars | {j: "holds text" for j, array in arrays.items() if array.dtype.kind in "SU"}
