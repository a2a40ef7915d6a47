"""Rotary positions, from the several ways in which a configuration states them."""

import math

import numpy as np

from measureformer.core import Rotary
from measureformer.io._pretrained._config import Config


def rotary(config: Config, head_dim: int, *, share: float | None = None) -> Rotary:
    """Read the rotation. A family that can turn a part of each head gives its default `share`."""
    # transformers 5 moved these options to the second section, but reads only the first if set.
    config.get("rope_parameters")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    theta = rope.number("rope_theta", config.number("rope_theta", 10_000.0))
    width = head_dim
    if share is None:
        config.require("partial_rotary_factor", 1)
        rope.require("partial_rotary_factor", 1)
    else:
        share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", share))
        width = int(head_dim * min(share, 2))
    if width % 2 or not 0 < width <= head_dim:
        raise ValueError(
            f"config.json makes rotary positions turn {width} of a head's {head_dim} coordinates, "
            "but that must be an even number of them."
        )
    rope.alias(rope_type="type")
    slowing = rope.choice("rope_type", _SLOWINGS, "default")
    factors = slowing(config, rope, theta, width)
    rope.refuse_unread()
    return Rotary(theta, width=None if width == head_dim else width, factors=factors)


def _unscaled(config: Config, rope: Config, theta: float, width: int) -> None:
    rope.require("factor", 1)


def _linear(config: Config, rope: Config, theta: float, width: int) -> tuple[float, ...]:
    return (1 / _factor(rope),) * (width // 2)


def _llama3(config: Config, rope: Config, theta: float, width: int) -> tuple[float, ...]:
    """Slow the frequencies that turn few times over the first training length."""
    few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if not few < many:
        raise rope.refusal("high_freq_factor", "it must exceed low_freq_factor")
    name = "original_max_position_embeddings"
    length = config.size(name, rope.get(name, config.get("max_position_embeddings")))
    turns = length * theta ** -(np.arange(0, width, 2) / width) / (2 * math.pi)
    return tuple(np.interp(turns, [few, many], [1 / _factor(rope), 1]).tolist())


def _factor(rope: Config) -> float:
    if (factor := rope.number("factor")) < 1:
        raise rope.refusal("factor", "it must be at least 1")
    return factor


_SLOWINGS = {"default": _unscaled, "linear": _linear, "llama3": _llama3}
