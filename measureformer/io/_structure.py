"""A model as JSON data and named arrays, and back.

A node is a JSON scalar, `{"array": name, "crc32": sum}`, `{"tuple": [...]}`, `{"list": [...]}`,
`{"dict": {...}}` or `{"type": tag, "fields": {...}}`.
"""

import dataclasses
import functools
import importlib
import re
import types
import typing
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from measureformer._base import TAGS, Frozen
from measureformer.core import Composite, Measure

MAX_DEPTH = 200

# safetensors writes 8-bit floats too, but cannot read them back into NumPy.
_READABLE = re.compile(r"bool|u?int(8|16|32|64)|b?float16|float(32|64)|complex64")


def describe(value: Any, arrays: dict[str, np.ndarray], path: tuple[str, ...] = ()) -> Any:
    """Return the node for `value`, and add its arrays to `arrays`."""
    _require_shallow(path)
    if isinstance(value, np.generic) and isinstance(value.item(), int | float):
        value = value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, jax.Array | np.ndarray):
        name = ".".join(path)
        if name in arrays:
            raise ValueError(f"Two arrays would be saved as {name}; use dict keys without dots.")
        if not _READABLE.fullmatch(value.dtype.name):
            raise ValueError(
                f"{_where(path)} is of type {value.dtype}, which a checkpoint cannot hold. "
                "Convert it to a type such as bfloat16 or float32."
            )
        # safetensors writes the buffer as it lies, so a transposed view must be copied.
        array = np.asarray(value)
        arrays[name] = np.asarray(array, array.dtype.newbyteorder("="), order="C")
        return {"array": name, "crc32": _checksum(arrays[name])}
    if type(value) in (tuple, list):
        items = [describe(item, arrays, (*path, str(i))) for i, item in enumerate(value)]
        return {type(value).__name__: items}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: describe(item, arrays, (*path, key)) for key, item in value.items()}}
    if not isinstance(value, Frozen):
        raise TypeError(
            f"Cannot save {_where(path)}, a {type(value).__name__}. A checkpoint holds tagged "
            "layers, arrays, numbers and strings, in tuples, lists and dicts with string keys."
        )
    if value._tag is None:
        name = type(value).__name__
        raise TypeError(
            f"Cannot save {_where(path)}: its class has no tag by which to find it again. "
            f'Declare it as `class {name}(..., tag="{name.lower()}")`.'
        )
    fields = {name: describe(item, arrays, (*path, name)) for name, item in _stored(value).items()}
    return {"type": value._tag, "fields": fields}


def rebuild(node: Any, take: Callable[[str, int], jax.Array], path: tuple[str, ...] = ()) -> Any:
    """Return the value of a node that may be malformed. `take(name, crc32)` gives an array."""
    _require_shallow(path)

    def children(nodes: dict[str, Any]) -> dict[str, Any]:
        return {key: rebuild(child, take, (*path, key)) for key, child in nodes.items()}

    match node:
        case None | bool() | int() | float() | str():
            return node
        case {"array": str(name), "crc32": int(checksum)}:
            return take(name, checksum)
        case {"tuple": list(items)} | {"list": list(items)}:
            values = [rebuild(item, take, (*path, str(i))) for i, item in enumerate(items)]
            return tuple(values) if "tuple" in node else values
        case {"dict": dict(items)}:
            return children(items)
        case {"type": str(tag), "fields": dict(fields)}:
            return _instance(tag, children(fields), _where(path))
    raise ValueError(f"the description of {_where(path)} is malformed.")


def require_intact(array: np.ndarray, name: str, checksum: int) -> None:
    """Raise unless `array` has the bytes that were saved."""
    if _checksum(array) != checksum:
        raise ValueError(f"the array {name!r} fails its checksum. Copy or save the file again.")


def _stored(value: Any) -> dict[str, Any]:
    if isinstance(value, Measure):  # Sharding belongs to a machine, not to a file.
        return {name: getattr(value, name) for name in value._data_fields}
    # A function cannot be stored, but one that is its field's default comes back with the class.
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if not (callable(field.default) and getattr(value, field.name) is field.default)
    }


def _class(tag: str, where: str) -> type[Frozen]:
    # A class registers its tag when its package is imported, which happens on first use.
    package = importlib.import_module("measureformer")
    for name in package.__all__:
        if tag not in TAGS:
            getattr(package, name)
    if tag not in TAGS:
        raise ValueError(
            f"no class has the tag {tag[:80]!r} of {where}. Import the module that defines it "
            "before loading, or upgrade measureformer."
        )
    return TAGS[tag]


def _instance(tag: str, fields: dict[str, Any], where: str) -> Frozen:
    cls = _class(tag, where)
    declared = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    if unknown := sorted(fields.keys() - declared.keys()):
        raise ValueError(
            f"{where} has a field {unknown[0][:80]!r} that {cls.__name__} lacks. "
            "Upgrade the code that defines this class."
        )
    for name in [name for name in declared if name not in fields]:
        if declared[name].default is not dataclasses.MISSING:
            fields[name] = declared[name].default
        elif (factory := declared[name].default_factory) is not dataclasses.MISSING:
            fields[name] = factory()
        else:
            raise ValueError(f"{where} lacks the field {name!r}, which has no default.")
    try:
        hash(tuple(fields[name] for name in cls._static_fields))
        if cls.__module__.startswith(("measureformer.core.", "measureformer.stable.")):
            return _construct(cls, fields)
    except (TypeError, ValueError, OverflowError) as error:
        reason = f"{error!s:.400}".removesuffix(".")
        raise ValueError(f"{where} is not a valid {cls.__name__}: {reason}.") from error
    # Another's constructor may take other arguments or change them, so it is skipped, as by JAX.
    return cls._from_fields(fields)


def _construct(cls: Any, fields: dict[str, Any]) -> Frozen:
    """Build one of the library's own classes, with every check that its constructor makes."""
    for name, annotation in _annotations(cls).items():
        if name in fields and not _conforms(fields[name], annotation):
            raise TypeError(f"its {name} cannot be a {type(fields[name]).__name__}.")
    if issubclass(cls, Composite):
        return cls(*fields["layers"])
    if cls is not Measure:
        return cls(**fields)
    arrays = {name: fields[name] for name in Measure._data_fields}
    if arrays["log_weights"].ndim == 1:
        return _measure(**arrays)
    # A stack is checked by its shapes and its first measure.
    batch = arrays["log_weights"].shape[:-1]
    if 0 in batch or any(x.shape[: len(batch)] != batch for x in jax.tree.leaves(arrays)):
        raise ValueError("its arrays are not those of a stack of measures.")
    first = jax.tree.map(lambda x: np.asarray(x)[(0,) * len(batch)], arrays)
    return _measure(**first).replace(**arrays)


def _measure(points: Any, log_weights: Any, positions: Any) -> Measure:
    checked = Measure(points, log_weights=log_weights, positions=positions)
    # Normalising again would change the last bits.
    is_normalised = np.allclose(checked.log_weights, log_weights, atol=1e-3)
    return checked.replace(log_weights=log_weights) if is_normalised else checked


_annotations = functools.cache(typing.get_type_hints)


def _conforms(value: Any, annotation: Any) -> bool:
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType):
        return any(_conforms(value, option) for option in typing.get_args(annotation))
    if annotation is Any or origin is typing.Literal:
        return True
    return isinstance(value, {bool: int, float: int | float}.get(annotation, origin or annotation))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def _require_shallow(path: tuple[str, ...]) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(
            f"the model is nested past the limit of {MAX_DEPTH} levels. "
            "Put its layers side by side in one Transformer."
        )


def _where(path: tuple[str, ...]) -> str:
    return repr(".".join(("model", *path))[:200])
