"""Save a model as one safetensors file, and load it again."""

import json
import os
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, is_concrete, write_atomically
from measureformer.io._dtypes import float_type
from measureformer.io._structure import describe, rebuild, require_intact

FORMAT = 1
MAX_STRUCTURE = 2**23

_FORMAT_KEY, _STRUCTURE_KEY = "measureformer.format", "measureformer.structure"
_CHECKSUM_KEY = "measureformer.crc32"


def save(path: str | os.PathLike[str], model: Any) -> None:
    """Write a model's structure and weights to one safetensors file, with no pickle.

    The file appears whole or not at all: if saving is interrupted, an older file at `path` stays.

    Args:
        path: The file. Missing folders are made.
        model: Any composition of the library's layers, and of your own that have a tag, as in
            `class Centre(mf.Layer, tag="centre")`. A `TokenModel`, a `Reasoner`, a `Measure` or
            a `decoding.Cache` can be saved too.

    Raises:
        TypeError: Names a part that cannot be stored, such as a function or an untagged layer.
        ValueError: Names an array that could not be loaded again, such as one of 8-bit floats.

    Examples:
        >>> import tempfile
        >>> from measureformer.core import Linear
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     save(f"{folder}/model.safetensors", Linear([[1.0, 2.0]]))
        ...     load(f"{folder}/model.safetensors")
        Linear(weight=float32[1, 2])
    """
    import safetensors.numpy

    if not isinstance(model, Frozen):
        raise TypeError(
            f"save(path, model) takes a layer or a TokenModel, but got {type(model).__name__}."
        )
    if not is_concrete(model):
        raise TypeError("A traced model has no values to save; call save outside jit and grad.")
    arrays: dict[str, np.ndarray] = {}
    try:
        structure = json.dumps(describe(model, arrays), separators=(",", ":"))
        # A file that would not load must not take the place of one that does.
        with jax.enable_x64(True):
            rebuild(_parse(structure), lambda name, _: jax.device_put(arrays[name]))
        metadata = {
            _FORMAT_KEY: str(FORMAT),
            _STRUCTURE_KEY: structure,
            _CHECKSUM_KEY: _checksum(structure),
        }
        content = safetensors.numpy.save(arrays, metadata)
    except (ValueError, safetensors.SafetensorError) as error:
        raise ValueError(f"Cannot save {path}: {error}") from error
    write_atomically(path, content)


def load(path: str | os.PathLike[str], *, dtype: Any = None) -> Any:
    """Read what `save` wrote, bit for bit. No code from the file is run.

    Classes are found by their tags, so define or import your own first. A field that a class has
    gained since the file was written takes its default.

    Args:
        path: The file.
        dtype: A float type to convert the weights to. Without it, a float64 file loads only
            where JAX has 64-bit types enabled, and is never rounded silently.

    Raises:
        ValueError: The file is truncated, damaged, foreign, or from a newer release.
    """
    import safetensors

    dtype = None if dtype is None else float_type(dtype)
    try:
        _require_safetensors(Path(path))
        with safetensors.safe_open(path, "numpy") as file:
            return _read(file, dtype)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"Cannot load {path}: it is truncated or damaged ({error!s:.200}). "
            "Copy or save it again."
        ) from error
    except ValueError as error:
        raise ValueError(f"Cannot load {path}: {error}") from error


def _require_safetensors(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ValueError("it is not a file. For a Hugging Face folder, use from_pretrained.")
    with path.open("rb") as file:
        start = file.read(9)
    if len(start) < 9:
        raise ValueError("it is empty or truncated. Copy or save it again.")
    if not start.endswith(b"{"):
        raise ValueError("it is not a measureformer checkpoint. Pass a file written by mf.save.")


def _read(file: Any, dtype: Any) -> Frozen:
    structure = _parse(_structure(file.metadata() or {}))
    unread = set(file.keys())

    def take(name: str, checksum: int) -> jax.Array:
        if name not in unread:
            raise ValueError(f"the array {name[:200]!r} is missing, or is used twice.")
        unread.remove(name)
        try:
            array = file.get_tensor(name)
        except (TypeError, AttributeError) as error:
            raise ValueError(f"the array {name!r} has a type that NumPy lacks.") from error
        require_intact(array, name, checksum)
        # Log-weights are kept in float32 or wider.
        is_mass = dtype is not None and name.rpartition(".")[2] == "log_weights"
        return _to_jax(array, jnp.promote_types(dtype, "float32") if is_mass else dtype)

    model = rebuild(structure, take)
    if not isinstance(model, Frozen):
        raise ValueError("it describes no model. Save it again.")
    if unread:
        raise ValueError(f"the model has no place for the array {min(unread)[:200]!r}.")
    return model


def _structure(metadata: dict[str, str]) -> str:
    if _FORMAT_KEY not in metadata:
        raise ValueError(
            "it is a safetensors file, but not a measureformer checkpoint. For Hugging Face "
            "weights, give their folder to from_pretrained."
        )
    if metadata[_FORMAT_KEY] != str(FORMAT):
        raise ValueError(
            f"it has format {metadata[_FORMAT_KEY][:20]!r}, and this release reads format "
            f"{FORMAT}. Upgrade measureformer to open files from a newer one."
        )
    structure = metadata.get(_STRUCTURE_KEY, "")
    if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(structure):
        raise ValueError("its structure fails its checksum. Copy or save the file again.")
    return structure


def _checksum(structure: str) -> str:
    return str(zlib.crc32(structure.encode()))


def _parse(structure: str) -> Any:
    if len(structure) > MAX_STRUCTURE:
        raise ValueError(f"its structure is past the limit of {MAX_STRUCTURE >> 20} MiB of JSON.")
    try:
        return json.loads(structure)
    except (ValueError, RecursionError) as error:
        raise ValueError("its structure is not readable JSON. Save it again.") from error


def _to_jax(array: np.ndarray, dtype: Any) -> jax.Array:
    is_float = jnp.issubdtype(array.dtype, jnp.inexact)
    if dtype is not None and jnp.issubdtype(array.dtype, jnp.floating):
        with np.errstate(over="ignore"):
            stored, array = array, array.astype(dtype, copy=False)
        if (~np.isfinite(array) & np.isfinite(stored)).any():
            raise ValueError(f"a weight is too large for {dtype}. Ask for a wider dtype.")
    native = jax.dtypes.canonicalize_dtype(array.dtype)
    if native != array.dtype and (is_float or not np.array_equal(array.astype(native), array)):
        raise ValueError(
            f"JAX would round its {array.dtype} arrays to {native}. Load and use the model inside "
            "`with jax.enable_x64(True):`, or pass dtype='float32' to accept that."
        )
    return jax.device_put(array)
