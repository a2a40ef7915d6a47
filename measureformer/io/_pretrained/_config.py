"""Typed reading of a model's configuration."""

import re
import reprlib
import sys
from collections.abc import Mapping
from typing import Any

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "tanh": "tanh",
}

# Configurations carry free-form notes, so an unknown option alone is no reason to refuse one.
# Options that alter the computation have one of these words in their name.
_CHANGES_THE_MATHS = re.compile(
    "alibi|auto_map|causal|clip|(cross|full)_attention|expert|multiplier|norm|per_layer_config"
    "|parallel_(attn|residual)|position_embedding|pruned|quantiz|rope|rotary|scal(e|ing)|softcap"
    "|window"
)


class Config:
    """A JSON object that checks each value that is asked for, and remembers which were.

    An option that is absent or null takes its default.
    """

    def __init__(self, values: Mapping[str, Any], label: str = "config.json") -> None:
        self._values = dict(values)
        self._label = label
        self._read: set[str] = set()
        self._spellings: dict[str, str] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, default: Any = None) -> Any:
        """Return an option unchecked."""
        name = self._spellings.get(name, name)
        self._read.add(name)
        value = self._values.get(name)
        return default if value is None else value

    def assume(self, **defaults: Any) -> None:
        """Give values to options that are absent. One that is null stays so."""
        self._values = defaults | self._values

    def spell(self, **own: str) -> None:
        """Answer for some usual options from those that a family has in their place."""
        self._spellings |= own
        self._read |= set(own)  # A file may hold the usual ones too, which transformers ignores.

    def alias(self, **own: str) -> None:
        """As `spell`, for options that have both names. In transformers the usual one wins."""
        self.spell(**{usual: name for usual, name in own.items() if self.get(usual) is None})

    def size(self, name: str, default: int | None = None) -> int:
        """Return a positive integer."""
        value = self.get(name, default)
        if not _is_size(value):
            raise self.refusal(name, "it must be a positive integer below 2^31")
        return value

    def pair(self, name: str, default: int | list[int]) -> tuple[int, int]:
        """Return a height and a width, given as one integer, a list or an object."""
        value = self.get(name, default)
        if isinstance(value, dict):
            value = [value.get("height"), value.get("width")]
        sides = value if isinstance(value, list) else [value, value]
        if len(sides) != 2 or not all(map(_is_size, sides)):
            raise self.refusal(name, "it must be a positive integer, or a height and a width")
        return sides[0], sides[1]

    def number(self, name: str, default: float | None = None) -> float:
        """Return a positive, finite number."""
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= sys.float_info.max:
            raise self.refusal(name, "it must be a positive number")
        return float(value)

    def flag(self, name: str, default: bool) -> bool:
        """Return a switch."""
        value = self.get(name, default)
        if not isinstance(value, bool):
            raise self.refusal(name, "it must be true or false")
        return value

    def choice(self, name: str, choices: Mapping[str, Any], default: str | None = None) -> Any:
        """Return what `choices` holds for the option's value."""
        value = self.get(name, default)
        if not isinstance(value, str) or value not in choices:
            raise self.refusal(name, f"the supported values are {', '.join(choices)}")
        return choices[value]

    def activation(self, name: str, default: str) -> str:
        """Return an activation under the name that `MLP` knows it by."""
        return self.choice(name, _ACTIVATIONS, default)

    def section(self, name: str) -> "Config":
        """Return a nested object, which is empty if it is absent."""
        values = self.get(name, {})
        if not isinstance(values, dict):
            raise self.refusal(name, "it must be an object")
        return Config(values, f"{name} in {self._label}")

    def heads(self, name: str, default: int, dim: int) -> tuple[int, int]:
        """Return the number of heads, and the share of the dimension that each takes."""
        count = self.size(name, default)
        if dim % count:
            raise self.refusal(name, f"it must divide the hidden size, {dim}")
        return count, dim // count

    def architecture(self) -> str:
        """Return the transformers class that saved the model, or "" if none is stated."""
        names = self.get("architectures")
        first = names[0] if names and isinstance(names, list) else None
        return first if isinstance(first, str) else ""

    def require(self, name: str, supported: Any) -> None:
        """Refuse any value but one."""
        if self.get(name, supported) != supported:
            raise self.refusal(name, f"only {supported!r} is supported")

    def refuse_unread(self) -> None:
        """Refuse any option that is switched on, alters the computation, and was never read."""
        for name, value in self._values.items():
            if value and name not in self._read and _CHANGES_THE_MATHS.search(name):
                raise self.refusal(name, "that changes the computation, and is not supported")

    def refusal(self, name: str, reason: str) -> ValueError:
        """Return the error for one option."""
        name = self._spellings.get(name, name)
        value = self._values.get(name)
        found = f"has no {name}" if value is None else f"sets {name:.80} to {reprlib.repr(value)}"
        return ValueError(f"{self._label} {found}, but {reason}.")


def _is_size(value: Any) -> bool:
    return type(value) is int and 0 < value < 2**31
