"""Results: how they print, and how they become plain, strict JSON data."""

import dataclasses
import html
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import wadler_lindig as wl

from measureformer._base._printing import Printed, as_numbers


class Result(Printed):
    """A mixin for the frozen dataclasses that functions return.

    A result prints its fields briefly, and shows them as a table in a notebook. A field declared
    with `repr=False` is not shown, and one with `metadata={"json": False}` is not in `to_dict`.
    """

    def __init_subclass__(cls) -> None:
        # `dataclass` writes a repr of its own unless the class itself has one.
        cls.__repr__ = cls.__repr__  # type: ignore[method-assign]

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON data; see `Report` for numbers that are not finite."""
        return _fields(self)

    def _arguments(self) -> list[wl.AbstractDoc]:
        return wl.named_objs(_shown(self).items(), custom=as_numbers)

    def _repr_html_(self) -> str:
        rows = "".join(
            f'<tr><th>{name}</th><td style="text-align: left; white-space: pre-wrap">'
            f"{html.escape(wl.pformat(value, custom=as_numbers))}</td></tr>"
            for name, value in _shown(self).items()
        )
        return f"<table><caption>{type(self).__name__}</caption>{rows}</table>"


def plain(value: Any) -> Any:
    """Return `value` as dicts, lists, strings, finite numbers, booleans and None.

    JSON has no NaN or infinity: NaN becomes None, and the infinities "inf" and "-inf", which
    `float` reads back.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return None if math.isnan(value) else value if math.isfinite(value) else str(value)
    if isinstance(value, Result):
        return value.to_dict()
    if dataclasses.is_dataclass(value):
        return _fields(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__array__"):
        return plain(np.asarray(value).tolist())
    raise TypeError(f"Cannot store a {type(value).__name__} as JSON; convert it to plain data.")


def _shown(value: Any) -> dict[str, Any]:
    return {
        field.name: getattr(value, field.name)
        for field in dataclasses.fields(value)
        if field.repr and not field.name.startswith("_")
    }


def _fields(value: Any) -> dict[str, Any]:
    return {
        field.name: plain(getattr(value, field.name))
        for field in dataclasses.fields(value)
        if not field.name.startswith("_") and field.metadata.get("json", True)
    }
