"""Models, measures and results as short, safe text."""

import re
from typing import Any

import jax
import numpy as np
import wadler_lindig as wl

# Control characters, overrides of the writing direction, and the undecodable bytes of file names.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MOST_ITEMS = 8


class Printed:
    """A mixin that prints an object as a call, with the arguments that `_arguments` gives."""

    def _arguments(self) -> list[wl.AbstractDoc]:
        raise NotImplementedError

    def __pdoc__(self, **_: Any) -> wl.AbstractDoc:
        opening = wl.TextDoc(f"{type(self).__name__}(")
        return wl.bracketed(opening, self._arguments(), wl.comma, wl.TextDoc(")"), indent=2)

    def __repr__(self) -> str:
        return wl.pformat(self.__pdoc__(), width=80)


def as_shapes(value: Any) -> wl.AbstractDoc | None:
    """A printing rule for weights: an array is its type and shape."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        return wl.TextDoc(f"{value.dtype}{list(value.shape)}")
    if isinstance(value, Printed) and type(value).__repr__ is not Printed.__repr__:
        return wl.TextDoc(repr(value))
    return None


def as_numbers(value: Any) -> wl.AbstractDoc | None:
    """A printing rule for results: numbers to six digits, and only the start of what is long."""
    is_array = isinstance(value, np.generic | np.ndarray | jax.Array)
    is_short = is_array and value.ndim <= 1 and value.size <= _MOST_ITEMS
    if is_short and not isinstance(value, jax.core.Tracer):
        return wl.pdoc(np.asarray(value).tolist(), custom=as_numbers)
    if isinstance(value, float):
        return wl.TextDoc(repr(float(f"{value:.6g}")))
    if isinstance(value, list | tuple) and len(value) > _MOST_ITEMS:
        items = [wl.pdoc(item, custom=as_numbers) for item in value[:_MOST_ITEMS]]
        items.append(wl.TextDoc(f"... {len(value) - _MOST_ITEMS} more"))
        return wl.bracketed(wl.TextDoc("["), items, wl.comma, wl.TextDoc("]"), indent=2)
    return as_shapes(value)


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, or that no encoding can write."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)
