"""Checks on flags that the commands share."""

from typing import Any


def given(**flags: Any) -> dict[str, Any]:
    """Return the flags that the user set."""
    return {
        name: value for name, value in flags.items() if value is not None and value is not False
    }


def refuse(flags: dict[str, Any], why: str) -> None:
    """Raise if there are any `flags`, which would otherwise be ignored in silence."""
    if flags:
        raise ValueError(f"--{next(iter(flags)).replace('_', '-')} {why}.")
