"""Checks on what the probes take: which atoms move, the ball, and whether JAX is tracing."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from measureformer._base import is_concrete, is_eager
from measureformer.core import Cloud, Layer, Measure, unfrozen
from measureformer.probes._maps import Map, precise, with_dtype

USE_SLOPE = "or use probes.slope, the same search for particle moves, which JAX can trace"
USE_BOUNDS = "or use probes.slope or bounds.output_distance, which JAX can trace"

# What JAX says of a primitive, a loop or a custom rule that it cannot differentiate.
_NO_DERIVATIVE = ("differentiation", "do not support jvp", "forward-mode autodiff")


def require_host(name: str, *values: Any, instead: str = "") -> None:
    """Raise if JAX is tracing any of `values`, or compiling the code that called."""
    if not is_eager(values):
        raise _traced(name, instead)


def require_host_map(name: str, f: Map, mu: Measure, *values: Any, instead: str = "") -> None:
    """`require_host`, which also looks at what `f` closes over."""
    require_host(name, f, mu, values, instead=instead)
    with precise():
        if holds_tracers(f, with_dtype(mu, np.float64)):
            raise _traced(name, instead)


def _traced(name: str, instead: str) -> TypeError:
    return TypeError(
        f"probes.{name} computes in float64 on the host, and JAX is tracing it. "
        f"Call it outside jit, vmap and grad{', ' * bool(instead)}{instead}."
    )


def holds_tracers(f: Map, mu: Measure) -> bool:
    """Whether `f` holds or closes over a value that JAX is tracing."""
    if isinstance(f, Layer):
        return not is_concrete(f)
    try:
        return not is_concrete(jax.make_jaxpr(lambda mu: f(mu))(mu).consts)
    except Exception:  # The probe itself meets this fault again, and reports it.
        return False


def refuses_derivative(error: Exception) -> bool:
    """Whether an error is JAX's refusal to trace or differentiate a map."""
    untraced = jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError
    refused = any(words in str(error).lower() for words in _NO_DERIVATIVE)
    return refused or isinstance(error, untraced)


@contextlib.contextmanager
def differentiating(name: str) -> Iterator[None]:
    """Explain JAX's refusal to trace or differentiate a map."""
    try:
        yield
    except Exception as error:
        if not refuses_derivative(error):
            raise
        raise TypeError(
            f"probes.{name} differentiates f, so JAX must be able to trace it and to take its "
            "derivative: write it with jax.numpy, without callbacks, while loops or Python "
            "branches on the points, and declare a layer's plain numbers with mf.static(). For "
            "other maps, see probes.attack and probes.modulus, which need only call f."
        ) from error


def movable_atoms(mu: Measure, freeze: Sequence[int] | None) -> np.ndarray:
    """Say which atoms a search may move."""
    # Lighter atoms would overflow the rates' squares.
    movable = unfrozen(mu, freeze) & (Cloud.with_padding(mu).weights > 1e-100)
    if not movable.any():
        raise ValueError("Every atom that weighs over 1e-100 is frozen; leave one free to move.")
    return movable


def ball(mu: Measure, radius: float | None, *, needed: bool) -> float | None:
    """Return the radius of the ball to search in: the least that holds `mu`, if one is needed."""
    if radius is None and not needed:
        return None
    least = Cloud.of(mu).radius
    radius = least if radius is None else float(radius)
    if not (0 < radius < np.inf and least <= radius * (1 + 1e-6)):
        raise ValueError(
            f"radius is {radius:.6g}, and the atoms reach {least:.6g} from the origin; "
            "pass a finite, positive radius that holds them all."
        )
    return max(radius, least)
