"""Values as short, safe text."""

import re
from typing import Any

import jax
import numpy as np

# Control characters, overrides of the writing direction, and the undecodable bytes of file names.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_MAX_ITEMS = 8
_WIDTH = 80


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, or that no encoding can write."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def preview(value: Any) -> str:
    """Write a result's field: numbers to six digits, and a long array as its type and shape."""
    if hasattr(value, "shape") and hasattr(value, "dtype"):
        has_values = isinstance(value, np.generic | np.ndarray | jax.Array)
        has_values = has_values and not isinstance(value, jax.core.Tracer)
        if not has_values or value.ndim > 1 or value.size > _MAX_ITEMS:
            return f"{value.dtype}{list(value.shape)}"
        value = np.asarray(value).tolist()
    if isinstance(value, float):
        return repr(float(f"{value:.6g}"))
    if isinstance(value, list | tuple):
        return _enclose(
            "[", _first([preview(item) for item in value[:_MAX_ITEMS]], len(value)), "]"
        )
    if isinstance(value, dict):
        items = [f"{key!r}: {preview(item)}" for key, item in list(value.items())[:_MAX_ITEMS]]
        return _enclose("{", _first(items, len(value)), "}")
    return repr(value)


def format_call(name: str, parts: list[str]) -> str:
    """Write `name(parts)` on one line if it is short, and one part to a line if not."""
    return _enclose(f"{name}(", parts, ")")


def _first(items: list[str], total: int) -> list[str]:
    return items if len(items) == total else [*items, f"... {total - len(items)} more"]


def _enclose(opening: str, parts: list[str], closing: str) -> str:
    line = f"{opening}{', '.join(parts)}{closing}"
    if len(line) <= _WIDTH and "\n" not in line:
        return line
    body = "".join(f"\n{part}," for part in parts).replace("\n", "\n  ")
    return f"{opening}{body}\n{closing}"
