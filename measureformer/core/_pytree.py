"""The frozen pytree base of every model and measure, and the registry of checkpoint tags."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import jax

from measureformer.core._printing import brief
from measureformer.results._text import format_call

F = TypeVar("F", bound=Callable[..., Any])

TAGS: dict[str, type["Frozen"]] = {}

# Values of these types cannot be trained, so a field that declares one is configuration.
_CONFIGURATION = re.compile(
    r"((typing\.)?Optional\[)?"
    r"((tuple|bool|int|str|None|[][,.| ])+|([\w.]+\.)?(Callable|Literal)\b.*)"
)


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a layer as configuration, which JAX neither traces nor trains.

    Fields annotated `bool`, `int`, `str`, `Literal` or `Callable`, or as tuples of the first
    three, are static without it.

    Args:
        default: The field's default, if it has one. Values must be hashable.
    """
    return dataclasses.field(default=default, metadata={"static": True})


def is_concrete(*values: Any) -> bool:
    """Whether every array in `values` can be read now, outside any JAX transformation."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def keeps_float64(method: F) -> F:
    """Let a method take float64 arrays, such as a witness's, where JAX is set to 32 bits."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        narrow = jax.dtypes.canonicalize_dtype(float) != "float64"
        leaves = jax.tree.leaves((args, kwargs)) if narrow else []
        wide = any(isinstance(leaf, jax.Array) and leaf.dtype == "float64" for leaf in leaves)
        if not (wide and is_concrete(leaves)):
            return method(*args, **kwargs)
        with jax.enable_x64(True):
            return method(*args, **kwargs)

    return cast(F, wrapper)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Frozen:
    """A frozen dataclass that is a pytree and hashes by identity.

    Unflattening skips `__init__`, so constructors may validate while JAX fills the fields with
    batches, tangents or placeholders. `class Name(Frozen, tag="name")` lets checkpoints find the
    class again; a tag is stored in files and must never change.
    """

    _tag: ClassVar[str | None]
    _data_fields: ClassVar[tuple[str, ...]]
    _static_fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, *, tag: str | None = None, init: bool = True) -> None:
        needs_init = init and bool(cls.__annotations__) and "__init__" not in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=needs_init)  # type: ignore
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._data_fields = tuple(field.name for field in fields if not _is_static(field))
        cls._static_fields = tuple(field.name for field in fields if _is_static(field))
        cls._tag = tag
        if tag is not None:
            _register(tag, cls)
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not checked."""
        fields = {name: getattr(self, name) for name in self._data_fields + self._static_fields}
        if unknown := sorted(changes.keys() - fields.keys()):
            raise TypeError(
                f"{type(self).__name__} has no field {unknown[0]!r}; choose from {list(fields)}."
            )
        return self._from_fields(fields | changes)

    def __repr__(self) -> str:
        values = {name: getattr(self, name) for name in self._data_fields + self._static_fields}
        parts = [f"{name}={brief(value)}" for name, value in values.items() if value is not None]
        return format_call(type(self).__name__, parts)

    def _assign(self, **fields: Any) -> None:
        vars(self).update(fields)

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        instance = object.__new__(cls)
        instance._assign(**fields)
        return instance

    def _flatten(self) -> tuple[list[Any], tuple[Any, ...]]:
        data = [getattr(self, name) for name in self._data_fields]
        configuration = tuple(getattr(self, name) for name in self._static_fields)
        if any(isinstance(value, Frozen) for value in configuration):
            raise TypeError(
                f"A static field of {type(self).__name__} holds a layer, whose weights would never "
                "train. Annotate that field as mf.Layer."
            )
        return data, configuration

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        data, configuration = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self._data_fields)
        return list(zip(keys, data, strict=True)), configuration

    @classmethod
    def _unflatten(cls, configuration: tuple[Any, ...], data: Any) -> Self:
        names = cls._data_fields + cls._static_fields
        return cls._from_fields(dict(zip(names, (*data, *configuration), strict=True)))


def _is_static(field: dataclasses.Field[Any]) -> bool:
    annotation = field.type.__name__ if isinstance(field.type, type) else str(field.type)
    implied = annotation != "tuple" and _CONFIGURATION.fullmatch(annotation)
    return field.metadata.get("static", bool(implied))


def _register(tag: str, cls: type[Frozen]) -> None:
    known = TAGS.get(tag, cls)
    # Running a notebook cell again redefines the same class, which is no conflict.
    if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The tag {tag!r} already belongs to {known.__module__}.{known.__qualname__}; "
            f"give {cls.__qualname__} another."
        )
    TAGS[tag] = cls
