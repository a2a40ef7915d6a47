"""The frozen pytree base of every model and measure, and the registry of checkpoint tags."""

import dataclasses
import enum
import functools
import numbers
import re
import sys
import types
import typing
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

import jax
import wadler_lindig as wl

from measureformer._base._platform import platform, true_float64
from measureformer._base._printing import Printed, as_shapes

F = TypeVar("F", bound=Callable[..., Any])

TAGS: dict[str, type["Frozen"]] = {}

# Values of these types cannot be trained, so a field that declares one is configuration.
# The common spellings are recognised as text, which needs no names resolved.
_CONFIGURATION = re.compile(
    r"((typing\.)?Optional\[)?"
    r"((tuple|bool|int|str|None|[][,.| ])+|([\w.]+\.)?(Callable|Literal)\b.*)"
)


def static(default: Any = dataclasses.MISSING) -> Any:
    """Declare a field of a layer as configuration, which JAX neither traces nor trains.

    Fields annotated `bool`, `int`, `str`, `Literal`, `Callable` or an enum are static without it.
    So are containers of these other than `Callable`, such as `Sequence[int]` or `dict[str, int]`.

    Args:
        default: The field's default, if it has one. Values must be hashable.
    """
    return dataclasses.field(default=default, metadata={"static": True})


def is_concrete(*values: Any) -> bool:
    """Whether every array in `values` can be read now, outside any JAX transformation."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def is_eager(*values: Any) -> bool:
    """Whether work on `values` is done at once. Inside `jax.jit` even constants become tracers."""
    return is_concrete(values, jax.device_put(0.0))


def _is_tied_to_tpu(arrays: list[Any]) -> bool:
    """Whether work on these concrete arrays would stay on a TPU, whatever the default device."""
    if platform() != "tpu":
        return False
    committed = (array for array in arrays if getattr(array, "committed", False))
    return not is_eager() or any(chip.platform == "tpu" for x in committed for chip in x.devices())


def keeps_float64(method: F) -> F:
    """Let a method take float64 arrays, such as a witness's, where JAX is set to 32 bits."""

    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        narrow = jax.dtypes.canonicalize_dtype(float) != "float64"
        leaves = jax.tree.leaves((args, kwargs)) if narrow or platform() == "tpu" else []
        wide = any(isinstance(leaf, jax.Array) and leaf.dtype == "float64" for leaf in leaves)
        if not (wide and is_concrete(leaves)):
            return method(*args, **kwargs)
        with jax.enable_x64(True) if _is_tied_to_tpu(leaves) else true_float64():
            return method(*args, **kwargs)

    return cast(F, wrapper)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(dataclasses.field,))
class Frozen(Printed):
    """A frozen dataclass that is a pytree and hashes by identity.

    Unflattening skips `__init__`, so constructors may validate while JAX fills the fields with
    batches, tangents or placeholders. `class Name(Frozen, tag="name")` lets checkpoints find the
    class again; a tag is stored in files and must never change.
    """

    _tag: ClassVar[str | None]
    _data_fields: ClassVar[tuple[str, ...]]
    _static_fields: ClassVar[tuple[str, ...]]
    _copied_fields: ClassVar[tuple[str, ...]]  # static too, but they may hold a list or a dict
    _field_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, *, tag: str | None = None, init: bool = True) -> None:
        needs_init = init and bool(cls.__annotations__) and "__init__" not in vars(cls)
        dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init=needs_init)  # type: ignore
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        roles = {field.name: _role(cls, field) for field in fields}

        def named(*wanted: str) -> tuple[str, ...]:
            return tuple(name for name, role in roles.items() if role in wanted)

        cls._data_fields = named("data", "unresolved")
        cls._static_fields, cls._copied_fields = named("static"), named("copied")
        cls._field_names = cls._data_fields + cls._static_fields + cls._copied_fields
        if named("unresolved"):
            cls.__init__ = _refusing_configuration(cls.__init__, named("unresolved"))  # type: ignore
        cls._tag = tag
        if tag is not None:
            _register(tag, cls)
        jax.tree_util.register_pytree_with_keys(
            cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not checked."""
        fields = {name: getattr(self, name) for name in self._field_names}
        if unknown := sorted(changes.keys() - fields.keys()):
            raise TypeError(
                f"{type(self).__name__} has no field {unknown[0]!r}; choose from {list(fields)}."
            )
        return self._from_fields(fields | changes)

    def _arguments(self) -> list[wl.AbstractDoc]:
        fields = [(name, getattr(self, name)) for name in self._field_names]
        return wl.named_objs([field for field in fields if field[1] is not None], custom=as_shapes)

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
        held = configuration + tuple(getattr(self, name) for name in self._copied_fields)
        if any(isinstance(value, Frozen) for value in held):
            raise TypeError(
                f"A static field of {type(self).__name__} holds a layer, whose weights would never "
                "train. Annotate that field as mf.Layer."
            )
        return data, configuration + tuple(map(self._hashable_copy, self._copied_fields))

    def _hashable_copy(self, name: str) -> tuple[Any, tuple[Any, ...]]:
        """JAX keeps static values in its caches, where a list that changed would go stale."""
        leaves, structure = jax.tree.flatten(getattr(self, name))
        # A checkpoint may hold these integers as scalar arrays.
        values = [x.item() if is_concrete(x) and getattr(x, "ndim", 1) == 0 else x for x in leaves]
        for value in values:
            if isinstance(value, jax.Array) or not isinstance(value, typing.Hashable):
                raise TypeError(
                    f"The annotation of {type(self).__name__}.{name} makes it static, but it holds "
                    f"a {type(value).__name__}. Pass a tuple, a list or a dict of plain values, or "
                    "annotate the field as jax.Array."
                )
        return structure, tuple(values)

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        data, configuration = self._flatten()
        keys = map(jax.tree_util.GetAttrKey, self._data_fields)
        return list(zip(keys, data, strict=True)), configuration

    @classmethod
    def _unflatten(cls, configuration: tuple[Any, ...], data: Any) -> Self:
        fields = dict(zip(cls._field_names, (*data, *configuration), strict=True))
        for name in cls._copied_fields:
            fields[name] = jax.tree.unflatten(*fields[name])
        return cls._from_fields(fields)


def _role(cls: type, field: dataclasses.Field[Any]) -> str:
    """Say whether a field is "data", "static" or "copied", or its annotation "unresolved"."""
    if "static" in field.metadata:
        return "static" if field.metadata["static"] else "data"
    text = field.type.__name__ if isinstance(field.type, type) else str(field.type)
    if text != "tuple" and _CONFIGURATION.fullmatch(text):
        return "static"
    owner = next(base for base in cls.__mro__ if field.name in getattr(base, "__annotations__", ()))
    # The names of `typing` stand in for those that a module imports only for its type checker.
    names = vars(typing) | getattr(sys.modules.get(owner.__module__), "__dict__", {})
    holder = types.SimpleNamespace(__annotations__={field.name: field.type})
    try:
        hint = typing.get_type_hints(holder, names, {})[field.name]
    except (NameError, AttributeError, SyntaxError, TypeError):
        return "unresolved"
    return "copied" if _is_configuration(hint) else "data"


def _is_configuration(hint: Any, *, contained: bool = False) -> bool:
    """Whether no value of this type can hold a weight."""
    origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
    for link in "__supertype__", "__value__":  # of a NewType, and of a `type` statement
        if hasattr(origin, link):
            return _is_configuration(getattr(origin, link), contained=contained)
    if origin in (typing.Union, types.UnionType, typing.Final):
        return bool(parts) and all(_is_configuration(part, contained=contained) for part in parts)
    if origin is Callable:
        return not contained  # a list of callables may well be a list of layers
    if not isinstance(origin, type):
        return origin in (Ellipsis, None, typing.Literal)
    if issubclass(origin, numbers.Integral | str | bytes | range | enum.Enum | None):
        return True
    is_container = issubclass(origin, Iterable) and bool(parts)
    return is_container and all(_is_configuration(part, contained=True) for part in parts)


def _refusing_configuration(init: F, names: tuple[str, ...]) -> F:
    """Make a constructor refuse integers and strings in fields whose type is not known."""

    @functools.wraps(init)
    def checked(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        for name in names:
            leaves = jax.tree.leaves(getattr(self, name, None))
            if leaves and all(isinstance(leaf, int | str) for leaf in leaves):
                raise TypeError(
                    f"{type(self).__name__}.{name} holds integers or strings, but its annotation "
                    "uses a name that its module does not define, so JAX would trace them. "
                    "Declare the field with mf.static(), or pass floats to train them."
                )

    return cast(F, checked)


def _register(tag: str, cls: type[Frozen]) -> None:
    known = TAGS.get(tag, cls)
    # Running a notebook cell again redefines the same class, which is no conflict.
    if (known.__module__, known.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The tag {tag!r} already belongs to {known.__module__}.{known.__qualname__}; "
            f"give {cls.__qualname__} another."
        )
    TAGS[tag] = cls
